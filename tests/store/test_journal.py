"""What the journal writes in format 2, and that a start or a standby reads the same back."""

import asyncio
import random
from contextlib import asynccontextmanager

import msgspec
import pytest

from schedsvc.codec import stored
from schedsvc.core.options import EngineOptions
from schedsvc.engine.journal import Journal, encode_commit
from schedsvc.model import limits
from schedsvc.model.allocation import Allocation, State
from schedsvc.model.base import finish
from schedsvc.model.errors import TooLargeError
from schedsvc.model.job import (
    GroupRollout,
    GroupSpec,
    Job,
    JobSpec,
    JobVersion,
    Release,
    RolloutState,
    Template,
)
from schedsvc.model.note import Note
from schedsvc.model.rejection import Rejection, Summary
from schedsvc.model.task import NodeTerm, Replica, Shape, Task, intern_shape
from schedsvc.model.workload import PendingTask, Workload
from schedsvc.state.audit import audit
from schedsvc.state.cluster import LEDGERS
from schedsvc.state.draft import Draft
from schedsvc.store import StoreError, StoreRefusedError
from tests.support.memory_store import MemoryStore


def shape_with(text):
    return intern_shape(Shape(node_affinity=(NodeTerm(excluded_names=(text,)),)))


def allocation(name, shape, payload=()):
    return Allocation(
        name, Task(name, shape, replica=Replica("j", "g", 0, 1, payload)), "n", State.RUNNING
    )


def records_of(journal):
    return {(type(each), each.key): each for each in journal.durable.records()}


async def started(cell=None, **options):
    store = MemoryStore(cell)
    journal = Journal(store, EngineOptions(**options))
    await journal.recover()
    return store, journal


@asynccontextmanager
async def leading(store, journal):
    """Yields a function that commits some records, and removes others."""
    store.cell.expire_lease()
    await store.acquire("")
    await journal.recover()
    running = asyncio.create_task(journal.run())

    async def commit(*records, removed=()):
        draft = Draft(journal.durable, 0)
        for record in removed:
            draft.remove(record)
        for record in records:
            draft.put(record)
        journal.append(finish(encode_commit(draft)))
        while journal.durable.revision < draft.revision:
            await asyncio.sleep(0)
            if running.done():
                raise running.exception().exceptions[0]

    try:
        yield commit
    finally:
        running.cancel()
        await asyncio.wait([running])


async def test_shapes_payloads_and_reasons_are_stored_once_in_the_log_and_in_a_snapshot():
    shape, payload = shape_with("THE-SHAPE" * 1000), (("key", "THE-PAYLOAD"),)
    reason = Summary(cause=Rejection("plugin", "code", "THE-REASON"))
    template = Template(shape, payload=payload)
    spec = JobSpec("default", "j", (GroupSpec("g", 1, template),))
    job = Job(spec, 2, (GroupRollout(2, Release(1, template)),), RolloutState.RUNNING)

    def copies(items):
        data = b"".join(item.data for item in items)
        return [data.count(text) for text in (b"THE-SHAPE" * 1000, b"THE-PAYLOAD", b"THE-REASON")]

    store, journal = await started(snapshot_min_log_bytes=2**20)
    async with leading(store, journal) as commit:
        await commit(job, JobVersion(spec, 2, 0))
        await commit(*(allocation(f"a{n}", shape, payload) for n in range(1100)))
        for name in "abc":
            pending = PendingTask(allocation(name, shape, payload).task, name)
            await commit(Workload(name, reason=reason), pending)
        assert copies(store.cell.log) == [1, 1, 1]
        await commit(*(Note(f"n{n}", bytes(60_000)) for n in range(60)))
        while not store.cell.chunks:
            await asyncio.sleep(0)
    assert copies(store.cell.chunks) == [1, 1, 1]
    assert max(len(chunk.data) for chunk in store.cell.chunks) < 2.2 * 2**20
    _, restarted = await started(store.cell)
    assert records_of(restarted) == records_of(journal)
    tasks = [each.task for each in restarted.durable.allocations.values()]
    assert all(task.shape is shape for task in tasks)
    assert len({id(task.replica.payload) for task in tasks}) == 1


@pytest.mark.parametrize("seed", range(5))
async def test_every_reader_agrees_through_snapshots_takeovers_and_failed_appends(seed):
    rng = random.Random(seed)
    shapes = [shape_with(str(n) * 200) for n in range(6)]
    replicas = [await started(snapshot_min_log_bytes=1500)]
    cell, snapshots = replicas[0][0].cell, set()
    replicas += [await started(cell, snapshot_min_log_bytes=1500) for _ in range(2)]
    for _ in range(40):
        store, journal = rng.choice(replicas)
        async with leading(store, journal) as commit:
            for _ in range(rng.randrange(6)):
                live = sorted(journal.durable.allocations.values(), key=lambda each: each.id)
                new = allocation(f"a{rng.randrange(9)}", rng.choice(shapes))
                ended = [msgspec.structs.replace(each, state=State.ENDED) for each in live[5:]]
                if rng.random() < 0.15:
                    store.fail_next_append(committed=rng.random() < 0.5)
                try:
                    await commit(*ended, new, removed=live[:1] if rng.random() < 0.2 else ())
                except StoreError:
                    break
                for _ in range(rng.randrange(4)):
                    await asyncio.sleep(0)
                await rng.choice([each for _, each in replicas if each is not journal]).recover()
        snapshots.add(cell.head.snapshot_revision)
        await journal.recover()
        _, restarted = await started(cell)
        assert records_of(restarted) == records_of(journal)
        assert finish(audit(restarted.durable)).drift == []
    assert len(snapshots) > 5


def test_every_kind_of_record_that_holds_a_shape_shares_it():
    def holds_a_shape(kind):
        return "Shape" in msgspec.json.schema_components([kind])[1]

    assert set(filter(holds_a_shape, LEDGERS)) <= set(stored.SHARING)
    assert holds_a_shape(Job)


async def test_a_log_that_lacks_a_shared_value_is_refused():
    store, journal = await started()
    async with leading(store, journal) as commit:
        for name in "ab":
            await commit(allocation(name, shape_with("x")))
    store.cell.set_snapshot(1, [])
    with pytest.raises(StoreRefusedError, match="never stored"):
        await started(store.cell)


async def test_a_commit_past_the_limit_is_refused_before_it_is_stored(monkeypatch):
    monkeypatch.setattr(limits, "MAX_COMMIT_BYTES", 2**20)
    store, journal = await started()
    async with leading(store, journal) as commit:
        with pytest.raises(TooLargeError, match="more than 1 MiB"):
            await commit(*(Note(f"n{n}", bytes(60_000)) for n in range(20)))
        await commit(*(allocation(f"a{n}", shape_with("x" * 2**20)) for n in range(3)))
    assert store.cell.head.revision == 1
