"""Routine writes that wait together share a commit, and each fares as it would alone."""

import asyncio

import pytest

from schedsvc.core.bundle import Bundle
from schedsvc.placement.compiled_task import CompiledTask
from schedsvc.v1.cluster_service_pb2 import KIND_ALLOCATION
from schedsvc.v1.common_pb2 import Revision
from schedsvc_client import FailedPreconditionError, node, place, task
from tests.core.support import codes
from tests.core.test_plans import Stall
from tests.support.loop import wait_until


@pytest.fixture
def bundled(monkeypatch):
    """The size of each bundle."""
    sizes, fill = [], Bundle.fill

    def counting(self, queue):
        fill(self, queue)
        sizes.extend([len(self.tickets)] if self.tickets else [])

    monkeypatch.setattr(Bundle, "fill", counting)
    return sizes


async def in_a_row(server, *calls):
    """The reply or the exception of each call, once all have waited in this order."""
    started = []
    with Stall(server) as stall:
        for call in calls:
            started.append(asyncio.ensure_future(call))
            await asyncio.to_thread(wait_until, lambda: stall.queued() == len(started))
    return await asyncio.gather(*started, return_exceptions=True)


async def test_each_write_has_its_own_revision_also_after_a_restart(server, client, bundled):
    start = client.register_nodes(node("n", cpu=9)).revision.number
    with client.watch() as watch:
        cursor = next(watch).cursor
    async with server.async_client() as racer:
        plans = [racer.submit_plan(place(task(f"p{index}", cpu=1), "n")) for index in range(3)]
        replies = await in_a_row(server, *plans, *(racer.schedule(task(f"s{i}")) for i in range(3)))
    assert bundled == [6]
    answered = [(each.revision.number, [each.placements[0].allocation_id]) for each in replies]
    assert [revision for revision, _ in answered] == list(range(start + 1, start + 7))
    for _ in range(2):
        with client.watch(cursor, kinds=[KIND_ALLOCATION], timeout=30) as watch:
            messages = filter(lambda message: message.events, watch)
            seen = [next(messages) for _ in replies]
        assert [(m.revision.number, [e.allocation.id for e in m.events]) for m in seen] == answered
        server.restart()


async def test_room_and_names_are_given_once_and_a_retry_gets_its_first_answer(
    server, client, bundled
):
    client.register_nodes(node("n", cpu=2))
    async with server.async_client() as racer:
        first, retry, second, namesake, late, unplaced = await in_a_row(
            server,
            *(racer.submit_plan(place(task("a", cpu=1), "n"), request_id="r") for _ in range(2)),
            racer.schedule(task("b", cpu=1)),
            racer.submit_plan(place(task("b"), "n")),
            racer.submit_plan(place(task("c", cpu=1), "n")),
            racer.schedule(task("d", cpu=1)),
        )
    assert bundled
    assert retry == first
    assert (codes(namesake), codes(late)) == (["name_taken"], ["insufficient_resource"])
    assert (len(second.placements), len(unplaced.unplaced)) == (1, 1)
    assert sorted(each.task.name for each in client.list_allocations()) == ["a", "b"]


async def test_a_stale_caller_or_plan_is_refused_among_the_others(server, client, bundled):
    before = client.get_status().revision
    client.register_nodes(node("n"))
    foreign = Revision(epoch="other", number=99)
    async with (
        server.async_client(manager="m", generation=2) as new,
        server.async_client(manager="m", generation=1) as old,
    ):
        await new.schedule(task("first"))
        _, replaced, _, of_old_generation, _, of_other_epoch, _ = await in_a_row(
            server,
            new.schedule(task("a")),
            new.submit_plan(place(task("x"), "n"), based_on=before),
            new.schedule(task("b")),
            old.schedule(task("y")),
            new.schedule(task("c")),
            new.submit_plan(place(task("z"), "n"), based_on=foreign),
            new.schedule(task("d")),
        )
    assert bundled == [1, 1, 1]
    assert codes(replaced) == ["node_replaced"]
    assert type(of_old_generation) is type(of_other_epoch) is FailedPreconditionError
    assert sorted(each.task.name for each in client.list_allocations()) == [*"abcd", "first"]


async def test_a_fault_in_one_write_fails_no_other(server, client, monkeypatch):
    real = CompiledTask.local_ranking
    monkeypatch.setattr(
        CompiledTask, "local_ranking", lambda it, on: 1 / 0 if it.shape.labels else real(it, on)
    )
    client.register_nodes(node("n"))
    tasks = [task("a"), task("b"), task("cursed", labels={"cursed": "yes"}), task("c")]
    async with server.async_client() as racer:
        replies = await in_a_row(server, *map(racer.schedule, tasks))
    assert [isinstance(each, Exception) for each in replies] == [False, False, True, False]
    assert sorted(each.task.name for each in client.list_allocations()) == ["a", "b", "c"]
