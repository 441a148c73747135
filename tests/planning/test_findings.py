"""What a workload is told when it could evict nobody, or too few."""

import pytest

from schedsvc.model.allocation import State
from schedsvc_client import GPU, node, queue, task
from tests.planning.support import World, lone, several


def finding(world, work):
    return world.simulate(work)[0].unplaced[0].preemption


@pytest.mark.parametrize(
    ("bound", "code"), [("limit", "queue_limit_exceeded"), ("user_limit", "user_limit_exceeded")]
)
@pytest.mark.parametrize("gpus", [6, 8])
@pytest.mark.parametrize("priority", [0, 3])
def test_a_limit_that_no_eviction_meets_is_named(bound, code, gpus, priority):
    world = World([node("n", gpus=gpus)], [queue("a", **{bound: {GPU: 4}}), queue("b")])
    ada = {"user": "ada"}
    world.schedule([lone("high", "a", 5, ada, gpus=3), lone("low", "a", 1, ada, gpus=1)])
    world.schedule(several("b", 2, queue="b", gpus=1))
    found = finding(world, lone("t", "a", priority, ada, gpus=2))
    assert found.code == code
    assert "too little of what counts against it may be evicted; needs 2" in found.message


def test_a_limit_that_evictions_would_meet_is_not_blamed():
    machines = [node("x", gpus=2), node("y", gpus=2)]
    world = World(machines, [queue("a", limit={GPU: 2}), queue("b")])
    for name in "xy":
        world.adopt(task(f"low-{name}", gpus=1), name, queue="a")
        world.adopt(task(f"pinned-{name}", gpus=1), name, queue="b", non_preemptible=True)
    assert finding(world, lone("t", "a", 1, gpus=2)).code == "not_enough_victims"


@pytest.mark.parametrize(
    ("terms", "why"),
    [
        ({"queue": "b", "critical": True}, "critical"),
        ({"queue": "b", "non_preemptible": True}, "non-preemptible"),
        ({"queue": "b", "never_reclaimed": True}, "never reclaimed"),
        ({"queue": "owner"}, "within its quota"),
        ({"queue": "below"}, "within the quota of owner"),
        ({"queue": "a"}, "no lower priority"),
    ],
)
def test_what_protects_the_holder_is_named(terms, why):
    queues = [queue("a", quota={GPU: 2}), queue("b"), queue("owner", quota={GPU: 2})]
    world = World([node("n", gpus=2)], [*queues, queue("below", parent="owner")])
    world.adopt(task("holder", gpus=2), "n", **terms)
    assert f"({why})" in finding(world, lone("t", "a", gpus=2)).message


def test_work_that_waits_on_an_overdue_move_is_pending_again_and_told_so():
    world = World([node(name, gpus=2) for name in "xy"], [queue("a"), queue("b", movable=True)])
    for name in "xy":
        world.adopt(task(name, gpus=1), name, queue="b", exit_deadline_ms=500)
    world.enqueue(lone("t", "a", gpus=2))
    world.settle()
    assert len(world.allocations(State.WAITING)) == 2
    world.advance(1000)
    world.settle()
    assert "default/t" in world.cluster.pending
    assert "overdue tasks still hold 1" in finding(world, lone("u", "a", gpus=2)).message
    world.report(world.allocations(State.STOPPING))
    world.settle()
    assert [each.task.name for each in world.allocations()] == ["t", "x", "y"]
