"""The bridge beside the real kube-controller-manager."""

import contextlib

from schedsvc_tools.control_plane import RequestError
from tests.kube.bridge.cluster import PODS, controller, eventually
from tests.kube.objects import GROUP, disruption_budget, gpu, node, pod, pod_group, priority_class

DEPLOYMENTS = "/apis/apps/v1/namespaces/default/deployments"
JOBS = "/apis/batch/v1/namespaces/default/jobs"
BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
LEASE = "/apis/coordination.k8s.io/v1/namespaces/schedsvc/leases/twins"


def await_allowed(cluster, app, count):
    def allowed():
        status = cluster.api.call("GET", f"{BUDGETS}/{app}")["status"]
        return status["currentHealthy"] and status["disruptionsAllowed"] == count

    eventually(allowed)


def await_rank(cluster, index):
    prefix = f"train-{index}-"
    return eventually(
        lambda: next((n for n in cluster.running("train") if n.startswith(prefix)), "")
    )


def preempted(cluster):
    path = "/api/v1/namespaces/default/events?fieldSelector=reason=Preempted"
    return cluster.api.call("GET", path)["items"]


def test_a_deployment_rolls_through_a_cluster_with_room_for_one_more_pod(live_cluster, bridge):
    cluster = live_cluster
    strategy = {"rollingUpdate": {"maxSurge": 2, "maxUnavailable": 0}}
    web = controller("Deployment", "web", 3, pod("", {"cpu": 2}), strategy=strategy)
    cluster.create(node("a"), node("b"), web)
    with bridge():
        old = cluster.await_running("web", 3)
        change = {"spec": {"template": {"metadata": {"annotations": {"version": "2"}}}}}
        cluster.api.call("PATCH", f"{DEPLOYMENTS}/web", change)

        def rolled():
            cluster.assert_nothing_is_overbooked()
            running = cluster.running("web")
            assert len(running) >= 3
            return len(cluster.pods()) == 3 and running.keys().isdisjoint(old)

        eventually(rolled)


def test_replicas_are_spread_unless_they_use_gpus(live_cluster, bridge):
    cluster = live_cluster
    cluster.create(*(node(name, more={"nvidia.com/gpu": "4"}) for name in "abc"))
    cluster.create(controller("Deployment", "model", 3, pod("", gpu())))
    cluster.create(controller("Deployment", "web", 3, pod("", {"cpu": "100m"})))
    with bridge():
        assert len(set(cluster.await_running("model", 3).values())) == 1
        assert len(set(cluster.await_running("web", 3).values())) == 3


def test_an_indexed_job_lives_through_failures_and_a_lost_store(
    live_cluster, bridge, server, tmp_path
):
    """Three ranks must run together. One fails for good, one succeeds, and one is retried."""
    cluster = live_cluster
    fatal = {"action": "FailIndex", "onPodConditions": [{"type": "Fatal", "status": "True"}]}
    ignored = {"action": "Ignore", "onPodConditions": [{"type": "Retry", "status": "True"}]}
    rules = {"backoffLimitPerIndex": 1, "podFailurePolicy": {"rules": [fatal, ignored]}}
    job = controller("Job", "train", 3, pod("", {"cpu": 1}, labels={GROUP: "g"}), **rules)
    cluster.create(node("a"), pod_group("g", 3), job)

    def fail(name, how):
        status = {"phase": "Failed", "conditions": [{"type": how, "status": "True"}]}
        cluster.api.call("PATCH", f"{PODS}/{name}/status", {"status": status})

    with bridge():
        first, second, third = (await_rank(cluster, index) for index in range(3))
    cluster.end_pod(first, "Succeeded")
    server.restart(store=f"sqlite:///{tmp_path}/empty.db")
    with bridge():
        fail(second, "Fatal")
        fail(third, "Retry")
        cluster.end_pod(await_rank(cluster, 2), "Succeeded")
        eventually(lambda: cluster.api.call("GET", f"{JOBS}/train")["status"]["succeeded"] == 2)
    assert not preempted(cluster)


