"""Where and when a trace's jobs ran, and what that meant for their users."""

import csv
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from schedsvc_tools.job_traces.trace import JobTrace, TraceJob
from schedsvc_tools.replay.files import as_text

_SLOWDOWN_FLOOR_S = 10


class Stint(NamedTuple):
    """One unbroken run of a job. Times are the trace's, in seconds."""

    start_s: float
    end_s: float
    nodes: Sequence[str]
    """One for each task."""


Timetable: TypeAlias = Mapping[TraceJob, Sequence[Stint]]
"""Each job's stints, in order. In the last it finished."""


def write_schedule(path: Path, timetable: Timetable) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["job", "task", "node", "start_s", "end_s"])
        for job, stints in timetable.items():
            for start_s, end_s, nodes in stints:
                name, times = as_text(job.name), (_seconds(start_s), _seconds(end_s))
                writer.writerows([name, i, as_text(node), *times] for i, node in enumerate(nodes))


def _seconds(time_s: float) -> str:
    return f"{time_s:.3f}".removesuffix(".000")


def wait_s(job: TraceJob, timetable: Timetable) -> float:
    """All its time in the system but its runtime, so it includes what restarts lose."""
    return timetable[job][-1].end_s - job.submit_s - job.runtime_s


def figures(trace: JobTrace, timetable: Timetable) -> dict[str, float]:
    jobs = trace.jobs
    large = _p99([job.gpus for job in jobs])
    stints = [(job.gpus, stint) for job in jobs for stint in timetable[job]]
    spent = sum(gpus * (stint.end_s - stint.start_s) for gpus, stint in stints)
    useful = sum(job.gpus * job.runtime_s for job in jobs)
    return {
        **_waits(jobs, timetable),
        "largest_mean_wait_s": round(_mean(wait_s(j, timetable) for j in jobs if j.gpus >= large)),
        "largest_from_gpus": large,
        "mean_bounded_slowdown": round(_mean(_slowdown(job, timetable) for job in jobs), 2),
        "utilisation": round(_utilisation(trace, stints), 4),
        "restarts": len(stints) - len(jobs),
        "wasted_share": round(abs(spent - useful) / (spent or 1), 5),
    }


def _utilisation(trace: JobTrace, stints: Sequence[tuple[int, Stint]]) -> float:
    """From the first submission to the last. If those are at one time, until all has ended."""
    first_s = trace.jobs[0].submit_s
    last_s: float = trace.jobs[-1].submit_s
    if last_s == first_s:
        last_s = max(stint.end_s for _, stint in stints)
    busy = sum(gpus * max(min(each.end_s, last_s) - each.start_s, 0) for gpus, each in stints)
    return busy / (trace.fleet.nodes * trace.fleet.gpus_per_node * (last_s - first_s or 1))


def figures_by_queue(trace: JobTrace, timetable: Timetable) -> dict[str, dict[str, float]]:
    by_queue = defaultdict(list)
    for job in trace.jobs:
        by_queue[job.queue].append(job)
    return {queue: _waits(jobs, timetable) for queue, jobs in sorted(by_queue.items())}


def _waits(jobs: Sequence[TraceJob], timetable: Timetable) -> dict[str, float]:
    waits = [wait_s(job, timetable) for job in jobs]
    return {
        "jobs": len(jobs),
        "mean_wait_s": round(_mean(waits)),
        "p99_wait_s": round(_p99(waits)),
        "max_wait_s": round(max(waits)),
    }


def _slowdown(job: TraceJob, timetable: Timetable) -> float:
    return max((wait_s(job, timetable) + job.runtime_s) / max(job.runtime_s, _SLOWDOWN_FLOOR_S), 1)


def _mean(values: Iterable[float]) -> float:
    listed = list(values)
    return sum(listed) / len(listed)


def _p99(values: Sequence[float]) -> float:
    return sorted(values)[int(0.99 * len(values))]
