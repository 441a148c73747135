"""`schedsvc cordon`, `uncordon` and `window`."""

from typing import Annotated

import typer

from schedsvc.cli.completion import names_of
from schedsvc.cli.errors import require_all
from schedsvc.cli.options import Connection, Format, Output, client_command
from schedsvc.cli.output import confirm, warn
from schedsvc.cli.values import duration_ms, instant_ms, pairs

window = typer.Typer(help="Book nodes for maintenance, or for one queue.", no_args_is_help=True)

_Nodes = Annotated[
    list[str],
    typer.Argument(metavar="NODE...", show_default=False, autocompletion=names_of("node")),
]


@client_command
def cordon(connection: Connection, nodes: _Nodes, output: Output = Format.TEXT) -> None:
    """Close nodes to new work. What runs there stays."""
    with connection.client() as client:
        client.cordon_nodes(nodes)
    confirm("node", dict.fromkeys(nodes, "cordoned"), output)


@client_command
def uncordon(connection: Connection, nodes: _Nodes, output: Output = Format.TEXT) -> None:
    """Open cordoned nodes again."""
    with connection.client() as client:
        client.cordon_nodes(nodes, undo=True)
    confirm("node", dict.fromkeys(nodes, "uncordoned"), output)


@window.command()
@client_command
def put(
    connection: Connection,
    name: Annotated[str, typer.Argument(help="The window.", show_default=False)],
    start: Annotated[
        str, typer.Option(help="now, a time from now such as 2h, or a date: YYYY-MM-DDTHH:MM.")
    ],
    length: Annotated[str, typer.Option("--for", metavar="TIME", help="Such as 4h.")],
    node: Annotated[
        list[str] | None, typer.Option(help="A node to book.", autocompletion=names_of("node"))
    ] = None,
    selector: Annotated[
        list[str] | None, typer.Option("--selector", "-l", help="Nodes with labels KEY=VALUE.")
    ] = None,
    everywhere: Annotated[bool, typer.Option("--all", help="Every node.")] = False,
    queue: Annotated[
        str, typer.Option(help="The queue that may use them.", autocompletion=names_of("queue"))
    ] = "",
    evict: Annotated[bool, typer.Option("--evict", help="Stop other work at its start.")] = False,
    output: Output = Format.TEXT,
) -> None:
    """Keep nodes from one time to another. Before it, only work that ends in time starts there."""
    from schedsvc.v1.common_pb2 import Selector
    from schedsvc.v1.window_pb2 import Window
    from schedsvc_tools.words import now_ms

    if [bool(node), bool(selector), everywhere].count(True) != 1:
        raise typer.BadParameter("give one of --node, --selector and --all")
    start_ms = instant_ms(start, "--start", 1)
    end_ms = start_ms + (duration_ms(length, "--for") or 0)
    if end_ms <= now_ms():
        raise typer.BadParameter(f"a window of {length} from {start} is over", param_hint="--start")
    booked = Window(
        name=name,
        start_time_unix_ms=start_ms,
        end_time_unix_ms=end_ms,
        nodes=node or (),
        selector=None if node else Selector(labels=pairs(selector, "--selector")),
        queue=queue,
        evict=evict,
    )
    with connection.client() as client:
        known = {each.node.name for each in client.list_nodes(selector=booked.selector)}
        require_all("node", node or (), known)
        client.put_windows(booked)
    if not known:
        warn("the window covers no node now")
    confirm("window", {name: "booked"}, output)


@window.command()
@client_command
def remove(
    connection: Connection,
    names: Annotated[
        list[str],
        typer.Argument(metavar="NAME...", show_default=False, autocompletion=names_of("window")),
    ],
    output: Output = Format.TEXT,
) -> None:
    """Call windows off, or end them early."""
    with connection.client() as client:
        require_all("window", names, {each.name for each in client.list_windows()})
        client.remove_windows(names)
    confirm("window", dict.fromkeys(names, "removed"), output)
