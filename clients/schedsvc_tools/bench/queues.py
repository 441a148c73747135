"""The victim search and the pending queue, on a full fleet of 8-GPU nodes."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from schedsvc.v1.task_pb2 import Task, Workload
from schedsvc_client import GPU, Client, node, queue, report, task, workload
from schedsvc_tools.bench.processor import busy_share
from schedsvc_tools.bench.rates import audit
from schedsvc_tools.bench.released import TODAY, Environment, beside_release
from schedsvc_tools.bench.sidecar import sidecar
from schedsvc_tools.bench.suite import Row, Run
from schedsvc_tools.errors import ToolError
from schedsvc_tools.local_server import LocalServer

_ROUNDS = 3
_BATCH = 1000
_IDLE_SECONDS = 3
_PATIENCE_SECONDS = 600
_RECLAIM_NOTE = (
    "One Schedule call with preempt, until its evictions and placements are durable; the median of "
    f"{_ROUNDS}. One queue fills every GPU with 1-GPU tasks, and the other is due half of them."
)
_PAUSE_NOTE = "The slowest of GetStatus calls made every 5 ms by another process."


def reclaim(run: Run) -> Iterator[Row]:
    nodes = run.scaled(500, least=4) // 2 * 2
    title = f"Reclaim half of {nodes} nodes for"
    large, small = _reclaim(nodes, 8, TODAY), _reclaim(nodes, 1, TODAY)
    yield beside_release(
        run,
        f"{title} {4 * nodes:,} tasks of 1 GPU",
        small.seconds,
        lambda env: _reclaim(nodes, 1, env).seconds,
        share=1 / 2,
        note=_RECLAIM_NOTE,
    )
    title, took = f"{title} {nodes // 2:,} tasks of 8 GPUs", large.seconds
    yield Row(title, f"{took:.2f} s", "under 1 s", took < 1, _RECLAIM_NOTE)
    yield _pause_row("Longest pause during a reclaim", max(large.pause_ms, small.pause_ms))


class _Reclaim(NamedTuple):
    seconds: float
    pause_ms: float


def _reclaim(nodes: int, gpus: int, env: Environment) -> _Reclaim:
    tasks = [_task(f"member-{index}", gpus) for index in range(4 * nodes // gpus)]
    gang, seconds, pauses = workload("gang", tasks, queue="due"), [], []
    for _ in range(_ROUNDS):
        with _full_fleet(nodes, env) as (server, client), sidecar("probe", server.address) as probe:
            started = time.perf_counter()
            reply = client.schedule(gang, preempt=True)
            seconds.append(time.perf_counter() - started)
            pauses.append(1000 * float(probe.communicate()[0]))
        if reply.unplaced or len(reply.evictions) != 4 * nodes:
            raise ToolError(f"{len(reply.evictions)} evicted, {len(reply.unplaced)} unplaced")
    return _Reclaim(statistics.median(seconds), max(pauses))


def backlog(run: Run) -> Iterator[Row]:
    nodes, count = run.scaled(500, least=4), run.scaled(10_000, least=50)
    for shapes in (1, count):
        waiting = [_lone(f"waiting-{i}", extra_bytes=i % shapes) for i in range(count)]
        title = f"{count:,} pending workloads, {'all alike' if shapes == 1 else 'no two alike'}"
        with _full_fleet(nodes) as (server, client):
            with sidecar("probe", server.address) as probe:
                started = time.perf_counter()
                _in_batches(client.enqueue, waiting)
                _until(lambda: client.get_workload(f"waiting-{count - 1}").HasField("reason"))
                yield Row(f"{title}: each has its reason", f"{time.perf_counter() - started:.1f} s")
                pause_ms = 1000 * float(probe.communicate()[0])
            yield _pause_row(f"{title}: longest pause", pause_ms)
            time.sleep(1)
            share = busy_share(server, _IDLE_SECONDS)
            yield Row(f"{title}: CPU while none can run", f"{share:.1%}", "under 1%", share < 0.01)
            yield Row(f"{title}: from an exit to a placement", f"{_refill_ms(client):.0f} ms")


def _task(name: str, gpus: int = 1, extra_bytes: int = 0) -> Task:
    return task(name, cpu=4 * gpus, memory=gpus * 2**34 + extra_bytes, gpus=gpus)


def _lone(name: str, extra_bytes: int = 0) -> Workload:
    return workload(name, _task(name, extra_bytes=extra_bytes), queue="greedy")


@contextmanager
def _full_fleet(nodes: int, env: Environment = TODAY) -> Iterator[tuple[LocalServer, Client]]:
    with LocalServer(env=env) as server, server.client(timeout=_PATIENCE_SECONDS) as client:
        client.register_nodes(node(f"n{i}", cpu=64, memory="512Gi", gpus=8) for i in range(nodes))
        client.put_queues(queue(name, quota={GPU: 4 * nodes}) for name in ("greedy", "due"))
        _in_batches(client.schedule, [_lone(f"running-{index}") for index in range(8 * nodes)])
        yield server, client
        audit(server)


def _in_batches(call: Callable[[list[Workload]], object], workloads: list[Workload]) -> None:
    for start in range(0, len(workloads), _BATCH):
        call(workloads[start : start + _BATCH])


def _until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise ToolError("the pending queue did not get there in time")
        time.sleep(0.002)


def _pause_row(title: str, pause_ms: float) -> Row:
    return Row(title, f"{pause_ms:.0f} ms", "under 100 ms", pause_ms < 100, _PAUSE_NOTE)


def _refill_ms(client: Client) -> float:
    delays = []
    for index, running in enumerate(client.list_allocations(node="n0")):
        started = time.perf_counter()
        client.report_allocations(report(running, "exited"))
        _until(lambda: client.get_workload(f"waiting-{index}").placed_count == 1)  # noqa: B023
        delays.append(1000 * (time.perf_counter() - started))
    return statistics.median(delays)
