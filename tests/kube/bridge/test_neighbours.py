"""Other schedulers' pods, critical pods, and evictions that must not happen by halves."""

from tests.kube.bridge.cluster import PODS, eventually
from tests.kube.objects import GROUP, disruption_budget, node, pod, pod_group, priority_class

THEIRS = {"schedulerName": "default-scheduler"}


def nominate(cluster, name, node_name):
    status = {"status": {"nominatedNodeName": node_name}}
    cluster.api.call("PATCH", f"{PODS}/{name}/status", status)


def refused(client, text):
    return {each.task.name for each in client.list_allocations() if text in each.message}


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
