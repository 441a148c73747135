"""The bridge when requests fail, watches break and processes die."""

import contextlib
import queue
import threading

import pytest

from schedsvc.v1.allocation_pb2 import ALLOCATION_STATE_RUNNING as RUNNING
from tests.kube.bridge.cluster import CLAIMS, PODS, eventually
from tests.kube.objects import (
    DRIVER,
    GROUP,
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
    using,
)


def is_bind(request, name=""):
    return request.path.endswith(f"{name}/binding")


def allocations(client):
    return {each.task.name: each.node for each in client.list_allocations()}


def hold_first_bind(proxy):
    """Returns an event that is set when it comes, and one that lets it through."""
    came, go_on = threading.Event(), threading.Event()

    def intercept(request):
        if is_bind(request) and not came.is_set():
            came.set()
            go_on.wait(90)

    proxy.intercept = intercept
    return came, go_on


@pytest.mark.parametrize("replaced", [False, True])
def test_a_pod_deleted_while_being_placed_keeps_nothing(cluster, bridge, proxy, client, replaced):
    cluster.create(hami_node("a", card("GPU-0")), resource_slice("a", "x"), device_class())
    cluster.create(claim("one"), pod("p", gpu(), resourceClaims=using("one")))
    came, go_on = hold_first_bind(proxy)
    with bridge(proxy.kubeconfig):
        assert came.wait(90)
        assert cluster.lock("a")
        assert cluster.claim("one")["status"]["allocation"]
        cluster.remove_pod("p")
        if replaced:
            cluster.create(pod("p", nodeSelector={"is": "nowhere"}))
        go_on.set()
        eventually(lambda: not allocations(client))
        assert not cluster.lock("a")
        assert cluster.claim("one")["status"] == {}
        assert cluster.bound() == {}
        cluster.create(claim("two"), pod("next", gpu(), resourceClaims=using("two")))
        assert cluster.await_node("next") == "a"


def test_a_device_is_not_given_twice_while_the_watch_of_claims_lags(cluster, bridge, proxy):
    cluster.create(node("a"), resource_slice("a", "x"), device_class(), claim("one"), claim("two"))
    cluster.create(pod("p", resourceClaims=using("one")))
    caught_up, looked = threading.Event(), threading.Event()

    def intercept(request):
        if "resourceclaims" in request.path and "watch=1" in request.path:
            caught_up.wait(90)
        elif request.command == "GET" and request.path.endswith("resourceclaims/one"):
            looked.set()

    proxy.intercept = intercept
    with bridge(proxy.kubeconfig), contextlib.ExitStack() as stack:
        stack.callback(caught_up.set)
        cluster.await_node("p")
        looked.clear()
        cluster.remove_pod("p")
        cluster.create(pod("q", resourceClaims=using("two")))
        eventually(lambda: looked.is_set() or cluster.bound())
        assert cluster.claim("two")["status"] == {}
        cluster.api.call("PATCH", f"{CLAIMS}/one/status", {"status": None})
        assert cluster.await_node("q") == "a"


def grow(cluster, name, cpu):
    resources = {"requests": {"cpu": cpu}, "limits": {"cpu": cpu}}
    containers = [container(resources=resources)]
    cluster.api.call("PATCH", f"{PODS}/{name}/resize", {"spec": {"containers": containers}})


def test_a_pod_that_grows_during_its_bind_is_placed_anew(cluster, bridge, proxy):
    cluster.create(node("a"), pod("p", {"cpu": 1}))
    came, go_on = hold_first_bind(proxy)
    with bridge(proxy.kubeconfig):
        assert came.wait(90)
        grow(cluster, "p", "5")
        go_on.set()
        cluster.await_reason("p", "insufficient cpu")


def test_a_pod_that_grew_while_it_waited_for_its_victim_is_placed_anew(cluster, bridge):
    cluster.create(priority_class("growing", 9))
    cluster.create(node("a"), pod("victim", {"cpu": 4}, nodeName="a"))
    with bridge():
        cluster.create(pod("p", {"cpu": 1}, priorityClassName="growing"))
        cluster.await_reason("p", "waits for pods to leave a")
        grow(cluster, "p", "5")
        cluster.remove_pod("victim")
        cluster.await_reason("p", "insufficient cpu")


