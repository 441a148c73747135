"""`schedsvc backup` and `schedsvc restore`."""

import asyncio
from collections.abc import Coroutine
from pathlib import Path
from typing import Annotated

import typer

from schedsvc.cli.errors import CommandError
from schedsvc.store import DEFAULT_CELL, Position, StoreError
from schedsvc.store import backup as backups

_Store = Annotated[
    str,
    typer.Option(
        envvar="SCHEDSVC_STORE", metavar="URL", help="sqlite:///FILE or postgresql://HOST/DATABASE."
    ),
]
_Cell = Annotated[
    str, typer.Option(envvar="SCHEDSVC_CELL", metavar="NAME", help="The cell, on PostgreSQL.")
]


def backup(
    file: Annotated[str, typer.Argument(metavar="FILE", help="The backup to write.")],
    store: _Store,
    cell: _Cell = DEFAULT_CELL,
    force: Annotated[bool, typer.Option("--force", help="Overwrite FILE if it exists.")] = False,
) -> None:
    """Copy a store to a file, even while it is being served."""
    position = _run(backups.back_up(store, cell, _path(file), overwrite=force))
    print(f"backed up revision {position.revision}")


def restore(
    file: Annotated[str, typer.Argument(metavar="FILE", help="The backup to read.")],
    store: _Store,
    cell: _Cell = DEFAULT_CELL,
    force: Annotated[
        bool, typer.Option("--force", help="Overwrite a store that holds a state.")
    ] = False,
) -> None:
    """Fill a store from a backup of either kind of store. Stop its servers first."""
    position = _run(backups.restore(_path(file), store, cell, overwrite=force))
    print(f"restored revision {position.revision} in the new epoch {position.epoch}")


def _path(file: str) -> Path:
    if "://" in file:
        raise CommandError("FILE is a path, not a URL; name the store with --store")
    return Path(file)


def _run(work: Coroutine[None, None, Position]) -> Position:
    try:
        return asyncio.run(work)
    except StoreError as error:
        raise CommandError(str(error)) from None
