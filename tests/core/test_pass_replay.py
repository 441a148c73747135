from schedsvc.model.allocation import Event
from schedsvc_client import node, task, workload
from tests.core.test_searches import PausingWorld
from tests.planning.support import gang, lone, names, several


def test_a_long_pass_that_was_overtaken_is_committed_in_parts_and_loses_nothing():
    world = PausingWorld([node("a", cpu=151)])
    running = world.schedule(lone("old", cpu=1)).placed
    array = workload("array", [task(f"m{index}", cpu=1) for index in range(70)], min_tasks=1)
    world.enqueue([array, *several("t", 70, cpu=1), lone("huge", cpu=500)])
    world.start_pass()
    world.report(running)
    world.commits.clear()
    world.settle()
    assert len(world.allocations()) == 140
    assert 200 <= max(map(len, world.commits)) < 220
    assert world.cluster.workloads["huge"].reason.code == "insufficient_resource"
    world.audit()


def test_a_replacement_does_not_start_alone_if_its_gang_has_lost_another_member_meanwhile():
    world = PausingWorld([node("a", cpu=3)])
    world.enqueue(gang("g", 3, {"cpu": 1}, min_tasks=3))
    world.settle()
    first, second, _ = world.allocations()
    world.report([first], Event.FAILED)
    world.enqueue(workload("g", task("g0", cpu=1)))
    world.start_pass()
    world.report([second], Event.FAILED)
    world.settle()
    assert names(world.allocations()) == ["g2"]
