"""Placement rates on a server, measured the same way for every row."""

import secrets
import statistics
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import uvloop

from schedsvc.v1.task_pb2 import Task
from schedsvc_client import AsyncClient, report
from schedsvc_tools.bench.processor import processor_seconds
from schedsvc_tools.errors import ToolError
from schedsvc_tools.loadtest.drivers import Tally, schedule_batches
from schedsvc_tools.loadtest.workload import Load
from schedsvc_tools.local_server import LocalServer
from schedsvc_tools.sandbox import register_fleet

BATCH = 100
IN_FLIGHT = 4
ROUNDS = 5

Driver = Callable[[AsyncClient, Sequence[Task]], Awaitable[Tally]]
IN_BATCHES: Driver = partial(schedule_batches, batch=BATCH, in_flight=IN_FLIGHT)


class Rate(NamedTuple):
    """Durable placements a second, and the processor time that each took."""

    per_second: float
    server_us: float
    """0 where it cannot be read."""
    client_us: float

    @property
    def cost(self) -> str:
        server = f"{self.server_us:,.0f} µs in the server and " if self.server_us else ""
        return f"a task takes {server}{self.client_us:,.0f} µs in the client"


@contextmanager
def fleet_server(
    load: Load, *, store: str | None = None, env: Mapping[str, str] | None = None
) -> Iterator[LocalServer]:
    """A server that has the load's nodes. Its figures count only if it passes an audit."""
    with LocalServer(store=store, env=env) as server:
        with server.client() as client:
            register_fleet(client, "bench", load.fleet())
        yield server
        audit(server)


def audit(server: LocalServer) -> None:
    with server.client(timeout=600) as client:
        reply = client.audit()
    if findings := [*reply.drift, *reply.flags]:
        raise ToolError(f"the audit found: {findings[0]}")


def place_all(server: LocalServer, tasks: Sequence[Task], driver: Driver = IN_BATCHES) -> Tally:
    async def drive() -> Tally:
        async with server.async_client() as client:
            return await driver(client, tasks)

    tally = uvloop.run(drive())
    if tally.unplaced:
        raise ToolError(f"{tally.unplaced} of {len(tasks)} tasks were not placed")
    return tally


def median_rate(server: LocalServer, load: Load, count: int, driver: Driver = IN_BATCHES) -> Rate:
    """One round is too short to trust, so it is repeated. Each round's tasks exit after it."""
    rounds = [
        _round(server, load.tasks(count, secrets.token_hex(3)), driver) for _ in range(ROUNDS)
    ]
    return Rate(*map(statistics.median, zip(*rounds, strict=True)))


def _round(server: LocalServer, tasks: Sequence[Task], driver: Driver) -> Rate:
    before = _processor_times(server)
    tally = place_all(server, tasks, driver)
    spent = [now - then for now, then in zip(_processor_times(server), before, strict=True)]
    placements = tally.placements
    with server.client() as client:
        for start in range(0, len(placements), BATCH):
            client.report_allocations(
                report(p, "exited") for p in placements[start : start + BATCH]
            )
    return Rate(tally.rate, *(1e6 * seconds / len(tasks) for seconds in spent))


def _processor_times(server: LocalServer) -> tuple[float, float]:
    return processor_seconds(server) if sys.platform == "linux" else 0.0, time.process_time()
