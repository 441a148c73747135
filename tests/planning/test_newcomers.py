"""New lone tasks skip their turns only if that can change nobody's chances."""

import pytest

from schedsvc.planning.backlog import newcomers
from schedsvc.planning.backlog.queue_order import QueueOrder
from schedsvc.v1.task_pb2 import PreferredNodeTerm
from schedsvc_client import node, queue
from tests.core.test_searches import PausingWorld
from tests.planning.support import World, lone, names, several

QUEUES = [queue("a", quota={"cpu": 8}), queue("b", quota={"cpu": 8})]


@pytest.fixture
def turns(monkeypatch):
    """An entry for each pass that has given turns."""
    passes, line_up = [], QueueOrder.line_up
    monkeypatch.setattr(QueueOrder, "line_up", lambda *given: passes.append(1) or line_up(*given))
    return passes


def test_those_that_all_fit_take_no_turns_although_other_work_is_stuck(turns):
    world = World([node("n", cpu=16)], QUEUES)
    world.enqueue(lone("huge", cpu=99))
    world.settle()
    turns.clear()
    world.enqueue([*several("a", 12, queue="a", cpu=1), *several("b", 4, queue="b", cpu=1)])
    world.settle()
    assert (len(world.allocations()), turns) == (16, [])
    assert list(world.cluster.pending_by_workload) == ["huge"]
    world.audit()


def test_if_one_does_not_fit_the_room_is_shared_and_nobody_is_evicted():
    world = World([node("n", cpu=16)], QUEUES)
    world.enqueue([*several("a", 12, queue="a", cpu=1), *several("b", 8, queue="b", cpu=1)])
    world.settle()
    assert names(world.allocations()) == [f"{q}{index}" for q in "ab" for index in range(8)]
    assert not world.cluster.stopping


def test_a_newcomer_does_not_take_the_room_that_older_work_waited_for():
    world = World([node("n", cpu=2)])
    running = world.schedule(lone("old", cpu=2)).placed
    world.enqueue(lone("patient", cpu=2))
    world.settle()
    world.report(running)
    world.enqueue(lone("new", cpu=1))
    world.settle()
    assert names(world.allocations()) == ["patient"]


@pytest.mark.parametrize(
    ("first", "second", "winner"),
    [
        ({"queue": "capped"}, {"queue": "capped", "priority": 1000}, "first"),
        ({"queue": "a"}, {"queue": "a", "priority": 1000}, "second"),
        ({"queue": "capped", "priority": 1000}, {"queue": "a"}, "second"),
    ],
)
def test_turns_decide_who_gets_a_node_that_both_prefer(first, second, winner):
    fleet = [node("slow", cpu=1), node("z-fast", cpu=1)]
    world = World(fleet, [*QUEUES, queue("capped", max_priority=0)])
    fast = PreferredNodeTerm(weight=1, term={"names": ["z-fast"]})
    spec = {"cpu": 1, "preferred_node_affinity": [fast]}
    rivals = [lone("first", **first, **spec), lone("second", **second, **spec)]
    world.enqueue([*rivals, *several("crowd", 16, node_name="slow")])
    world.settle()
    assert [each.task.name for each in world.allocations() if each.node == "z-fast"] == [winner]


def test_those_whose_room_goes_while_they_are_placed_wait_again():
    world = PausingWorld([node("a", cpu=40), node("b", cpu=40)])
    world.enqueue(several("t", 80, cpu=1))
    world.start_pass()
    world.register([node("b", cpu=10)])
    world.settle()
    assert names(world.allocations()) == sorted(f"t{index}" for index in range(50))
    assert world.cluster.workloads["t50"].reason.code == "insufficient_resource"
    world.audit()


def test_a_fault_in_the_short_cut_is_reported_and_the_turns_place_them(monkeypatch, turns):
    faults = []
    world = World([node("n", cpu=16)], on_fault=lambda culprit, _: faults.append(culprit))
    monkeypatch.setattr(newcomers, "_lone_task", lambda *_: 1 / 0)
    world.enqueue(several("t", 16, cpu=1))
    world.settle()
    assert (faults, len(world.allocations()), turns) == (["new workloads"], 16, [1])
    world.audit()
