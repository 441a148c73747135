"""Checks a schedule file against its trace, with no help from whatever made it."""

import csv
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from schedsvc_tools.errors import ToolError
from schedsvc_tools.job_traces.schedule import Stint, Timetable
from schedsvc_tools.job_traces.trace import JobTrace, TraceJob
from schedsvc_tools.replay.files import as_text

_TOLERANCE_S = 1e-3


def read_verified(path: Path, trace: JobTrace, resume_s: float | None = None) -> Timetable:
    """With `resume_s`, a job that was stopped keeps its progress, and loses that long."""
    spans: defaultdict[str, dict[tuple[float, float], list[str]]] = defaultdict(dict)
    with path.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            span = float(row["start_s"]), float(row["end_s"])
            spans[row["job"]].setdefault(span, []).append(row["node"])
    timetable = {
        job: [Stint(*span, nodes) for span, nodes in sorted(spans[as_text(job.name)].items())]
        for job in trace.jobs
    }
    if fault := next(faults(trace, timetable, resume_s), None):
        raise ToolError(f"{path}: {fault}")
    return timetable


def faults(trace: JobTrace, timetable: Timetable, resume_s: float | None = None) -> Iterator[str]:
    fleet = trace.fleet
    owners = {
        as_text(node): queue for queue in fleet.nodes_by_queue for node in fleet.nodes_of(queue)
    }
    changes: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)
    for job, stints in timetable.items():
        yield from (f"job {job.name} {fault}" for fault in _faults_of(job, stints, resume_s))
        for start_s, end_s, nodes in stints:
            for node in nodes:
                if node not in owners or not (trace.pooled or owners[node] == job.queue):
                    yield f"job {job.name} may not run on {node}"
                changes[node] += [(start_s, job.gpus_per_task), (end_s, -job.gpus_per_task)]
    for node, steps in changes.items():
        if max(itertools.accumulate(gpus for _, gpus in sorted(steps))) > fleet.gpus_per_node:
            yield f"node {node} is overbooked"


def _faults_of(job: TraceJob, stints: Sequence[Stint], resume_s: float | None) -> Iterator[str]:
    if not stints:
        yield "never ran"
        return
    if any(len(stint.nodes) != job.tasks for stint in stints):
        yield "has tasks that do not start and end together"
    if stints[0].start_s < job.submit_s:
        yield "starts before it is submitted"
    if any(later.start_s < earlier.end_s for earlier, later in itertools.pairwise(stints)):
        yield "runs twice at once"
    lengths = [stint.end_s - stint.start_s for stint in stints]
    done_s = lengths[-1]
    if resume_s is not None:
        done_s = lengths[0] + sum(max(length - resume_s, 0) for length in lengths[1:])
    if done_s < job.runtime_s - _TOLERANCE_S:
        yield f"completes {done_s:g} s of {job.runtime_s} s"
