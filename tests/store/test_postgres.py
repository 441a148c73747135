"""Leases, fences, cells and lost connections."""

import asyncio
import time
import traceback
from contextlib import aclosing

import psycopg
import pytest

from schedsvc.store import (
    LeaseLostError,
    LogRecord,
    Position,
    StoreError,
    StoreRefusedError,
    open_store,
)
from schedsvc.store.base import PART_BYTES
from schedsvc.store.postgres_session import Database, Session
from tests.store.support import Proxy, contents, lead, record, stream, until


@pytest.fixture
def url(postgres):
    return postgres.create_database()


@pytest.fixture
def proxy(postgres):
    with Proxy(postgres.port) as proxy:
        yield proxy


@pytest.fixture
def proxied_url(url, postgres, proxy):
    return url.replace(f":{postgres.port}/", f":{proxy.port}/")


@pytest.fixture
def admin(url):
    with psycopg.connect(url, autocommit=True) as connection:
        yield connection


def expire_lease(admin):
    admin.execute("UPDATE schedsvc_leases SET expires = now()")


async def test_replicas_that_start_together_share_one_store_and_one_leads(url, opened):
    replicas = await asyncio.gather(*(opened(url) for _ in range(6)))
    assert len({(await contents(replica))[0] for replica in replicas}) == 1
    won = await asyncio.gather(*(each.acquire(f"host:{n}") for n, each in enumerate(replicas)))
    assert won.count(True) == 1
    assert {await each.leader() for each in replicas} == {f"host:{won.index(True)}"}
    await replicas[won.index(True)].close()
    assert await replicas[won.index(False)].acquire("next:1")


async def test_cells_are_independent(url, opened):
    east, west = [await opened(url, cell=cell) for cell in ("east", "west")]
    assert await east.acquire("east:1")
    assert await west.acquire("west:1")
    await west.append(record(1))
    await west.write_snapshot(0, stream(b"west"))
    before = await contents(west)
    for n in (1, 2, 3):
        await east.append(record(n))
        await east.write_snapshot(n, stream(b"east"))
    await east.release()
    await east.replace(stream(Position("e", 0)), overwrite=True)
    assert (await contents(west), await west.leader()) == (before, "west:1")
    with pytest.raises(StoreRefusedError, match="cell's name"):
        await opened(url, cell="a'; --")


async def test_the_lease_outlasts_a_busy_event_loop(url, opened):
    leader, standby = await opened(url, lease_seconds=3), await opened(url)
    await lead(leader)
    time.sleep(4)
    assert leader.leading
    assert not await standby.acquire("standby:1")


async def test_a_deposed_leader_writes_nothing(url, store, opened, admin):
    await store.append(record(1))
    successor = await opened(url)

    async def deposed_before_the_end():
        yield b"chunk"
        expire_lease(admin)
        assert await successor.acquire("successor:1")

    with pytest.raises(LeaseLostError):
        await store.write_snapshot(1, deposed_before_the_end())
    with pytest.raises(LeaseLostError):
        await store.append(record(2))
    await store.release()
    assert (await contents(successor))[1:] == [record(1)]
    assert await successor.leader() == "successor:1"


async def test_a_lapsed_lease_writes_nothing_even_without_a_successor(store, admin):
    expire_lease(admin)
    with pytest.raises(LeaseLostError):
        await store.append(record(1))


async def test_a_takeover_waits_for_a_commit_in_progress_and_sees_it(url, store, opened, admin):
    def waiting():
        return admin.execute("SELECT count(*) FROM pg_locks WHERE NOT granted").fetchone()[0]

    successor = await opened(url)
    with psycopg.connect(url) as blocker:
        # Holds the append up after it has passed the fence.
        blocker.execute("SELECT FROM schedsvc_cells FOR UPDATE")
        append = asyncio.create_task(store.append(record(1)))
        await until(lambda: waiting() == 1)
        expire_lease(admin)
        takeover = asyncio.create_task(successor.acquire("successor:1"))
        await until(lambda: waiting() == 2 or takeover.done())
        assert not takeover.done()
    assert await takeover
    assert (await contents(successor))[1:] == [record(1)]
    await append


async def test_a_leader_that_stops_midway_holds_nobody_up(url, store, opened, admin):
    await store.append(record(1))
    successor = await opened(url)

    async def stalled():
        yield b"chunk"
        expire_lease(admin)
        assert await successor.acquire("successor:1")
        for n in (2, 3):
            await successor.append(record(n))
            await successor.write_snapshot(n, stream(b"new"))

    async with aclosing(store.load()) as items:
        await anext(items)
        with pytest.raises(LeaseLostError):
            await store.write_snapshot(1, stalled())
    assert (await contents(successor))[0].revision == 3


