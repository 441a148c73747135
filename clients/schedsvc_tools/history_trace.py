"""Turns finished allocations into a trace that `simulate-trace` plays."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from schedsvc.v1.history_service_pb2 import HistoryEvent
from schedsvc.v1.node_pb2 import NodeStatus
from schedsvc_client import Client
from schedsvc_tools.cards import WHOLE, cards_of
from schedsvc_tools.fleet import gpus_among
from schedsvc_tools.replay.table import is_reserved

_NAME_LENGTH = 180
"""With a quote and a number, it is within the 200 that a trace's names may have."""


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


def jobs_of(ends: Iterable[HistoryEvent], live: Collection[tuple[int, str]] = ()) -> list[TraceJob]:
    """A job for each workload that used GPUs and ran to its end, from the ends of its allocations
    in order. The `live_workloads` are left out. Shares are rounded up."""
    runs: defaultdict[tuple[int, str], list[HistoryEvent]] = defaultdict(list)
    for event in ends:
        run = event.allocation
        if run.gpu_milli and run.HasField("start_time_unix_ms"):
            runs[run.enqueue_time_unix_ms or run.start_time_unix_ms, event.workload].append(event)
    finished = [
        (submit_ms, name, events)
        for (submit_ms, name), events in sorted(runs.items())
        if events[-1].allocation.ran_to_end and (submit_ms, name) not in live
    ]
    return [_job(name, (ms - finished[0][0]) // 1000, events) for ms, name, events in finished]


def with_readable_names(jobs: Sequence[TraceJob], escape: Callable[[str], str]) -> list[TraceJob]:
    """With names that `simulate-trace` reads back, and tells apart."""

    def cells_of(names: Iterable[str]) -> dict[str, str]:
        distinct = [*filter(None, dict.fromkeys(names))]
        return {"": ""} | dict(zip(distinct, _cells(map(escape, distinct)), strict=True))

    queues, users = cells_of(job.queue for job in jobs), cells_of(job.user for job in jobs)
    return [
        job._replace(job=name, queue=queues[job.queue], user=users[job.user])
        for job, name in zip(jobs, _cells(escape(job.job) for job in jobs), strict=True)
    ]


def _cells(names: Iterable[str]) -> Iterator[str]:
    """A different one for each name."""
    uses = Counter[str]()
    for name in names:
        stem = name.replace("\ufeff", "")[:_NAME_LENGTH].strip()
        cell = stem = "'" + stem if is_reserved(stem) else stem
        while cell in uses:
            uses[stem] += 1
            cell = f"{stem} ({uses[stem]})"
        uses[cell] = 1
        yield cell


def _job(name: str, submit_s: int, ends: Sequence[HistoryEvent]) -> TraceJob:
    last = ends[-1]
    last_runs = {(e.allocation.namespace, e.allocation.name): e.allocation for e in ends}
    tasks = [run for run in last_runs.values() if run.ran_to_end]
    return TraceJob(
        name,
        submit_s,
        max(round(max(run.served_ms for run in tasks) / 1000), 1),
        math.ceil(last.allocation.max_runtime_ms / 1000) or None,
        len(tasks),
        max(math.ceil(sum(run.gpu_milli.values()) / WHOLE) for run in tasks) or 1,
        last.queue,
        last.user,
    )


def live_workloads(client: Client) -> set[tuple[int, str]]:
    """Each with the time at which it was enqueued, or else assigned."""
    enqueued = {(each.enqueue_time_unix_ms, each.name) for each in client.list_workloads()}
    return enqueued | {(e.start_time_unix_ms, e.workload) for e in client.list_allocations()}


def fleet_for(jobs: Sequence[TraceJob], nodes: Iterable[NodeStatus]) -> dict[str, object]:
    """Today's GPUs as equal nodes, split among the queues by their use. Each gets at least what
    its largest job needs."""
    counts = [round(sum(gpu.size for gpu in gpus_among(cards_of(s))) / WHOLE) for s in nodes]
    size = max(*counts, *(job.gpus_per_task for job in jobs), 1)
    used, least = Counter[str](), Counter[str]()
    for job in jobs:
        used[job.queue] += job.tasks * job.gpus_per_task * job.runtime_s
        least[job.queue] = max(least[job.queue], math.ceil(job.tasks / (size // job.gpus_per_task)))
    per_second = sum(counts) / size / used.total()
    nodes_by_queue = {name: max(round(n * per_second), least[name]) for name, n in used.items()}
    return {"gpus_per_node": size, "nodes_by_queue": nodes_by_queue}
