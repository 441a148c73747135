"""Facts, restarts and retries."""

import asyncio

import pytest

from schedsvc.v1.device_pb2 import Device, DeviceList
from schedsvc.v1.node_service_pb2 import DeviceUpdate
from schedsvc_client import (
    GPU,
    FailedPreconditionError,
    InvalidArgumentError,
    PermissionDeniedError,
    assignment,
    group,
    node,
    place,
    report,
    stop,
    task,
)
from tests.core.support import RUNNING, STOPPING, codes, feasible, run, states
from tests.support.loop import wait_until


def test_a_stopping_task_keeps_its_gpu_across_a_restart(server, client):
    client.register_nodes(node("n", gpus=1))
    first = run(client, task("first", gpus=1))
    client.submit_plan(stop(first))
    server.restart()
    assert client.schedule(task("second", gpus=1)).unplaced
    client.report_allocations(report(first, "exited"))
    assert client.schedule(task("second", gpus=1)).placements


@pytest.mark.parametrize("devices", [[], ["gpu-0", "gpu-1", "gpu-2", "gpu-3"]])
def test_work_on_more_gpus_than_its_node_reports_closes_only_the_gpus(client, devices):
    fact = report("old", "running", assignment(task("old", cpu=1, gpus=4), "n", devices=devices))
    client.sync(nodes=[node("n", cpu=8, gpus=3)], allocations=[fact])
    assert len(client.get_allocation("old").devices) == 4
    assert client.get_node("n").usage.overcommitted == [GPU]
    reply = client.schedule([task("gpu", gpus=1), task("cpu", cpu=1)])
    assert [each.name for each in reply.placements] == ["cpu"]


def test_work_over_capacity_closes_only_the_short_resource(client):
    client.register_nodes(node("n", cpu=1, memory="1Gi"))
    client.report_allocations(report("big", "running", assignment(task("big", cpu=9), "n")))
    assert client.audit().flags == ["node n is overcommitted in cpu"]
    assert feasible(client, task(cpu="1m")) == []
    assert feasible(client, task(cpu=0, memory="1Gi")) == ["n"]


def test_facts_whose_sum_passes_int64_are_kept_and_close_the_resource(client):
    client.register_nodes(node("n", memory=2**53))
    client.report_allocations(
        report(f"{i}", "running", assignment(task(f"{i}", memory=2**53), "n")) for i in range(1100)
    )
    assert client.get_node("n").usage.resources["memory"].now == 2**63 - 1
    assert client.schedule(task("t", memory=1)).unplaced


def test_work_reported_before_its_node_is_charged_when_the_node_comes(client):
    fact = assignment(task("early", cpu=1, gpus=1), "n", devices="gpu-0")
    client.report_allocations(report("early", "running", fact))
    assert client.audit().flags == ["node n has work and is not registered"]
    client.register_nodes(node("n", cpu=1, gpus=2))
    assert feasible(client, task(cpu=1)) == []
    assert run(client, task("t", gpus=1)).devices[0].device_id == "gpu-1"


def test_concurrent_retries_of_a_plan_make_one_allocation_and_equal_replies(server, client):
    client.register_nodes(node("n", gpus=4))
    plan = place(task("t", gpus=1), "n")

    async def send_three_at_once():
        async with server.async_client() as retrier:
            calls = [retrier.submit_plan(plan, request_id="r") for _ in range(3)]
            return await asyncio.gather(*calls)

    first, *others = asyncio.run(send_three_at_once())
    server.restart()
    assert [*others, client.submit_plan(plan, request_id="r")] == [first] * 3
    assert len(first.placements) == len(client.list_allocations()) == 1


def test_a_rejection_is_replayed_even_once_the_plan_would_fit(client):
    first = client.submit_plan(place(task("t"), "n"), request_id="r")
    client.register_nodes(node("n"))
    assert client.submit_plan(place(task("t"), "n"), request_id="r") == first
    assert codes(first) == ["node_not_found"]


