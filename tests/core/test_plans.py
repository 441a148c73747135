"""The plan applier, and the life of an allocation."""

import asyncio
import time

import pytest

from schedsvc.core.clock import SteppedClock
from schedsvc.core.write import Write
from schedsvc.v1.common_pb2 import Selector
from schedsvc.v1.device_pb2 import Claim, DeviceRequest
from schedsvc.v1.task_pb2 import AffinityTerm, HostPort
from schedsvc_client import (
    GPU,
    DeadlineExceededError,
    assignment,
    evict,
    group,
    node,
    place,
    report,
    stop,
    task,
    workload,
)
from tests.core.support import (
    ASSIGNED,
    RESERVED,
    RUNNING,
    STOPPING,
    WAITING,
    codes,
    feasible,
    run,
    states,
)
from tests.support.loop import wait_until

ALONE = AffinityTerm(topology_key="zone", selector=Selector(labels={"app": "a"}))
SCARCE = {
    "resource": {"cpu": 1},
    "device": {"gpus": 1},
    "share": {"gpus": 0.6},
    "port": {"host_ports": [HostPort(port=80)]},
    "anti-affinity": {"labels": {"app": "a"}, "anti_affinity": [ALONE]},
}


def test_groups_commit_whole_and_apart_from_each_other(client):
    client.register_nodes(node("n", cpu=3))
    a, b, c, d = (place(task(name, cpu=1), "n") for name in "abcd")
    big = place(task("big", cpu=2), "n")
    reply = client.submit_plan([a, group(b, big), group(c, d)])
    assert [each.name for each in reply.placements] == ["a", "c", "d"]
    (rejected,) = reply.rejected
    assert (rejected.group_index, rejected.operation_index) == (1, 1)
    assert (rejected.rejection.needed, rejected.rejection.available) == (2000, 1000)
    assert rejected.retry_could_help


def test_all_at_once_joins_the_groups(client):
    client.register_nodes(node("n", cpu=1))
    plan = [place(task("a", cpu=1), "n"), place(task("b", cpu=2), "n")]
    reply = client.submit_plan(plan, all_at_once=True)
    assert codes(reply) == ["plan_rejected", "insufficient_resource"]
    assert [each.retry_could_help for each in reply.rejected] == [True, False]
    assert (list(reply.placements), states(client)) == ([], {})


def test_an_old_plan_commits_beside_unrelated_changes(client):
    seen = client.register_nodes(node("n", cpu=2)).revision
    client.register_nodes(node("n", cpu=2, labels={"new": "label"}))
    run(client, task("other", cpu=1))
    assert client.submit_plan(place(task("t", cpu=1), "n"), based_on=seen).placements


def test_a_move_never_stops_a_task_without_its_replacement(client):
    client.register_nodes([node("a", cpu=2), node("b", cpu=1)])
    old = run(client, task("t", cpu=2))
    assert client.submit_plan(group(stop(old), place(task("t", cpu=2), "b"))).rejected
    assert states(client) == {"t": RUNNING}


def test_non_preemptible_work_cannot_be_evicted(client):
    client.register_nodes(node("n"))
    safe = run(client, workload("w", task("t"), non_preemptible=True))
    assert codes(client.submit_plan([evict(safe), evict("nobody")])) == [
        "not_preemptible",
        "allocation_not_found",
    ]


@pytest.mark.parametrize("need", SCARCE.values(), ids=SCARCE)
def test_evicted_is_not_free_and_promised_room_is_not_for_others(client, need):
    client.register_nodes(node("n", cpu=1, gpus=1, labels={"zone": "z"}))
    victim = run(client, task("victim", **need))
    client.submit_plan(group(evict(victim), place(task("heir", **need), "n")))
    assert states(client) == {"victim": STOPPING, "heir": WAITING}
    assert client.submit_plan(group(place(task("thief", **need), "n"), may_wait=True)).rejected
    exit_revision = client.report_allocations(report(victim, "exited")).revision.number
    (heir,) = client.list_allocations()
    assert (heir.state, heir.update_revision) == (ASSIGNED, exit_revision)


def test_a_claim_waits_for_the_device_of_its_victims_claim(client):
    client.register_nodes(node("n", gpus=1))
    client.put_claims(Claim(name=name, requests=[DeviceRequest(driver=GPU)]) for name in "ab")
    victim = run(client, task("victim", claims=["a"]))
    client.submit_plan(group(evict(victim), place(task("heir", claims=["b"]), "n")))
    client.report_allocations(report("passer-by", "running", assignment(task("p"), "n")))
    assert states(client)["heir"] == WAITING
    assert feasible(client, task(claims=["a"])) == feasible(client, task(claims=["b"])) == []
    client.report_allocations(report(victim, "exited"))
    assert states(client)["heir"] == ASSIGNED
    assert [claim.node for claim in client.list_claims()] == ["", "n"]


@pytest.fixture
def victims(client):
    """A gang of two waits for a victim on each of two nodes."""
    client.register_nodes([node("a", cpu=1), node("b", cpu=1)])
    running = [run(client, task(f"victim-{name}", cpu=1)) for name in "ab"]
    heirs = [place(task(f"heir-{name}", cpu=1), name) for name in "ab"]
    assert not client.submit_plan(group(*map(evict, running), *heirs)).rejected
    return running


