import os
import random
import sqlite3
from contextlib import closing

import pytest

from schedsvc.store import LogRecord, StoreRefusedError, open_store
from tests.store.support import contents, record, stream


async def test_three_slashes_are_relative_and_four_absolute(tmp_path, monkeypatch, opened):
    monkeypatch.chdir(tmp_path)
    await opened("sqlite:///relative.db")
    await opened(f"sqlite:///{tmp_path}/odd ?#%20 name.db")
    assert {path.name for path in tmp_path.glob("*.db")} == {"relative.db", "odd ?#%20 name.db"}
    with pytest.raises(StoreRefusedError, match=r"absolute path is sqlite:////var/lib/x\.db"):
        await opened("sqlite:///var/lib/x.db")


@pytest.mark.parametrize(
    "url", ["", "x.db", "sqlite://", "sqlite://x.db", "sqlite:///:memory:", "mysql://u:secret@h/d"]
)
async def test_a_bad_url_is_explained(url):
    with pytest.raises(StoreRefusedError, match="sqlite:///") as refusal:
        await open_store(url)
    assert "secret" not in str(refusal.value)


async def test_cells_need_postgres(tmp_path):
    with pytest.raises(StoreRefusedError, match="cells need PostgreSQL"):
        await open_store(f"sqlite:///{tmp_path}/x.db", cell="east")


async def test_files_are_private(tmp_path, opened):
    (tmp_path / "x.db").touch(0o644)
    store = await opened(f"sqlite:///{tmp_path}/x.db")
    await store.acquire("")
    await store.append(record(1))
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}
    assert modes == dict.fromkeys(["x.db", "x.db-wal", "x.db-shm", "x.db.lock"], 0o600)


async def test_a_second_writer_is_refused_by_any_name(tmp_path, opened):
    first = await opened(f"sqlite:///{tmp_path}/x.db")
    (tmp_path / "link.db").symlink_to("x.db")
    for name in ("x.db", "link.db"):
        with pytest.raises(StoreRefusedError, match=f"in use .*process {os.getpid()}"):
            await opened(f"sqlite:///{tmp_path}/{name}")
    await first.close()
    assert await (await opened(f"sqlite:///{tmp_path}/link.db")).acquire("")


async def test_foreign_files_are_refused_untouched(tmp_path):
    (tmp_path / "notes.txt").write_text("not a database\n" * 100)
    with closing(sqlite3.connect(tmp_path / "other.db")) as other:
        other.execute("CREATE TABLE log (line)")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path in before:
        with pytest.raises(StoreRefusedError, match="not a schedsvc store"):
            await open_store(f"sqlite:///{path}")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    with pytest.raises(StoreRefusedError, match="not a file"):
        await open_store(f"sqlite:///{tmp_path}")


async def test_a_mangled_file_is_refused_untouched_or_reads_the_same(tmp_path):
    rng = random.Random(7)
    async with await open_store(f"sqlite:///{tmp_path}/good.db") as store:
        await store.acquire("")
        for n in range(1, 9):
            await store.append(LogRecord(n, n, rng.randbytes(3000)))
        await store.write_snapshot(1, stream(rng.randbytes(9000)))
        expected = await contents(store)
    good = (tmp_path / "good.db").read_bytes()
    refused = 0
    for attempt in range(120):
        at = rng.randrange(1, len(good))
        flipped = good[:at] + bytes(byte ^ 0x55 for byte in good[at : at + 64]) + good[at + 64 :]
        mangled = flipped if attempt % 4 else good[:at]
        path = tmp_path / f"{attempt}.db"
        path.write_bytes(mangled)
        try:
            async with await open_store(f"sqlite:///{path}") as store:
                assert await contents(store) == expected
        except StoreRefusedError:
            refused += 1
            assert path.read_bytes() == mangled
    assert refused > 60


async def test_the_journal_of_a_deleted_store_is_not_replayed(tmp_path):
    url = f"sqlite:///{tmp_path}/x.db"
    async with await open_store(url) as store:
        await store.acquire("")
        await store.append(record(1))
        journal = (tmp_path / "x.db-wal").read_bytes()
    (tmp_path / "x.db-wal").write_bytes(journal)
    (tmp_path / "x.db").write_bytes(b"")
    with pytest.raises(StoreRefusedError, match="damaged"):
        await open_store(url)
    (tmp_path / "x.db").unlink()
    async with await open_store(url) as store:
        assert len(await contents(store)) == 1
