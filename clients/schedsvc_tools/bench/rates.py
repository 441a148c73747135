"""Placement rates on a server, measured the same way for every row."""

import secrets
import statistics
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import uvloop

from schedsvc.v1.task_pb2 import Task
from schedsvc_client import report
from schedsvc_tools.errors import ToolError
from schedsvc_tools.loadtest.drivers import Tally, schedule_batches
from schedsvc_tools.loadtest.workload import Load
from schedsvc_tools.local_server import LocalServer
from schedsvc_tools.sandbox import register_fleet

BATCH = 100
IN_FLIGHT = 4
ROUNDS = 5


@contextmanager
def fleet_server(
    load: Load, *, store: str | None = None, env: Mapping[str, str] | None = None
) -> Iterator[LocalServer]:
    """A server that has the load's nodes. Its figures count only if it passes an audit."""
    with LocalServer(store=store, env=env) as server:
        register(server, load)
        yield server
        audit(server)


def register(server: LocalServer, load: Load) -> None:
    with server.client() as client:
        register_fleet(client, "bench", load.fleet())


def audit(server: LocalServer) -> None:
    with server.client(timeout=600) as client:
        reply = client.audit()
    if findings := [*reply.drift, *reply.flags]:
        raise ToolError(f"the audit found: {findings[0]}")


def place_all(
    server: LocalServer, tasks: list[Task], batch: int = BATCH, in_flight: int = IN_FLIGHT
) -> Tally:
    async def drive() -> Tally:
        async with server.async_client() as client:
            return await schedule_batches(client, tasks, batch, in_flight)

    tally = uvloop.run(drive())
    if tally.unplaced:
        raise ToolError(f"{tally.unplaced} of {len(tasks)} tasks were not placed")
    return tally


def median_rate(
    server: LocalServer, load: Load, count: int, batch: int = BATCH, in_flight: int = IN_FLIGHT
) -> float:
    """Durable placements a second. One round is too short to trust, so it is repeated."""
    rates = []
    for _ in range(ROUNDS):
        tally = place_all(server, load.tasks(count, secrets.token_hex(3)), batch, in_flight)
        rates.append(tally.rate)
        with server.client() as client:
            for placements in tally.batches if batch > 1 else [tally.placements]:
                client.report_allocations(report(each, "exited") for each in placements)
    return statistics.median(rates)
