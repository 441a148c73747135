"""What is left when a nomination cannot be kept."""

from schedsvc.model.allocation import Event, State
from schedsvc.model.base import DEFAULT
from schedsvc.planning.workloads import cancel
from schedsvc_client import node, queue
from tests.planning.support import HOUR_MS, World, lone, names, several


def test_a_moved_task_keeps_its_new_place_if_its_beneficiary_is_cancelled():
    world = World([node("a", cpu=2), node("b", cpu=2)], [queue("q", movable=True)])
    world.schedule(several("old", 3, queue="q", cpu=1))
    world.report(world.allocations(), Event.RUNNING)
    world.report(world.allocations()[:1])
    [moved] = world.schedule(lone("big", queue="q", cpu=2), preempt=True).evicted
    world.write(lambda draft: cancel(draft, DEFAULT, ["big"]))
    world.report([moved])
    assert names(world.allocations(State.ASSIGNED, State.RUNNING)) == ["old1", "old2"]
    world.audit()


def test_a_manager_that_hangs_does_not_lose_all_its_work_to_one_workload():
    world = World([node(f"n{index}", cpu=1) for index in range(6)])
    world.schedule(several("low", 6, cpu=1))
    world.report(world.allocations(), Event.RUNNING)
    world.enqueue(lone("urgent", priority=9, cpu=1))
    world.advance(HOUR_MS)
    assert len(world.allocations(State.STOPPING)) == 2
    assert world.cluster.workloads["urgent"].preemption.code == "victims_overdue"
    world.report(world.allocations(State.STOPPING)[:1])
    world.settle()
    assert names(world.allocations(State.ASSIGNED)) == ["urgent"]
