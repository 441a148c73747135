"""Names from the server, for the shell's completion."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import fields
from typing import TYPE_CHECKING

import typer

from schedsvc.cli.errors import CommandError
from schedsvc.cli.options import Connection

if TYPE_CHECKING:
    from schedsvc_client import Client

_PATIENCE_SECONDS = 2
_NAMES: dict[str, Callable[["Client"], Iterable[str]]] = {
    "workload": lambda client: (each.name for each in client.list_workloads()),
    "node": lambda client: (each.node.name for each in client.list_nodes()),
    "queue": lambda client: (each.queue.name for each in client.list_queues()),
    "window": lambda client: (each.name for each in client.list_windows()),
}


def names_of(*kinds: str) -> Callable[[typer.Context], list[str]]:
    """A parameter's `autocompletion`. It offers nothing if the server does not answer."""

    def complete(ctx: typer.Context) -> list[str]:
        from schedsvc_client import SchedsvcError

        given = {each.name: ctx.params.get(each.name) for each in fields(Connection)}
        connection = Connection(**{name: value for name, value in given.items() if value})
        with (
            suppress(SchedsvcError, CommandError, OSError),
            connection.client(timeout=_PATIENCE_SECONDS) as client,
        ):
            return [name for kind in kinds for name in _NAMES[kind](client) if name.isprintable()]
        return []

    return complete
