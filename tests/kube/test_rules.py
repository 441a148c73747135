"""Rules that the recorded corpus does not reach."""

from tests.kube.objects import (
    DRIVER,
    REQUIRED,
    card,
    claim,
    claim_template,
    container,
    device_class,
    hami_node,
    node,
    pod,
    resource_slice,
    selectors,
    thing,
    using,
)


def on_nodes(*terms):
    return {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": list(terms)}}}


def named(operator, name):
    return {"key": "metadata.name", "operator": operator, "values": [name]}


def test_node_terms_that_can_match_nothing_leave_the_others_alone(feasible):
    not_a_number = {"matchExpressions": [{"key": "gen", "operator": "Gt", "values": ["1_0"]}]}
    two_names = {"matchFields": [named("In", "a"), named("In", "b")]}
    assert feasible(
        [node("a", labels={"gen": "20"}), node("b")],
        pod("either", affinity=on_nodes(not_a_number, {"matchFields": [named("In", "b")]})),
        pod("both", affinity=on_nodes(two_names)),
        pod("no-terms", affinity=on_nodes()),
        pod("pinned", nodeName="b"),
    ) == {"either": ["b"], "both": [], "no-terms": [], "pinned": ["b"]}


def test_only_a_toleration_of_the_cordons_own_taint_overrides_it(feasible):
    key = "node.kubernetes.io/unschedulable"
    assert feasible(
        [node("a", unschedulable=True)],
        pod("bare", tolerations=[{"key": key}]),
        pod("all", tolerations=[{"operator": "Exists"}]),
        pod("valued", tolerations=[{"key": key, "value": "true"}]),
        pod("other-effect", tolerations=[{"operator": "Exists", "effect": "NoExecute"}]),
    ) == {"bare": ["a"], "all": ["a"], "valued": [], "other-effect": []}


def test_capacity_stands_in_for_allocatable(feasible):
    sketch = thing("v1", "Node", "a", status={"capacity": {"cpu": 2, "pods": 1}})
    verdicts = feasible([sketch], pod("fits", {"cpu": 2}), pod("over", {"cpu": 2.001}))
    assert verdicts == {"fits": ["a"], "over": []}


def test_a_count_of_pods_is_assumed_only_for_a_hand_written_node(feasible):
    def sketch(name, metadata=None, **capacity):
        status = {"allocatable": {"cpu": 2}, "capacity": capacity}
        return thing("v1", "Node", name, metadata, status=status)

    cluster = [sketch("usual"), sketch("closed", pods=0), sketch("real", {"uid": "1"})]
    assert feasible(cluster, pod("p")) == {"p": ["usual"]}


def test_a_hand_written_pod_gets_the_default_tolerations(feasible):
    key = "node.kubernetes.io/unreachable"
    assert feasible(
        [node("a", taints=[{"key": key, "effect": "NoExecute"}])],
        pod("written"),
        pod("own", tolerations=[{"key": key, "value": "other"}]),
        pod("admitted", metadata={"uid": "1"}),
    ) == {"written": ["a"], "own": [], "admitted": []}


def test_a_namespace_that_is_only_used_can_be_selected_by_name(feasible):
    term = {
        "topologyKey": "kubernetes.io/hostname",
        "labelSelector": {},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "data"}},
    }
    cluster = [node("a"), node("b"), pod("db", nodeName="b", metadata={"namespace": "data"})]
    near = pod("near", affinity={"podAffinity": {REQUIRED: [term]}})
    assert feasible(cluster, near) == {"near": ["b"]}


def test_a_pod_that_is_being_resized_holds_the_larger_size(feasible):
    def resizing(name, old, new, *conditions):
        held = [{"name": "main", "resources": {"requests": {"cpu": old}}}]
        status = {"containerStatuses": held, "conditions": conditions}
        return pod(name, {"cpu": new}, nodeName=name, status=status)

    infeasible = {"type": "PodResizePending", "reason": "Infeasible"}
    cluster = [node("down"), node("up"), node("never")]
    cluster += [resizing("down", 3, 1), resizing("up", 1, 3), resizing("never", 1, 9, infeasible)]
    assert feasible(cluster, pod("p", {"cpu": 2})) == {"p": ["never"]}


def test_a_deployment_is_judged_by_its_template(feasible):
    template = {"spec": {"containers": [container(limits={"cpu": 3})]}}
    deployment = thing("apps/v1", "Deployment", "web", spec={"template": template})
    assert feasible([node("small", "2"), node("big")], deployment) == {"web": ["big"]}


def test_a_controller_from_a_cluster_is_judged_unless_its_pods_came_too(feasible):
    template = {"spec": {"containers": [container()]}}
    deployment = thing("apps/v1", "Deployment", "web", {"uid": "1"}, spec={"template": template})
    assert feasible([node("a")], deployment) == {"web": ["a"]}
    assert feasible([], deployment, pod("web-x", metadata={"uid": "2"})) == {"web-x": ["a"]}


