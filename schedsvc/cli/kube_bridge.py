"""`schedsvc kube-bridge`."""

import functools
import gc
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from schedsvc.cli.errors import CommandError
from schedsvc.cli.options import Connection, client_command

_MANAGER = "kubernetes"
_LEASE = re.compile(r"[a-z0-9][-a-z0-9]{0,62}/[a-z0-9][-.a-z0-9]{0,252}")


@client_command
def kube_bridge(
    connection: Connection,
    kubeconfig: Annotated[
        Path | None,
        typer.Option(
            help="How to reach the cluster.",
            exists=True,
            dir_okay=False,
            show_default="kubectl's files, or else the pod's service account",
        ),
    ] = None,
    context: Annotated[
        str, typer.Option(help="The kubeconfig's context.", show_default="the current one")
    ] = "",
    scheduler_name: Annotated[
        str, typer.Option(help="Place the pods that have this spec.schedulerName.")
    ] = "schedsvc",
    health_listen: Annotated[
        str | None,
        typer.Option(help="Serve /livez, /readyz and /metrics here.", metavar="HOST:PORT"),
    ] = None,
    lease: Annotated[
        str | None,
        typer.Option(help="Schedule only while holding this Lease.", metavar="NAMESPACE/NAME"),
    ] = None,
    lease_seconds: Annotated[
        int, typer.Option(help="How long a silent leader keeps the Lease.", min=2, max=3600)
    ] = 15,
) -> None:
    """Schedule a Kubernetes cluster's pods through a server."""
    import uvloop

    from schedsvc.server.logs import configure_logs

    try:
        from schedsvc_kube.bridge.kubeconfig import ConfigurationError
        from schedsvc_kube.bridge.process import Bridge
    except ModuleNotFoundError as error:
        raise CommandError(
            f"{error.name} is missing; the bridge needs `pip install 'schedsvc[kube]'`"
        ) from None

    health = _host_and_port(health_listen) if health_listen else None
    if lease is not None and not _LEASE.fullmatch(lease):
        raise CommandError(f"--lease: expected NAMESPACE/NAME in lower case, not {lease!r}")
    configure_logs("info", stream=sys.stderr)
    gc.freeze()  # The client library's thousands of classes need not be looked through again.
    gc.set_threshold(20_000)  # Nearly all that a bind allocates is freed before then.
    # A manager of its own keeps the bridge's syncs away from what others have registered.
    new_client = functools.partial(connection.async_client, manager=connection.manager or _MANAGER)
    bridge = Bridge(new_client, scheduler_name, lease, lease_seconds)
    try:
        uvloop.run(bridge.run(kubeconfig, health, context))
    except ConfigurationError as error:
        raise CommandError(f"{kubeconfig or 'the kubeconfig'}: {error}") from None


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and len(port) <= 5 and int(port) < 2**16):
        raise CommandError(f"--health-listen: expected HOST:PORT, not {address!r}")
    return host.strip("[]"), int(port)
