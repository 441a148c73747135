"""Waits follow steady time, and callers see wall time."""

import pytest

from schedsvc.core.clock import SteppedClock
from schedsvc.model.deadlines import Deadlines
from schedsvc_client import assignment, group, node, place, queue, report, task, workload

HOUR_MS = 3_600_000
STEPS = pytest.mark.parametrize("step_ms", [-HOUR_MS, HOUR_MS])


@pytest.fixture
def clock():
    return SteppedClock()


@pytest.fixture
def server(start_server, clock):
    return start_server(clock=clock)


def pass_time(server, clock, ms):
    clock.advance(ms)
    server.settle()


@STEPS
def test_a_reservation_lapses_on_time_whatever_the_wall_clock_does(server, client, clock, step_ms):
    client.register_nodes(node("n"))
    client.submit_plan(group(place(task("t"), "n"), reserve_ms=60_000))
    clock.step_wall(step_ms)
    client.register_nodes(node("m"))
    pass_time(server, clock, 59_999)
    [reserved] = client.list_allocations()
    assert reserved.lapse_time_unix_ms == clock.wall_ms() + 1
    pass_time(server, clock, 1)
    assert client.list_allocations() == []


@STEPS
def test_records_show_the_wall_time_at_which_they_were_made(server, client, clock, step_ms):
    client.register_nodes(node("n"))
    times = {}
    for name in ("before", "after", "restarted"):
        if name == "restarted":
            server.restart()
        client.schedule(task(name))
        times[name] = clock.wall_ms()
        clock.advance(5000)
        clock.step_wall(step_ms)
    fact = assignment(task("reported"), "n")
    times["reported"] = clock.wall_ms()
    client.report_allocations(report("r", "running", fact, start_time_unix_ms=clock.wall_ms()))
    assert {each.task.name: each.start_time_unix_ms for each in client.list_allocations()} == times
    with client.watch(initial_state=True) as watch:
        shown = [event.allocation for event in next(watch).events if event.HasField("allocation")]
    assert {each.task.name: each.start_time_unix_ms for each in shown} == times


def test_a_server_whose_clock_is_behind_lengthens_no_wait(server, client, clock):
    client.register_nodes(node("n"))
    client.submit_plan(group(place(task("t"), "n"), reserve_ms=60_000))
    clock.step_wall(-HOUR_MS)
    server.restart()
    pass_time(server, clock, 60_000)
    assert client.list_allocations() == []


def test_waiting_work_is_reviewed_after_the_wall_clock_steps_back(server, client, clock):
    client.register_nodes(node("n", cpu=8))
    client.put_queues(queue("q", limit={"cpu": 1}))
    client.enqueue([workload(f"w{i}", task(f"t{i}", cpu=1), queue="q") for i in range(2)])
    server.settle()
    clock.step_wall(-HOUR_MS)
    client.put_queues(queue("q", limit={"cpu": 4}))
    server.settle()
    assert len(client.list_allocations()) == 2


def test_deadlines_fall_due_by_their_last_time_and_then_in_the_order_of_setting():
    deadlines = Deadlines()
    for time_ms in range(1000):
        deadlines.set("moved", time_ms)
    for key, time_ms in [("b", 5), ("a", 5), ("cancelled", 1), ("cancelled", None), ("early", 2)]:
        deadlines.set(key, time_ms)
    assert list(deadlines.pop_due(998)) == ["early", "b", "a"]
    assert deadlines.next_ms == 999


def test_a_server_whose_clock_is_ahead_still_knows_a_retry(server, client, clock):
    client.register_nodes(node("n"))
    first = client.schedule(task("t"), request_id="r")
    clock.step_wall(5 * HOUR_MS)
    server.restart()
    pass_time(server, clock, 60_000)
    assert client.schedule(task("t"), request_id="r") == first
