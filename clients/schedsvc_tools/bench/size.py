"""How the service holds up as its state grows."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from schedsvc_tools.bench.rates import BATCH, audit, median_rate, place_all, register
from schedsvc_tools.bench.sidecar import sidecar
from schedsvc_tools.bench.suite import Row, Run
from schedsvc_tools.errors import ToolError
from schedsvc_tools.loadtest.workload import Load
from schedsvc_tools.local_server import LocalServer

_FILL_STEP = 20_000
_NOTE = (
    f"Rates are of the plain workload, in batches of {BATCH} with 6 shapes. The allocations that "
    "fill the cluster have its 3 smallest shapes, so that they fit."
)
_PAUSE_NOTE = (
    "The slowest of GetStatus calls made every 5 ms by another process, while the cluster fills "
    "and then churns. It includes waiting behind other calls."
)
_MEMORY_NOTE = (
    "In proportion: the idle server, plus the smaller cluster's memory for each node and for each "
    "allocation. A tenth is allowed for noise."
)


@dataclass(frozen=True)
class Growth:
    """One server, measured as it fills. Memory is in MiB."""

    nodes: int
    allocations: int
    empty_rate: float
    full_rate: float
    idle_memory: float
    empty_memory: float
    full_memory: float
    pause_ms: float
    restart_seconds: float


def full(run: Run) -> Iterator[Row]:
    got = _smaller(run)
    title = f"{got.allocations:,} allocations"
    yield _rate_row(f"{title}: rate", got.full_rate, got.empty_rate, 0.8)
    memory, seconds, pause = got.full_memory, got.restart_seconds, got.pause_ms
    yield Row(f"{title}: RSS", f"{memory:.0f} MiB", "under 500 MiB", memory < 500)
    yield Row(f"{title}: ready after kill -9", f"{seconds:.1f} s", "10 s", seconds <= 10)
    yield Row(f"{title}: longest pause", f"{pause:.0f} ms", "100 ms", pause <= 100, _PAUSE_NOTE)


def huge(run: Run) -> Iterator[Row]:
    small = _smaller(run)
    got = _grow(run, 10 * run.nodes, 100 * run.nodes)
    title = f"{got.nodes:,} nodes, {got.allocations:,} allocations"
    yield _rate_row(f"{title}: rate", got.full_rate, small.empty_rate, 1 / 3)
    expected = (
        small.idle_memory
        + (small.empty_memory - small.idle_memory) * got.nodes / small.nodes
        + (small.full_memory - small.empty_memory) * got.allocations / small.allocations
    )
    target, met = f"in proportion: {expected:.0f} MiB", got.full_memory <= 1.1 * expected
    yield Row(f"{title}: RSS", f"{got.full_memory:.0f} MiB", target, met, _MEMORY_NOTE)
    recovery = f"{got.restart_seconds:.1f} s; longest pause {got.pause_ms:.0f} ms"
    yield Row(f"{title}: ready after kill -9", recovery, note=_PAUSE_NOTE)


def _smaller(run: Run) -> Growth:
    return run.once(_grow, run.nodes, 30 * run.nodes)


def _rate_row(title: str, rate: float, baseline: float, share: float) -> Row:
    measured = f"{rate:,.0f}/s; the empty cluster {baseline:,.0f}/s ({rate / baseline:.0%})"
    return Row(title, measured, f"{share:.0%}", rate >= share * baseline, _NOTE)


def _grow(run: Run, nodes: int, allocations: int) -> Growth:
    load = Load(nodes)
    with LocalServer() as server:
        idle_memory = _memory(server)
        register(server, load)
        empty_memory = _memory(server)
        empty_rate = median_rate(server, load, run.pods)
        with sidecar("probe", server.address) as probe:
            for done in range(0, allocations, _FILL_STEP):
                count = min(_FILL_STEP, allocations - done)
                place_all(server, replace(load, shapes=3).tasks(count, f"fill-{done}"))
            median_rate(server, load, run.pods)
            pause_ms = 1000 * float(probe.communicate()[0])
        full_rate = median_rate(server, load, run.pods)
        full_memory = _memory(server)
        restart_seconds = _restart(server, allocations)
        audit(server)
    return Growth(
        nodes=nodes,
        allocations=allocations,
        empty_rate=empty_rate,
        full_rate=full_rate,
        idle_memory=idle_memory,
        empty_memory=empty_memory,
        full_memory=full_memory,
        pause_ms=pause_ms,
        restart_seconds=restart_seconds,
    )


def _memory(server: LocalServer) -> float:
    with server.client() as client:
        return client.get_status().resident_memory_bytes / 2**20


def _restart(server: LocalServer, allocations: int) -> float:
    server.kill()
    started = time.perf_counter()
    server.start()
    seconds = time.perf_counter() - started
    with server.client() as client:
        if (found := client.get_status().allocation_count) != allocations:
            raise ToolError(f"{found} of {allocations} allocations came back after the restart")
    return seconds
