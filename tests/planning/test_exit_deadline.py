"""Work that waits for victims: when room comes free elsewhere, and when an exit is overdue."""

import pytest

from schedsvc.core.controllers.relocations import Relocations
from schedsvc.model.allocation import Event, State
from schedsvc.model.base import finish
from schedsvc.state.draft import Draft
from schedsvc.v1.device_pb2 import Claim, DeviceRequest
from schedsvc_client import GPU, node, report, task
from tests.planning.support import World, gang, lone, names, several

DEADLINE_MS = 300_000


def full(count=2, **terms):
    """Nodes that each run one task of a low priority."""
    world = World([node(f"n{index}", gpus=1) for index in range(count)])
    world.report(world.schedule(several("low", count, gpus=1, terms=terms)).placed, Event.RUNNING)
    return world


def one(world, state):
    [found] = world.allocations(state)
    return found


def waiting(world, work=None):
    world.enqueue(work or lone("high", priority=1, gpus=1))
    world.settle()
    return world.allocations(State.WAITING)


@pytest.mark.parametrize("restarts", [False, True])
def test_enqueued_work_starts_in_room_that_comes_free_before_any_newcomer(restarts):
    world = full()
    [before] = waiting(world)
    world.enqueue(lone("newcomer", gpus=1))
    world.settle()
    other = one(world, State.RUNNING)
    world.report([other])
    if restarts:
        world.restart()
    world.settle()
    after = one(world, State.ASSIGNED)
    assert (after.task.name, after.node) == ("high", other.node)
    assert after.id != before.id
    world.audit()


def test_a_gang_moves_whole_or_not_at_all():
    world = full(4)
    before = waiting(world, gang("g", 2, {"gpus": 1}, priority=1))
    first, second = world.allocations(State.RUNNING)
    world.report([first])
    world.settle()
    assert world.allocations(State.WAITING) == before
    world.report([second])
    world.settle()
    assert {each.node for each in world.allocations(State.ASSIGNED)} == {first.node, second.node}


def test_a_victim_s_exit_and_a_free_node_together_start_a_gang():
    world = full(3)
    waiting(world, gang("g", 2, {"gpus": 1}, priority=1))
    world.report([one(world, State.RUNNING)])
    world.settle()
    world.report(world.allocations(State.STOPPING)[:1])
    world.settle()
    assert names(world.allocations(State.ASSIGNED)) == ["g0", "g1"]


@pytest.mark.parametrize("exits", [slice(0, 2), slice(2, 4), slice(1, 4)])
@pytest.mark.parametrize("nodes", [1, 4])
def test_extras_keep_the_room_that_was_evicted_for_them_when_the_minimum_starts(exits, nodes):
    world = World([node(f"n{index}", gpus=4 // nodes) for index in range(nodes)])
    world.report(world.schedule(several("low", 4, gpus=1)).placed, Event.RUNNING)
    waiting(world, gang("g", 4, {"gpus": 1}, min_tasks=2, priority=1))
    world.report(world.allocations(State.STOPPING)[exits])
    world.settle()
    while stopping := world.allocations(State.STOPPING):
        assert len(world.allocations(State.WAITING)) == len(stopping)
        assert len(world.allocations(State.ASSIGNED)) == 4 - len(stopping)
        assert not world.schedule(lone("rival", gpus=1), preempt=True).placed
        world.report(stopping[:1])
        world.settle()
    assert names(world.allocations(State.ASSIGNED)) == ["g0", "g1", "g2", "g3"]
    world.audit()


def test_it_takes_another_device_of_its_own_node():
    world = World([node("n", cpu=8, gpus=2)])
    world.schedule(several("low", 2, cpu=1, gpus=1))
    waiting(world, lone("high", priority=1, cpu=6, gpus=1))
    world.report([one(world, State.ASSIGNED)])
    world.settle()
    assert names(world.allocations(State.ASSIGNED)) == ["high"]


@pytest.mark.parametrize("taken", [False, True])
def test_a_relocation_is_verified_against_what_happened_meanwhile(taken):
    world = full(1)
    [before] = waiting(world)
    world.register([node("new", gpus=1)])
    planner, base = world.controller(Relocations), world.cluster
    finish(planner.plan(Draft(base, world.now_ms)))
    world.schedule(task("quick", gpus=int(taken)))
    world.write(lambda draft: planner.replay(draft, base))
    [high] = [each for each in world.allocations() if each.task.name == "high"]
    assert high == before if taken else (high.state, high.node) == (State.ASSIGNED, "new")
    assert not world.cluster.pending


def test_work_that_was_answered_stays_even_for_an_overdue_victim():
    world = full()
    [answered] = world.schedule(lone("high", priority=1, gpus=1), preempt=True).placed
    world.report([one(world, State.RUNNING)])
    world.advance(2 * DEADLINE_MS)
    world.register([node(answered.node, gpus=1, labels={"seen": "again"})])
    assert one(world, State.WAITING).id == answered.id
    world.report([one(world, State.STOPPING)])
    assert one(world, State.ASSIGNED).id == answered.id
    world.audit()


@pytest.mark.parametrize(("terms", "ms"), [({}, DEADLINE_MS), ({"exit_deadline_ms": 5000}, 5000)])
def test_past_its_deadline_a_victim_is_not_counted_on_and_keeps_its_room(terms, ms):
    world = full(**terms)
    [before] = waiting(world)
    world.advance(ms - 1)
    assert one(world, State.WAITING) == before
    world.advance(1)
    after = one(world, State.WAITING)
    assert (after.id != before.id, after.node != before.node) == (True, True)
    assert sorted(each.overdue for each in world.allocations(State.STOPPING)) == [False, True]
    assert not world.schedule(lone("top", priority=2, gpus=1, node_name=before.node), True).placed
    assert world.cluster.queue_use["default"].used[GPU] == 1000
    world.restart()
    world.audit()


def test_the_claim_of_an_overdue_task_stays_taken():
    world = World([node("n", gpus=1)])
    world.put_claims([Claim(name="c", requests=[DeviceRequest(name="gpu", driver=GPU)])])
    world.schedule(task("low", claims=["c"]))
    waiting(world)
    world.advance(DEADLINE_MS)
    assert (world.allocations(State.WAITING), len(world.cluster.pending)) == ([], 1)
    assert not world.cluster.queue_use
    world.audit()
    world.report([one(world, State.STOPPING)])
    world.settle()
    assert names(world.allocations(State.ASSIGNED)) == ["high"]


def test_a_refusal_ends_the_deadline():
    world = full(1)
    waiting(world)
    world.advance(DEADLINE_MS)
    world.report([one(world, State.STOPPING)], Event.EVICTION_REFUSED)
    assert not one(world, State.RUNNING).overdue
    world.audit()


def test_the_server_s_setting_applies_and_callers_see_who_is_overdue(start_server):
    server = start_server(exit_deadline_seconds=0)
    client = server.client()
    client.register_nodes(node("n", cpu=1))
    [placed] = client.schedule(task("t", cpu=1)).placements
    client.report_allocations(report(placed, "stopping"))
    server.settle()
    assert client.list_allocations()[0].overdue
