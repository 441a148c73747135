"""`schedsvc kube-bridge`."""

import functools
import gc
import sys
from pathlib import Path
from typing import Annotated

import typer

from schedsvc.cli.errors import CommandError
from schedsvc.cli.options import Connection, client_command

_MANAGER = "kubernetes"


@client_command
def kube_bridge(
    connection: Connection,
    kubeconfig: Annotated[
        Path | None,
        typer.Option(
            help="How to reach the cluster.",
            exists=True,
            dir_okay=False,
            show_default="the pod's service account, or else kubectl's file",
        ),
    ] = None,
    scheduler_name: Annotated[
        str, typer.Option(help="Place the pods that have this spec.schedulerName.")
    ] = "schedsvc",
    health_listen: Annotated[
        str | None, typer.Option(help="Serve /livez and /readyz here.", metavar="HOST:PORT")
    ] = None,
) -> None:
    """Schedule a Kubernetes cluster's pods through a server."""
    import uvloop

    from schedsvc.server.logs import configure_logs

    try:
        from schedsvc_kube.bridge.api import ConfigurationError
        from schedsvc_kube.bridge.process import Bridge
    except ModuleNotFoundError as error:
        raise CommandError(
            f"{error.name} is missing; the bridge needs `pip install 'schedsvc[kube]'`"
        ) from None

    health = _host_and_port(health_listen) if health_listen else None
    configure_logs("info", stream=sys.stderr)
    gc.freeze()  # The client library's thousands of classes need not be looked through again.
    # A manager of its own keeps the bridge's syncs away from what others have registered.
    new_client = functools.partial(connection.async_client, manager=connection.manager or _MANAGER)
    try:
        uvloop.run(Bridge(new_client, scheduler_name).run(kubeconfig, health))
    except ConfigurationError as error:
        raise CommandError(f"{kubeconfig or 'the kubeconfig'}: {error}") from None


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and len(port) <= 5 and int(port) < 2**16):
        raise CommandError(f"--health-listen: expected HOST:PORT, not {address!r}")
    return host.strip("[]"), int(port)