def test_a_waiting_gang_is_promoted_whole(server, client, victims):
    client.report_allocations(report(victims[0], "exited"))
    server.restart()
    assert states(client) == {"victim-b": STOPPING, "heir-a": WAITING, "heir-b": WAITING}
    assert feasible(client, task(cpu=1)) == []
    client.report_allocations(report(victims[1], "failed"))
    assert states(client) == {"heir-a": ASSIGNED, "heir-b": ASSIGNED}


def test_a_refused_eviction_withdraws_the_whole_promise(client, victims):
    client.report_allocations(report(victims[0], "eviction_refused"))
    assert states(client) == {"victim-a": RUNNING, "victim-b": STOPPING}


@pytest.mark.parametrize(
    "mishap",
    [
        lambda client: client.remove_nodes("a"),
        lambda client: client.cordon_nodes("a"),
        lambda client: client.register_nodes(node("a", cpu="500m")),
        lambda client: client.report_allocations(
            report("x", "running", assignment(task("squatter", cpu=1), "a"))
        ),
    ],
    ids=["removed", "cordoned", "shrunk", "taken"],
)
def test_losing_one_members_room_withdraws_the_whole_promise(client, victims, mishap):
    mishap(client)
    assert not {"heir-a", "heir-b"} & states(client).keys()


def test_a_refused_move_leaves_the_name_with_its_old_holder(client):
    client.register_nodes(node("n", cpu=1))
    old = run(client, task("t", cpu=1))
    client.submit_plan(group(evict(old), place(task("t", cpu=1), "n")))
    client.report_allocations(report(old, "eviction_refused"))
    assert [each.id for each in client.list_allocations()] == [old.allocation_id]


def test_a_reservation_lapses_unless_it_is_confirmed(server, client):
    client.register_nodes(node("n", cpu=2))
    kept, dropped = client.submit_plan(
        group(place(task(name, cpu=1), "n"), reserve_ms=60_000) for name in ("kept", "dropped")
    ).placements
    assert (kept.state, feasible(client, task(cpu=1))) == (RESERVED, [])
    client.report_allocations(report(kept, "confirmed"))
    lapse_ms = client.get_allocation(dropped.allocation_id).lapse_time_unix_ms
    server.restart(clock=SteppedClock(lapse_ms))
    wait_until(lambda: states(client) == {"kept": ASSIGNED})
    assert client.report_allocations(report(dropped, "confirmed")).ignored


def test_a_new_reservation_lapses_with_no_further_call(client):
    client.register_nodes(node("n"))
    assert client.submit_plan(group(place(task("t"), "n"), reserve_ms=1)).placements
    wait_until(lambda: states(client) == {})


class Stall:
    """Keeps the writer busy, so that plans queue up behind it."""

    def __init__(self, server):
        self.server, self.over = server, False

    def act(self, _draft):
        while not self.over:
            time.sleep(0.001)  # Or the other threads would seldom get the interpreter.
            yield

    def __enter__(self):
        self.task = self.server.call(
            lambda: [asyncio.ensure_future(self.server.engine.write(Write(self.act)))]
        )
        return self

    def __exit__(self, *_):
        self.over = True

    def queued(self):
        return len(self.server.engine.writer.core.queue)


async def test_waiting_plans_are_taken_by_priority_then_arrival(server, client):
    client.register_nodes(node("n", cpu=2))
    async with server.async_client() as racer:
        calls = []
        with Stall(server) as stall:
            for name, priority in [("low", 0), ("first", 1), ("second", 1), ("top", 2)]:
                plan = place(task(name, cpu=1), "n")
                calls.append(asyncio.ensure_future(racer.submit_plan(plan, priority=priority)))
                await asyncio.to_thread(wait_until, lambda: stall.queued() == len(calls))
        await asyncio.gather(*calls)
    assert states(client).keys() == {"top", "first"}


def test_a_call_that_expires_in_the_queue_is_not_worked_on(server, client):
    client.register_nodes(node("n"))
    with Stall(server):
        with pytest.raises(DeadlineExceededError):
            server.client(timeout=0.5).submit_plan(place(task("t"), "n"))
        wait_until(lambda: server.engine.writer.calls == 1)
    client.register_nodes(node("after"))
    assert states(client) == {}


def test_reads_and_replies_wait_for_the_store(server, client, monkeypatch):
    client.register_nodes(node("n", cpu=1))
    store, gate = server.engine.store, server.call(asyncio.Event)
    append = store.append

    async def held_append(record):
        await gate.wait()
        await append(record)

    async def race():
        async with server.async_client() as racer:
            winner = asyncio.ensure_future(racer.submit_plan(place(task("a", cpu=1), "n")))
            await asyncio.to_thread(wait_until, lambda: server.engine.writer.core.head.allocations)
            loser = asyncio.ensure_future(racer.submit_plan(place(task("b", cpu=1), "n")))
            assert await racer.list_allocations() == []
            assert not (await asyncio.wait([winner, loser], timeout=0.2))[0]
            server.call(gate.set)
            return await winner, await loser

    monkeypatch.setattr(store, "append", held_append)
    winner, loser = asyncio.run(race())
    assert (len(winner.placements), codes(loser)) == (1, ["insufficient_resource"])
