"""Small clusters whose answers were worked out on paper."""

import pytest

from schedsvc_kube.simulate import simulate
from schedsvc_kube.staging import stage_dump
from tests.kube import objects
from tests.kube.conftest import manifests_of
from tests.kube.objects import GROUP, REQUIRED, card, gpu, hami_node, node, pod_group

HOST, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
LEAVING = {"deletionTimestamp": "2026-01-01T00:00:00Z"}


def pod(name, cpu=1, priority=None, on=None, group=None, more=None, **fields):
    fields |= {} if priority is None else {"priority": priority}
    fields |= {"nodeName": on} if on else {}
    labels = {"app": name.rstrip("0123456789")} | ({GROUP: group} if group else {})
    return objects.pod(name, {"cpu": str(cpu), **(more or {})}, labels=labels, **fields)


def rule(kind, app, key):
    term = {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key}
    return {kind: {REQUIRED: [term]}}


def zoned(name, zone, cpu="4"):
    return node(name, cpu, labels={ZONE: zone})


def listening(name, priority, on=None):
    made = pod(name, 1, priority, on)
    made["spec"]["containers"][0]["ports"] = [{"containerPort": 80, "hostPort": 80}]
    return made


def on_card(name, priority, uuid, mib):
    annotations = {"hami.io/vgpu-devices-allocated": f"{uuid},NVIDIA,{mib},0:;"}
    return pod(name, 1, priority, "a", more=gpu(mem=mib), annotations=annotations)


def held_claim(name, device):
    result = {"request": "gpus", "driver": objects.DRIVER, "pool": "a", "device": device}
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["a"]}]}
    allocation = {"devices": {"results": [result]}, "nodeSelector": {"nodeSelectorTerms": [term]}}
    return objects.claim(name) | {"status": {"allocation": allocation}}


@pytest.fixture
def outcome(client):
    """Gives "pod@node" for each placement, the victims and the unplaced."""

    def run(cluster, pods):
        stage = stage_dump(client, manifests_of(pods), manifests_of(cluster), all_replicas=True)
        found = simulate(stage)
        placed = [f"{key}@{where}" for key, where in found.placements.items()]
        parts = (placed, found.evictions, found.unplaced)
        return tuple(" ".join(part).replace("default/", "") for part in parts)

    return run


def test_many_lowly_victims_are_taken_before_one_that_matters(outcome):
    cluster = [node("a"), node("b"), pod("big", 4, 50, "a")]
    cluster += [pod(f"s{i}", 1, -5, "b") for i in range(4)]
    assert outcome(cluster, [pod("p", 4, 100)]) == ("p@b", "s0 s1 s2 s3", "")


def test_a_lowly_victim_is_spared_if_the_one_that_must_go_is_enough(outcome):
    cluster = [node("a"), pod("small", 1, 0, "a"), pod("big", 3, 50, "a")]
    assert outcome(cluster, [pod("p", 3, 100)]) == ("p@a", "big", "")


def test_classes_give_priority_policy_and_the_default(outcome):
    cluster = [
        objects.priority_class("usual", 10, globalDefault=True),
        objects.priority_class("low", 1),
        objects.priority_class("polite", 1000, preemptionPolicy="Never"),
        *(node(name) for name in "ab"),
        pod("v", 4, on="a", priorityClassName="low"),
        pod("equal", 4, 10, "b"),
    ]
    pods = [pod("polite", 4, priorityClassName="polite"), pod("p0", 4), pod("p1", 4)]
    assert outcome(cluster, pods) == ("p0@a", "v", "p1 polite")


def test_room_that_is_being_released_needs_only_the_rest_evicted(outcome):
    cluster = [node("a"), node("b"), pod("going", 3, 500, "a", metadata=LEAVING)]
    cluster += [pod("v", 1, 0, "a"), pod("w0", 2, 0, "b"), pod("w1", 2, 0, "b")]
    assert outcome(cluster, [pod("p", 4, 100)]) == ("p@a", "v", "")


def test_a_gang_of_mixed_sizes_fits_the_only_way_beside_a_running_member(outcome):
    cluster = [node("a", "5"), node("b", "8"), pod_group("g", 5), pod("m0", 1, 0, "b", "g")]
    pods = [pod(f"m{i}", cpu, group="g") for i, cpu in enumerate((2, 3, 3, 4), 1)]
    placed, evicted, unplaced = outcome(cluster, pods)
    assert ("m1@a" in placed, "m4@b" in placed, evicted, unplaced) == (True, True, "", "")


