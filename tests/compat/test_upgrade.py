"""Stores that release 0.1 itself wrote, upgraded as docs/upgrading.md says."""

import asyncio
import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

from google.protobuf.json_format import MessageToDict

from schedsvc.store import open_store
from schedsvc.store.backup import back_up, restore
from schedsvc.v1.cluster_service_pb2 import KIND_NAMESPACE, Namespace
from schedsvc_client import GPU, Client
from tests.compat import program
from tests.store.support import contents
from tests.store.test_format1 import limited_to
from tests.support.loop import wait_until


def described(client):
    kinds = ("nodes", "allocations", "claims", "device_classes", "notes", "jobs")
    lists = {kind: list(map(MessageToDict, getattr(client, f"list_{kind}")())) for kind in kinds}
    waiting = [(each.name, list(each.pending_tasks)) for each in client.list_workloads()]
    return lists | {"workloads": waiting, "queues": [each.queue for each in client.list_queues()]}


def formats(url):
    """The store's format, and those of the records and chunks that a start would read."""

    async def read():
        async with await open_store(url, read_only=True) as store:
            start, *items = await contents(store)
            return start.format, {item.data[0] for item in items}

    return asyncio.run(read())


def assert_whole(server, before):
    client = server.client()
    assert limited_to(before, described(client)) == before
    assert server.engine.durable.queue_use["ml"].used[f"{GPU}:A100"] == 4000
    program.finish_work(client)


def test_a_sqlite_store_is_upgraded_in_place_and_a_backup_leads_back(
    released, spawn_server, start_server, tmp_path
):
    url, backup = f"sqlite:///{tmp_path}/state.db", tmp_path / "backup.db"
    old = spawn_server("--snapshot-min-log-bytes", "8000", store=url, env=released.env)
    with old.client() as client:
        program.leave_work(client)
        before = described(client)
    asyncio.run(back_up(url, "default", backup))
    old.kill()
    assert formats(url) == formats(f"sqlite:///{backup}") == (1, {1})

    new = start_server(store=url)
    wait_until(lambda: formats(url) == (2, {2}), "the store to be rewritten")
    new.restart()
    assert_whole(new, before)
    new.stop()

    upgraded = (tmp_path / "state.db").read_bytes()
    refused = released.command("serve", "--store", url, "--listen", new.address)
    assert (refused.returncode, "has format 2" in refused.stderr) == (1, True)
    assert (tmp_path / "state.db").read_bytes() == upgraded

    asyncio.run(restore(backup, url, "default", overwrite=True))
    old.start()
    with old.client() as client:
        assert described(client) == before


def test_postgres_replicas_are_upgraded_under_load_with_no_failed_call(
    released, postgres, spawn_server, start_server
):
    url = postgres.create_database()
    flags = ("--lease-seconds", "60", "--snapshot-min-log-bytes", "8000")
    leader = spawn_server(*flags, store=url, env=released.env)
    forgotten = spawn_server(*flags, store=url, env=released.env, wait=False)
    standby = start_server(store=url, lease_seconds=60)
    written, done = [], threading.Event()

    def keep_writing(client):
        for number in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            client.put_namespaces(Namespace(name=f"n{number}"))
            written.append(f"n{number}")

    def await_more_writes():
        count = len(written)
        wait_until(lambda: len(written) > count + 5 or writing.done(), "writes")

    with Client([leader.address, standby.address]) as client, ThreadPoolExecutor() as pool:
        program.leave_work(client)
        before, epoch = described(client), client.get_status().revision.epoch
        wait_until(lambda: "standing by" in forgotten.log(), "the released standby")
        watch = client.watch(kinds=[KIND_NAMESPACE], timeout=60)
        writing = pool.submit(keep_writing, client)
        try:
            await_more_writes()
            assert formats(url) == (1, {1})
            os.kill(forgotten.pid, signal.SIGSTOP)  # So that it does not win the lease.
            assert leader.stop() == 0
            wait_until(lambda: standby.engine.serving, "the takeover")
            os.kill(forgotten.pid, signal.SIGCONT)
            await_more_writes()
        finally:
            done.set()
        writing.result()
        with watch:
            seen = itertools.islice(watch.events(), len(written))
            assert [event.namespace.name for event in seen] == written
        assert client.get_status().revision.epoch == epoch

    wait_until(lambda: "has format 2" in forgotten.log(), "the released standby to give up")
    wait_until(lambda: formats(url) == (2, {2}), "the store to be rewritten")
    assert_whole(standby, before)
    expected = described(standby.client())
    standby.restart()
    assert described(standby.client()) == expected
    assert set(written) <= set(standby.engine.durable.namespaces)