def test_a_jobs_last_wave_starts_but_the_next_job_of_its_group_starts_whole(live_cluster, bridge):
    cluster, template = live_cluster, pod("", {"cpu": 2}, labels={GROUP: "g"})
    cluster.create(node("a"), pod_group("g", 2))
    cluster.create(controller("Job", "train", 2, template, completions=3))
    with bridge():
        for name in cluster.await_running("train", 2):
            cluster.end_pod(name, "Succeeded")
        cluster.end_pod(await_rank(cluster, 2), "Succeeded")
        cluster.create(pod("in-the-way", {"cpu": 2}, nodeName="a"))
        cluster.create(controller("Job", "again", 2, template))

        def told():
            names = (each["metadata"]["name"] for each in cluster.pods())
            return ["cpu" in cluster.reason(name) for name in names if name.startswith("again")]

        eventually(lambda: told() == [True, True])
        cluster.remove_pod("in-the-way")
        cluster.await_running("again", 2)


def test_a_job_that_states_its_own_minimum_starts_whole_and_ends_its_last_wave(
    live_cluster, bridge
):
    cluster, job = live_cluster, controller("Job", "train", 2, pod("", {"cpu": 3}), completions=3)
    job["metadata"]["annotations"] = {"kai.scheduler/batch-min-member": "2"}
    cluster.create(node("a"), job)
    eventually(lambda: len(cluster.pods()) == 2)
    with bridge():
        cluster.await_reason(cluster.pods()[0]["metadata"]["name"], "1 of 2 tasks")
        cluster.create(node("b"))
        first_wave = cluster.await_running("train", 2)
    for name in first_wave:
        cluster.end_pod(name, "Succeeded")
    with bridge():
        await_rank(cluster, 2)


def test_a_node_is_drained_under_a_budget(live_cluster, bridge):
    cluster = live_cluster
    cluster.create(node("a"), controller("Deployment", "web", 3, pod("", {"cpu": 1})))
    cluster.create(disruption_budget("web", maxUnavailable=1))
    with bridge():
        cluster.await_running("web", 3)
        cluster.create(node("b"))
        cluster.api.call("PATCH", "/api/v1/nodes/a", {"spec": {"unschedulable": True}})

        def drained():
            running = cluster.running("web")
            assert len(running) >= 2
            for name in (name for name, where in running.items() if where == "a"):
                with contextlib.suppress(RequestError):
                    eviction = {"apiVersion": "policy/v1", "kind": "Eviction"}
                    eviction["metadata"] = {"name": name}
                    cluster.api.call("POST", f"{PODS}/{name}/eviction", eviction)
            return list(running.values()) == ["b"] * 3

        eventually(drained)


def test_a_gang_and_a_bystander_stay_until_the_gangs_budget_lets_all_of_it_go(live_cluster, bridge):
    cluster = live_cluster
    ranks = controller("Deployment", "train", 2, pod("", {"cpu": 1}, labels={GROUP: "g"}))
    cluster.create(node("a"), priority_class("above", 1), pod_group("g", 2), ranks)
    cluster.create(disruption_budget("train", maxUnavailable=1), pod("bystander", {"cpu": 2}))
    with bridge():
        cluster.await_node("bystander")
        await_allowed(cluster, "train", 1)
        cluster.create(pod("big", {"cpu": 3}, priorityClassName="above"))
        cluster.await_reason("big", "default/train")
        assert not preempted(cluster)
        cluster.api.call("PATCH", f"{BUDGETS}/train", {"spec": {"maxUnavailable": "100%"}})
        cluster.await_node("big")
    assert not cluster.running("train")


def test_a_twin_with_its_own_service_takes_over_from_a_bridge_that_is_killed(
    live_cluster, spawn_bridge, start_server
):
    """Sixteen pods fit, and twenty are wanted."""
    cluster, flags = live_cluster, ("--lease=schedsvc/twins", "--lease-seconds=6")
    cluster.create(*map(node, "abcd"), controller("Deployment", "web", 6, pod("", {"cpu": 1})))
    one, other = start_server(), start_server()
    leader = spawn_bridge(one.address, *flags)
    cluster.await_running("web", 6)
    holder = cluster.api.call("GET", LEASE)["spec"]["holderIdentity"]
    spawn_bridge(other.address, *flags)
    cluster.api.call("PATCH", f"{DEPLOYMENTS}/web", {"spec": {"replicas": 12}})
    eventually(lambda: len(cluster.bound()) > 6)
    leader.kill()
    cluster.api.call("PATCH", f"{DEPLOYMENTS}/web", {"spec": {"replicas": 20}})
    cluster.await_running("web", 16)
    assert cluster.api.call("GET", LEASE)["spec"]["holderIdentity"] != holder
    with other.client() as client:
        eventually(
            lambda: {a.task.name: a.node for a in client.list_allocations()} == cluster.bound()
        )
