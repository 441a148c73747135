"""A store that was written in format 1 opens whole."""

import asyncio
import json
import shutil

from schedsvc.store import Chunk, Position, Record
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
    found["repeated"] = format1.as_dict(format1.repeatable_call(server.client()))
    assert limited_to(expected, found) == expected
    assert all(expected["counts"].values())


def test_it_is_served_as_it_is(start_server, tmp_path):
    copy = shutil.copyfile(format1.STORE, tmp_path / "kept.db")
    assert_whole(start_server(store=f"sqlite:///{copy}", **format1.OPTIONS))


def test_it_is_restored(url, start_server):
    asyncio.run(restore(format1.STORE, url, "default"))
    assert_whole(start_server(store=url, **format1.OPTIONS))


async def test_it_has_a_snapshot_and_a_log(opened):
    store = await opened(f"sqlite:///{format1.STORE}", read_only=True)
    assert {type(item) for item in await contents(store)} == {Position, Chunk, Record}
