"""Holds and backfill, on the real core and a stepped clock."""

import itertools

import pytest
from msgspec.structs import replace

from schedsvc.model.allocation import Event, State
from schedsvc.model.workload import Hold
from schedsvc.planning.queues import put_queues
from schedsvc.v1.common_pb2 import Selector
from schedsvc.v1.task_pb2 import AffinityTerm, HostPort
from schedsvc_client import GPU, node, place, queue, task, workload
from tests.planning.support import HOUR_MS, World, gang, lone, names, several

MINUTE_MS = 60_000


def stated(name, minutes, **options):
    terms = {"max_runtime_ms": minutes * MINUTE_MS} | options.pop("terms", {})
    return lone(name, terms=terms, **options)


def run(world, work, then_ms=0):
    world.enqueue(work)
    world.advance(then_ms)


def leave(world, *leaving):
    world.report([each for each in world.allocations() if each.task.name in leaving])
    world.settle()


def held(world, name):
    hold = world.cluster.holds.get(name)
    return hold and list(hold.nodes)


def nodes_of(world):
    return {each.task.name: each.node for each in world.allocations()}


def waiting(world):
    return sorted(world.cluster.pending_by_workload)


def code_of(world, name):
    return world.cluster.workloads[name].reason.code


def test_a_hold_binds_every_path_and_survives_a_restart(site, client):
    client.register_nodes(node("n", gpus=2))
    site.enqueue([stated("old", 10, gpus=1), lone("big", gpus=2)])
    assert not client.get_workload("big").held_nodes
    site.advance(10)
    site.server.restart()
    assert client.get_workload("big").held_nodes == ["n"]
    small = task("small", gpus=1)
    assert client.submit_plan(place(small, "n")).rejected[0].rejection.code == "node_held"
    assert client.schedule(small).unplaced
    with client.cycle(small) as cycle:
        assert not cycle.filter().feasible
    site.enqueue(small)
    assert site.reason("default/small") == "0/1 nodes fit: 1 held for waiting work"
    site.report("exited", "old")
    assert site.names() == ["big"]
    assert not site.server.engine.durable.holds


def test_only_work_that_ends_in_time_backfills():
    world = World([node("n", gpus=8)])
    run(world, [stated("old", 10, gpus=4), lone("big", gpus=8)], MINUTE_MS)
    run(world, [lone("unknown", gpus=1), stated("long", 10, gpus=1), stated("short", 9, gpus=1)])
    assert waiting(world) == ["big", "long", "unknown"]


def test_work_that_states_nothing_backfills_on_its_users_record():
    world = World([node("n", gpus=8)])
    for index, (user, minutes) in enumerate([("quick", 2), ("slow", 300)] * 3):
        run(world, lone(f"past{index}", terms={"user": user}, gpus=1), minutes * MINUTE_MS)
        leave(world, f"past{index}")
    run(world, [stated("old", 30, gpus=4), lone("big", gpus=8)], MINUTE_MS)
    run(world, [lone(user, terms={"user": user}, gpus=1) for user in ("slow", "quick")])
    assert waiting(world) == ["big", "slow"]


def test_long_work_takes_what_the_holder_will_not_need():
    world = World([node("n", cpu=16, gpus=8)])
    run(world, [stated("old", 10, gpus=4), lone("big", cpu=8, gpus=6)], MINUTE_MS)
    run(world, [*several("gpu", 3, gpus=1), *several("cpu", 3, cpu=4)])
    assert waiting(world) == ["big", "cpu2", "gpu2"]
    leave(world, "old")
    assert "big" in nodes_of(world)


def test_a_long_share_may_join_a_card_that_stays_taken():
    world = World([node("n", gpus=3)])
    run(world, [stated("old", 10, gpus=1), stated("stays", 600, gpus=0.5)])
    run(world, lone("big", gpus=2), MINUTE_MS)
    run(world, several("half", 2, gpus=0.5))
    assert waiting(world) == ["big", "half1"]


def test_a_hold_goes_where_room_comes_soonest_and_follows_an_early_exit():
    world = World([node(name, gpus=2) for name in "abc"])
    ends = {"a": 50, "b": 20, "c": 30}
    run(world, [stated(name, minutes, gpus=1, node_name=name) for name, minutes in ends.items()])
    run(world, gang("g", 2, {"gpus": 2}), MINUTE_MS)
    assert held(world, "g") == ["b", "c"]
    leave(world, "a")
    assert held(world, "g") == ["a", "b"]


