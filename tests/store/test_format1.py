"""A store that was written in format 1 opens whole."""

import asyncio
import json
import shutil

import pytest

from schedsvc.core.options import EngineOptions
from schedsvc.engine.journal import Journal
from schedsvc.store import Chunk, LogRecord, Position, open_store
from schedsvc.store.backup import restore
from tests.store import format1
from tests.store.support import contents


def limited_to(expected, found):
    """`found` without the fields that have been added to the contract since."""
    if isinstance(expected, dict) and isinstance(found, dict):
        return {key: limited_to(expected[key], found[key]) for key in expected if key in found}
    if isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        return [limited_to(*pair) for pair in zip(expected, found, strict=True)]
    return found


def assert_whole(server):
    expected = json.loads(format1.EXPECTED.read_text())
    found = format1.describe(server)
    for each in (*expected["workloads"], *found["workloads"]):
        each.get("preemption", {}).pop("message", None)  # The first pass words it anew.
    found["repeated"] = format1.as_dict(format1.repeatable_call(server.client()))
    assert limited_to(expected, found) == expected
    assert all(expected["counts"].values())


def test_it_is_served_as_it_is(start_server, tmp_path):
    copy = shutil.copyfile(format1.STORE, tmp_path / "kept.db")
    assert_whole(start_server(store=f"sqlite:///{copy}", **format1.OPTIONS))


def test_it_is_restored(url, start_server):
    asyncio.run(restore(format1.STORE, url, "default"))
    assert_whole(start_server(store=url, **format1.OPTIONS))


@pytest.mark.parametrize("stage", ["marked", "one chunk", "every chunk"])
def test_an_upgrade_that_is_cut_short_loses_nothing(url, start_server, monkeypatch, stage):
    class Killed(BaseException):
        """No handler tidies up after it."""

    async def until_killed(chunks):
        async for chunk in chunks:
            if stage == "marked":
                break
            yield chunk
            if stage == "one chunk":
                break
        raise Killed

    async def upgrade():
        await restore(format1.STORE, url, "default")
        async with await open_store(url) as store:
            journal, write = Journal(store, EngineOptions()), store.write_snapshot
            store.write_snapshot = lambda revision, chunks: write(revision, until_killed(chunks))
            await store.acquire("")
            await journal.recover()
            with pytest.RaisesGroup(Killed):
                await journal.run()
            start, *items = await contents(store)
            assert (start.format, {item.data[0] for item in items}) == (2, {1})

    with monkeypatch.context() as patch:
        patch.setattr("schedsvc.engine.journal._CHUNK_BYTES", 1)
        patch.setattr("schedsvc.codec.stored._EDITS_PER_RUN", 20)
        asyncio.run(upgrade())
    assert_whole(start_server(store=url, **format1.OPTIONS))


async def test_it_has_a_snapshot_and_a_log(opened):
    store = await opened(f"sqlite:///{format1.STORE}", read_only=True)
    assert {type(item) for item in await contents(store)} == {Position, Chunk, LogRecord}
