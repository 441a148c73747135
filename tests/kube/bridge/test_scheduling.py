"""What the bridge does for pods."""

import pytest

from schedsvc_client import queue
from tests.kube.bridge.cluster import CLAIMS, PODS, eventually
from tests.kube.objects import (
    DRIVER,
    GROUP,
    REQUIRED,
    card,
    claim,
    container,
    device_class,
    gpu,
    hami_node,
    node,
    pod,
    pod_group,
    priority_class,
    resource_slice,
    selectors,
    thing,
    using,
)


def test_plain_pods_are_bound_or_told_why_not(cluster, bridge, client):
    cluster.create(node("a"), pod("theirs", {"cpu": 2}, nodeName="a"), pod("early", {"cpu": 1}))
    cluster.create(pod("not-ours", schedulerName="default-scheduler"))
    with bridge():
        assert cluster.await_node("early") == "a"
        cluster.await_event("early", "Scheduled", "default/early to a")
        cluster.create(pod("big", {"cpu": 3}))
        cluster.await_reason("big", "0/1 nodes fit: 1 insufficient cpu")
        assert cluster.pod("big")["status"]["conditions"][0]["reason"] == "Unschedulable"
        cluster.await_event("big", "FailedScheduling", "insufficient cpu")

        cluster.api.call("PATCH", f"{PODS}/theirs/status", {"status": {"phase": "Succeeded"}})
        assert cluster.await_node("big") == "a"
        cluster.create(pod("late", {"cpu": 1}))
        cluster.await_reason("late", "insufficient cpu")
        cluster.create(node("b"))
        assert cluster.await_node("late") == "b"
    assert "not-ours" not in cluster.bound()
    assert {each.task.name for each in client.list_allocations()} == {"early", "big", "late"}


def test_gates_unjudged_constraints_and_queues(cluster, bridge, client):
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    cluster.create(
        node("a"),
        pod("gated", schedulingGates=[{"name": "example.com/wait"}]),
        pod("stateful", volumes=volumes),
        pod("queued", {"cpu": 1}, labels={"schedsvc.io/queue": "research"}),
        pod("plain"),
    )
    with bridge():
        cluster.await_reason("stateful", "volume default/data was not found")
        cluster.await_reason("queued", "research")
        cluster.await_node("plain")
        assert list(cluster.bound()) == ["plain"]
        cluster.api.call("PATCH", f"{PODS}/gated", {"spec": {"schedulingGates": None}})
        client.put_queues(queue("research"))
        assert cluster.await_node("gated") == cluster.await_node("queued") == "a"
    assert {q.queue.name: q.used["cpu"] for q in client.list_queues()}["research"] == 1000


def test_changes_to_labels_and_cordons_are_followed(cluster, bridge):
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"a": "b"}}}
    cluster.create(node("a", unschedulable=True), pod("resident", nodeName="a"))
    cluster.create(pod("near", affinity={"podAffinity": {REQUIRED: [term]}}))
    with bridge():
        cluster.await_reason("near", "cordoned")
        cluster.api.call("PATCH", "/api/v1/nodes/a", {"spec": {"unschedulable": False}})
        cluster.api.call("PATCH", f"{PODS}/resident", {"metadata": {"labels": {"a": "b"}}})
        assert cluster.await_node("near") == "a"


def test_a_gang_is_bound_whole_or_not_at_all(cluster, bridge):
    members = [pod(f"m{n}", {"cpu": 4}, labels={GROUP: "g"}) for n in range(3)]
    cluster.create(node("a"), node("b"), *members[:2])
    with bridge():
        cluster.await_reason("m0", "PodGroup default/g was not found")
        cluster.create(pod_group("g", 3))
        eventually(lambda: "PodGroup" not in cluster.reason("m0"))
        cluster.create(members[2])
        cluster.await_reason("m2", "insufficient cpu")
        assert cluster.bound() == {}
        cluster.create(node("c"))
        assert sorted(cluster.await_node(f"m{n}") for n in range(3)) == ["a", "b", "c"]


