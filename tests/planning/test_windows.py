"""Booked windows, drain deadlines and time limits."""

from datetime import UTC, datetime, timedelta

import pytest

from schedsvc.codec.windows import read_window
from schedsvc.core import node_manager
from schedsvc.model.allocation import State
from schedsvc.planning.windows import put_windows
from schedsvc.v1.task_pb2 import Terms
from schedsvc_client import (
    GPU,
    FailedPreconditionError,
    InvalidArgumentError,
    job,
    job_group,
    node,
    place,
    queue,
    task,
    window,
)
from tests.planning.support import HOUR_MS, World, gang, lone, names


def booked(site, start_h, end_h, name="w", **options):
    start = datetime.fromtimestamp(site.now_ms / 1000, UTC) + timedelta(hours=start_h)
    options = options if "selector" in options else {"nodes": "n"} | options
    return window(name, start, timedelta(hours=end_h - start_h), **options)


def timed(name, hours, gpus=1, terms=None, **options):
    terms = {"max_runtime_ms": round(hours * HOUR_MS)} | (terms or {})
    return lone(name, gpus=gpus, terms=terms, **options)


def book(world, *times, **options):
    record = read_window(booked(world, *times, **options))
    world.write(lambda draft: put_windows(draft, [record]))


@pytest.fixture(autouse=True)
def _fleet(request):
    if "client" in request.fixturenames:
        request.getfixturevalue("client").register_nodes(node("n", gpus=8, labels={"rack": "a"}))


@pytest.mark.parametrize("nodes", [{}, {"selector": {"rack": "a"}}, {"selector": {}}])
def test_on_every_path_only_work_that_ends_in_time_starts(site, client, nodes):
    client.put_windows(booked(site, 2, 3, **nodes))
    for hours, code in ((2.5, "node_booked"), (2, "")):
        terms, name = {"max_runtime_ms": round(hours * HOUR_MS)}, f"t{hours}"
        with client.cycle(task(name, gpus=1), terms=Terms(**terms)) as cycle:
            assert list(cycle.filter().feasible) == ([] if code else ["n"])
        refused = client.submit_plan(place(task(name, gpus=1), "n", **terms)).rejected
        assert "".join(each.rejection.code for each in refused) == code
        for call in (client.simulate, client.schedule):
            assert len(call(timed(f"s{hours}", hours)).unplaced) == bool(code)
        assert len(
            client.schedule(gang(f"g{hours}", 2, {"gpus": 1}, **terms)).unplaced
        ) == 2 * bool(code)


def test_waiting_work_starts_when_a_window_ends_or_goes(site, client):
    client.put_windows([booked(site, 1, 2), booked(site, 5, 6, "later")])
    site.enqueue([timed("short", 3), timed("long", 9)])
    assert site.reason("short") == "0/1 nodes fit: 1 booked before it would end"
    starts = [each.forecast.start_time_unix_ms for each in client.list_workloads(forecast=True)]
    assert starts == [site.now_ms + 6 * HOUR_MS, site.now_ms + 2 * HOUR_MS]
    site.advance(7200)
    assert (site.names(), [each.name for each in client.list_windows()]) == (["short"], ["later"])
    client.remove_windows("later")
    site.settle()
    assert site.names() == ["long", "short"]


def test_who_may_start_before_and_in_a_window(site, client):
    def starts(work, **options):
        windows = booked(site, *options.pop("hours", (2, 3)), **options)
        return bool(client.simulate(work, windows=windows).placements)

    client.put_queues(
        [queue("team"), queue("sub", parent="team"), queue("capped", max_runtime_ms=1000)]
    )
    assert starts(timed("own", 9, queue="sub"), queue="team", hours=(-1, 1))
    assert not starts(timed("other", 0.1), queue="team", hours=(-1, 1))
    assert starts(timed("daemon", 9, tolerates_cordon=True))
    assert starts(lone("guessed", gpus=1))
    assert not starts(lone("guessed", gpus=1), require_max_runtime=True)
    assert starts(lone("limited", "capped", gpus=1), require_max_runtime=True)
    assert starts(timed("early", 9), notice_ms=HOUR_MS)
    assert not starts(timed("warned", 9), notice_ms=2 * HOUR_MS)