def test_a_gang_leaves_idle_nodes_to_others_if_enough_come_free_at_once():
    world = World([node(name, gpus=1) for name in "abcd"])
    run(world, gang("old", 3, {"gpus": 1}, max_runtime_ms=HOUR_MS))
    run(world, gang("g", 3, {"gpus": 1}), MINUTE_MS)
    run(world, stated("long", 600, gpus=1))
    assert waiting(world) == ["g"]


def test_a_gang_holds_within_one_rack():
    racks = {"a": "1", "b": "1", "c": "2", "d": "2"}
    world = World([node(name, gpus=2, labels={"rack": rack}) for name, rack in racks.items()])
    ends = {"a": 5, "b": 60, "c": 20, "d": 30}
    run(world, [stated(name, minutes, gpus=1, node_name=name) for name, minutes in ends.items()])
    run(world, gang("g", 2, {"gpus": 2}, required_level="rack"), MINUTE_MS)
    assert held(world, "g") == ["c", "d"]


def test_a_gang_of_mixed_shapes_keeps_only_its_amounts():
    world = World([node("n", cpu=8, gpus=4)])
    run(world, stated("old", 10, gpus=2))
    run(world, workload("g", [task("leader", cpu=4), task("worker", gpus=3)]), MINUTE_MS)
    run(world, [*several("cpu", 2, cpu=4), *several("gpu", 2, gpus=1)])
    assert waiting(world) == ["cpu1", "g", "gpu1"]


REPELLED = {
    "labels": {"app": "x"},
    "anti_affinity": [AffinityTerm(topology_key="host", selector=Selector(labels={"app": "x"}))],
}


@pytest.mark.parametrize("spec", [{"host_ports": [HostPort(port=80)]}, REPELLED])
def test_a_node_is_kept_whole_where_amounts_are_not_what_is_lacking(spec):
    world = World([node("n", cpu=8, labels={"host": "n"})])
    run(world, [stated("old", 10, cpu=1, **spec), lone("next", cpu=1, **spec)], MINUTE_MS)
    world.report(world.allocations())
    assert world.schedule(stated("rival", 60, cpu=1, **spec)).unplaced
    world.settle()
    assert names(world.allocations()) == ["next"]


@pytest.mark.parametrize("terms", [{}, {"max_runtime_ms": 1000}])
def test_big_work_starts_although_all_backfill_overruns(terms):
    """Each small task runs for 40 minutes, on nodes that take turns to look the emptier."""
    world = World([node(name, gpus=4) for name in "ab"])
    for _ in range(20):
        run(world, lone("past", gpus=1), 1000)
        leave(world, "past")
    for tick in itertools.count():
        world.schedule(lone(f"small{tick}", gpus=1, terms=terms))
        if tick == 10:
            world.enqueue(lone("big", gpus=4))
        world.advance(5 * MINUTE_MS)
        if "big" in nodes_of(world):
            break
        world.report(e for e in world.allocations() if world.now_ms - e.start_ms >= 40 * MINUTE_MS)
        assert tick < 100


def test_a_hold_gives_up_a_node_whose_work_does_not_end():
    world = World([node(name, gpus=2) for name in "ab"])
    run(
        world, [lone("notebook", gpus=1, node_name="a"), stated("batch", 60, gpus=1, node_name="b")]
    )
    run(world, lone("big", gpus=2), MINUTE_MS)
    assert held(world, "big") == ["a"]
    world.advance(50 * MINUTE_MS)
    assert held(world, "big") == ["b"]


def test_room_that_is_held_behind_endless_work_is_used_more_and_more():
    world = World([node("n", gpus=2)])
    run(world, [lone("notebook", gpus=1), lone("big", gpus=2)], MINUTE_MS)
    run(world, stated("hour", 60, gpus=1), 30 * MINUTE_MS)
    assert code_of(world, "hour") == "node_held"
    world.advance(HOUR_MS)
    assert waiting(world) == ["big"]


@pytest.mark.parametrize("bound", ["limit", "user_limit"])
def test_a_hold_keeps_room_under_a_limit(bound):
    world = World([node(f"n{i}", cpu=64) for i in range(4)], [queue("q", **{bound: {"cpu": 100}})])
    mine = {"queue": "q", "terms": {"user": "ada"}}
    run(world, [stated("first", 10, cpu=60, **mine), stated("stays", 600, cpu=10, **mine)])
    run(world, lone("big", cpu=64, **mine), MINUTE_MS)
    run(world, stated("wide", 60, cpu=30, **mine))
    assert code_of(world, "wide") == "limit_held"
    run(world, stated("narrow", 60, cpu=20, **mine))
    run(world, [stated("short", 5, cpu=10, **mine), lone("outside", cpu=30)])
    assert waiting(world) == ["big", "wide"]
    leave(world, "short", "first")
    assert waiting(world) == ["wide"]