def test_a_shared_gpu_gets_hamis_annotations_and_lock(cluster, bridge):
    cluster.create(hami_node("a", card("GPU-0", 10000)))
    cluster.create(pod("first", gpu(mem=4000, cores=30), initContainers=[container("init")]))
    with bridge():
        cluster.await_node("first")
        annotations = cluster.pod("first")["metadata"]["annotations"]
        assert annotations.pop("hami.io/vgpu-time") == annotations.pop("hami.io/bind-time")
        assert annotations == {
            "hami.io/vgpu-node": "a",
            "hami.io/bind-phase": "allocating",
            "hami.io/vgpu-devices-to-allocate": ";GPU-0,NVIDIA,4000,30:;",
            "hami.io/vgpu-devices-allocated": ";GPU-0,NVIDIA,4000,30:;",
        }
        cluster.create(pod("second", gpu(percent=50)), pod("no-gpu"))
        cluster.await_node("no-gpu")
        cluster.create(pod("third", gpu(mem=4000)))
        cluster.await_reason("third", "nvidia.com/gpu")
        assert cluster.lock("a").endswith("Z,default,first")
        assert "second" not in cluster.bound()

        cluster.serve_device_plugins()
        cluster.await_node("second")
        assert cluster.lock("a").endswith(",default,second")
        assert "GPU-0,NVIDIA,5000,0:;" in cluster.pod("second")["metadata"]["annotations"].values()


@pytest.mark.parametrize("lock", ["2020-01-01T00:00:00Z,default,r", "2999-01-01T00:00:00Z,a,gone"])
def test_a_lock_that_is_old_or_has_no_holder_is_taken_over(cluster, bridge, lock):
    locked = hami_node("a", card("GPU-0", 10000))
    locked["metadata"]["annotations"]["hami.io/mutex.lock"] = lock
    cluster.create(locked, pod("r", nodeName="a"), pod("whole", gpu()))
    with bridge():
        cluster.await_node("whole")
    assert "GPU-0,NVIDIA,10000,100:;" in cluster.pod("whole")["metadata"]["annotations"].values()


def test_a_claim_is_allocated_reserved_and_shared(cluster, bridge):
    config = {"opaque": {"driver": DRIVER, "parameters": {"mode": "shared"}}}
    fast = {"name": "fast", "attributes": {"speed": {"int": 9}}}
    slow = {"name": "slow", "attributes": {"speed": {"int": 1}}}
    only_fast = selectors(f'device.attributes["{DRIVER}"].speed > 5')
    cluster.create(node("a"), node("b"), device_class(config=[config]))
    cluster.create(*(pod(name, resourceClaims=using("ours")) for name in ("p", "q")))
    with bridge():
        cluster.await_reason("p", "ours")
        cluster.create(claim("ours", selectors=only_fast), resource_slice("b", slow, fast))
        assert cluster.await_node("p") == cluster.await_node("q") == "b"
        written = cluster.claim("ours")
        assert written["metadata"]["finalizers"] == ["resource.kubernetes.io/delete-protection"]
        assert {user["name"] for user in written["status"]["reservedFor"]} == {"p", "q"}
        allocation = written["status"]["allocation"]
        assert allocation["nodeSelector"]["nodeSelectorTerms"][0]["matchFields"][0]["values"] == [
            "b"
        ]
        assert allocation["devices"] == {
            "results": [{"request": "gpus", "driver": DRIVER, "pool": "b", "device": "fast"}],
            "config": [config | {"source": "FromClass", "requests": ["gpus"]}],
        }

        # The device stays taken until Kubernetes has deallocated the claim.
        cluster.remove_pod("p")
        cluster.remove_pod("q")
        cluster.create(claim("next", selectors=only_fast), pod("r", resourceClaims=using("next")))
        eventually(lambda: cluster.reason("r"))
        assert "r" not in cluster.bound()
        cluster.api.call("PATCH", f"{CLAIMS}/ours/status", {"status": None})
        assert cluster.await_node("r") == "b"


