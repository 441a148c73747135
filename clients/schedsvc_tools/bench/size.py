"""How the service holds up as its state grows."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from schedsvc_client import task
from schedsvc_tools.bench.rates import (
    BATCH,
    Rate,
    audit,
    fleet_server,
    median_rate,
    place_all,
)
from schedsvc_tools.bench.released import TODAY, Environment, beside_release
from schedsvc_tools.bench.sidecar import sidecar
from schedsvc_tools.bench.suite import CannotRunError, Row, Run
from schedsvc_tools.errors import ToolError
from schedsvc_tools.loadtest.drivers import schedule_batches
from schedsvc_tools.loadtest.workload import Load
from schedsvc_tools.local_postgres import LocalPostgres, find_postgres
from schedsvc_tools.local_server import LocalServer
from schedsvc_tools.sandbox import register_fleet

_FILL_STEP = 20_000
_RESTARTS = 3
_PATIENCE_SECONDS = 600
_NOTE = (
    f"Rates are of the plain workload, in batches of {BATCH} with 6 shapes. The allocations that "
    "fill the cluster have its 3 smallest shapes, so that they fit."
)
_PAUSE_NOTE = (
    "The slowest of GetStatus calls made every 5 ms by another process, while the cluster fills "
    "and then churns. It includes waiting behind other calls."
)
_RESTART_NOTE = (
    f"From the start of the process until it serves; the median of {_RESTARTS}. Each server opens "
    "the SQLite store that it filled itself, by the same calls."
)
_TAKEOVER_NOTE = (
    "From kill -9 of the leader until the standby has placed a task. It includes the wait for the "
    "lease, which lasts 5 s. The standby was started on the full store, and then followed churn."
)


@dataclass(frozen=True)
class Filled:
    """A full server's figures."""

    rate: Rate
    memory_mib: float
    pause_ms: float


def full(run: Run) -> Iterator[Row]:
    load, allocations = Load(run.nodes), 30 * run.nodes
    title = f"{allocations:,} allocations"
    with fleet_server(load, env=TODAY) as server:
        empty = median_rate(server, load, run.pods)
        got = _fill(server, load, allocations, run.pods)
        seconds = _restart_seconds(server, allocations)
    yield _rate_row(f"{title}: rate", got.rate, empty, 0.8)
    yield Row(f"{title}: RSS", f"{got.memory_mib:.0f} MiB", "under 500 MiB", got.memory_mib < 500)
    pause = got.pause_ms
    yield Row(f"{title}: longest pause", f"{pause:.0f} ms", "100 ms", pause <= 100, _PAUSE_NOTE)

    def of_release(env: Environment) -> float:
        with fleet_server(load, env=env) as server:
            median_rate(server, load, run.pods)
            _fill(server, load, allocations, run.pods)
            return _restart_seconds(server, allocations)

    title = f"{title}: ready after kill -9"
    yield beside_release(run, title, seconds, of_release, share=1 / 3, note=_RESTART_NOTE)


def huge(run: Run) -> Iterator[Row]:
    if find_postgres() is None:
        raise CannotRunError("PostgreSQL is not installed")
    small, load, allocations = Load(run.nodes), Load(20 * run.nodes), 200 * run.nodes
    title = f"{load.nodes:,} nodes, {allocations:,} allocations, PostgreSQL"
    with LocalPostgres() as database:
        with fleet_server(small, store=database.create_database()) as server:
            empty = median_rate(server, small, run.pods)
        store = database.create_database()
        with LocalServer(store=store) as leader:
            with leader.client() as client:
                register_fleet(client, "bench", load.fleet())
            got = _fill(leader, load, allocations, run.pods, batch=10 * BATCH)
            yield _rate_row(f"{title}: rate", got.rate, empty, 0.5, f" of {small.nodes:,} nodes")
            mib = got.memory_mib
            yield Row(f"{title}: RSS", f"{mib:,.0f} MiB", "under 1,536 MiB", mib < 1536)
            yield Row(f"{title}: longest pause", f"{got.pause_ms:.0f} ms", note=_PAUSE_NOTE)
            yield from _takeover(run, title, leader, load, allocations)


def _takeover(
    run: Run, title: str, leader: LocalServer, load: Load, allocations: int
) -> Iterator[Row]:
    started = time.perf_counter()
    standby = LocalServer(store=leader.store, start_timeout=_PATIENCE_SECONDS).open(wait=False)
    try:
        standby.wait_until_standing_by()
        yield Row(f"{title}: a new standby is ready", f"{time.perf_counter() - started:.1f} s")
        median_rate(leader, load, run.pods)
        started = time.perf_counter()
        leader.kill()
        standby.wait_until_serving()
        with standby.client(timeout=_PATIENCE_SECONDS) as client:
            placed = len(client.schedule(task("first", cpu=1)).placements)
        seconds = time.perf_counter() - started
        if not placed:
            raise ToolError("the new leader placed nothing")
        _expect_allocations(standby, allocations + 1)
        measured = f"{seconds:.1f} s; its RSS {_memory_mib(standby):,.0f} MiB"
        audit(standby)
        yield Row(f"{title}: takeover", measured, "10 s", seconds <= 10, _TAKEOVER_NOTE)
    finally:
        standby.close()


def _rate_row(title: str, rate: Rate, empty: Rate, share: float, of: str = "") -> Row:
    ours, baseline = rate.per_second, empty.per_second
    measured = f"{ours:,.0f}/s; the empty cluster{of} {baseline:,.0f}/s ({ours / baseline:.0%})"
    return Row(title, f"{measured}; {rate.cost}", f"{share:.0%}", ours >= share * baseline, _NOTE)


def _fill(
    server: LocalServer, load: Load, allocations: int, churn: int, batch: int = BATCH
) -> Filled:
    driver = partial(schedule_batches, batch=batch, in_flight=4 if batch == BATCH else 2)
    with sidecar("probe", server.address) as probe:
        for done in range(0, allocations, _FILL_STEP):
            count = min(_FILL_STEP, allocations - done)
            place_all(server, replace(load, shapes=3).tasks(count, f"fill-{done}"), driver)
        median_rate(server, load, churn)
        pause_ms = 1000 * float(probe.communicate()[0])
    return Filled(median_rate(server, load, churn), _memory_mib(server), pause_ms)


def _memory_mib(server: LocalServer) -> float:
    with server.client() as client:
        return client.get_status().resident_memory_bytes / 2**20


def _restart_seconds(server: LocalServer, allocations: int) -> float:
    times = []
    for _ in range(_RESTARTS):
        server.kill()
        started = time.perf_counter()
        server.start()
        times.append(time.perf_counter() - started)
        _expect_allocations(server, allocations)
    return statistics.median(times)


def _expect_allocations(server: LocalServer, count: int) -> None:
    with server.client() as client:
        if (found := client.get_status().allocation_count) != count:
            raise ToolError(f"the server has {found} of {count} allocations")