def test_a_refused_eviction_is_heard_though_its_pod_changed_meanwhile(cluster, bridge, proxy):
    cluster.create(priority_class("insistent", 9))
    cluster.create(node("a"), pod("victim", {"cpu": 4}, nodeName="a"))
    came, go_on = threading.Event(), threading.Event()

    def intercept(request):
        if not request.path.endswith("/eviction"):
            return False
        came.set()
        go_on.wait(90)
        return request.answer(429, {"message": "it would violate the disruption budget"})

    proxy.intercept = intercept
    with bridge(proxy.kubeconfig):
        cluster.create(pod("urgent", {"cpu": 4}, priorityClassName="insistent"))
        assert came.wait(90)
        cluster.await_reason("urgent", "waits for pods to leave a")
        started = {"name": "main", "resources": {"requests": {"cpu": "4"}}}
        status = {"status": {"containerStatuses": [started]}}
        cluster.api.call("PATCH", f"{PODS}/victim/status", status)
        # Once the bridge has seen this pod, it has seen the change before it.
        cluster.create(pod("later", nodeSelector={"is": "nowhere"}))
        cluster.await_reason("later", "node selector")
        go_on.set()
        cluster.await_reason("urgent", "insufficient cpu")


def test_a_refused_bind_declines_the_placement(cluster, bridge, proxy):
    cluster.create(node("a"), node("b"), pod("p"))
    refused = []

    def intercept(request):
        if is_bind(request) and request.body in (refused or [request.body]):
            refused.append(request.body)
            return request.answer(403, {"message": "denied by policy"})
        return False

    proxy.intercept = intercept
    with bridge(proxy.kubeconfig):
        assert f'"name":"{cluster.await_node("p")}"'.encode() not in refused[0]
        cluster.await_event("p", "FailedScheduling", "denied by policy")


def test_a_bind_whose_reply_is_lost_frees_nothing(cluster, bridge, proxy, client):
    cluster.create(node("a"), pod("p", {"cpu": 4}))
    lost, reachable = threading.Event(), threading.Event()

    def intercept(request):
        if is_bind(request, "p") and not lost.is_set():
            with request.forwarded():
                lost.set()
            return True
        return "/pods/p" in request.path and not reachable.is_set()

    proxy.intercept = intercept
    with bridge(proxy.kubeconfig):
        assert lost.wait(90)
        cluster.create(pod("rival", {"cpu": 4}))
        cluster.await_reason("rival", "insufficient cpu")
        reachable.set()
        eventually(lambda: [each for each in client.list_allocations() if each.state == RUNNING])
    assert cluster.bound() == allocations(client) == {"p": "a"}


def test_a_bind_that_was_given_up_cannot_land_later(cluster, bridge, proxy, client):
    cluster.create(node("a"), pod("p", {"cpu": 4}))
    delayed = queue.Queue()

    def intercept(request):
        if is_bind(request, "p"):
            delayed.put(request)
            return request.answer(504, {"message": "timed out"})
        return False

    proxy.intercept = intercept
    with bridge(proxy.kubeconfig):
        eventually(lambda: not delayed.empty())
        cluster.create(pod("rival", {"cpu": 4}))
        assert cluster.await_node("rival") == "a"
        while not delayed.empty():
            with delayed.get().forwarded() as reply:
                assert reply.status == 409
    assert cluster.bound() == {"rival": "a"}


@pytest.mark.parametrize("expired", [False, True])
def test_what_happened_while_a_watch_was_down_is_caught_up(cluster, bridge, proxy, expired):
    cluster.create(node("a"), pod("old", {"cpu": 4}, nodeName="a"), pod("p", {"cpu": 4}))
    gone = {"type": "ERROR", "object": {"code": 410, "message": "too old resource version"}}
    expiries = [gone] * expired

    def intercept(request):
        if "/pods?" in request.path and "watch=1" in request.path and expiries:
            return request.answer(200, expiries.pop())
        return False

    with bridge(proxy.kubeconfig):
        cluster.await_reason("p", "insufficient cpu")
        proxy.intercept = intercept
        proxy.watches_cut += 1
        cluster.remove_pod("old")
        assert cluster.await_node("p") == "a"
    assert not expiries


