"""Other schedulers' pods, critical pods, and evictions that must not happen by halves."""

from schedsvc.v1.allocation_pb2 import ALLOCATION_STATE_RUNNING as RUNNING
from schedsvc.v1.allocation_pb2 import ALLOCATION_STATE_STOPPING as STOPPING
from schedsvc.v1.queue_pb2 import Queue
from schedsvc_client import queue
from tests.kube.bridge.cluster import PODS, eventually
from tests.kube.objects import GROUP, disruption_budget, node, pod, pod_group, priority_class

THEIRS = {"schedulerName": "default-scheduler"}


def nominate(cluster, name, node_name):
    status = {"status": {"nominatedNodeName": node_name}}
    cluster.api.call("PATCH", f"{PODS}/{name}/status", status)


def refused(client, text):
    return {each.task.name for each in client.list_allocations() if text in each.message}


def states(client):
    return {each.task.name: each.state for each in client.list_allocations()}


def owned_by(api_version, kind):
    owner = {"apiVersion": api_version, "kind": kind, "name": "a", "uid": "1", "controller": True}
    return {"ownerReferences": [owner]}


def test_another_schedulers_pod_yields_to_a_higher_priority_but_to_no_quota(
    cluster, bridge, client
):
    client.put_queues(queue("team", quota={"cpu": 4}))
    in_team = {"labels": {"schedsvc.io/queue": "team"}}
    cluster.create(node("a"), priority_class("above", 1))
    cluster.create(pod("theirs", {"cpu": 4}, nodeName="a", **THEIRS))
    with bridge():
        cluster.create(pod("entitled", {"cpu": 4}, **in_team))
        cluster.await_reason("entitled", "preemption")
        assert not cluster.terminating()
        cluster.create(pod("higher", {"cpu": 4}, priorityClassName="above", **in_team))
        eventually(lambda: cluster.terminating() == {"theirs"})


def test_another_schedulers_pod_is_stopped_neither_for_its_gang_nor_by_a_queues_clock(
    cluster, bridge, client
):
    client.put_queues(Queue(name="default", max_runtime_ms=1000))
    job = {"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": "1", "controller": True}
    rank = {"labels": {GROUP: "g"}, "metadata": {"ownerReferences": [job]}}
    cluster.create(node("a"), pod_group("g", 2), pod("theirs", nodeName="a", **rank, **THEIRS))
    with bridge():
        cluster.create(pod("ours"))
        eventually(lambda: "ours" in cluster.terminating())
    (theirs,) = (each for each in client.list_allocations() if each.task.name == "theirs")
    assert not theirs.evicted
    assert not theirs.terms.HasField("gang_grace_ms")
    assert cluster.terminating() == {"ours"}


def test_a_nodes_own_pods_and_critical_ones_outlast_time_limits_and_drains(
    cluster, bridge, client, server
):
    client.put_queues(Queue(name="default", max_runtime_ms=1000))
    cluster.create(node("a"), pod("agent", metadata=owned_by("apps/v1", "DaemonSet")))
    cluster.create(pod("static", nodeName="a", metadata=owned_by("v1", "Node"), **THEIRS))
    cluster.create(pod("dns", priorityClassName="system-cluster-critical"))
    with bridge(), server.client(manager="kubernetes") as owner:
        cluster.await_node("agent")
        cluster.create(pod("timed"))
        eventually(lambda: "timed" in cluster.terminating())
        assert [name for name, state in states(client).items() if state == STOPPING] == ["timed"]
        client.put_queues(Queue(name="default"))
        cluster.create(pod("work", labels={"schedsvc.io/preemptible": "false"}))
        cluster.await_node("work")
        owner.drain_nodes(["a"], deadline_ms=1)
        cluster.await_event("work", "Preempted", "deadline")
    assert cluster.terminating() == {"timed", "work"}


def test_a_stop_that_the_bridge_missed_is_made_only_if_its_cause_remains(
    cluster, bridge, client, server
):
    names, labels = ["undone", "drained"], {"schedsvc.io/preemptible": "false"}
    cluster.create(*map(node, names), *(pod(n, labels=labels, nodeName=n) for n in names))
    with bridge():
        eventually(lambda: states(client) == dict.fromkeys(names, RUNNING))
    with server.client(manager="kubernetes") as owner:
        owner.drain_nodes(names, deadline_ms=1)
        eventually(lambda: states(client) == dict.fromkeys(names, STOPPING))
        owner.drain_nodes(["undone"], undo=True)
    with bridge():
        cluster.await_event("drained", "Preempted", "deadline")
    assert cluster.terminating() == {"drained"}
    assert states(client) == {"undone": RUNNING, "drained": STOPPING}


def test_a_critical_pod_gets_in_where_a_team_is_within_its_quota(cluster, bridge, client):
    client.put_queues(queue("team", quota={"cpu": 4}))
    cluster.create(node("a"), pod("work", {"cpu": 4}, labels={"schedsvc.io/queue": "team"}))
    with bridge():
        cluster.await_node("work")
        cluster.create(pod("agent", {"cpu": 1}, priorityClassName="system-node-critical"))
        eventually(lambda: cluster.terminating() == {"work"})
        cluster.remove_pod("work")
        cluster.await_node("agent")


