"""`schedsvc queue`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from schedsvc.cli.completion import names_of
from schedsvc.cli.errors import require_all
from schedsvc.cli.options import Connection, Format, Output, client_command
from schedsvc.cli.output import confirm, warn
from schedsvc.cli.values import flag, pairs

if TYPE_CHECKING:
    from schedsvc.v1.queue_pb2 import QueueStatus
    from schedsvc_client import Client

app = typer.Typer(help="Create, change and remove queues.", no_args_is_help=True)


def _amounts(help_text: str) -> Any:
    return typer.Option(metavar="KEY=AMOUNT", help=f"{help_text} KEY=none takes one away.")


def _time(help_text: str) -> Any:
    return typer.Option(metavar="TIME", help=f"{help_text} Or none.")


def _number(help_text: str, least: int = -(2**31)) -> Any:
    return typer.Option(min=least, max=2**31 - 1, metavar="N", help=help_text)


def device_drivers(client: "Client") -> set[str]:
    """Only the nodes tell a device driver, counted in thousandths, from a resource."""
    return {each.driver for status in client.list_nodes() for each in status.node.device_lists}


def warn_if_unknown(queues: "Iterable[QueueStatus]", name: str) -> None:
    """An empty answer for `--queue` would hide a typing error."""
    if name != "default" and all(status.queue.name != name for status in queues):
        warn(f"there is no queue {name}")


def with_those_below(client: "Client", name: str) -> set[str]:
    from schedsvc_tools.queue_tree import subtree

    queues = client.list_queues()
    warn_if_unknown(queues, name)
    return subtree(queues, name)


@app.command()
@client_command
def put(
    connection: Connection,
    name: Annotated[
        str, typer.Argument(help="The queue.", show_default=False, autocompletion=names_of("queue"))
    ] = "",
    file: Annotated[str, typer.Option("--file", "-f", help="A tree of queues; - is stdin.")] = "",
    parent: Annotated[
        str | None,
        typer.Option(help="The queue that it divides.", autocompletion=names_of("queue")),
    ] = None,
    quota: Annotated[list[str] | None, _amounts("Its guarantee, as nvidia.com/gpu=16.")] = None,
    limit: Annotated[list[str] | None, _amounts("Its ceiling.")] = None,
    user_limit: Annotated[list[str] | None, _amounts("The ceiling for each user.")] = None,
    weight: Annotated[int | None, _number("Its part of the surplus.", least=0)] = None,
    priority: Annotated[int | None, _number("A higher one gets the surplus first.")] = None,
    max_priority: Annotated[int | None, _number("Caps its work's priority.")] = None,
    order: Annotated[str | None, typer.Option(metavar="arrival|shortest")] = None,
    movable: Annotated[bool | None, typer.Option(help="Its work may be moved.")] = None,
    min_runtime: Annotated[str | None, _time("No eviction before this.")] = None,
    max_runtime: Annotated[str | None, _time("Work is stopped after this.")] = None,
    driver: Annotated[
        list[str] | None, typer.Option(help="A key that counts devices, though no node has it yet.")
    ] = None,
    output: Output = Format.TEXT,
) -> None:
    """Create a queue, or change what the flags name. A file replaces each queue that it names."""
    from schedsvc.v1.queue_pb2 import Queue
    from schedsvc_tools.queue_file import QueueSettings, changed, read_queue_file

    settings = QueueSettings(
        name,
        parent,
        pairs(quota, "--quota"),
        pairs(limit, "--limit"),
        pairs(user_limit, "--user-limit"),
        weight,
        priority,
        max_priority,
        order,
        movable,
        min_runtime=min_runtime,
        max_runtime=max_runtime,
    )
    if (settings != QueueSettings()) if file else not name:
        raise typer.BadParameter("give either a NAME with its flags, or --file")
    with connection.client() as client:
        drivers = device_drivers(client).union(driver or ())
        known = {status.queue.name: status.queue for status in client.list_queues()}
        if file:
            queues = read_queue_file(file, drivers)
        else:
            with flag():
                queues = [changed(known.get(name, Queue()), settings, drivers)]
        reply = client.put_queues(queues)
    for warning in reply.warnings:
        warn(warning)
    done = {each.name: "configured" if each.name in known else "created" for each in queues}
    confirm("queue", done, output)


@app.command()
@client_command
def remove(
    connection: Connection,
    names: Annotated[
        list[str],
        typer.Argument(metavar="NAME...", show_default=False, autocompletion=names_of("queue")),
    ],
    output: Output = Format.TEXT,
) -> None:
    """Remove queues that have no work and no queues below them."""
    with connection.client() as client:
        require_all("queue", names, {status.queue.name for status in client.list_queues()})
        client.remove_queues(names)
    confirm("queue", dict.fromkeys(names, "removed"), output)
