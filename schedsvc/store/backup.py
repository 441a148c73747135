"""Backups. A backup is a SQLite store in one plain file, whichever store it was taken from."""

import os
import tempfile
from contextlib import aclosing
from pathlib import Path

from schedsvc.store import sqlite_file
from schedsvc.store.base import Position
from schedsvc.store.errors import StoreDamagedError, StoreRefusedError
from schedsvc.store.sqlite import SqliteStore
from schedsvc.store.url import open_store


async def back_up(url: str, cell: str, file: Path, *, overwrite: bool = False) -> Position:
    """Copies one instant of a store, which may be in use. The file appears whole or not at all."""
    async with await open_store(url, cell=cell, read_only=True) as source:
        _check_destination(file, source.name, overwrite)
        with tempfile.TemporaryDirectory(dir=file.parent, prefix=".schedsvc-backup-") as folder:
            draft = Path(folder, "backup.db")
            async with (
                await SqliteStore.open(draft) as copy,
                aclosing(source.load(with_history=True)) as items,
            ):
                position = await copy.replace(items)
            with sqlite_file.translated_errors(file):
                sqlite_file.make_standalone(draft)
            _check_destination(file, source.name, overwrite)
            draft.replace(file)
    sqlite_file.sync_directory(file.parent)
    return position


async def restore(file: Path, url: str, cell: str, *, overwrite: bool = False) -> Position:
    """Makes a store that nobody serves hold what the backup holds, in a new epoch."""
    # Opening checks the whole backup, so a bad one never touches the store.
    async with await SqliteStore.open(file, read_only=True) as source:
        try:
            target = await open_store(url, cell=cell)
        except StoreDamagedError as error:
            raise StoreRefusedError(
                f"the store {error.store} is damaged ({error.problem}), and is left as it is; "
                "move it aside, or restore to another place"
            ) from error
        async with target, aclosing(source.load(with_history=True)) as items:
            if target.name == source.name:
                raise StoreRefusedError(f"{file} is the store itself")
            return await target.replace(items, overwrite=overwrite)


def _check_destination(file: Path, source: str, overwrite: bool) -> None:
    real = os.path.realpath(file)
    if not file.parent.is_dir():
        raise StoreRefusedError(f"the folder {file.parent.absolute()} does not exist")
    own_files = [source + suffix for suffix in ("", "-wal", "-shm", ".lock")]
    if real in own_files or os.path.exists(f"{real}-wal"):
        raise StoreRefusedError(
            f"{file} is part of a working database; give the backup another name"
        )
    if file.exists() and not file.is_file():
        raise StoreRefusedError(f"{file} is not a plain file; name the file to write")
    if file.exists() and not overwrite:
        raise StoreRefusedError(f"{file} exists; --force overwrites it")