async def test_a_partitioned_leader_stops_before_its_successor_starts(
    url, proxied_url, proxy, opened
):
    leader, standby = await opened(proxied_url, lease_seconds=2), await opened(url)
    await lead(leader)
    proxy.flowing.clear()
    await lead(standby)
    assert not leader.leading
    with pytest.raises(StoreError, match="no answer"):
        await leader.leader()
    proxy.flowing.set()
    assert not await leader.acquire("here:1")


@pytest.mark.parametrize(("cut", "committed"), [("before", 0), ("after", 1), ("late", 0)])
async def test_an_unknown_outcome_is_settled(proxied_url, proxy, opened, cut, committed):
    store = await opened(proxied_url)
    await lead(store)
    proxy.cut_next_commit(cut)
    with pytest.raises(StoreError):
        await store.append(record(1))
    assert await store.acquire("here:1")
    proxy.deliver_held.set()
    await until(proxy.sprung.is_set)
    assert (await contents(store))[1:] == [record(1)] * committed
    await store.append(record(1 + committed))


async def test_commits_survive_a_crash_whatever_the_database_default(postgres, url, opened, admin):
    admin.execute(f"ALTER DATABASE {admin.info.dbname} SET synchronous_commit = off")
    store = await opened(url)
    await lead(store)
    await store.append(record(1))
    postgres.stop(crash=True)
    try:
        with pytest.raises(StoreError):
            await store.append(record(2))
    finally:
        postgres.start()
    assert (await contents(await opened(url)))[1:] == [record(1)]


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://schedsvc:hunter2@127.0.0.1:{port}/postgres",
        "postgres://schedsvc@127.0.0.1:{port}/postgres?password=hunter2",
        "postgresql://schedsvc:x@hunter2@127.0.0.1:{port}/postgres",
        "postgresql://schedsvc:x/hunter2@127.0.0.1:{port}/postgres",
        "postgresql://schedsvc:hunter2/x@127.0.0.1:{port}/postgres",
        "postgresql://schedsvc:hunter2%zz@127.0.0.1:{port}/postgres",
        "postgresql://schedsvc@127.0.0.1:{port}/postgres?password=x&hunter2",
        "postgresql://schedsvc:hunter2@[127.0.0.1:{port}/postgres",
    ],
)
async def test_no_error_shows_a_password(postgres, template):
    with pytest.raises(StoreError) as failure:
        await open_store(template.format(port=postgres.port))
    assert "hunter2" not in "".join(traceback.format_exception(failure.value))


async def test_a_foreign_table_is_refused(url, opened, admin):
    admin.execute("CREATE TABLE schedsvc_cells (other int)")
    with pytest.raises(StoreRefusedError):
        await opened(url)
    assert admin.execute("SELECT to_regclass('schedsvc_log')").fetchone() == (None,)


@pytest.mark.parametrize(
    ("default", "used"),
    [("off", "on"), ("local", "on"), ("remote_write", "on"), ("remote_apply", "remote_apply")],
)
async def test_no_default_of_the_database_weakens_or_cuts_a_session(url, admin, default, used):
    timeouts = ("idle_session_timeout", "statement_timeout", "lock_timeout")
    for name, value in {"synchronous_commit": default, **dict.fromkeys(timeouts, "9s")}.items():
        admin.execute(f"ALTER DATABASE {admin.info.dbname} SET {name} = '{value}'")
    session = Session(Database.parse(url, "default", read_only=False))
    shown = [await session.run(f"SHOW {name}") for name in ("synchronous_commit", *timeouts)]
    await session.close()
    assert shown == [[(used,)], [("0",)], [("0",)], [("0",)]]


async def test_connections_that_were_closed_while_idle_fail_nothing(store, admin):
    await store.append(record(1))
    await contents(store)
    admin.execute(
        "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity"
        " WHERE application_name = 'schedsvc' AND datname = current_database()"
    )
    await store.append(record(2))
    assert (await contents(store))[1:] == [record(1), record(2)]
    await store.release()
    assert await store.leader() == ""


async def test_a_large_record_that_was_cut_short_leaves_nothing(proxied_url, proxy, opened, admin):
    store = await opened(proxied_url)
    await lead(store)
    proxy.cut_next_commit("before")
    with pytest.raises(StoreError):
        await store.append(LogRecord(1, 1, b"a" * (PART_BYTES + 1)))
    assert admin.execute("SELECT count(*) FROM schedsvc_log_parts").fetchone() == (1,)
    await lead(store)
    other = LogRecord(1, 1, b"b" * PART_BYTES)
    await store.append(other)
    assert (await contents(store))[1:] == [other]