def test_a_request_id_belongs_to_one_body_and_one_manager(server, client):
    client.register_nodes(node("n", labels={"a": "1", "b": "2"}), request_id="r")
    client.register_nodes(node("n", labels={"b": "2", "a": "1"}), request_id="r")
    with pytest.raises(InvalidArgumentError, match="request_id"):
        client.register_nodes(node("other"), request_id="r")
    with pytest.raises(InvalidArgumentError, match="request_id"):
        client.cordon_nodes("n", request_id="r")
    server.client(manager="second").register_nodes(node("other"), request_id="r")
    assert len(client.list_nodes()) == 2


@pytest.mark.server(max_receipts=5)
def test_only_the_newest_request_ids_are_kept(server, client):
    for number in range(20):
        client.register_nodes(node(f"n{number}"), request_id=f"r{number}")
    wait_until(lambda: len(server.engine.durable.receipts) == 5)
    with pytest.raises(InvalidArgumentError):
        client.register_nodes(node("other"), request_id="r19")
    client.register_nodes(node("other"), request_id="r0")


@pytest.mark.parametrize("event", ["declined", "exited"])
def test_a_task_stopped_just_as_it_is_placed_leaves_nothing_charged(client, event):
    client.register_nodes(node("n", gpus=1))
    placed = client.schedule(task("t", gpus=1)).placements[0]
    client.submit_plan(stop(placed))
    client.report_allocations(report(placed, event))
    assert not client.submit_plan(stop(placed)).rejected
    assert feasible(client, task(gpus=1)) == ["n"]


def test_an_old_plan_is_rejected_on_a_node_that_was_registered_anew(client):
    seen = client.register_nodes(node("n", gpus=8)).revision
    client.remove_nodes("n")
    client.register_nodes(node("n", gpus=2))
    assert codes(client.submit_plan(place(task("t", gpus=8), "n"))) == ["insufficient_devices"]
    small = place(task("t", gpus=1), "n")
    assert codes(client.submit_plan(small, based_on=seen)) == ["node_replaced"]


def test_a_node_with_another_uid_is_a_new_node(client):
    client.register_nodes(node("n", gpus=1, uid="1", cordoned=False))
    run(client, task("t", gpus=1))
    client.register_nodes(node("n", gpus=1, uid="1", labels={"new": "label"}))
    assert states(client) == {"t": RUNNING}
    client.register_nodes(node("n", gpus=1, uid="2"))
    assert states(client) == {}


def test_a_silent_node_keeps_its_work_and_takes_more_once_it_reports(client):
    client.register_nodes(node("n", cpu=2))
    run(client, task("t", cpu=1))
    client.register_nodes(node("n", cpu=2, heartbeat_timeout_ms=1))
    wait_until(lambda: client.get_node("n").unreachable)
    client.register_nodes(node("n", cpu=2, heartbeat_timeout_ms=600_000))
    assert client.schedule(task("u")).unplaced[0].reason.message == "0/1 nodes fit: 1 unreachable"
    assert states(client) == {"t": RUNNING}
    assert client.heartbeat(["n", "stranger"]).unknown_nodes == ["stranger"]
    assert client.schedule(task("u")).placements


def test_heartbeats_are_not_stored(client):
    revision = client.register_nodes(node("n", heartbeat_timeout_ms=600_000)).revision
    assert client.heartbeat(["n"]).revision == client.get_status().revision == revision


def test_a_late_report_touches_neither_an_ended_attempt_nor_its_successor(client):
    client.register_nodes(node("n", gpus=1))
    first = run(client, task("t", gpus=1))
    client.report_allocations(report(first, "exited"))
    run(client, task("t", gpus=1))
    late = [report(first, "exited"), report(first, "running", assignment(task("t", gpus=1), "n"))]
    ignored = client.report_allocations(late).ignored
    assert [each.rejection.code for each in ignored] == ["allocation_ended"] * 2
    assert states(client) == {"t": RUNNING}


def test_an_exit_that_overtakes_its_start_leaves_nothing_charged(client):
    client.report_allocations(report("x", "exited"))
    client.report_allocations(report("x", "running", assignment(task("t"), "n")))
    assert states(client) == {}


def test_work_that_was_only_presumed_lost_is_recorded_again(client):
    client.register_nodes(node("n", gpus=1))
    placed = run(client, task("t", gpus=1))
    assert client.remove_nodes("n").lost_allocation_ids == [placed.allocation_id]
    client.register_nodes(node("n", gpus=1))
    client.report_allocations(report(placed, "running", assignment(task("t", gpus=1), "n")))
    assert feasible(client, task(gpus=1)) == []


