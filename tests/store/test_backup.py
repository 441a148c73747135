import asyncio
import itertools

import pytest

from schedsvc.cli.main import main
from schedsvc.store import Chunk, Position
from tests.store.support import contents, record, stream


@pytest.fixture
def run(capsys):
    async def run_command(*arguments):
        def command():
            with pytest.raises(SystemExit) as exit_:
                main([str(argument) for argument in arguments])
            return exit_.value.code

        code = await asyncio.to_thread(command)
        return code, "".join(capsys.readouterr())

    return run_command


@pytest.fixture
def file(tmp_path):
    return tmp_path / "backup.db"


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_from_either_store_to_either(url, store, kind, new_url, opened, run, file):
    await store.append(record(1, 2))
    await store.write_snapshot(2, stream(b"a", b"b"))
    await store.append(record(3))
    assert await run("backup", file, "--store", url) == (0, "backed up revision 3\n")
    target = new_url(kind)
    assert (await run("restore", file, "--store", target))[0] == 0
    assert list(file.parent.iterdir()) == [file]
    assert file.stat().st_mode & 0o777 == 0o600

    restored = await opened(target)
    (old, *original), (new, *copied) = await contents(store), await contents(restored)
    assert (new.revision, copied) == (2, original)
    assert new.epoch != old.epoch
    assert await restored.acquire("here:1")
    await restored.append(record(4))
    await restored.write_snapshot(4, stream(b"c"))
    assert await contents(restored) == [Position(new.epoch, 4), Chunk(b"c")]


async def test_a_backup_under_load_is_one_instant(url, store, opened, run, file):
    async def write():
        for n in itertools.count(1):
            await store.append(record(n))
            if n % 3 == 0:
                await store.write_snapshot(n, stream(*[b"%d" % n] * 4))

    writer = asyncio.create_task(write())
    for _ in range(5):
        assert (await run("backup", file, "--store", url, "--force"))[0] == 0
        start, *items = await contents(await opened(f"sqlite:///{file}", read_only=True))
        chunks = [Chunk(b"%d" % start.revision)] * 4 if start.revision else []
        records = [record(start.revision + n + 1) for n in range(len(items) - len(chunks))]
        assert items == chunks + records
    assert writer.cancel()
    await asyncio.wait([writer])


async def test_nothing_is_overwritten_silently(url, store, opened, run, file):
    await store.append(record(1))
    await run("backup", file, "--store", url)
    await store.append(record(2))
    backup = file.read_bytes()
    code, output = await run("backup", file, "--store", url)
    assert (code, "--force" in output, file.read_bytes()) == (1, True, backup)
    code, output = await run("restore", file, "--store", url, "--force")
    assert (code, "in use" in output) == (1, True)
    await store.close()
    code, output = await run("restore", file, "--store", url)
    assert (code, "--force" in output) == (1, True)
    reader = await opened(url, read_only=True)
    assert (await contents(reader))[1:] == [record(1), record(2)]
    assert (await run("restore", file, "--store", url, "--force"))[0] == 0
    assert (await contents(reader))[1:] == [record(1)]


async def test_mistaken_arguments_lose_nothing(tmp_path, opened, run, file):
    path = tmp_path / "state.db"
    url = f"sqlite:///{path}"
    async with await opened(url) as store:
        await store.acquire("")
        await store.append(record(1))
    await run("backup", file, "--store", url)
    file.write_bytes(file.read_bytes().replace(b"record 1", b"record 7"))
    before = path.read_bytes()
    for command, argument, store_url, problem in [
        ("restore", file, url, "checksum"),
        ("restore", tmp_path / "missing.db", url, "there is no store"),
        ("restore", path, url, "the store itself"),
        ("restore", path, f"sqlite:///{file}", "move it aside"),
        ("backup", path, url, "working database"),
        ("backup", f"{path}-wal", url, "working database"),
        ("backup", f"{path}.lock", url, "working database"),
        ("restore", path, f"{url}?timeout=5", "no ?OPTION=VALUE"),
        ("backup", tmp_path, url, "not a plain file"),
        ("backup", tmp_path / "missing" / "b.db", url, "does not exist"),
        ("backup", url, url, "not a URL"),
    ]:
        code, output = await run(command, argument, "--store", store_url, "--force")
        assert code == 1
        assert problem in output
    assert path.read_bytes() == before
