"""The bridge beside the real kube-controller-manager."""

from tests.kube.bridge.cluster import controller, eventually
from tests.kube.objects import node, pod

DEPLOYMENTS = "/apis/apps/v1/namespaces/default/deployments"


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
