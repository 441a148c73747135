"""Turns finished allocations into a trace that `simulate-trace` plays."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from schedsvc.v1.history_service_pb2 import HistoryEvent
from schedsvc.v1.node_pb2 import NodeStatus


class TraceJob(NamedTuple):
    """One row. The fields' names are the columns'."""

    job: str
    submit_s: int
    runtime_s: int
    requested_s: int | None
    tasks: int
    gpus_per_task: int
    queue: str
    user: str


def jobs_of(ends: Iterable[HistoryEvent]) -> list[TraceJob]:
    """A job for each workload that used GPUs and ran to its end. Shares are rounded up."""
    runs: defaultdict[tuple[str, int], list[HistoryEvent]] = defaultdict(list)
    for event in ends:
        run = event.allocation
        if run.device_milli and run.HasField("start_time_unix_ms") and not run.evicted:
            runs[event.workload, run.enqueue_time_unix_ms or run.start_time_unix_ms].append(event)
    first_ms, uses, jobs = min((ms for _, ms in runs), default=0), Counter[str](), []
    for (name, submit_ms), events in sorted(runs.items(), key=lambda each: each[0][::-1]):
        uses[name] += 1
        last = events[-1]
        length_ms = max(e.time_unix_ms - e.allocation.start_time_unix_ms for e in events)
        job = TraceJob(
            name if uses[name] == 1 else f"{name} ({uses[name]})",
            (submit_ms - first_ms) // 1000,
            max(round(length_ms / 1000), 1),
            math.ceil(last.allocation.max_runtime_ms / 1000) or None,
            len({each.allocation.name for each in events}),
            max(math.ceil(sum(e.allocation.device_milli.values()) / 1000) for e in events) or 1,
            last.queue,
            last.user,
        )
        jobs.append(job)
    return jobs


def fleet_for(jobs: Sequence[TraceJob], nodes: Iterable[NodeStatus]) -> dict[str, object]:
    """Today's GPUs as equal nodes, split among the queues by their use. Each gets at least what
    its largest job needs."""
    counts = [len(status.usage.devices) for status in nodes]
    size = max(*counts, *(job.gpus_per_task for job in jobs), 1)
    used, least = Counter[str](), Counter[str]()
    for job in jobs:
        used[job.queue] += job.tasks * job.gpus_per_task * job.runtime_s
        least[job.queue] = max(least[job.queue], math.ceil(job.tasks / (size // job.gpus_per_task)))
    per_second = sum(counts) / size / used.total()
    nodes_by_queue = {name: max(round(n * per_second), least[name]) for name, n in used.items()}
    return {"gpus_per_node": size, "nodes_by_queue": nodes_by_queue}
