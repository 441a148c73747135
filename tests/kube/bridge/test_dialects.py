"""Other projects' objects on a real API server. The CRDs are stand-ins, and no operator runs."""

import contextlib
import json

import pytest
from msgspec import to_builtins

from schedsvc.v1.allocation_pb2 import ALLOCATION_STATE_RUNNING as RUNNING
from schedsvc_kube.dialects.registry import KINDS
from schedsvc_kube.dialects.upstream import UpstreamPodGroup
from schedsvc_kube.expansion import pods_of
from schedsvc_tools.control_plane import RequestError
from schedsvc_tools.local_server import LocalServer
from tests.kube import dialect_objects as theirs
from tests.kube.bridge.cluster import PODS, collection_of, crd, eventually, install, shipped
from tests.kube.conftest import manifests_of
from tests.kube.dialect_objects import GPU, VOLCANO, members, queue, rack
from tests.kube.objects import GROUP, card, hami_node, node, pod, pod_group, priority_class, thing

_UPSTREAM_STAND_IN = "upstream.example.com/v1alpha2"
_TEAM = {"schedsvc.io/queue": "team"}


@pytest.fixture(scope="module", autouse=True)
def crds(plane, kubeconfig):
    """Volcano's PodGroup is given no status subresource, as in its older releases."""
    kinds = [
        kind._replace(api_version=_UPSTREAM_STAND_IN) if kind.struct is UpstreamPodGroup else kind
        for kind in KINDS
    ]
    lacking = [kind for kind in kinds if kind.struct.__name__ not in ("PodGroup", "Queue")]
    wanted = shipped("queue-crd.yaml") + [
        crd(kind.api_version, kind.name, kind.struct.namespaced, kind.api_version != VOLCANO)
        for kind in lacking
    ]
    role, binding = shipped("rbac.yaml")[2:4]
    role["metadata"]["name"] = binding["metadata"]["name"] = binding["roleRef"]["name"] = "stand-in"
    rules = [rule for rule in role["rules"] if "scheduling.k8s.io" in rule["apiGroups"]]
    role["rules"] = [rule | {"apiGroups": ["upstream.example.com"]} for rule in rules]
    install(plane.api, *wanted, role, binding)

    def all_are_served():
        with contextlib.suppress(RequestError):
            return all(plane.api.call("GET", kind.path) for kind in kinds)

    eventually(all_are_served)


def status(cluster, item):
    path = f"{collection_of(item)}/{item['metadata']['name']}"
    return cluster.api.call("GET", path).get("status", {})


def as_kubectl_shows(plane, path):
    accept = "application/json;as=Table;v=v1;g=meta.k8s.io"
    with plane.api.connect() as connection:
        headers = {"Accept": accept, "Authorization": f"Bearer {plane.api.token}"}
        connection.request("GET", path, headers=headers)
        return json.load(connection.getresponse())["rows"][0]["cells"]


def in_namespace(item):
    if item["kind"] not in ("Queue", "Topology", "HyperNode"):
        item["metadata"]["namespace"] = "default"
    return item


def create_with_pods(cluster, owner):
    """Plays the operator."""
    made = cluster.api.call("POST", collection_of(in_namespace(owner)), owner)
    cluster.clears(collection_of(owner))
    for each in pods_of(manifests_of([owner]), all_replicas=True):
        marks = each.metadata
        reference = to_builtins(each.owner) | {"uid": made["metadata"]["uid"]}
        fields = {"labels": marks.labels, "annotations": marks.annotations}
        cluster.create(
            pod(marks.name, {GPU: 1}, metadata={"ownerReferences": [reference]}, **fields)
        )


def assert_the_gang_starts_only_when_a_rack_holds_it(cluster, client, queue_name):
    names = [each["metadata"]["name"] for each in cluster.pods()]
    for name in names:
        cluster.await_reason(name, "3 tasks")
    cluster.create(*rack("c", 1, 2))
    assert sorted(map(cluster.await_node, names)) == ["c0", "c1", "c1"]
    assert [each.terms.queue for each in client.list_allocations()] == [queue_name] * 3


@pytest.mark.parametrize(
    ("make", "waiting", "started"),
    [
        (theirs.coscheduling_gang, "Pending", "Scheduling"),
        (theirs.volcano_gang, "Inqueue", "Running"),
        (theirs.kai_gang, "Pending", "Running"),
    ],
)
def test_a_podgroup(cluster, client, bridge, make, waiting, started):
    objects = [*map(in_namespace, make())]
    group = next(each for each in objects if each["kind"] == "PodGroup")
    cluster.create(*rack("a", 1, 1), *rack("b", 2))
    with bridge():
        cluster.create(*(each for each in objects if each["kind"] != "Pod"))
        eventually(lambda: status(cluster, group).get("phase") == waiting)
        cluster.create(*(each for each in objects if each["kind"] == "Pod"))
        assert_the_gang_starts_only_when_a_rack_holds_it(cluster, client, "team")
        eventually(lambda: status(cluster, group)["phase"] == started)


