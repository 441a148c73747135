"""What every store does."""

import asyncio
import hashlib
import random
import sqlite3
from contextlib import aclosing, closing
from pathlib import Path

import psycopg
import pytest

from schedsvc.store import (
    Chunk,
    LeaseLostError,
    LogRecord,
    Position,
    StoreDamagedError,
    StoreError,
    StoreRefusedError,
)
from schedsvc.store.base import FORMAT, PART_BYTES
from tests.store.support import contents, record, stream
from tests.support.memory_store import MemoryStore

on_disk = pytest.mark.parametrize("url", ["sqlite", "postgres"], indirect=True)


@pytest.fixture(params=["sqlite", "postgres", "memory"])
def url(request, new_url):
    return new_url(request.param)


def tamper(url, statement):
    """Runs SQL behind the store's back. Table names are in braces."""
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)) as db:
            return db.execute(
                statement.format(log="log", chunks="chunks", parts="log_parts")
            ).fetchall()
    with psycopg.connect(url, autocommit=True) as db:
        tables = {"log": "schedsvc_log", "chunks": "schedsvc_chunks", "parts": "schedsvc_log_parts"}
        cursor = db.execute(statement.format(**tables))
        return cursor.fetchall() if cursor.description else []


def fingerprint(url):
    if url.startswith("sqlite"):
        return hashlib.sha256(Path(url.removeprefix("sqlite:///")).read_bytes()).digest()
    tables = ("schedsvc_cells", "schedsvc_leases", "{log}", "{chunks}")
    return [tamper(url, f"SELECT entry::text FROM {table} AS entry") for table in tables]


async def test_what_was_written_is_there_after_reopening(url, store, opened):
    [start] = await contents(store)
    assert start.revision == 0
    records = [record(1, 3), record(4), LogRecord(5, 2**40, b"")]
    for each in records:
        await store.append(each)
    await store.close()
    assert await contents(await opened(url)) == [start, *records]


async def test_large_and_many_records_load_whole(store):
    noise = random.Random(1).randbytes(5_000_000)
    records = [LogRecord(n, n, noise if n in (2, 3) else b"%d" % n) for n in range(1, 520)]
    for each in records:
        await store.append(each)
    assert (await contents(store))[1:] == records


@on_disk
async def test_a_large_record_is_stored_in_parts(url, store):
    noise = random.Random(1).randbytes(2 * PART_BYTES + 1)
    sizes = (PART_BYTES - 1, PART_BYTES, len(noise))
    records = [LogRecord(n, n, noise[:size]) for n, size in enumerate(sizes, 1)]
    for each in records:
        await store.append(each)
    with pytest.raises(StoreError):
        await store.append(LogRecord(9, 9, noise))
    assert tamper(url, "SELECT max(length(data)) FROM {log}") == [(PART_BYTES,)]
    assert tamper(url, "SELECT count(*) FROM {parts}") == [(2,)]
    await store.release()
    await store.replace(stream(*await contents(store)), overwrite=True)
    assert (await contents(store))[1:] == records

    tamper(url, "DELETE FROM {parts} WHERE number = 1")
    with pytest.raises(StoreDamagedError, match="revision 3 fails its checksum"):
        await contents(store)
    assert await store.acquire("here:1")
    for _ in range(2):
        await store.write_snapshot(3, stream(b"s"))
    assert tamper(url, "SELECT count(*) FROM {parts}") == [(0,)]


async def test_an_older_format_is_kept_until_the_lease_is_taken(url, opened):
    store = await opened(url)
    old = [Position("e", 0, format=1), LogRecord(1, 1, bytes(PART_BYTES + 1))]
    await store.replace(stream(*old))
    start, *rest = await contents(await opened(url, read_only=True))
    assert (start.format, rest) == (1, old[1:])
    assert await store.acquire("here:1")
    marked, *rest = await contents(store)
    assert (marked, marked.format, rest) == (start, FORMAT, old[1:])


@pytest.mark.parametrize("committed", [False, True])
async def test_the_store_in_memory_fails_on_demand(committed):
    store = MemoryStore()
    successor = MemoryStore(store.cell)
    await store.acquire("here:1")
    store.fail_next_append(committed=committed)
    with pytest.raises(StoreError, match="no answer"):
        await store.append(record(1))
    assert not await successor.acquire("there:1")
    store.cell.expire_lease()
    assert await successor.acquire("there:1")
    assert (store.leading, (await contents(successor))[1:]) == (False, [record(1)] * committed)


@pytest.mark.parametrize("misfit", [record(4), record(2), record(2, 5), LogRecord(3, 2, b"")])
async def test_a_record_must_follow_the_last(store, misfit):
    await store.append(record(1, 2))
    with pytest.raises(StoreError):
        await store.append(misfit)
    assert (await contents(store))[1:] == [record(1, 2)]


async def test_writing_needs_the_lease(store):
    assert (store.leading, await store.leader()) == (True, "here:1")
    await store.release()
    assert (store.leading, await store.leader()) == (False, "")
    with pytest.raises(LeaseLostError):
        await store.append(record(1))
    with pytest.raises(LeaseLostError):
        await store.write_snapshot(0, stream(b"x"))
    assert len(await contents(store)) == 1