def test_a_gang_that_cannot_be_whole_evicts_nobody(outcome):
    cluster = [node("a"), node("b"), pod("v", 4, 0, "a"), pod("top", 4, 900, "b")]
    pods = [pod_group("g", 2), pod("m0", 4, 100, group="g"), pod("m1", 4, 100, group="g")]
    assert outcome(cluster, [*pods, pod("p", 4, 50)]) == ("p@a", "v", "m0 m1")


def test_two_loose_victims_cost_less_than_a_gang_of_three(outcome):
    cluster = [*(node(name) for name in "abcd"), pod_group("g", 3)]
    cluster += [pod(f"m{i}", 4, 0, name, "g") for i, name in enumerate("abc")]
    cluster += [pod("v0", 2, 0, "d"), pod("v1", 2, 0, "d")]
    assert outcome(cluster, [pod("p", 4, 9)]) == ("p@d", "v0 v1", "")


def test_one_running_gang_makes_room_for_several_pods(outcome):
    cluster = [*(node(name) for name in "abcd"), pod_group("g", 3), pod("v", 4, 0, "d")]
    cluster += [pod(f"m{i}", 4, 0, name, "g") for i, name in enumerate("abc")]
    _, evicted, unplaced = outcome(cluster, [pod(f"p{i}", 4, 9) for i in range(3)])
    assert (evicted, unplaced) == ("m0 m1 m2", "")


def test_the_victim_is_on_the_card_that_then_has_room(outcome):
    cluster = [hami_node("a", card("c0", 16000), card("c1", 16000))]
    cluster += [on_card("top", 900, "c0", 9000), on_card("v0", 0, "c0", 7000)]
    cluster += [on_card("v1", 5, "c1", 7000), on_card("v2", 6, "c1", 6000)]
    assert outcome(cluster, [pod("p", 1, 100, more=gpu(mem=10000))]) == ("p@a", "v1", "")


def test_a_claim_is_freed_only_with_all_its_users(outcome):
    cluster = [node("a"), objects.device_class(), objects.resource_slice("a", "d0", "d1")]
    cluster += [held_claim("shared", "d0"), held_claim("kept", "d1"), objects.claim("new")]
    users = {"v0": ("shared", 5), "v1": ("shared", 5), "w": ("kept", 0), "top": ("kept", 900)}
    cluster += [
        pod(name, 0, priority, "a", resourceClaims=objects.using(claim))
        for name, (claim, priority) in users.items()
    ]
    pods = [pod("p", 1, 100, resourceClaims=objects.using("new"))]
    assert outcome(cluster, pods) == ("p@a", "v0 v1", "")


def test_the_holder_of_a_port_goes_and_not_the_lowest(outcome):
    cluster = [node("a"), pod("low", 3, 0, "a"), listening("v", 5, "a")]
    assert outcome(cluster, [listening("p", 100)]) == ("p@a", "v", "")


def test_a_foe_is_evicted_from_another_node_of_the_zone(outcome):
    cluster = [zoned("a", "x"), zoned("b", "x", "1"), pod("foe", 1, 0, "b")]
    pods = [pod("p", 2, 100, affinity=rule("podAntiAffinity", "foe", ZONE))]
    assert outcome(cluster, pods) == ("p@a", "foe", "")


def test_the_pod_that_it_must_be_near_is_no_victim(outcome):
    cluster = [node("a"), pod("db", 2, 0, "a"), pod("v", 2, 5, "a")]
    pods = [pod("p", 2, 100, affinity=rule("podAffinity", "db", HOST))]
    assert outcome(cluster, pods) == ("p@a", "v", "")


def test_a_pod_follows_one_given_after_it_although_a_third_finds_no_room(outcome):
    cluster = [node("a"), pod("top", 1, 900, "a")]
    pods = [pod("app", affinity=rule("podAffinity", "db", HOST)), pod("db"), pod("huge", 4)]
    assert outcome(cluster, pods) == ("app@a db@a", "", "huge")


def test_pods_are_packed_together_although_another_finds_no_room(outcome):
    cluster = [node("a", "4"), node("b", "2", labels={"x": "y"}), node("c", "8")]
    cluster += [pod("top", 8, 900, "c"), pod("top1", 2, 900, "a")]
    pods = [pod("any", 2), pod("fussy", 2, nodeSelector={"x": "y"}), pod("huge", 8)]
    liking = {"weight": 9, "preference": {"matchExpressions": [{"key": "x", "operator": "Exists"}]}}
    pods[0]["spec"]["affinity"] = {
        "nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [liking]}
    }
    assert outcome(cluster, pods) == ("any@a fussy@b", "", "huge")