def test_only_a_pools_latest_generation_counts(feasible):
    cluster = [node("a"), node("b"), device_class(), claim("two", 2)]
    cluster += [resource_slice("a", "x", "y"), resource_slice("a", "z", generation=2)]
    cluster += [resource_slice("b", "x", pool="one"), resource_slice("b", "x", pool="two")]
    assert feasible(cluster, pod("p", resourceClaims=using("two"))) == {"p": ["b"]}


def test_claims_are_made_from_templates(judge):
    def from_template(name, *templates):
        references = [
            {"name": f"c{i}", "resourceClaimTemplateName": each} for i, each in enumerate(templates)
        ]
        return pod(name, resourceClaims=references)

    cluster = [node("a"), node("b"), resource_slice("a", "x"), resource_slice("b", "x", "y")]
    verdicts = judge(
        [*cluster, device_class(), claim_template("one")],
        from_template("twice", "one", "one"),
        from_template("lost", "nowhere"),
        pod("dangling", resourceClaims=using("absent")),
    )
    assert verdicts["twice"].feasible == ["b"]
    assert verdicts["lost"].feasible == verdicts["dangling"].feasible == []
    assert "template nowhere" in verdicts["lost"].message
    assert "absent" in verdicts["dangling"].message


def test_a_claim_never_gets_a_device_plugins_gpu(feasible):
    cluster = [hami_node("hami", card("g")), node("plain", more={"nvidia.com/gpu": "1"})]
    cluster += [node("dra"), resource_slice("dra", "x"), device_class(selectors=[]), claim("any")]
    assert feasible(cluster, pod("p", resourceClaims=using("any"))) == {"p": ["dra"]}


def test_admin_access_holds_no_device_and_is_named(judge):
    monitor = claim("monitor", adminAccess=True)
    result = {"driver": DRIVER, "pool": "a", "device": "x", "request": "gpus", "adminAccess": True}
    pinned = {"nodeSelectorTerms": [{"matchFields": [named("In", "a")]}]}
    monitor["status"] = {"allocation": {"devices": {"results": [result]}, "nodeSelector": pinned}}
    verdicts = judge(
        [node("a"), resource_slice("a", "x"), device_class(), monitor, claim("one")],
        pod("user", resourceClaims=using("one")),
        pod("admin", resourceClaims=using("monitor")),
    )
    assert verdicts["user"].feasible == ["a"]
    assert "not judged: claim default/monitor (admin access)" in verdicts["admin"].message


def test_a_clusters_class_that_does_not_compile_spoils_only_its_pods(feasible):
    later = device_class("later", selectors=selectors("device.ofALaterRelease()"))
    later["metadata"]["uid"] = "from-a-cluster"
    cluster = [node("n"), resource_slice("n", "x"), later, device_class()]
    cluster += [claim("good"), claim("bad", class_name="later")]
    pods = [pod(name, resourceClaims=using(name)) for name in ("good", "bad")]
    assert feasible(cluster, *pods) == {"good": ["n"], "bad": []}


def test_a_class_backs_an_extended_resource_that_no_node_advertises(feasible):
    mapping = {"containerName": "main", "resourceName": "nvidia.com/gpu", "requestName": "gpus"}
    made = {"resourceClaimName": "old-claim", "requestMappings": [mapping]}
    status = {"extendedResourceClaimStatus": made}
    cluster = [device_class(extendedResourceName="nvidia.com/gpu"), claim("old-claim")]
    cluster += [node("a"), node("b"), *(resource_slice(name, "x", "y") for name in "ab")]
    cluster += [pod("old", {"nvidia.com/gpu": "1"}, nodeName="a", status=status)]
    assert feasible(
        cluster,
        pod("one", {"deviceclass.resource.kubernetes.io/gpu": "1"}),
        pod("two", {"nvidia.com/gpu": "2"}),
    ) == {"one": ["a", "b"], "two": ["b"]}


def test_counters_with_fractions_are_exact(feasible):
    def part(name, amount):
        consumed = {"counterSet": "card", "counters": {"cores": {"value": amount}}}
        return {"name": name, "consumesCounters": [consumed]}

    def machine(name, total, each):
        counters = [{"name": "card", "counters": {"cores": {"value": total}}}]
        parts = part("x", each), part("y", each)
        return [node(name), resource_slice(name, *parts, sharedCounters=counters)]

    cluster = [*machine("short", "1500m", "1"), *machine("ample", "1", "400m")]
    cluster += [device_class(), claim("two", 2)]
    assert feasible(cluster, pod("p", resourceClaims=using("two"))) == {"p": ["ample"]}