def test_upstreams_podgroup(cluster, client, bridge, proxy):
    """Kubernetes 1.34 has neither the kind nor the pod's field, so the proxy stands in for both."""
    team, group, *pods = map(in_namespace, theirs.upstream_gang())
    real, group["apiVersion"] = group["apiVersion"], _UPSTREAM_STAND_IN
    field = b'"schedulingGroup":{"podGroupName":"g"},"schedulerName"'

    def as_of_a_later_release(request):
        request.path = request.path.replace(real, _UPSTREAM_STAND_IN)
        request.relay(lambda line: line.replace(b'"schedulerName"', field))
        return True

    def conditions():
        return [
            (each["type"], each["status"]) for each in status(cluster, group).get("conditions", [])
        ]

    proxy.intercept = as_of_a_later_release
    for each in pods:
        del each["spec"]["schedulingGroup"]
    cluster.create(*rack("a", 1, 1), *rack("b", 2), team, group, *pods)
    with bridge(proxy.kubeconfig):
        eventually(lambda: conditions() == [("PodGroupScheduled", "False")])
        assert_the_gang_starts_only_when_a_rack_holds_it(cluster, client, "team")
        eventually(lambda: conditions() == [("PodGroupScheduled", "True")])


def test_a_yunikorn_application_whose_pods_come_one_by_one(cluster, client, bridge):
    team, leader, *workers = theirs.yunikorn_gang()
    cluster.create(*rack("a", 1, 1), *rack("b", 2), team, leader)
    with bridge():
        cluster.await_reason("leader0", "0 of 2 are here in subgroup worker")
        cluster.create(*workers)
        assert_the_gang_starts_only_when_a_rack_holds_it(cluster, client, "root.team")


@pytest.mark.parametrize(
    "make", [theirs.jobset, theirs.leader_worker_set, theirs.ray_cluster, theirs.pytorch_job]
)
def test_an_owner(cluster, client, bridge, make):
    cluster.create(*rack("a", 1, 1), *rack("b", 2), queue("team"))
    create_with_pods(cluster, make())
    with bridge():
        assert_the_gang_starts_only_when_a_rack_holds_it(cluster, client, "team")


def test_a_gang_outlives_its_leaders_success_a_lost_rank_and_a_lower_minimum(
    cluster, client, bridge
):
    *objects, last = map(in_namespace, theirs.volcano_gang())
    cluster.create(*rack("a", 1, 2), *objects, last)
    with bridge():
        eventually(lambda: len(cluster.bound()) == 3)
    cluster.end_pod("ps0", "Succeeded")
    cluster.remove_pod("worker1")
    cluster.create(*rack("b", 1), last)
    with bridge():
        assert cluster.await_node("worker1") in ("a0", "a1")
        smaller = {"spec": {"minMember": 2, "minTaskMember": {"worker": 1}}}
        eventually(lambda: {each.state for each in client.list_allocations()} == {RUNNING})
        cluster.api.call("PATCH", f"{collection_of(objects[1])}/g", smaller)
        eventually(lambda: client.get_workload("volcano/default/g").terms.min_tasks == 2)
        assert not client.list_workloads(pending_only=True)
        for name in ("worker0", "worker1"):
            cluster.end_pod(name, "Succeeded")
        done = {"phase": "Completed", "running": 0, "succeeded": 3}
        eventually(lambda: status(cluster, objects[1]) == done)


def test_the_podgroup_of_another_schedulers_job_is_left_alone(cluster, bridge):
    groups = {}
    for scheduler in ("other", "schedsvc"):
        spec = {"schedulerName": scheduler, "tasks": [{"replicas": 1}]}
        job = in_namespace(thing("batch.volcano.sh/v1alpha1", "Job", scheduler, spec=spec))
        owner = {"apiVersion": job["apiVersion"], "kind": "Job", "name": scheduler}
        metadata = {"ownerReferences": [owner | {"uid": "1", "controller": True}]}
        groups[scheduler] = thing(VOLCANO, "PodGroup", scheduler, metadata, spec={"minMember": 1})
        cluster.create(job, groups[scheduler])
    with bridge():
        eventually(lambda: status(cluster, groups["schedsvc"]).get("phase") == "Inqueue")
    assert not status(cluster, groups["other"])