def test_optional_apis_are_picked_up_when_they_appear(cluster, bridge, proxy, monkeypatch):
    monkeypatch.setattr("schedsvc_kube.bridge.informer.ABSENT_KIND_SECONDS", 1)
    cluster.create(node("a"), pod("plain"), pod_group("g", 1), pod("member", labels={GROUP: "g"}))
    proxy.intercept = lambda request: (
        request.path.startswith(("/apis/scheduling", "/apis/resource")) and request.answer(404, {})
    )
    with bridge(proxy.kubeconfig):
        cluster.await_node("plain")
        cluster.await_reason("member", "PodGroup default/g was not found")
        proxy.intercept = lambda request: False
        cluster.await_node("member")


def test_a_place_chosen_while_the_bridge_was_away_is_checked_again(cluster, bridge, client):
    cluster.create(node("a", unschedulable=True), pod("p", {"cpu": 4}), pod("gone", {"cpu": 9}))
    with bridge():
        cluster.await_reason("p", "cordoned")
        cluster.await_reason("gone", "0/1")
    client.caller.manager = "kubernetes"
    client.cordon_nodes("a", undo=True)
    eventually(lambda: allocations(client) == {"p": "a"})
    cluster.api.call("PATCH", "/api/v1/nodes/a", {"spec": {"unschedulable": False}})
    cluster.create(pod("squatter", {"cpu": 4}, nodeName="a"))
    cluster.remove_pod("gone")
    with bridge():
        cluster.await_reason("p", "insufficient cpu")
        eventually(lambda: [each.name for each in client.list_workloads()] == ["default/p"])
    assert allocations(client) == {"squatter": "a"}


def test_a_service_that_lost_its_store_is_synced_again(cluster, bridge, server, tmp_path):
    cluster.create(node("a"), pod("first", {"cpu": 3}))
    with bridge():
        cluster.await_node("first")
        server.restart(store=f"sqlite:///{tmp_path}/empty.db")
        cluster.create(pod("big", {"cpu": 3}), pod("small", {"cpu": 1}))
        cluster.await_node("small")
        cluster.await_reason("big", "insufficient cpu")


@pytest.mark.parametrize("at_once", [False, True])
def test_pods_still_count_on_a_node_that_came_back(cluster, bridge, client, at_once):
    cluster.create(node("a"), pod("first", {"cpu": 3}, nodeName="a"), pod("big", {"cpu": 3}))
    with bridge():
        cluster.await_reason("big", "insufficient cpu")
        cluster.api.call("DELETE", "/api/v1/nodes/a")
        eventually(lambda: at_once or not client.list_nodes())
        cluster.create(node("a", "5"), pod("small", {"cpu": 2}))
        cluster.await_node("small")
        cluster.await_reason("big", "insufficient cpu")


def test_one_bad_object_stops_nothing_else(cluster, bridge):
    damaged = node("damaged", annotations={"hami.io/node-nvidia-register": "[]x"})
    absurd = node("absurd", more={"memory": "7Ei"})
    bad_record = {"hami.io/vgpu-devices-allocated": "nonsense;"}
    cluster.create(
        absurd, damaged, pod("r", {"cpu": 3}, nodeName="damaged", annotations=bad_record)
    )
    cluster.create(pod_group("odd", "many"))
    cluster.create(pod("greedy", {"memory": "7Ei"}), pod("big", {"cpu": 2}), pod("p", {"cpu": 1}))
    with bridge():
        assert cluster.await_node("p") == "damaged"
        cluster.await_reason("big", "insufficient cpu")
        cluster.await_reason("greedy", "refuses")
    cluster.api.call("DELETE", "/api/v1/nodes/damaged")
    cluster.remove_pod("p")
    cluster.remove_pod("r")