def test_a_service_waits_for_the_end_of_a_window(site, client):
    client.put_windows(booked(site, 100, 101))
    client.put_job(job("web", job_group("main", 1, task(gpus=1))))
    site.settle()
    assert site.names() == []
    client.remove_windows("w")
    site.advance(1)
    assert len(site.names()) == 1


def test_nobody_is_evicted_from_a_node_that_could_not_be_used():
    world = World([node("n", gpus=8)])
    world.schedule(lone("low", gpus=8))
    book(world, 1, 2)
    assert not world.schedule(timed("long", 3, priority=1), preempt=True).evicted
    world.enqueue(timed("long", 3, priority=1))
    world.settle()
    assert not world.allocations(State.STOPPING)
    assert world.schedule(timed("short", 1, priority=1), preempt=True).evicted


def test_work_whose_victims_left_too_late_does_not_start():
    world = World([node("n", gpus=8)])
    world.schedule(lone("low", gpus=8))
    book(world, 1, 2)
    world.enqueue(timed("tight", 1, priority=1))
    world.advance(60_000)
    assert names(world.allocations(State.WAITING)) == ["tight"]
    world.report(world.allocations(State.STOPPING))
    world.settle()
    assert (world.allocations(), list(world.cluster.pending_by_workload)) == ([], ["tight"])


def test_a_hold_goes_where_no_window_is_in_its_way():
    world = World([node("n", gpus=8), node("other", gpus=8)])
    world.schedule([timed("a", 2, 7, node_name="n"), timed("b", 4, 7, node_name="other")])
    book(world, 3, 4)
    world.enqueue(timed("big", 2, 8))
    world.advance(60_000)
    assert world.cluster.holds["big"].nodes == ("other",)


def test_a_hold_expects_the_room_that_its_queues_window_will_clear():
    world = World([node("n", gpus=8), node("other", gpus=8)], [queue("team")])
    world.schedule([timed("a", 100, 7, node_name="n"), timed("b", 4, 7, node_name="other")])
    book(world, 1, 9, queue="team", evict=True)
    cleared_ms = world.now_ms + HOUR_MS
    world.enqueue(timed("big", 2, 8, queue="team", terms={"never_preempts": True}))
    world.advance(60_000)
    hold = world.cluster.holds["big"]
    assert (hold.nodes, hold.start_ms) == (("n",), cleared_ms)


@pytest.mark.parametrize("cause", ["drain", "window"])
def test_nothing_backfills_under_a_limit_past_a_forced_exit(cause):
    world = World([node("n", gpus=8), node("other", gpus=8)], [queue("q", limit={GPU: 8})])
    world.schedule(timed("old", 100, 6, queue="q", node_name="n"))
    if cause == "drain":
        world.write(lambda draft: node_manager.drain(draft, ["n"], "default", True, HOUR_MS))
    else:
        book(world, 1, 2, evict=True)
    world.enqueue(timed("big", 2, 8, queue="q"))
    world.advance(60_000)
    world.enqueue([timed("long", 50, queue="q"), timed("short", 0.5, queue="q")])
    world.settle()
    assert sorted(world.cluster.pending_by_workload) == ["big", "long"]


def test_a_window_that_evicts_clears_its_nodes_after_a_restart_too():
    world = World([node("n", gpus=8)], [queue("team")])
    world.enqueue([lone("late", gpus=1, terms={"requeue": True}), lone("own", "team", gpus=1)])
    world.settle()
    book(world, 1, 2, queue="team", evict=True)
    world.restart()
    world.advance(HOUR_MS - 10)
    assert not world.allocations(State.STOPPING)
    world.advance(10)
    [late] = world.allocations(State.STOPPING)
    assert (late.task.name, late.message) == ("late", "node n is booked by window w")
    world.report([late])
    world.advance(HOUR_MS)
    assert names(world.allocations(State.ASSIGNED)) == ["late", "own"]
    world.audit()


