from schedsvc_client import node, task, workload
from tests.core.test_searches import PausingWorld
from tests.planning.support import lone, several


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
