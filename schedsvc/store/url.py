"""Opens the store that a URL names."""

import os
import re
from pathlib import Path

from schedsvc.store.base import Store
from schedsvc.store.errors import StoreRefusedError
from schedsvc.store.sqlite import SqliteStore

DEFAULT_CELL = "default"
DEFAULT_LEASE_SECONDS = 5.0
_CELL_NAME = re.compile(r"[A-Za-z0-9._-]{1,63}")


async def open_store(
    url: str,
    *,
    cell: str = DEFAULT_CELL,
    lease_seconds: float = DEFAULT_LEASE_SECONDS,
    read_only: bool = False,
) -> Store:
    """Opens a store, and unless `read_only` creates it if it is missing."""
    scheme, _, rest = url.partition("://")
    if scheme.lower() == "sqlite":
        if cell != DEFAULT_CELL:
            raise StoreRefusedError("cells need PostgreSQL; with SQLite, give each its own file")
        return await SqliteStore.open(_sqlite_path(rest), read_only=read_only)
    if scheme.lower() in ("postgresql", "postgres", "postgresql+psycopg"):
        if not _CELL_NAME.fullmatch(cell):
            raise StoreRefusedError("a cell's name is 1 to 63 letters, digits, '.', '_' or '-'")
        # Imported late: loading psycopg would slow the start of every server on SQLite.
        from schedsvc.store.postgres import PostgresStore

        url = f"postgresql://{rest}"
        return await PostgresStore.open(url, cell, lease_seconds, read_only=read_only)
    # The text is not echoed: it may hold a password.
    raise StoreRefusedError("the store must be sqlite:///FILE or postgresql://USER@HOST/DATABASE")


def _sqlite_path(rest: str) -> Path:
    name = rest.removeprefix("/")
    if name in (rest, "", ":memory:"):
        raise StoreRefusedError(
            "a SQLite store is a file: sqlite:///relative/path.db or sqlite:////absolute/path.db"
        )
    # Taken as a part of the name, an option would start an empty store beside the real one.
    if re.search(r"\?\w+=", name):
        raise StoreRefusedError("a SQLite store is sqlite:///FILE, with no ?OPTION=VALUE after it")
    path = Path(os.path.expanduser(name))
    if not os.path.isdir(path.parent):
        hint = "" if path.is_absolute() else f"; an absolute path is sqlite:////{name}"
        raise StoreRefusedError(f"the store's folder {path.parent.absolute()} does not exist{hint}")
    return path
