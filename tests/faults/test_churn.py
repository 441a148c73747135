"""Everything comes and goes under names that never repeat. Nothing may pile up."""

import itertools
import time

from schedsvc_client import node, report, task
from schedsvc_tools.local_server import LocalServer
from tests.faults.support import LONG, times

_NODES = 100
_TASKS_PER_ROUND = 50
_SHAPES_PER_ROUND = times(1, 10)
_LIVE_ROUNDS = 10
# What the server remembers on purpose has bounds. They are lowered so that even a slow machine
# reaches them early in the run, and any growth after that is a leak.
_SCALE = times(1, 20)
_BOUNDS = {
    "max-receipts": 50,
    "max-tombstones": 500,
    "max-watch-events": 500,
    "max-cycles": 10,
    "max-cache-bytes": 400_000,
    "snapshot-min-log-bytes": 100_000,
}


def fleet_node(number):
    labels = {"host": f"host-{number}"}
    return node(f"node-{number}", cpu=64, memory="512Gi", gpus=8, gpu_memory="80Gi", labels=labels)


def churn(client):
    """Yields after each round."""
    client.register_nodes([fleet_node(n) for n in range(_NODES)])
    live = []
    for number in itertools.count():
        shape = {"cpu": "500m", "gpus": 0.25, "labels": {"run": f"run-{number}"}}
        tasks = [
            task(f"t-{number}-{n}", memory=2**30 + number + n % _SHAPES_PER_ROUND, **shape)
            for n in range(_TASKS_PER_ROUND)
        ]
        with client.watch():
            placements = client.schedule(tasks).placements
        assert len(placements) == len(tasks)
        client.filter(client.pre_filter(tasks[0]).cycle_id)  # The cycle is never ended.
        client.report_allocations([report(each, "running") for each in placements])
        live.append(placements)
        if len(live) > _LIVE_ROUNDS:
            client.report_allocations([report(each, "exited") for each in live.pop(0)])
        if number % 10 == 0:
            client.register_nodes(fleet_node(_NODES + number // 10))
            client.remove_nodes(f"node-{number // 10}")
        yield


def test_memory_and_store_size_level_off():
    samples = []
    flags = [f"--{name}={bound * _SCALE}" for name, bound in _BOUNDS.items()]
    flags.append("--history-days=0")  # Its bound is one of time, and has a test of its own.
    with LocalServer(flags) as server, server.client() as client:
        began = time.monotonic()
        for rounds, _ in enumerate(churn(client), 1):
            stored = sum(path.stat().st_size for path in server.directory.glob("s.db*"))
            samples.append((client.get_status().resident_memory_bytes, stored))
            if time.monotonic() - began > 600 if LONG else rounds == 200:
                break
        assert not client.audit().drift
    print(f"{rounds} rounds, {rounds * _TASKS_PER_ROUND} tasks")
    for name, values in zip(("memory", "store"), zip(*samples, strict=True), strict=True):
        peaks = [max(values[n * rounds // 10 : (n + 1) * rounds // 10]) for n in range(10)]
        print(f"peak {name} by tenth, in MB:", *(f"{peak / 1e6:.1f}" for peak in peaks))
        assert max(peaks[5:]) < times(1.1, 1.05) * max(peaks[:5])
