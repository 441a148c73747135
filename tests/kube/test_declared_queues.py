"""Queues that are declared as objects, ours and other schedulers'."""

import pytest

from schedsvc.v1.queue_pb2 import Queue
from schedsvc_kube.apply import apply
from schedsvc_kube.dialects.native import QueueSpec
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.simulate import simulate
from schedsvc_kube.staging import stage_live
from tests.kube.bridge.cluster import shipped
from tests.kube.conftest import manifests_of
from tests.kube.dialect_objects import GPU, VOLCANO, members, queue, rack
from tests.kube.objects import node, pod, thing
from tests.kube.test_dialects import candidates


def queues(client):
    return {each.queue.name: each.queue for each in client.list_queues()}


def test_apply_puts_queues_of_every_dialect_in_our_units(client):
    amounts = {"cpu": "1500m", "memory": "1Gi", f"{GPU}:H100": 2, "gpu.nvidia.com": "0.5", "a/b": 3}
    resources = {
        "gpu": {"quota": 0.5, "limit": -1, "overQuotaWeight": 2},
        "cpu": {"quota": -1, "limit": 2000},
        "memory": {"quota": 3},
    }
    kai = {"parentQueue": "ours", "priority": 110, "resources": resources}
    volcano = {
        "deserved": {"cpu": 1},
        "guarantee": {"resource": {"cpu": 2}},
        "capability": {GPU: 4},
    }
    given = [
        thing("scheduling.run.ai/v2", "Queue", "kai", spec=kai),
        thing(VOLCANO, "Queue", "volcano", spec=volcano),
        thing("scheduling.x-k8s.io/v1alpha1", "ElasticQuota", "e", {"namespace": "ns"}, spec={}),
        queue("ours", quota=amounts, minRuntime="5m", order="Shortest", suspendAfter="1h"),
    ]
    applied = apply(client, manifests_of(given))
    found = queues(client)
    assert list(dict(sorted(found["ours"].quota.items())).values()) == [3, 1500, 500, 2**30, 2000]
    assert (found["ours"].min_runtime_ms, found["ours"].suspend_after_ms) == (300_000, 3_600_000)
    assert (found["kai"].quota, found["kai"].limit) == ({GPU: 500, "memory": 3e6}, {"cpu": 2000})
    assert (found["kai"].parent, found["kai"].weight, found["kai"].priority) == ("ours", 2, 10)
    assert (found["volcano"].quota, found["volcano"].limit) == ({"cpu": 2000}, {GPU: 4000})
    assert "ns" in found
    assert any("spec.guarantee is lent out" in note for note in applied.notes)

    apply(client, manifests_of(given[3:]), prune=True)
    assert queues(client).keys() - {"default"} == {"ours"}


@pytest.mark.parametrize(
    ("spec", "problem"),
    [
        ({"quota": {"cpu": "lots"}}, r"spec\.quota\.cpu"),
        ({"qouta": {}}, "is not a field"),
        ({"order": "Random"}, r"spec\.order"),
        ({"parent": "nobody"}, "queue nobody does not exist"),
    ],
)
def test_a_wrong_queue_is_refused_and_nothing_is_applied(client, spec, problem):
    with pytest.raises(ManifestError, match=f"test: Queue q: .*{problem}"):
        apply(client, manifests_of([node("a"), queue("q", **spec)]))
    assert not client.list_nodes()


def test_a_queue_is_open_to_its_namespaces_in_later_commands_too(client):
    selector = {"matchLabels": {"org": "vision"}}
    cluster = [
        node("a"),
        queue("vision", namespaces=["one"], namespaceSelector=selector),
        queue("team", parent="vision", defaultFor=["one"], limit={"cpu": 1}),
    ]
    apply(client, manifests_of(cluster))

    def asking(namespace, cpu, **labels):
        return pod(f"p{cpu}", {"cpu": cpu}, labels=labels, metadata={"namespace": namespace})

    named = {"schedsvc.io/queue": "team"}
    given = [
        thing("v1", "Namespace", "two", {"labels": {"org": "vision"}}),
        asking("one", 2),
        asking("two", 1, **named),
        asking("three", 0, **named),
        asking("three", 2),
    ]
    found = simulate(stage_live(client, manifests_of(given), all_replicas=True))
    assert list(found.placements) == ["three/p2", "two/p1"]
    assert "limit" in found.unplaced["one/p2"]
    assert found.unplaced["three/p0"] == "queue vision is not open to namespace three"


def test_a_dumps_quota_reclaims_what_was_borrowed(outcome):
    borrowers = members(2, {"schedsvc.io/queue": "idle"}, prefix="b", nodeName="a0", priority=9)
    cluster = [*rack("a", 2), queue("idle"), queue("team", quota={GPU: 1}), *borrowers]
    lost = pod("lost", labels={"schedsvc.io/queue": "nowhere"})
    found = outcome(cluster, *members(2, {"schedsvc.io/queue": "team"}), lost)
    assert (len(found.placements), len(found.evictions)) == (1, 1)
    assert "queue nowhere does not exist" in found.unplaced["default/lost"]


def test_our_queue_has_the_whole_policy_and_its_crd_has_every_field():
    def plain(names):
        return {name.removesuffix("_ms").replace("_", "").lower() for name in names}

    (version,) = shipped("queue-crd.yaml")[0]["spec"]["versions"]
    in_crd = version["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]
    assert in_crd.keys() == set(QueueSpec.__struct_encode_fields__)
    assert plain(Queue.DESCRIPTOR.fields_by_name) - plain(in_crd) == {"name"}


def test_a_closed_volcano_queue_takes_no_pod():
    closed = thing(VOLCANO, "Queue", "v", status={"state": "Closed"})
    given = pod("p", annotations={"scheduling.volcano.sh/queue-name": "v"})
    assert candidates(closed, given)["p"].held_back == "queue v is closed"
