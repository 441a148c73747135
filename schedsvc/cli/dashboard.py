"""`schedsvc dashboard`."""

import signal
import socket
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from schedsvc.cli.errors import CommandError
from schedsvc.cli.options import Connection, client_command
from schedsvc.cli.output import say

Listen = Annotated[str, typer.Option(metavar="HOST:PORT", help="Where to serve the page.")]
DEFAULT_LISTEN = "127.0.0.1:8080"
_CALL_SECONDS = 8
"""So that a lost server is soon shown as lost."""


@client_command
def dashboard(
    connection: Connection,
    listen: Listen = DEFAULT_LISTEN,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Listen beyond loopback. The page has no login.")
    ] = False,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Another name that it is reached by.")
    ] = None,
    rack_label: Annotated[
        str, typer.Option(help="The node label to group by.", show_default="one ending in rack")
    ] = "",
) -> None:
    """Serve a read-only web page of the fleet, the queues and the waiting work."""
    serve_page(connection, listen, insecure, allow_host or (), rack_label)


def serve_page(
    connection: Connection,
    listen: str,
    insecure: bool = False,
    other_hosts: Sequence[str] = (),
    rack_label: str = "",
) -> None:
    """Until it is interrupted."""
    from schedsvc_client.channels import is_local

    try:
        import waitress

        from schedsvc_tools.dashboard.app import create_app
    except ImportError:
        raise CommandError(
            'the page needs the extra "dashboard": pip install ".[dashboard]"'
        ) from None
    host, _, port = listen.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise typer.BadParameter("expected HOST:PORT", param_hint="--listen")
    if not (insecure or is_local(listen)):
        raise CommandError(
            f"anyone who reaches {listen} would see all work; add --insecure for that"
        )
    hosts = ["localhost", "127.0.0.1", "[::1]", host, *other_hosts]
    hosts += [socket.gethostname()] * (not is_local(listen))
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with (
        socket.create_server((host.strip("[]"), int(port)), family=family) as listener,
        connection.client(timeout=min(connection.timeout, _CALL_SECONDS)) as client,
    ):
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        say(f"Serving http://{host}:{listener.getsockname()[1]}/")
        sys.stdout.flush()
        waitress.serve(create_app(client, hosts, rack_label), sockets=[listener], _quiet=True)
