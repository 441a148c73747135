"""The bridge's side of HAMi's protocol, and the plain device plugin's count."""

from tests.kube.bridge.cluster import PODS, eventually
from tests.kube.objects import card, gpu, hami_node, node, pod

LABEL = "hami.io/vgpu-node"


def test_a_pod_is_labelled_with_its_node_if_the_name_can_be_a_label(cluster, bridge):
    long = hami_node("n" * 60 + ".example", card("GPU-1"))
    long["metadata"]["labels"] = {}
    cluster.create(hami_node("a", card("GPU-0")), long, pod("p", gpu()), pod("q", gpu()))
    with bridge():
        labels = {
            cluster.await_node(name): cluster.pod(name)["metadata"].get("labels") for name in "pq"
        }
    assert labels == {"a": {LABEL: "a"}, long["metadata"]["name"]: None}


def test_a_pod_that_is_not_bound_after_all_loses_the_label(cluster, bridge, proxy):
    cluster.create(hami_node("a", card("GPU-0")), pod("p", gpu()))
    proxy.intercept = lambda request: request.path.endswith("/binding") and request.answer(403, {})
    with bridge(proxy.kubeconfig):
        cluster.await_event("p", "FailedScheduling", "binding to a failed")
        eventually(lambda: not cluster.pod("p")["metadata"].get("labels"))


def test_memory_without_a_count_is_not_bound_and_locks_no_node(cluster, bridge):
    cluster.create(hami_node("a", card("GPU-0")), pod("p", {"nvidia.com/gpumem": "1000"}))
    with bridge():
        cluster.await_reason("p", "so it must ask for nvidia.com/gpu too")
    assert not cluster.lock("a")


def test_a_lock_whose_holder_already_runs_is_taken_over(cluster, bridge):
    cluster.create(hami_node("a", card("GPU-0")), pod("first", gpu(mem=1)))
    with bridge():
        cluster.await_node("first")
        cluster.create(pod("second", gpu(mem=1)))
        cluster.api.call("PATCH", f"{PODS}/first/status", {"status": {"phase": "Running"}})
        cluster.await_node("second")


def test_a_falling_count_of_plain_gpus_closes_only_the_missing_ones(cluster, bridge):
    cluster.create(node("a", more={"nvidia.com/gpu": "4"}))
    with bridge():
        for name in "pqrs":
            cluster.create(pod(name, gpu()))
            cluster.await_node(name)
        fewer = {"status": {"allocatable": {"nvidia.com/gpu": "2"}}}
        cluster.api.call("PATCH", "/api/v1/nodes/a/status", fewer)
        cluster.remove_pod("p")
        cluster.remove_pod("q")
        cluster.create(pod("new", gpu()))
        cluster.await_reason("new", "insufficient nvidia.com/gpu")
        cluster.remove_pod("r")
        cluster.await_node("new")
