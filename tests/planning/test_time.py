"""Expected ends, the timeline and a queue's order."""

import random

import numpy as np
import pytest

from schedsvc.core.controllers import run_histories
from schedsvc.model.allocation import State
from schedsvc.model.runtimes import NEVER_MS
from schedsvc.placement.runtimes import expected_end_ms
from schedsvc.placement.timeline import Timeline
from schedsvc.planning import model_fence
from schedsvc.planning.preemption.findings import NO_VICTIMS, NoRoom
from schedsvc_client import (
    GPU,
    job,
    job_group,
    node,
    queue,
    task,
)
from tests.planning.support import HOUR_MS, World, gang, lone, names
from tests.planning.test_holds import MINUTE_MS, leave, nodes_of, run, stated

SHORTEST = queue("q", order="shortest", skip_user_turns=True)


def minutes_left(world, name):
    [allocation] = [each for each in world.allocations() if each.task.name == name]
    return (expected_end_ms(allocation, world.now_ms) - world.now_ms) / MINUTE_MS


def teach(world, minutes, times=8, **options):
    for _ in range(times):
        run(world, lone("past", **options), minutes * MINUTE_MS)
        leave(world, "past")


def obey(world):
    """Stops what is told to, and returns the names."""
    stopping = world.allocations(State.STOPPING)
    world.report(stopping)
    world.settle()
    return names(stopping)


def test_an_end_is_stated_or_learnt_and_is_pushed_back_when_outlived():
    world = World([node("n", gpus=8)])
    teach(world, 20, terms={"user": "ada"}, gpus=1)
    teach(world, 600, terms={"user": "ada"}, gpus=4)
    teach(world, 20, terms={"user": "ada"}, gpus=1)
    world.restart()
    learnt = [lone(f"ada{gpus}", terms={"user": "ada"}, gpus=gpus) for gpus in (1, 4)]
    run(world, [*learnt, stated("stated", 45, terms={"user": "ada"}, gpus=1)])
    assert 20 <= minutes_left(world, "ada1") < 30 < 200 < minutes_left(world, "ada4")
    assert minutes_left(world, "stated") == 45
    world.advance(HOUR_MS)
    assert (minutes_left(world, "ada1"), minutes_left(world, "stated")) == (60, 15)


def test_a_gang_is_one_run_and_an_eviction_is_none():
    world = World([node("n", gpus=4)])
    run(world, gang("g", 4, {"gpus": 1}), MINUTE_MS)
    leave(world, "g0")
    world.advance(MINUTE_MS)
    leave(world, "g1", "g2", "g3")
    run(world, lone("low", gpus=4), HOUR_MS)
    run(world, lone("high", priority=1, gpus=4))
    assert obey(world) == ["low"]
    [history] = world.cluster.run_histories.values()
    assert [each.length_ms for each in history.runs] == [2 * MINUTE_MS]


def test_what_is_learnt_is_bounded(monkeypatch):
    monkeypatch.setattr(run_histories, "MAX_HISTORIES", 10)
    world = World([node("n", cpu=100)])
    for user in range(25):
        world.schedule([lone(f"t{i}", terms={"user": f"u{user}"}) for i in range(user + 10)])
        world.report(world.allocations())
    histories = {each.user: len(each.runs) for each in world.cluster.run_histories.values()}
    assert len(histories) <= 10
    assert histories["u24"] == run_histories.MAX_RUNS


def test_a_services_replica_never_ends_and_no_hold_waits_for_it(site, client):
    client.register_nodes(node("n", gpus=2))
    client.put_job(job("api", job_group("g", 1, task(gpus=1))))
    site.enqueue(lone("big", gpus=2))
    site.advance(60)
    [replica] = site.server.engine.durable.allocations.values()
    assert expected_end_ms(replica, 0) == NEVER_MS
    assert not client.get_workload("big").held_nodes


@pytest.mark.parametrize("seed", range(5))
def test_the_timeline_gives_the_room_that_the_expected_exits_leave(seed):
    rng, world = random.Random(seed), World([node(name, cpu=16, gpus=4) for name in "abc"])
    for index in range(16):
        size = {"cpu": rng.randint(1, 3), "gpus": rng.choice([0.25, 0.5, 1, 2])}
        world.schedule(stated(f"t{index}", rng.randint(30, 90), **size))
        world.advance(MINUTE_MS)
    timeline = Timeline(world.cluster, world.now_ms, ("cpu", GPU), np.arange(3))
    ends = {each.id: expected_end_ms(each, world.now_ms) for each in world.allocations()}
    for time_ms in sorted(set(ends.values())):
        world.report(each for each in world.allocations() if ends[each.id] == time_ms)
        loads = [world.cluster.nodes[name].now for name in "abc"]
        room = [[16_000 - e.resources.get("cpu", 0), 1000 * (4 - len(e.devices))] for e in loads]
        assert timeline.room_at(time_ms).tolist() == room


def test_the_shortest_goes_first_until_waiting_has_made_up_for_length():
    world = World([node("n", gpus=1)], [SHORTEST])
    long = stated("long", 480, queue="q", terms={"user": "ada"}, gpus=1)
    run(world, [stated("first", 30, queue="q", gpus=1), long])
    for turn in range(100):
        run(world, stated(f"short{turn}", 30, queue="q", gpus=1), 30 * MINUTE_MS)
        leave(world, *nodes_of(world))
        if "long" in nodes_of(world):
            break
    assert turn == 12  # Sixteen times as long is four doublings, of an hour and a half each.


def test_the_order_follows_what_is_learnt_and_priority_comes_first():
    world = World([node("n", gpus=1)], [SHORTEST])
    for user, minutes in ("slow", 600), ("quick", 5):
        teach(world, minutes, 3, queue="q", terms={"user": user}, gpus=1)
    slow, quick = ({"user": user, "never_preempts": True} for user in ("slow", "quick"))
    run(world, lone("first", "q", gpus=1))
    run(world, [lone("slow", "q", 0, slow, gpus=1), lone("quick", "q", 0, quick, gpus=1)])
    run(world, lone("urgent", "q", 1, slow, gpus=1))
    for name in ("first", "urgent", "quick", "slow"):
        assert list(nodes_of(world)) == [name]
        leave(world, name)


def test_shortest_first_puts_work_beside_what_stays_longest():
    world = World([node(name, gpus=8) for name in "abc"], [SHORTEST])
    run(world, [stated("a", 10, gpus=6, node_name="a"), stated("b", 900, gpus=1, node_name="b")])
    run(world, [stated("new", 60, queue="q", gpus=1), stated("other", 60, gpus=1)])
    assert (nodes_of(world)["new"], nodes_of(world)["other"]) == ("b", "a")


def test_long_searches_in_vain_back_off_but_free_room_is_taken_at_once(monkeypatch):
    searches = []

    def in_vain(draft, placer, _work, _options):
        searches.append(draft.now_ms)
        placer.budget.spend(4000)
        yield
        return NoRoom(NO_VICTIMS)

    monkeypatch.setattr(model_fence, "find_room", in_vain)
    world = World([node("n", gpus=2, cpu=8)])
    run(world, [lone("low", gpus=1), lone("stays", gpus=1)])
    run(world, lone("high", priority=1, gpus=1))
    for _ in range(40):
        run(world, lone("tick", cpu=1), 2000)
        leave(world, "tick")
    assert 5 <= len(searches) <= 8
    leave(world, "low")
    assert "high" in nodes_of(world)