@on_disk
async def test_snapshots_bound_what_is_kept(url, store):
    for n in range(1, 7):
        await store.append(record(n))
        await store.write_snapshot(n, stream(b"a%d" % n, b"b%d" % n))
    await store.append(record(7))
    start, *rest = await contents(store)
    assert (start.revision, rest) == (6, [Chunk(b"a6"), Chunk(b"b6"), record(7)])
    assert tamper(url, "SELECT count(*) FROM {chunks}") == [(2,)]
    assert tamper(url, "SELECT count(*) FROM {log} WHERE last < 6") == [(0,)]


async def test_a_snapshot_lets_appends_pass_and_is_invisible_until_complete(store):
    await store.append(record(1))

    async def chunks():
        yield b"a"
        await store.append(record(2))
        assert (await contents(store))[1:] == [record(1), record(2)]
        yield b"b"

    await store.write_snapshot(1, chunks())
    assert (await contents(store))[1:] == [Chunk(b"a"), Chunk(b"b"), record(2)]


@on_disk
async def test_a_snapshot_that_was_cut_short_leaves_no_trace(url, store):
    await store.append(record(1))
    await store.write_snapshot(1, stream(b"old"))
    await store.append(record(2))

    async def failing():
        yield b"x"
        yield b"y"
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        await store.write_snapshot(2, failing())
    assert (await contents(store))[1:] == [Chunk(b"old"), record(2)]
    await store.write_snapshot(2, stream(b"new"))
    assert (await contents(store))[1:] == [Chunk(b"new")]
    assert tamper(url, "SELECT count(*) FROM {chunks}") == [(1,)]


async def test_a_snapshot_must_be_at_the_end_of_a_newer_record(store):
    for each in (record(1), record(2), record(3, 5)):
        await store.append(each)
    await store.write_snapshot(2, stream(b"good"))
    for revision in (1, 4, 6):
        with pytest.raises(StoreError, match=f"ends at revision {revision}"):
            await store.write_snapshot(revision, stream(b"bad"))
    assert (await contents(store))[1:] == [Chunk(b"good"), record(3, 5)]


async def test_a_load_is_consistent_while_the_log_is_compacted(store):
    await store.append(record(1))
    await store.write_snapshot(1, stream(b"a", b"b"))
    await store.append(record(2))
    async with aclosing(store.load()) as items:
        assert (await anext(items)).revision == 1
        for n in (3, 4):
            await store.append(record(n))
            await store.write_snapshot(n, stream(b"newer"))
        assert [item async for item in items] == [Chunk(b"a"), Chunk(b"b"), record(2)]


async def test_following_the_log(store):
    [start] = await contents(store)
    for n in (1, 2, 3):
        await store.append(record(n))
    assert await contents(store, Position(start.epoch, 1)) == [record(2), record(3)]
    assert await contents(store, Position(start.epoch, 3)) == []
    assert await contents(store, Position("foreign", 1)) == await contents(store)
    with pytest.raises(StoreDamagedError, match="went back from revision 4 to 3"):
        await contents(store, Position(start.epoch, 4))
    for n in (2, 3):
        await store.write_snapshot(n, stream(b"s"))
    assert await contents(store, Position(start.epoch, 1)) == [
        Position(start.epoch, 3),
        Chunk(b"s"),
    ]


async def test_acquiring_again_settles_a_cancelled_append(store):
    for turns in range(12):
        revision = len(await contents(store))
        append = asyncio.create_task(store.append(record(revision)))
        for _ in range(turns):
            await asyncio.sleep(0)
        append.cancel()
        await asyncio.wait([append])
        assert await store.acquire("here:1")
        # This fails if the cancelled record lands after the load.
        await store.append(record(len(await contents(store))))


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        ("UPDATE {log} SET data = substr(data, 2) WHERE last = 3", "revision 3 fails its checksum"),
        ("DELETE FROM {log} WHERE last = 3", "lacks revision 3"),
        ("DELETE FROM {log} WHERE last = 4", "ends at revision 3, not 4"),
        ("UPDATE {chunks} SET number = 9 WHERE number = 0", "chunk 0 fails its checksum"),
        ("DELETE FROM {chunks} WHERE number = 1", "1 of 2 chunks"),
        ("DROP TABLE {log}", "log"),
    ],
)
@on_disk
async def test_damage_is_refused_untouched(url, store, opened, damage, problem):
    for n in (1, 2, 3, 4):
        await store.append(record(n))
    await store.write_snapshot(1, stream(b"a", b"b"))
    await store.close()
    tamper(url, damage)
    comparable = url.startswith("sqlite") or "DROP" not in damage
    before = comparable and fingerprint(url)
    with pytest.raises(StoreDamagedError, match=problem):
        await contents(await opened(url))
    assert (comparable and fingerprint(url)) == before


@on_disk
async def test_a_newer_format_is_refused_untouched(url, store, opened):
    await store.close()
    sqlite = url.startswith("sqlite")
    tamper(url, "PRAGMA user_version = 3" if sqlite else "UPDATE schedsvc_cells SET format = 3")
    before = fingerprint(url)
    with pytest.raises(StoreRefusedError, match=r"format 3.*upgrade"):
        await opened(url)
    assert fingerprint(url) == before


async def test_a_replacement_that_fails_changes_nothing(store):
    await store.append(record(1))
    await store.release()
    before = await contents(store)
    with pytest.raises(StoreError):
        await store.replace(stream(Position("e", 5), Chunk(b"c"), record(9)), overwrite=True)
    assert await contents(store) == before


@on_disk
async def test_reading_does_not_create_a_store(url, opened):
    for _ in range(2):
        with pytest.raises(StoreRefusedError, match="there is no store"):
            await opened(url, read_only=True)
