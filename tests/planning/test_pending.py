"""The pending queue, through a real server."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from schedsvc.v1.cluster_service_pb2 import KIND_QUEUE, KIND_WORKLOAD
from schedsvc.v1.common_pb2 import NamespacedName, Selector
from schedsvc.v1.device_pb2 import Claim, DeviceRequest
from schedsvc.v1.task_pb2 import AffinityTerm
from schedsvc_client import (
    GPU,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    assignment,
    node,
    queue,
    report,
    stop,
    task,
    workload,
)
from tests.planning.support import gang, lone, several
from tests.support.loop import wait_until


def test_work_starts_by_priority_then_in_the_order_given(site, client):
    site.enqueue([lone("z", cpu=1), lone("b", cpu=1), lone("urgent", priority=1, cpu=1)])
    assert site.reason("b") == "0/0 nodes fit: no node is registered"
    client.register_nodes(node("n", cpu=1))
    site.settle()
    for name in ("urgent", "z", "b"):
        assert site.names() == [name]
        site.report("exited", name)
    assert client.list_workloads() == []


def test_freed_room_goes_to_the_oldest_that_fits_whatever_its_shape(site, client):
    client.register_nodes(node("n", cpu=4))
    site.run([lone("a", cpu=2), lone("b", cpu=2)])
    site.enqueue([lone("large", cpu=3), lone("medium", cpu=2), lone("small", cpu=1)])
    site.report("exited", "a")
    assert site.names() == ["b", "medium"]


def test_a_task_waits_for_the_exit_of_a_stopping_one_across_a_restart(site, client):
    client.register_nodes(node("n", gpus=1))
    (first,) = site.run(lone("first", gpus=1))
    client.submit_plan(stop(first))
    site.enqueue(lone("before", gpus=1))
    site.server.restart()
    site.enqueue(lone("after", gpus=1))
    assert site.names() == ["first"]
    assert site.reason("before") == site.reason("after") == f"0/1 nodes fit: 1 insufficient {GPU}"
    site.finish_stopping()
    assert site.names("assigned") == ["before"]
    assert not client.get_workload("before").HasField("reason")


def test_an_overcommitted_node_keeps_gpu_work_waiting_and_takes_other_work(site, client):
    running = assignment(task("old", gpus=4), "n", devices=[f"gpu-{i}" for i in range(4)])
    client.sync(nodes=[node("n", cpu=8, gpus=3)], allocations=[report("old", "running", running)])
    site.enqueue([lone("gpu", gpus=1), lone("cpu", cpu=1)])
    assert site.names() == ["cpu", "old"]
    site.report("exited", "old")
    assert site.names() == ["cpu", "gpu"]


def test_a_cancel_that_races_the_placement_leaves_nothing_charged(site, client):
    client.register_nodes(node("n", gpus=1))
    site.enqueue(lone("placed", gpus=1))
    site.enqueue(lone("pending", gpus=1))
    assert not client.cancel(["pending"]).stopping_allocation_ids
    assert len(client.cancel(["placed"]).stopping_allocation_ids) == 1
    site.finish_stopping()

    def race(index):
        client.enqueue(lone(f"w{index}", gpus=1))
        client.cancel([f"w{index}"], never_launched=True)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(race, range(20)))
    site.settle()
    assert (site.names(), client.list_workloads(), client.list_queues()) == ([], [], [])


def test_a_silent_node_that_reports_again_wakes_waiting_work(site, client):
    client.register_nodes(node("n", cpu=1, heartbeat_timeout_ms=1000))
    site.advance(1)
    assert client.simulate(task("probe")).unplaced
    site.enqueue(lone("w", cpu=1))
    assert site.reason("w") == "0/1 nodes fit: 1 unreachable"
    client.heartbeat(["n"])
    assert wait_until(site.names) == ["w"]


def test_an_unhealthy_gpu_is_named_and_its_recovery_wakes_waiting_work(site, client):
    machine = node("n", gpus=2)
    machine.device_lists[0].devices[1].unhealthy = True
    client.register_nodes(machine)
    site.enqueue(several("w", 2, gpus=1))
    assert site.reason("w1") == f"0/1 nodes fit: 1 unhealthy {GPU}"
    client.register_nodes(node("n", gpus=2))
    site.settle()
    assert site.names() == ["w0", "w1"]


def test_a_claim_a_neighbour_and_a_freed_name_each_wake_their_waiter(site, client):
    client.register_nodes(node("n", cpu=8, gpus=1, labels={"zone": "a"}))
    other = site.server.client(manager="other")
    (namesake,) = other.schedule(task("named", cpu=1)).placements
    near = AffinityTerm(topology_key="zone", selector=Selector(labels={"app": "db"}))
    site.enqueue([lone("claims", claims=["c"]), lone("near", affinity=[near]), lone("named")])
    assert len(client.list_workloads(pending_only=True)) == 3
    client.put_claims(Claim(name="c", requests=[DeviceRequest(name="r", driver=GPU, count=1)]))
    site.settle()
    assert "claims" in site.names()
    client.schedule(task("db", labels={"app": "db"}))
    site.settle()
    assert "near" in site.names()
    other.report_allocations(report(namesake, "exited"))
    site.settle()
    assert client.list_workloads(pending_only=True) == []


def test_a_task_that_is_always_declined_backs_off_and_the_next_one_runs(site, client):
    client.register_nodes(node("n", cpu=1))
    site.enqueue([lone("first", cpu=1), lone("next", cpu=1)])
    site.report("declined", "first")
    assert site.names() == ["next"]
    assert site.reason("first") == "backing off after a declined placement"
    site.report("exited", "next")
    for seconds in (1, 2, 4):
        site.enqueue(lone("first", cpu=1))
        site.advance(seconds - 0.1)
        assert site.names() == []
        site.advance(0.1)
        site.report("declined", "first")


def test_a_declined_node_is_avoided_while_another_fits(site, client):
    client.register_nodes([node("a", cpu=1), node("b", cpu=1)])
    site.enqueue(lone("w", cpu=1))
    site.report("declined", "w")
    site.advance(1)
    assert site.nodes() == {"w": "b"}


def test_enqueue_adds_and_replaces_pending_tasks_and_leaves_placed_ones(site, client):
    client.register_nodes(node("n", cpu=3))
    site.enqueue(workload("w", [task("a", cpu=1), task("b", cpu=9)], min_tasks=1))
    (before,) = site.allocations()
    site.enqueue(workload("w", [task("a", cpu=2), task("b", cpu=1), task("c", cpu=9)], min_tasks=1))
    assert site.allocations()[0] == before
    status = client.get_workload("w")
    assert (status.placed_count, [each.name for each in status.pending_tasks]) == (2, ["c"])
    client.cancel(tasks=[NamespacedName(name="a"), NamespacedName(name="c")])
    assert site.names("stopping") == ["a"]
    assert not client.get_workload("w").pending_tasks


def test_reprioritising_changes_the_order_and_who_may_be_evicted(site, client):
    client.register_nodes(node("n", cpu=1))
    site.enqueue(several("w", 3, cpu=1))
    client.reprioritize(["w0", "w2"], 5)
    site.settle()
    assert site.names("assigned") == ["w0"]
    client.reprioritize(["w0"], 1)
    site.settle()
    assert (site.names("stopping"), site.names("waiting")) == (["w0"], ["w2"])
    with pytest.raises(NotFoundError):
        client.reprioritize(["unknown"], 1)


def test_a_backlog_that_cannot_run_leaves_the_service_idle(site, client):
    client.register_nodes(node("n", cpu=1))
    site.enqueue(several("w", 1200, cpu=1))
    waiting = client.list_workloads(pending_only=True)
    assert {each.reason.message for each in waiting} == {"0/1 nodes fit: 1 insufficient cpu"}
    assert len(waiting) == 1199
    revision = client.get_status().revision
    site.advance(3000)
    assert client.get_status().revision == revision
    site.report("exited", "w0")
    cluster = site.server.engine.durable
    assert sum(each.revision > revision.number for each in cluster.workloads.values()) <= 2


def test_watchers_see_queues_reasons_and_the_end_of_a_workload(site, client):
    with client.watch(kinds=[KIND_QUEUE, KIND_WORKLOAD], timeout=60) as watch:
        client.put_queues(queue("q"))
        site.enqueue(lone("w", "q", cpu=1))
        client.cancel(["w"])
        events = watch.events()
        put, enqueued, explained, gone = (next(events) for _ in range(4))
    assert (put.queue.name, enqueued.workload.terms.queue) == ("q", "q")
    assert explained.workload.reason.message == "0/0 nodes fit: no node is registered"
    assert (gone.removed, gone.workload.name) == (True, "w")


@pytest.mark.parametrize(
    ("bad", "field"),
    [
        (lone("x", "unknown"), "workloads[1].terms.queue"),
        (lone("good"), "workloads[1].name"),
        (workload("x", task("good")), "workloads[1].tasks[0].name"),
        (gang("x", 1, {}, min_tasks=0), "workloads[1].terms.min_tasks"),
    ],
)
def test_a_bad_workload_is_named_and_nothing_is_enqueued(client, bad, field):
    with pytest.raises(InvalidArgumentError) as caught:
        client.enqueue([lone("good"), bad])
    assert caught.value.field == field
    assert client.list_workloads() == []


def test_a_manager_cannot_touch_the_workloads_of_another(site, client):
    site.enqueue(lone("w"))
    other = site.server.client(manager="other")
    for call in (
        lambda: other.enqueue(lone("w")),
        lambda: other.cancel(["w"]),
        lambda: other.cancel(tasks=[NamespacedName(name="w")]),
        lambda: other.reprioritize(["w"], 1),
    ):
        with pytest.raises(PermissionDeniedError):
            call()
