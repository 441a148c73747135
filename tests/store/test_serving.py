"""Servers on their stores: standbys, cells, restores, and stores that fail."""

import asyncio
import threading

import grpc
import psycopg
import pytest

from schedsvc.model.errors import UnavailableError
from schedsvc.server.errors import StartupError
from schedsvc.store import LogRecord, StoreError, open_store
from schedsvc.store.backup import back_up, restore
from schedsvc.store.postgres import PostgresStore
from schedsvc.store.postgres_lease import Lease
from schedsvc.store.sqlite import SqliteStore
from schedsvc.v1.node_service_pb2 import RegisterNodesRequest
from schedsvc.v1.node_service_pb2_grpc import NodeServiceStub
from schedsvc_client import Client, FailedPreconditionError, node, task
from tests.support.loop import wait_until


@pytest.fixture
def database(postgres):
    return postgres.create_database()


def node_names(client):
    return [status.node.name for status in client.list_nodes()]


def test_a_standby_names_the_leader_and_the_client_follows(database, start_server):
    leader = start_server(store=database, lease_seconds=60)
    standby = start_server(store=database)
    client = standby.client()
    client.register_nodes(node("a"))
    assert (client.address, standby.engine.serving) == (leader.address, False)


def test_a_standby_takes_over_warm_and_a_watch_goes_on(database, start_server, monkeypatch):
    leader = start_server(store=database, lease_seconds=60)
    standby = start_server(store=database, lease_seconds=60)
    loads, load = [], PostgresStore.load
    monkeypatch.setattr(PostgresStore, "load", lambda s, at: loads.append(at) or load(s, at))
    with Client([leader.address, standby.address]) as client, client.watch(timeout=60) as watch:
        client.register_nodes(node("a", cpu=1))
        first = client.schedule(task("t", cpu=1), request_id="once")
        wait_until(lambda: standby.engine.durable.revision == first.revision.number)
        leader.stop()
        assert client.schedule(task("t", cpu=1), request_id="once") == first
        assert client.schedule(task("u", cpu=1)).unplaced
        client.register_nodes(node("b"))
        events = watch.events()
        seen = [next(events) for _ in range(3)]
    assert [e.node.node.name or e.allocation.task.name for e in seen] == ["a", "t", "b"]
    assert loads
    assert None not in loads


def test_a_standby_that_fell_behind_the_log_loads_the_snapshot(database, start_server):
    leader = start_server(store=database, lease_seconds=60, snapshot_min_log_bytes=1)
    standby = start_server(store=database, lease_seconds=60)
    client, resume, paused = leader.client(), threading.Event(), threading.Event()
    pause = threading.Thread(target=standby.call, args=[lambda: paused.set() or resume.wait(60)])
    pause.start()
    paused.wait()
    with psycopg.connect(database, autocommit=True) as admin:
        count = 0
        while not admin.execute("SELECT log_start > 2 FROM schedsvc_cells").fetchone()[0]:
            client.register_nodes(node(f"n{count}"))
            count += 1
    resume.set()
    pause.join()
    expected = client.list_nodes()
    leader.stop()
    assert standby.client().list_nodes() == expected


def test_no_call_is_answered_once_the_lease_may_have_lapsed(database, start_server, monkeypatch):
    server = start_server(store=database, lease_seconds=60)

    def read_before_any_task_can_notice():
        with monkeypatch.context() as patch:
            patch.setattr(Lease, "held", False)
            server.engine.read()

    with pytest.raises(UnavailableError, match="not serving"):
        server.call(read_before_any_task_can_notice)


def test_cells_share_a_database_and_nothing_else(database, start_server):
    east, west = (start_server(store=database, cell=cell).client() for cell in ("east", "west"))
    east.register_nodes(node("e"))
    west.register_nodes(node("w"))
    assert (node_names(east), node_names(west)) == (["e"], ["w"])


def test_a_restore_moves_the_state_to_a_new_epoch(url, new_url, start_server, tmp_path):
    client = start_server(store=url).client()
    client.register_nodes(node("a", cpu=1))
    before = client.schedule(task("t", cpu=1)).revision
    target = new_url("postgres" if url.startswith("sqlite") else "sqlite")
    asyncio.run(back_up(url, "default", tmp_path / "backup"))
    asyncio.run(restore(tmp_path / "backup", target, "default"))
    restored = start_server(store=target)
    assert restored.client().list_allocations() == client.list_allocations()
    with pytest.raises(FailedPreconditionError):
        restored.client(epoch=before.epoch).register_nodes(node("b"))


@pytest.mark.parametrize("committed", [False, True])
def test_memory_matches_the_store_after_a_failed_commit(url, start_server, monkeypatch, committed):
    server = start_server(store=url)
    kind = SqliteStore if url.startswith("sqlite") else PostgresStore
    append = kind.append

    async def fail(store, record):
        if committed:
            await append(store, record)
        raise StoreError("injected")

    with monkeypatch.context() as patch, grpc.insecure_channel(server.address) as channel:
        patch.setattr(kind, "append", fail)
        with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            NodeServiceStub(channel).RegisterNodes(RegisterNodesRequest(nodes=[node("a")]))
    assert node_names(server.client()) == ["a"] * committed


def test_a_failed_snapshot_does_not_stop_serving(start_server, monkeypatch):
    attempts = []

    async def fail(*_):
        attempts.append(1)
        raise StoreError("injected")

    monkeypatch.setattr(SqliteStore, "write_snapshot", fail)
    server = start_server(snapshot_min_log_bytes=1)
    changes = []
    server.engine.on_serving_change.append(changes.append)
    client = server.client()
    for name in "abc":
        client.register_nodes(node(name))
    wait_until(lambda: len(attempts) > 1)
    assert (node_names(client), changes) == (["a", "b", "c"], [])


def test_a_record_that_does_not_decode_is_refused(url, start_server):
    async def write():
        async with await open_store(url) as store:
            await store.acquire("")
            await store.append(LogRecord(1, 1, b"\x01nonsense"))

    asyncio.run(write())
    with pytest.raises(StartupError, match=r"newer release.*does not decode"):
        start_server(store=url)
