"""Suspending resumable work for much shorter work."""

import pytest

from schedsvc.model.allocation import Event, State
from schedsvc.v1.common_pb2 import NamespacedName
from schedsvc.v1.queue_pb2 import QUEUE_ORDER_SHORTEST
from schedsvc_client import (
    InvalidArgumentError,
    disruption_budget,
    job,
    job_group,
    node,
    queue,
    task,
)
from tests.planning.support import HOUR_MS, World, gang, lone
from tests.planning.test_holds import MINUTE_MS, leave, nodes_of, run, stated, waiting
from tests.planning.test_time import minutes_left, obey
from tests.planning.test_windows import book

SUSPENDING = queue("q", order="shortest", suspend_after_ms=5 * MINUTE_MS)
RESUMES = {"resume_cost_ms": MINUTE_MS}


def test_resumable_work_is_suspended_whole_after_its_least_run_and_comes_back():
    world = World([node(name, gpus=1) for name in "ab"], [SUSPENDING])
    run(world, gang("g", 2, {"gpus": 1}, queue="q", max_runtime_ms=10 * HOUR_MS, **RESUMES))
    run(world, stated("short", 2, queue="q", gpus=1), 5 * MINUTE_MS - 1)
    assert not world.allocations(State.STOPPING)
    world.advance(1)
    assert {each.message for each in world.allocations(State.STOPPING)} == {"suspended for short"}
    assert obey(world) == ["g0", "g1"]
    assert (list(nodes_of(world)), waiting(world)) == (["short"], ["g"])
    world.restart()
    leave(world, "short")
    assert minutes_left(world, "g0") == 600 - 5 + 1
    world.audit()


@pytest.mark.parametrize(
    ("terms", "minutes", "fields"),
    [
        ({}, 2, {}),
        (RESUMES, 500, {}),
        (RESUMES | {"non_preemptible": True}, 2, {}),
        (RESUMES | {"priority": 1}, 2, {}),
        (RESUMES, 2, {"suspend_after_ms": None}),
        (RESUMES, 2, {"min_runtime_ms": HOUR_MS}),
    ],
)
def test_nothing_else_is_suspended(terms, minutes, fields):
    settings = {"order": "shortest", "suspend_after_ms": 5 * MINUTE_MS} | fields
    world = World([node("n", gpus=1)], [queue("q", **settings)])
    run(world, gang("long", 1, {"gpus": 1}, queue="q", max_runtime_ms=10 * HOUR_MS, **terms))
    run(world, stated("new", minutes, queue="q", gpus=1), 30 * MINUTE_MS)
    assert not world.allocations(State.STOPPING)


def test_a_suspension_obeys_disruption_budgets(site, client):
    client.put_queues(SUSPENDING)
    assert client.list_queues()[0].queue.order == QUEUE_ORDER_SHORTEST
    client.register_nodes(node("n", gpus=3))
    client.put_disruption_budgets(disruption_budget("b", {"app": "kept"}, max_unavailable=0))
    hours = {"kept": 90, "longer": 30, "long": 10}
    site.enqueue(
        [
            stated(name, 60 * length, queue="q", terms=RESUMES, gpus=1, labels={"app": name})
            for name, length in hours.items()
        ]
    )
    site.report("running", *hours)
    site.advance(300)
    site.enqueue(stated("short", 2, queue="q", gpus=1))
    assert site.names("stopping") in (["long"], ["longer"])
    client.remove_disruption_budgets(NamespacedName(name="b"))
    site.finish_stopping()
    site.enqueue(stated("shorter", 1, queue="q", gpus=1))
    assert "kept" in site.names("stopping")


def test_endless_work_does_not_take_turns_for_ever():
    world = World([node("n", gpus=1)], [SUSPENDING])
    run(world, [lone(name, "q", terms=RESUMES, gpus=1) for name in "ab"])
    by_day = []
    for _ in range(24):
        by_day.append(0)
        for _ in range(4):
            world.report(world.allocations(State.ASSIGNED), Event.RUNNING)
            world.advance(6 * HOUR_MS)
            by_day[-1] += len(obey(world))
    assert any(by_day[:3])
    assert not any(by_day[-3:])