def test_devices_that_cannot_be_read_cost_a_node_nothing_else(cluster, bridge, proxy, client):
    """No API server of today would store them, so the proxy adds them to its list."""
    cluster.create(node("a"), device_class(), claim("c"), pod("p", resourceClaims=using("c")))
    unreadable = {"name": "d", "attributes": {"colour": {"rgb": [1, 2, 3]}}}
    refused = {"name": "d", "attributes": {"v": {"version": "not one"}}}
    listed = {"name": "x", "attributes": {"roots": {"strings": ["a", "b"]}}}
    slices = [
        resource_slice("a", unreadable, pool="later"),
        resource_slice("a", refused, pool="other", driver="other.example.com"),
        resource_slice("a", listed),
    ]
    page = {"metadata": {"resourceVersion": "1"}, "items": slices}
    proxy.intercept = lambda request: (
        "resourceslices?" in request.path
        and (request.answer(500, {}) if "watch" in request.path else request.answer(200, page))
    )
    with bridge(proxy.kubeconfig):
        assert cluster.await_node("p") == "a"
        cluster.api.call("PATCH", "/api/v1/nodes/a", {"metadata": {"labels": {"is": "new"}}})
        eventually(lambda: "is" in client.get_node("a").node.labels)
    assert allocations(client) == {"p": "a"}


def test_claims_of_the_oldest_api_version_are_allocated(cluster, bridge, proxy):
    fast = {"name": "fast", "attributes": {"speed": {"int": 9}}}
    only_fast = selectors(f'device.attributes["{DRIVER}"].speed > 5')
    cluster.create(node("a"), device_class(), resource_slice("a", "slow", fast))
    cluster.create(claim("c", selectors=only_fast), pod("p", resourceClaims=using("c")))
    proxy.intercept = lambda request: (
        request.path.startswith("/apis/resource.k8s.io/v1/") and request.answer(404, {})
    )
    with bridge(proxy.kubeconfig):
        cluster.await_node("p")
    (result,) = cluster.claim("c")["status"]["allocation"]["devices"]["results"]
    assert result["device"] == "fast"


@pytest.mark.parametrize("victim", ["bridge", "service"])
def test_kill_9_midway_overbooks_nothing(cluster, proxy, spawn_server, spawn_bridge, victim):
    """Exactly 40 CPU pods, 8 shares and 4 claims fit, and more of each are waiting."""
    for name in "abcd":
        cluster.create(hami_node(name, card(f"GPU-{name}", 8000)), resource_slice(name, "x"))
    cluster.create(device_class(), *(claim(f"c{n}") for n in range(6)))
    cluster.create(*(pod(f"cpu-{n}", {"cpu": "6400m"}) for n in range(50)))
    cluster.create(*(pod(f"share-{n}", gpu(mem=4000)) for n in range(12)))
    cluster.create(*(pod(f"claim-{n}", resourceClaims=using(f"c{n}")) for n in range(6)))
    early_binds, killed = threading.Semaphore(15), threading.Event()
    proxy.intercept = lambda request: (
        is_bind(request) and not early_binds.acquire(blocking=False) and not killed.wait(90)
    )
    service = spawn_server()
    process = spawn_bridge(service.address, config=proxy.kubeconfig)
    eventually(lambda: len(cluster.bound()) == 15)
    if victim == "bridge":
        process.kill()
        spawn_bridge(service.address, config=proxy.kubeconfig)
        # The dead process's binds land while the new one is at work.
        threading.Timer(2, killed.set).start()
    else:
        service.kill()
        killed.set()
        service.start()

    def all_bound():
        cluster.serve_device_plugins()
        cluster.assert_nothing_is_overbooked()
        return len(cluster.bound()) >= 52

    eventually(all_bound, 180)
    with service.client() as client:
        eventually(lambda: allocations(client) == cluster.bound())
        audit = client.audit()
    assert (audit.allocation_count, list(audit.drift), list(audit.flags)) == (52, [], [])


def test_pods_still_count_on_a_node_that_was_replaced_unseen(cluster, bridge):
    cluster.create(node("a"), pod("first", {"cpu": 3}, nodeName="a"), pod("big", {"cpu": 3}))
    with bridge():
        cluster.await_reason("big", "insufficient cpu")
    cluster.api.call("DELETE", "/api/v1/nodes/a")
    cluster.create(node("a", "5"), pod("small", {"cpu": 2}))
    with bridge():
        cluster.await_node("small")
    assert "big" not in cluster.bound()