def test_room_is_kept_for_a_nominated_pod_until_it_goes_elsewhere(cluster, bridge, client):
    cluster.create(node("a"), pod("nominee", {"cpu": 4}, **THEIRS), pod("p", {"cpu": 1}))
    nominate(cluster, "nominee", "a")
    with bridge():
        cluster.await_reason("p", "insufficient cpu")
    with bridge():
        nominate(cluster, "nominee", None)
        cluster.await_node("p")
        cluster.create(node("b"))
        nominate(cluster, "nominee", "b")
        cluster.create(pod("q", {"cpu": 4}))
        cluster.await_reason("q", "2 insufficient cpu")
        binding = {"metadata": {"name": "nominee"}, "target": {"name": "b"}}
        cluster.api.call("POST", f"{PODS}/nominee/binding", binding)
        on_b = {"priorityClassName": "above", "nodeSelector": {"kubernetes.io/hostname": "b"}}
        cluster.create(priority_class("above", 1), pod("r", {"cpu": 4}, **on_b))
        eventually(lambda: cluster.terminating() == {"nominee"})


def test_a_higher_priority_takes_a_nominated_pods_room_and_evicts_nothing(cluster, bridge):
    cluster.create(node("a"), priority_class("above", 1), pod("nominee", {"cpu": 4}, **THEIRS))
    nominate(cluster, "nominee", "a")
    cluster.create(pod("p", {"cpu": 4}, priorityClassName="above"))
    with bridge():
        cluster.await_node("p")
    assert "deletionTimestamp" not in cluster.pod("nominee")["metadata"]


def test_if_one_victim_may_not_go_then_none_does(cluster, bridge, proxy, client):
    ranks = [pod(f"rank-{n}", {"cpu": 1}, nodeName="a", labels={GROUP: "g"}) for n in range(2)]
    cluster.create(node("a"), priority_class("above", 1), pod_group("g", 2), *ranks)
    cluster.create(pod("bystander", {"cpu": 2}, nodeName="a"))
    proxy.intercept = lambda request: (
        "/rank-1/eviction" in request.path and request.answer(403, {"message": "a webhook says no"})
    )
    with bridge(proxy.kubeconfig):
        cluster.create(pod("big", {"cpu": 4}, priorityClassName="above"))
        eventually(lambda: refused(client, "webhook") == {"rank-0", "rank-1", "bystander"})
    assert not cluster.terminating()


def test_a_budget_that_would_let_only_some_victims_go_spares_all(cluster, bridge, client):
    """By its spec both may go, but its controller has not yet said so."""
    selector = {"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["other"]}]}
    cluster.create(node("a"), priority_class("above", 1))
    cluster.create(disruption_budget("b", minAvailable=0, selector=selector))
    status = {"status": {"observedGeneration": 1, "disruptionsAllowed": 1}}
    budgets = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
    cluster.api.call("PATCH", f"{budgets}/b/status", status)
    for name in "pq":
        cluster.create(pod(name, {"cpu": 2}, nodeName="a"))
        ready = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        cluster.api.call("PATCH", f"{PODS}/{name}/status", {"status": ready})
    with bridge():
        cluster.create(pod("big", {"cpu": 4}, priorityClassName="above"))
        eventually(lambda: refused(client, "allows 1 of 2 evictions") == {"p", "q"})
    assert not cluster.terminating()


def test_nobody_is_evicted_for_a_pod_that_went_while_the_bridge_was_away(
    cluster, bridge, proxy, client
):
    cluster.create(node("a"), priority_class("above", 1), pod("victim", {"cpu": 4}, nodeName="a"))
    cluster.create(pod("urgent", {"cpu": 4}, priorityClassName="above"))
    proxy.intercept = lambda request: "/eviction" in request.path
    with bridge(proxy.kubeconfig):
        eventually(lambda: [each for each in client.list_allocations() if each.evicted])
    cluster.remove_pod("urgent")
    with bridge():
        eventually(lambda: [each.evicted for each in client.list_allocations()] == [False])
    assert not cluster.terminating()


def test_a_pod_waits_for_its_victim_only_until_another_node_has_room(cluster, bridge, client):
    slow = pod("slow", {"cpu": 4}, nodeName="a", terminationGracePeriodSeconds=3600)
    cluster.create(node("a"), priority_class("above", 1), slow)
    with bridge():
        cluster.create(pod("urgent", {"cpu": 4}, priorityClassName="above"))
        cluster.await_reason("urgent", "waits for pods to leave a")
        (victim,) = (each for each in client.list_allocations() if each.evicted)
        assert victim.terms.exit_deadline_ms == 3_630_000
        cluster.create(node("b"))
        assert cluster.await_node("urgent") == "b"
