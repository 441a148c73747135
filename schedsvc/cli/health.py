"""`schedsvc health`: a probe."""

import os
import re
from typing import Annotated

import typer

from schedsvc.cli.errors import CommandError
from schedsvc.cli.options import Connection, client_command


@client_command
def health(
    connection: Connection,
    live: Annotated[
        bool, typer.Option("--live", help="Ask only if it is alive, as a standby is.")
    ] = False,
) -> None:
    """Exit with 0 if the server is ready for calls, and with 1 if not.

    Without --server it looks where SCHEDSVC_HEALTH_LISTEN or SCHEDSVC_LISTEN puts the server.
    """
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    from schedsvc_client.channels import channel_options, parse_addresses
    from schedsvc_client.routing import plain_cause

    arguments = connection.client_arguments()
    address, tls = arguments["address"], arguments["tls"]
    if connection.server is None:
        if listen := os.environ.get("SCHEDSVC_HEALTH_LISTEN"):
            address, tls = _reachable(listen), None
        elif listen := os.environ.get("SCHEDSVC_LISTEN"):
            address = _reachable(listen)
    try:
        address, *others = parse_addresses(address)
        if others:
            raise CommandError("health asks one server: give --server a single address")
        options = channel_options(address, tls)
        with (
            grpc.secure_channel(address, tls.credentials(), options)
            if tls
            else grpc.insecure_channel(address, options)
        ) as channel:
            request = health_pb2.HealthCheckRequest(service="liveness" if live else "")
            reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=connection.timeout)
    except grpc.RpcError as error:
        cause = plain_cause(error.details() or "")
        raise CommandError(f"no answer from {address}: {cause}") from None
    except ValueError as error:
        raise CommandError(str(error)) from None
    if reply.status != health_pb2.HealthCheckResponse.SERVING:
        raise CommandError(f"the server at {address} is alive, but not ready")
    print("alive" if live else "ready")


def _reachable(listen: str) -> str:
    """A server that listens on every address also listens on loopback."""
    return re.sub(r"^(0\.0\.0\.0|\[::\]):", "127.0.0.1:", listen.strip())