def test_a_high_pod_leaves_a_lower_one_the_only_victim_that_it_may_take(outcome):
    cluster = [node("a"), node("b"), pod("low", 4, 0, "a"), pod("mid", 4, 50, "b")]
    pods = [pod("high", 4, 100), pod("p", 4, 10)]
    assert outcome(cluster, pods) == ("high@a", "low", "p")


def test_a_pod_that_never_preempts_takes_the_idle_room_and_the_other_evicts(outcome):
    cluster = [node("a"), node("b"), pod("v", 4, 0, "b")]
    pods = [pod("p", 4, 100), pod("polite", 4, 100, preemptionPolicy="Never")]
    assert outcome(cluster, pods) == ("p@b polite@a", "v", "")


def test_each_gangs_minimum_comes_before_an_equals_extras(outcome):
    pods = [pod_group("g", 2), pod_group("h", 2)]
    pods += [pod(f"g{i}", group="g") for i in range(4)] + [pod(f"h{i}", group="h") for i in (0, 1)]
    assert outcome([node("a")], pods) == ("g0@a g1@a h0@a h1@a", "", "g2 g3")


def test_a_pod_uses_what_a_later_pods_victim_leaves_over(outcome):
    cluster = [node("a"), pod("v", 4, 0, "a")]
    pods = [pod_group("g", 1), pod("g0", 1, 100, group="g"), pod("g1", 1, 100, group="g")]
    assert outcome(cluster, [*pods, pod("p", 2, 0)]) == ("g0@a g1@a p@a", "v", "")


def test_extras_use_room_that_is_being_released(outcome):
    cluster = [node("a"), pod("going", 2, 0, "a", metadata=LEAVING)]
    pods = [pod_group("g", 1), pod("g0", 2, group="g"), pod("g1", 2, group="g")]
    assert outcome(cluster, pods) == ("g0@a g1@a", "", "")


def test_a_pod_that_never_preempts_waits_for_room_that_is_being_released(outcome):
    cluster = [node("a"), pod("going", 4, 0, "a", metadata=LEAVING)]
    assert outcome(cluster, [pod("p", 4, 9, preemptionPolicy="Never")]) == ("p@a", "", "")


def test_many_pods_follow_one_that_is_given_after_them(outcome):
    pods = [pod(f"app{i}", 0, affinity=rule("podAffinity", "db", HOST)) for i in range(70)]
    assert outcome([node("a")], [*pods, pod("db")])[1:] == ("", "")


def test_equals_share_a_victim_although_a_lowly_pod_comes_with_them(outcome):
    cluster = [node("a", "2"), node("b"), node("c", "1")]
    cluster += [pod("small", 2, 5, "a"), pod("large", 4, 5, "b")]
    cluster += [node("d", "2"), pod("tiny", 2, 5, "d")]
    pods = [pod("p0", 2, 100), pod("p1", 2, 100), pod("q", 1, 0)]
    assert outcome(cluster, pods) == ("p0@b p1@b q@c", "large", "")


def test_a_later_pod_spares_what_an_earlier_one_must_be_near(outcome):
    cluster = [node("a"), node("b", "2"), pod("db", 2, 0, "a"), pod("v", 2, 0, "b")]
    pods = [pod("p", 2, 100, affinity=rule("podAffinity", "db", HOST)), pod("q", 2, 50)]
    assert outcome(cluster, pods) == ("p@a q@b", "v", "")


def test_a_high_pod_takes_the_idle_room_that_spares_the_next_a_victim(outcome):
    cluster = [node("a", "6"), node("b", "3"), pod("mid", 2, 50, "a"), pod("v", 3, 0, "a")]
    pods = [pod("high", 1, 100), pod("p", 4, 60), pod("q", 1, 0)]
    assert outcome(cluster, pods) == ("high@b p@a q@b", "v", "")


def test_room_that_cheaper_victims_leave_over_is_used(outcome):
    cluster = [node("a", "6"), node("b"), pod("v0", 4, 10, "a"), pod("v1", 1, 0, "a")]
    cluster += [pod("v2", 3, 10, "b"), pod("v3", 1, 0, "b")]
    pods = [pod("p0", 5, 20), pod("p1", 2, 60), pod("p2", 1, 0), pod("p3", 1, 0)]
    assert outcome(cluster, pods) == ("p0@a p1@b p2@b", "v0 v2", "p3")