def test_a_window_keeps_its_date_when_the_wall_clock_steps(site, client):
    given = booked(site, 2, 3, selector={}, notice_ms=0, description="firmware")
    client.put_windows(given)
    site.clock.step_wall(HOUR_MS)
    client.register_nodes(node("m"))
    assert client.list_windows() == [given]
    site.advance(7200)
    assert client.list_windows() == []


def test_bad_windows_are_refused(site, client):
    for given, field in (
        (booked(site, 2, 1), "end_time_unix_ms.*after"),
        (booked(site, -2, -1), "end_time_unix_ms.*past"),
        (booked(site, 1, 2, nodes=()), "nodes"),
        (booked(site, 1, 2, queue="nope"), "queue"),
    ):
        with pytest.raises(InvalidArgumentError, match=rf"windows\[0\].{field}"):
            client.put_windows(given)
    with pytest.raises(FailedPreconditionError, match="over 1000 windows"):
        client.put_windows(booked(site, 1, 2, f"w{index}") for index in range(1001))
    client.put_queues(queue("team"))
    client.put_windows(booked(site, 1, 2, queue="team"))
    with pytest.raises(FailedPreconditionError, match="window w is booked for queue team"):
        client.remove_queues("team")


def test_a_drains_deadline_stops_the_rest_and_asks_again_after_a_refusal(site, client):
    site.run([lone("a", gpus=1), lone("pinned", gpus=1, terms={"non_preemptible": True})])
    client.drain_nodes("n", deadline_ms=1000)
    client.drain_nodes("n", undo=True)
    site.advance(2)
    client.drain_nodes("n", deadline_ms=60_000)
    client.drain_nodes("n")
    client.register_nodes(node("n", gpus=8))
    assert client.get_node("n").drain_deadline_time_unix_ms == site.now_ms + 60_000
    site.advance(59)
    assert site.names("stopping") == []
    site.advance(1)
    assert site.names("stopping") == ["a", "pinned"]
    site.report("eviction_refused", "a")
    assert site.names("stopping") == ["pinned"]
    site.advance(30)
    assert site.names("stopping") == ["a", "pinned"]


def test_time_limits_stop_work_for_good(site, client):
    client.put_queues([queue("q"), queue("sub", parent="q")])
    site.run(lone("older", "sub", gpus=1))
    client.put_queues(queue("q", max_runtime_ms=2 * HOUR_MS, enforce_max_runtime=True))
    site.enqueue([timed(name, 1, queue="sub", terms={"requeue": True}) for name in ("a", "b")])
    site.enqueue(
        [
            lone("silent", "sub", gpus=1),
            gang("long", 2, {"gpus": 8}, queue="sub", max_runtime_ms=3 * HOUR_MS),
        ]
    )
    site.advance(3599)
    assert site.reason("long").startswith("it states a longer runtime than the 7,200 s of queue q")
    assert not client.get_workload("long").held_nodes
    assert site.names("stopping") == []
    site.advance(1)
    assert [each.message for each in site.finish_stopping()] == 2 * [
        "it has reached its time limit of 3,600 s"
    ]
    client.put_queues(queue("q", max_runtime_ms=int(2.5 * HOUR_MS)))
    site.advance(3600)
    assert site.names("stopping") == []
    site.advance(1800)
    assert (site.names("stopping"), site.names()) == (["silent"], ["older", "silent"])


def test_a_time_limit_fails_a_batch_replica_and_spares_a_service(site, client):
    client.put_queues(queue("default", max_runtime_ms=60_000))
    for name in ("web", "batch"):
        client.put_job(job(name, job_group("main", 1, task(gpus=1)), batch=name == "batch"))
    site.advance(60)
    [stopped] = site.finish_stopping()
    assert stopped.task.name.startswith("batch")
    assert [exit.failures for exit in site.server.engine.durable.exits.values()] == [1]