def test_claims_from_templates_with_alternatives_or_with_no_requests(cluster, bridge):
    choices = [
        {"name": "many", "deviceClassName": "gpu", "count": 2},
        {"name": "one", "deviceClassName": "gpu"},
    ]
    made, empty = claim("p-gpu-x7"), claim("empty") | {"spec": {}}
    made["spec"]["devices"]["requests"] = [{"name": "gpus", "firstAvailable": choices}]
    references = [{"name": "gpu", "resourceClaimTemplateName": "usual"}, *using("empty")]
    cluster.create(node("a"), device_class(), resource_slice("a", "x", pool="rack/a", name="s"))
    cluster.create(made, empty, pod("p", resourceClaims=references))
    with bridge():
        cluster.await_reason("p", "template usual")
        statuses = [{"name": "gpu", "resourceClaimName": "p-gpu-x7"}]
        cluster.api.call(
            "PATCH", f"{PODS}/p/status", {"status": {"resourceClaimStatuses": statuses}}
        )
        cluster.await_node("p")
    assert cluster.claim("p-gpu-x7")["status"]["allocation"]["devices"]["results"] == [
        {"request": "gpus/one", "driver": DRIVER, "pool": "rack/a", "device": "x"}
    ]
    assert cluster.claim("empty")["status"]["reservedFor"][0]["name"] == "p"


def test_a_withdrawn_driver_takes_no_more_claims(cluster, bridge, client):
    cluster.create(node("a"), device_class(), resource_slice("a", "x", name="s"), claim("c"))
    with bridge():
        eventually(lambda: [each for each in client.list_nodes() if each.node.device_lists])
        cluster.api.call("DELETE", "/apis/resource.k8s.io/v1/resourceslices/s")
        eventually(lambda: not client.get_node("a").node.device_lists)
        cluster.create(pod("p", resourceClaims=using("c")))
        cluster.await_reason("p", "0/1 nodes fit")


def test_a_preemptor_is_bound_only_once_its_victim_has_gone(cluster, bridge):
    cluster.create(node("a"), pod("victim", {"cpu": 4}))
    cluster.api.call("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", priority_class("hi", 9))
    with bridge():
        cluster.await_node("victim")
        cluster.create(pod("urgent", {"cpu": 4}, priorityClassName="hi"))
        eventually(lambda: cluster.pod("victim")["metadata"].get("deletionTimestamp"))
        conditions = cluster.pod("victim")["status"]["conditions"]
        assert "EvictionByEvictionAPI" in [each.get("reason") for each in conditions]
        cluster.await_reason("urgent", "waits for pods to leave a")
        assert cluster.pod("urgent")["status"]["nominatedNodeName"] == "a"
        cluster.remove_pod("victim")
        assert cluster.await_node("urgent") == "a"


def test_a_disruption_budget_turns_the_eviction_to_another_victim(cluster, bridge):
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"app": "guarded"}}}
    for name, value in (("middle", 5), ("top", 9)):
        path = "/apis/scheduling.k8s.io/v1/priorityclasses"
        cluster.api.call("POST", path, priority_class(name, value))
    cluster.create(
        node("a"),
        node("b"),
        thing("policy/v1", "PodDisruptionBudget", "guard", spec=budget),
        pod("guarded", {"cpu": 4}, nodeName="a", labels={"app": "guarded"}),
        pod("other", {"cpu": 4}, nodeName="b", priorityClassName="middle"),
        pod("urgent", {"cpu": 4}, priorityClassName="top"),
    )
    cluster.api.call("PATCH", f"{PODS}/guarded/status", {"status": {"phase": "Running"}})
    with bridge():
        eventually(lambda: cluster.pod("other")["metadata"].get("deletionTimestamp"))
        cluster.remove_pod("other")
        assert cluster.await_node("urgent") == "b"
    assert "deletionTimestamp" not in cluster.pod("guarded")["metadata"]
