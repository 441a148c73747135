"""Plays a trace in parts: queues that share no nodes have a scheduler and a processor each."""

import gc
import multiprocessing
import os
import signal
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from functools import partial
from multiprocessing.sharedctypes import Synchronized
from typing import TypeAlias

from schedsvc.cli.trace_forecasts import ForecastSample
from schedsvc.cli.trace_player import TracePlayer, TracePolicy
from schedsvc_tools.job_traces.schedule import Stint, Timetable
from schedsvc_tools.job_traces.trace import Fleet, JobTrace, TraceJob

_Advance: TypeAlias = Callable[[int], None]
_Played: TypeAlias = tuple[list[Sequence[Stint]], dict[str, int]]
"""The stints of each of a part's jobs, and the figures of its forecasts."""

_JOBS_WORTH_A_PROCESS = 1000
_POLL_S = 0.25
_finished: "Synchronized[int]"
"""In a worker: the count of finished jobs that all of them share."""


def play_trace(
    trace: JobTrace, policy: TracePolicy, forecast_every: int | None, advance: _Advance
) -> tuple[Timetable, Counter[str]]:
    """Also the figures of `ForecastSample`. `advance` is told how many more jobs have finished."""
    parts, forecasts = _parts_of(trace), Counter[str]()
    stints: dict[TraceJob, Sequence[Stint]] = {}
    results = _play_each(parts, partial(_play, policy, forecast_every), advance)
    for part, (played, figures) in zip(parts, results, strict=True):
        stints |= dict(zip(part.jobs, played, strict=True))
        forecasts.update(figures)
    return {job: stints[job] for job in trace.jobs}, forecasts


def _play(
    policy: TracePolicy, forecast_every: int | None, part: JobTrace, advance: _Advance
) -> _Played:
    player = TracePlayer(part, policy)
    if not forecast_every:
        return list(player.play(advance).values()), {}
    sample = ForecastSample(player.core, forecast_every)
    timetable = player.play(advance, sample.note)
    return list(timetable.values()), sample.figures(timetable)


def _parts_of(trace: JobTrace) -> list[JobTrace]:
    """The largest first."""
    if trace.pooled:
        return [trace]
    fleet, by_queue = trace.fleet, dict[str, list[TraceJob]]()
    for job in trace.jobs:
        by_queue.setdefault(job.queue, []).append(job)
    parts = [
        JobTrace(Fleet(fleet.gpus_per_node, {queue: fleet.nodes_by_queue[queue]}), jobs, False)
        for queue, jobs in by_queue.items()
    ]
    return sorted(parts, key=lambda part: -len(part.jobs))


def _play_each(
    parts: Sequence[JobTrace], play: Callable[[JobTrace, _Advance], _Played], advance: _Advance
) -> list[_Played]:
    jobs = sum(len(part.jobs) for part in parts)
    workers = min(len(parts), os.cpu_count() or 1, jobs // _JOBS_WORTH_A_PROCESS)
    if workers < 2:
        _collect_seldom()
        return [play(part, advance) for part in parts]
    context, shown = multiprocessing.get_context("spawn"), 0
    finished = context.Value("q")
    with ProcessPoolExecutor(workers, context, _start_worker, (finished,)) as pool:
        futures = [pool.submit(play, part, _count) for part in parts]
        while wait(futures, _POLL_S).not_done:
            count = finished.value
            advance(count - shown)
            shown = count
        return [future.result() for future in futures]


def _collect_seldom() -> None:
    gc.set_threshold(100_000)  # The core makes many objects, and next to no cycles.


def _start_worker(finished: "Synchronized[int]") -> None:
    global _finished
    _finished = finished
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it at once, and quietly.
    _collect_seldom()


def _count(jobs: int) -> None:
    with _finished.get_lock():
        _finished.value += jobs