def test_a_report_never_undoes_stopping_and_running_work_cannot_be_declined(client):
    client.register_nodes(node("n"))
    placed = run(client, task("t"))
    client.submit_plan(stop(placed))
    events = ("running", "declined", "eviction_refused", "confirmed")
    ignored = client.report_allocations([report(placed, event) for event in events]).ignored
    assert [each.rejection.code for each in ignored] == ["wrong_state"] * 3
    assert states(client) == {"t": STOPPING}


def test_one_drivers_update_leaves_anothers_devices_alone(client):
    def drivers():
        return {each.driver: len(each.devices) for each in client.get_node("n").node.device_lists}

    client.register_nodes(node("n", gpus=2))
    client.register_nodes(node("n", gpus=1, gpu_driver="fpga"))
    assert drivers() == {GPU: 2, "fpga": 1}
    sick = DeviceList(driver="fpga", devices=[Device(id="gpu-0", unhealthy=True)])
    client.update_devices(DeviceUpdate(node="n", device_list=sick))
    assert feasible(client, task(gpus=1, gpu_driver="fpga")) == []
    client.update_devices(DeviceUpdate(node="n", device_list=DeviceList(driver="fpga")))
    assert drivers() == {GPU: 2}


def test_registering_again_keeps_a_cordon_and_a_drain(client):
    client.register_nodes([node("a"), node("b")])
    client.cordon_nodes("a")
    client.drain_nodes("b")
    client.register_nodes([node("a", cpu=1), node("b", cpu=1)])
    assert feasible(client, task()) == []
    assert feasible(client, task(tolerates_cordon=True)) == ["a"]


def test_managers_write_only_their_own_records(server, client):
    client.register_nodes(node("n", cpu=2))
    mine, other = run(client, task("t", cpu=1)), server.client(manager="other")
    for call in (
        lambda: other.register_nodes([node("fresh"), node("n")]),
        lambda: other.remove_nodes("n"),
        lambda: other.heartbeat("n"),
        lambda: other.report_allocations(report(mine, "exited")),
    ):
        with pytest.raises(PermissionDeniedError, match="belongs to manager default"):
            call()
    assert codes(other.submit_plan(group(stop(mine)))) == ["not_owner"]
    assert [each.node.name for each in client.list_nodes()] == ["n"]
    assert other.schedule(task("theirs", cpu=1)).placements
    assert other.sync().differences == []


def test_an_older_generation_is_refused_even_after_a_restart(server):
    old, new = server.client(generation=1), server.client(generation=2)
    old.register_nodes(node("a"))
    new.register_nodes(node("b"))
    server.restart()
    with pytest.raises(FailedPreconditionError, match="replaced by generation 2"):
        old.register_nodes(node("c"))


def test_a_foreign_epoch_is_refused(server, client, start_server):
    foreign = start_server().client().sync()
    with pytest.raises(FailedPreconditionError, match="epoch"):
        server.client(epoch=foreign.revision.epoch).register_nodes(node("n"))
    with pytest.raises(FailedPreconditionError, match="epoch"):
        client.submit_plan(place(task("t"), "n"), based_on=foreign.revision)
    with pytest.raises(FailedPreconditionError, match="epoch"):
        client.sync(as_of=foreign.revision)
    with pytest.raises(FailedPreconditionError, match="epoch"):
        client.watch(cursor=foreign.cursor)


@pytest.mark.server(snapshot_min_log_bytes=2000)
def test_a_snapshot_and_the_logs_tail_give_back_every_record(server, client):
    client.register_nodes(node(f"n{i}", cpu=8, gpus=2, labels={"i": str(i)}) for i in range(30))
    for number in range(30):
        placed = run(client, task(f"t{number}", cpu=1, gpus=0.5, labels={"app": "a"}))
        if number % 3 == 0:
            client.report_allocations(report(placed, "exited"))

    def records():
        return server.call(lambda: set(server.engine.durable.records()))

    before, status = records(), client.get_status()
    server.restart()
    assert records() == before
    assert client.get_status().revision == status.revision