def test_suspensions_need_the_order_and_jobs_cannot_resume(client):
    with pytest.raises(InvalidArgumentError, match="suspend_after_ms"):
        client.put_queues(queue("q", suspend_after_ms=MINUTE_MS))
    with pytest.raises(InvalidArgumentError, match="resume_cost_ms"):
        client.put_job(job("j", job_group("g", 1, task(), terms=RESUMES)))


DAY_MINUTES = 24 * 60


def resumable(name, minutes, gpus, **terms):
    return stated(name, minutes, queue="q", terms=RESUMES | terms, gpus=gpus)


@pytest.mark.parametrize("user", ["", "other"])
@pytest.mark.parametrize("terms", [RESUMES, {}])
@pytest.mark.parametrize("hours", [24, 48, 72])
def test_the_room_that_suspended_work_leaves_over_is_kept_for_it(hours, terms, user):
    world = World([node("n", gpus=8)], [SUSPENDING])
    run(world, resumable("old", hours * 60, 8), 10 * MINUTE_MS)
    young = stated("young", 2 * DAY_MINUTES, queue="q", terms=terms | {"user": user}, gpus=4)
    run(world, [young, lone("blink", "q", terms={"max_runtime_ms": 2000}, gpus=1)])
    assert obey(world) == ["old"]
    world.advance(2000)
    leave(world, "blink")
    assert list(nodes_of(world)) == ["old"]


def test_a_suspended_gang_keeps_its_room_while_its_members_stop_one_by_one():
    world = World([node(name, gpus=8) for name in "ab"], [SUSPENDING])
    run(world, gang("g", 2, {"gpus": 8}, queue="q", max_runtime_ms=48 * HOUR_MS, **RESUMES))
    world.advance(10 * MINUTE_MS)
    run(world, [resumable("young", 2 * DAY_MINUTES, 4), resumable("short", 1, 1)])
    for member in world.allocations(State.STOPPING):
        leave(world, member.task.name)
        world.advance(1000)
    leave(world, "short")
    assert list(nodes_of(world)) == ["g0", "g1"]


def test_only_work_that_the_holder_could_suspend_takes_its_room():
    world = World([node("n", gpus=8)], [SUSPENDING])
    run(world, [resumable("old", 10, 4, user="bo"), resumable("wide", 60, 8)], MINUTE_MS)
    assert world.schedule(resumable("not-enqueued", 6000, 1)).unplaced
    run(world, [resumable("alike", 120, 1), resumable("long", 6000, 1)])
    run(world, resumable("pinned", 6000, 1, non_preemptible=True), 9 * MINUTE_MS)
    assert waiting(world) == ["alike", "pinned", "wide"]
    leave(world, "old")
    assert obey(world) == ["long"]
    assert list(nodes_of(world)) == ["wide"]


@pytest.mark.parametrize(("minutes", "suspended"), [(100, ["long"]), (125, []), (DAY_MINUTES, [])])
def test_work_that_a_window_would_keep_from_resuming_is_not_suspended(minutes, suspended):
    """With 120 minutes left, it would end just in time, but not after a suspension."""
    world = World([node("n", gpus=8)], [SUSPENDING])
    run(world, resumable("long", minutes, 8), 5 * MINUTE_MS)
    book(world, 2, 3)
    run(world, resumable("short", 2, 8))
    assert obey(world) == suspended
    world.advance(2 * MINUTE_MS)
    leave(world, "short")
    assert list(nodes_of(world)) == ["long"]


def test_nobody_is_suspended_for_work_that_a_window_keeps_off():
    world = World([node("n", gpus=8), node("small", gpus=1)], [SUSPENDING])
    run(world, [resumable("long", DAY_MINUTES, 8), resumable("other", DAY_MINUTES, 1)])
    world.advance(5 * MINUTE_MS)
    book(world, 0.1, 0.2)
    run(world, resumable("short", 15, 8))
    assert not world.allocations(State.STOPPING)
    world.advance(HOUR_MS)
    assert obey(world) == ["long"]