def test_a_hold_yields_to_entitled_critical_and_higher_work_but_only_in_need():
    machines = [node("a", gpus=8), node("b", gpus=1)]
    world = World(machines, [queue("own"), queue("other", quota={GPU: 2})])
    patient = {"never_preempts": True}
    run(world, stated("old", 10, queue="own", priority=5, gpus=2))
    run(world, lone("big", "own", gpus=8), MINUTE_MS)
    for name in ("spare", "entitled", "borrowed"):
        run(world, lone(name, "other", 9, patient, gpus=1))
    assert (nodes_of(world)["spare"], nodes_of(world)["entitled"]) == ("b", "a")
    run(world, [lone("critical", terms={"critical": True}, gpus=1), lone("high", "own", 1, gpus=1)])
    assert waiting(world) == ["big", "borrowed"]


def test_a_hold_yields_to_the_repair_of_a_gang():
    world = World([node("n", gpus=4)])
    run(world, gang("g", 2, {"gpus": 1}, max_runtime_ms=HOUR_MS))
    world.report(world.allocations(), Event.RUNNING)
    run(world, lone("big", gpus=4), MINUTE_MS)
    world.report(world.allocations()[:1], Event.FAILED)
    run(world, workload("g", task("g0", gpus=1), max_runtime_ms=HOUR_MS))
    assert waiting(world) == ["big"]


def test_a_queue_holds_each_kind_of_node_for_its_first_in_line():
    world = World([node(model, gpus=2, gpu_model=model) for model in ("a10", "h100")])
    run(world, [stated(name, 10, gpus=1, node_name=name) for name in ("a10", "h100")])
    big = [
        lone(f"{n}-{i}", gpus=2, node_name=n, labels={"i": i})
        for n in ("a10", "h100")
        for i in "12"
    ]
    run(world, big, MINUTE_MS)
    assert sorted(world.cluster.holds) == ["a10-1", "h100-1"]
    run(world, lone("urgent", priority=1, terms={"never_preempts": True}, gpus=2), MINUTE_MS)
    assert sorted(world.cluster.holds) == ["h100-1", "urgent"]


def test_nothing_is_held_for_work_that_can_never_fit_or_cannot_be_overtaken():
    world = World([node("n", gpus=2), node("m", cpu=2)])
    run(world, [lone("old", gpus=2), lone("next", gpus=1), lone("vast", cpu=3)], HOUR_MS)
    assert not world.cluster.holds
    assert world.core.next_due() is None


@pytest.mark.parametrize("resting", [False, True])
def test_a_hold_of_the_first_format_is_made_anew(resting):
    world = World([node("n", gpus=4)], hold_after_seconds=3600)
    run(world, [stated("old", 10, gpus=2), lone("big", gpus=3)])
    later_ms = world.now_ms + HOUR_MS
    world.write(lambda draft: draft.put(Hold("big", ("n",), 0, 0, later_ms, later_ms, resting)))
    world.restart()
    assert bool(world.simulate(lone("probe", gpus=1))[0].placed) == resting
    run(world, several("long", 2, gpus=1))
    assert waiting(world) == ["big", "long1"]
    assert not world.allocations(State.STOPPING)
    world.audit()


def _contested_start(quota):
    """A task that needs the whole node starts by a hold, while queue "b" has small ones waiting."""
    world = World([node("n", gpus=8)], [queue("a"), queue("b")])
    run(world, stated("first", 30, queue="b", gpus=4))
    run(world, stated("big", 120, queue="a", gpus=8, terms={"requeue": True}), MINUTE_MS)
    run(world, stated("small", 60, queue="b", gpus=1), 29 * MINUTE_MS)
    leave(world, "first")
    assert list(nodes_of(world)) == ["big"]
    world.write(lambda draft: put_queues(draft, [replace(world.cluster.queues["b"], quota=quota)]))
    world.advance(MINUTE_MS)
    return world


def test_work_that_starts_by_a_hold_has_its_turn_before_borrowers_evict_it():
    world = _contested_start(quota=())
    world.advance(118 * MINUTE_MS)
    assert not world.allocations(State.STOPPING)
    world.advance(2 * MINUTE_MS)
    assert names(world.allocations(State.STOPPING)) == ["big"]


def test_a_turn_does_not_hold_up_entitled_work():
    world = _contested_start(quota=((GPU, 1000),))
    assert names(world.allocations(State.STOPPING)) == ["big"]
