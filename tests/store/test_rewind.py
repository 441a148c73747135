"""A PostgreSQL database that has gone back in time, or may have, gets a new epoch."""

from pathlib import Path

import psycopg
import pytest

from schedsvc.store import LeaseLostError, LogRecord, Position, StoreError
from schedsvc_client import FailedPreconditionError, node
from tests.store.support import contents, lead, record


@pytest.fixture
def url(postgres):
    return postgres.create_database()


def run(url, statement):
    with psycopg.connect(url, autocommit=True) as admin:
        cursor = admin.execute(statement)
        return cursor.fetchone()[0] if cursor.description else None


def epoch(url):
    return run(url, "SELECT epoch FROM schedsvc_cells")


def go_back_to(url, revision):
    run(url, f"DELETE FROM schedsvc_log WHERE last > {revision}")
    run(url, f"UPDATE schedsvc_cells SET revision = {revision}")
    run(url, "UPDATE schedsvc_leases SET term = 0, owner = '', expires = now()")


async def test_a_replica_that_has_seen_more_ends_the_epoch_and_fences_the_leader(
    url, store, opened
):
    await store.append(record(1))
    await store.append(record(2))
    old = epoch(url)
    go_back_to(url, 1)
    unaware = await opened(url)
    await lead(unaware)
    with pytest.raises(LeaseLostError):  # It has the same term's number.
        await store.write_snapshot(1, None)
    for revision in (2, 3):
        await unaware.append(LogRecord(revision, revision, b"another history"))

    with pytest.raises(StoreError, match="went back in time, and has lost revision 2"):
        await contents(store, Position(old, 2))
    assert (await contents(store, Position(old, 2)))[0] == Position(epoch(url), 0)
    assert epoch(url) != old
    with pytest.raises(LeaseLostError):
        await unaware.append(record(4))


def test_a_server_goes_on_in_the_new_epoch_and_so_does_its_successor(url, start_server):
    server = start_server(store=url)
    client = server.client()
    kept = client.register_nodes(node("kept")).revision
    client.register_nodes(node("lost"))
    go_back_to(url, kept.number)
    for _ in range(2):
        with pytest.raises(FailedPreconditionError):
            server.client(epoch=kept.epoch).register_nodes(node("refused"))
        assert [each.node.name for each in client.list_nodes()] == ["kept"]
        server.restart()


@pytest.mark.parametrize(
    ("maintenance", "is_new"),
    [
        ("VACUUM (FULL, FREEZE) schedsvc_cells, schedsvc_origins", False),
        # As a dump is loaded.
        (
            "CREATE TEMP TABLE dumped AS TABLE schedsvc_origins; TRUNCATE schedsvc_origins;"
            " INSERT INTO schedsvc_origins TABLE dumped",
            True,
        ),
    ],
)
async def test_a_dump_is_recognised_after_a_restart(url, store, opened, maintenance, is_new):
    await store.close()
    epochs = [epoch(url)]
    run(url, maintenance)
    for _ in range(2):
        async with await opened(url) as successor:
            await lead(successor)
        epochs.append(epoch(url))
    assert (epochs[0] != epochs[1], epochs[1] == epochs[2]) == (is_new, True)


async def test_a_copy_of_the_database_is_recognised(postgres, url, store, opened):
    await store.close()
    name = url.rpartition("/")[2]
    run(postgres.url(), f"CREATE DATABASE {name}_copy TEMPLATE {name}")
    await lead(await opened(f"{url}_copy"))
    assert epoch(f"{url}_copy") != epoch(url)


async def test_a_promotion_keeps_the_epoch_only_if_nothing_can_have_been_lost(
    postgres, url, opened
):
    successors = {}
    for cell in ("leader", "standby", "synchronous-standby", "synchronous-restarted"):
        leader = await opened(url, cell=cell)
        await lead(leader)
        await leader.release()
        successors[cell] = leader if cell == "leader" else await opened(url, cell=cell)
    # Commits would wait for ever for a standby that is not there, so it is only noted.
    run(
        url,
        "UPDATE schedsvc_origins SET synchronous = true, written_by = txid_current()"
        " WHERE cell LIKE 'synchronous%'",
    )
    epochs = {cell: (await contents(store))[0].epoch for cell, store in successors.items()}

    folder = Path(run(url, "SHOW data_directory"))
    postgres.stop()
    (folder / "standby.signal").touch()
    postgres.start()
    assert run(url, "SELECT pg_promote()")

    successors["synchronous-restarted"] = await opened(url, cell="synchronous-restarted")
    kept = []
    for cell, store in successors.items():
        await lead(store)
        if (await contents(store))[0].epoch == epochs[cell]:
            kept.append(cell)
    assert kept == ["leader", "synchronous-standby"]


async def test_a_role_without_the_right_to_look_at_the_timeline_is_served(url, opened):
    name = url.rpartition("/")[2]
    run(url, f"CREATE ROLE {name}_user; GRANT CREATE ON SCHEMA public TO {name}_user")
    run(url, "REVOKE EXECUTE ON FUNCTION pg_control_system FROM PUBLIC")
    store = await opened(f"{url}?options=-crole%3D{name}_user")
    await lead(store)
    await store.append(record(1))
    assert run(url, "SELECT origin FROM schedsvc_origins").isdigit()