def test_a_bridge_called_volcano_admits_a_group_whose_owner_names_no_scheduler(cluster, bridge):
    """The training operator fills that name in, and makes no pods until the phase is written."""
    job = in_namespace(theirs.pytorch_job())
    for each in job["spec"]["pytorchReplicaSpecs"].values():
        del each["template"]["spec"]["schedulerName"]
    owner = {"apiVersion": job["apiVersion"], "kind": job["kind"], "name": "g"}
    metadata = {"ownerReferences": [owner | {"uid": "1", "controller": True}]}
    group = thing(VOLCANO, "PodGroup", "g", metadata, spec={"minMember": 3})
    cluster.create(job, group)
    with bridge(name="volcano"):
        eventually(lambda: status(cluster, group).get("phase") == "Inqueue")


def test_terms_that_only_the_first_member_states_hold_for_its_gang(cluster, client, bridge):
    terms = _TEAM | {GROUP: "g", "schedsvc.io/preemptible": "false"}
    cluster.create(*rack("a", 2), queue("team"), pod_group("g", 2), *members(1, terms, prefix="z"))
    with bridge():
        cluster.await_reason("z0", "1 of 2")
        cluster.create(*members(1, {GROUP: "g"}))
        eventually(lambda: len(cluster.bound()) == 2)
    found = [(each.terms.queue, each.terms.non_preemptible) for each in client.list_allocations()]
    assert found == [("team", True)] * 2


def test_a_yunikorn_gang_outlives_the_pod_that_listed_its_task_groups(cluster, client, bridge):
    *objects, last = theirs.yunikorn_gang()
    cluster.create(*rack("a", 3), *objects, last)
    with bridge():
        eventually(lambda: len(cluster.bound()) == 3)
    ended = {"type": "Ready", "status": "False", "lastTransitionTime": "2999-01-01T00:00:00Z"}
    done = {"phase": "Succeeded", "conditions": [ended]}
    cluster.api.call("PATCH", f"{PODS}/leader0/status", {"status": done})
    cluster.remove_pod("worker1")
    cluster.create(last)
    with bridge():
        cluster.await_node("worker1")
    assert not cluster.terminating()
    assert [each.task.subgroup for each in client.list_allocations()] == ["worker"] * 2


def test_a_yunikorn_gang_waits_for_the_pod_that_lists_its_task_groups(cluster, bridge):
    team, leader, *workers = theirs.yunikorn_gang()
    cluster.create(*rack("a", 3), team, *workers)
    with bridge():
        cluster.await_reason("worker1", "no pod of application g has")
        cluster.create(leader)
        eventually(lambda: len(cluster.bound()) == 3)


def test_a_running_gang_may_lower_its_minimum_below_those_of_its_tasks(cluster, bridge):
    *objects, last = theirs.volcano_gang()
    cluster.create(*rack("a", 3), *objects, last)
    with bridge():
        eventually(lambda: len(cluster.bound()) == 3)
        cluster.api.call("PATCH", f"{collection_of(objects[1])}/g", {"spec": {"minMember": 2}})
        cluster.remove_pod("worker1")
        cluster.create(last)
        cluster.await_node("worker1")


def test_a_running_gang_may_be_given_minimums_for_its_tasks(cluster, client, bridge):
    """Members that were left in no subgroup would be evicted for being under those."""
    objects = theirs.volcano_gang()
    minimums = {"minTaskMember": objects[1]["spec"].pop("minTaskMember")}
    cluster.create(*rack("a", 3), *objects)

    def subgroups():
        running = (each for each in client.list_allocations() if each.state == RUNNING)
        return sorted(each.task.subgroup for each in running)

    with bridge():
        eventually(lambda: subgroups() == [""] * 3)
        cluster.api.call("PATCH", f"{collection_of(objects[1])}/g", {"spec": minimums})
        eventually(lambda: subgroups() == ["ps", "worker", "worker"])


def test_a_running_pods_annotations_are_followed(cluster, client, bridge):
    """A pod grouper may name a pod's group only after it has been bound."""
    cluster.create(node("a"), pod("p"), thing(VOLCANO, "PodGroup", "g", spec={"minMember": 1}))
    marks = {"scheduling.k8s.io/group-name": "g", "schedsvc.io/preemptible": "false"}
    with bridge():
        eventually(lambda: [each.state for each in client.list_allocations()] == [RUNNING])
        cluster.api.call("PATCH", f"{PODS}/p", {"metadata": {"annotations": marks}})
        (found,) = eventually(
            lambda: [each for each in client.list_allocations() if each.terms.non_preemptible]
        )
    assert found.workload == "volcano/default/g"


def test_a_kind_that_cannot_be_listed_holds_up_only_its_own_pods(cluster, bridge, proxy):
    cluster.create(*rack("a", 3), queue("team"), pod("plain"))
    create_with_pods(cluster, theirs.ray_cluster())
    fault = {"message": "the conversion webhook failed"}
    proxy.intercept = lambda request: "/ray.io/" in request.path and request.answer(500, fault)
    with bridge(proxy.kubeconfig):
        cluster.await_node("plain")
        cluster.await_reason("g-head-0", "RayCluster default/g was not found")
        proxy.intercept = lambda request: False
        cluster.await_node("g-head-0")


