"""`schedsvc demo`."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import typer

from schedsvc.cli.dashboard import DEFAULT_LISTEN, Listen, serve_page
from schedsvc.cli.options import Connection, own_server_command
from schedsvc.cli.output import print_table, say


@own_server_command
def demo(
    connection: Connection,
    dashboard: Annotated[
        bool, typer.Option("--dashboard", help="Serve the web page of a busy made-up fleet.")
    ] = False,
    listen: Listen = DEFAULT_LISTEN,
) -> None:
    """Show a small GPU fleet, one cycle, a commit and a refused conflict."""
    if dashboard:
        _show_busy_fleet(connection, listen)
        return
    from schedsvc.cli import rows
    from schedsvc_tools.demo import run_demo
    from schedsvc_tools.sandbox import TOOL_LABEL

    with connection.or_own_server() as target, target.client() as client:
        for number, step in enumerate(run_demo(client), 1):
            say(f"{number}. {step.title}", "bold")
            for line in step.lines:
                say(f"   {line}")
            say()
        fleet = client.list_nodes(selector={TOOL_LABEL: "demo"})
    print_table(rows.NODE_HEADERS, map(rows.node_row, fleet))


def _show_busy_fleet(connection: Connection, listen: str) -> None:
    from schedsvc_tools.dashboard.made_up import MadeUpFleet

    if connection.server is not None:
        raise typer.BadParameter(
            "makes up queues and work, so it takes no --server", param_hint="--dashboard"
        )
    done = threading.Event()
    with connection.or_own_server() as own, own.client() as client, ThreadPoolExecutor(1) as pool:
        fleet = MadeUpFleet(client)
        fleet.start()

        def play() -> None:
            while not done.wait(1):
                fleet.step()

        playing = pool.submit(play)
        try:
            serve_page(own, listen)
        finally:
            done.set()
        playing.result()