def test_wishes_that_are_not_honoured_are_told(cluster, bridge):
    half = {"gpu-fraction": "0.5"}
    cluster.create(
        node("cpu"),
        hami_node("hami", card("A")),
        pod("bare", annotations=half),
        pod("shared", {GPU: 1}, annotations=half | {"volcano.sh/cooldown-time": "1m"}),
        pod("racked", annotations={"kueue.x-k8s.io/podset-required-topology": "rack"}),
    )
    with bridge():
        cluster.await_reason("bare", "nothing would give it the share")
        cluster.await_reason("racked", "it needs Kueue")
        cluster.await_event("shared", "NotHonoured", "volcano.sh/cooldown-time is not honoured")
        assert cluster.await_node("shared") == "hami"
    annotations = cluster.pod("shared")["metadata"]["annotations"]
    assert annotations["hami.io/vgpu-devices-allocated"] == "A,NVIDIA,8192,0:;"


def test_a_queue_from_its_creation_to_its_deletion(plane, cluster, client, bridge):
    team = queue("team", parent="org", limit={GPU: 1}, quota={GPU: "1"}, defaultFor=["default"])
    path = f"{collection_of(team)}/team"
    cluster.create(*rack("a", 4), team, queue("closed", namespaces=[]), *members(2))
    cluster.create(pod("outsider", labels={"schedsvc.io/queue": "closed"}))
    with bridge():
        cluster.await_reason("outsider", "queue closed is not open to namespace default")
        eventually(lambda: status(cluster, team).get("state") == "Invalid")
        assert status(cluster, team)["message"] == "queue org does not exist"
        cluster.create(queue("org"))
        (waiting,) = {"m0", "m1"} - eventually(cluster.bound).keys()
        cluster.await_reason(waiting, "limit")
        eventually(lambda: status(cluster, team).get("used", {}).get(GPU) == "1")
        eventually(lambda: status(cluster, team)["pendingWorkloads"] == 1)
        assert as_kubectl_shows(plane, path)[:-2] == [
            "team",
            "org",
            "Active",
            "1",
            "1",
            None,
            None,
            1,
        ]

        cluster.api.call("PATCH", path, {"spec": {"limit": {GPU: 2}}})
        cluster.await_node(waiting)
        cluster.api.call("DELETE", path)
        cluster.create(pod("late", labels=_TEAM))
        cluster.await_reason("late", "its queue team has been deleted")
    cluster.remove_pod("m0")
    cluster.remove_pod("m1")
    cluster.remove_pod("late")
    with bridge():
        eventually(lambda: "team" not in [each.queue.name for each in client.list_queues()])


def test_a_running_pod_stays_in_its_queue_though_its_label_and_the_store_are_lost(
    cluster, client, bridge
):
    def queue_of_the_pod():
        return [
            (each.terms.queue, dict(each.task.spec.labels)) for each in client.list_allocations()
        ]

    cluster.create(*rack("a", 2), queue("team", limit={GPU: 1}), *members(1, _TEAM))
    with bridge():
        cluster.await_node("m0")
        charged = cluster.pod("m0")["metadata"]["annotations"]
        cluster.api.call("PATCH", f"{PODS}/m0", {"metadata": {"labels": None, "annotations": None}})
        eventually(lambda: queue_of_the_pod() == [("team", {})])
    cluster.api.call("PATCH", f"{PODS}/m0", {"metadata": {"annotations": charged}})
    cluster.create(*members(1, _TEAM, prefix="n"))
    with LocalServer() as fresh, bridge(service=fresh):
        cluster.await_reason("n0", "limit")


def test_a_resumable_pod_that_is_evicted_leaves_nothing_waiting_in_its_name(
    cluster, client, bridge
):
    resumable = members(1, annotations={"schedsvc.io/resume-cost": "1m"})
    cluster.create(*rack("a", 1), priority_class("high", 5), *resumable)
    with bridge():
        cluster.await_node("m0")
        cluster.create(pod("urgent", {GPU: 1}, priorityClassName="high"))
        eventually(lambda: cluster.terminating() == {"m0"})
        cluster.remove_pod("m0")
        cluster.await_node("urgent")
        assert not client.list_workloads(pending_only=True)


def test_a_pod_of_a_queue_that_is_not_reclaimable_is_reported_as_such(cluster, bridge, client):
    kept = thing(VOLCANO, "Queue", "kept", spec={"reclaimable": False})
    marks = {"scheduling.volcano.sh/queue-name": "kept"}
    cluster.create(*rack("a", 1), kept)
    with bridge():
        cluster.create(pod("p", {GPU: 1}, annotations=marks))
        cluster.await_node("p")
        eventually(lambda: [e.terms.never_reclaimed for e in client.list_allocations()] == [True])
