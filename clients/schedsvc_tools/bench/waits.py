"""Waits on real job traces, beside EASY backfill."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from schedsvc_tools.bench.easy import easy_schedule
from schedsvc_tools.bench.suite import CannotRunError, Row, Run, on_all_cores
from schedsvc_tools.errors import ToolError
from schedsvc_tools.job_traces.schedule import figures
from schedsvc_tools.job_traces.trace import JobTrace, read_trace
from schedsvc_tools.job_traces.verify import faults, read_verified

TRACES = {"Venus": "helios-venus-sept.csv", "KTH": "kth-sp2.csv", "Philly": "philly.csv"}
_RESUME_S = 60
_MOST_WASTED = 0.01
_MOST_POOLED_WAIT_S = 40
_POOLED = "Venus", ("--pooled",)
_MOST_SECONDS = {"Venus": 30, "KTH": 40}
_NOTE = (
    "Mean wait, 99th percentile, and mean wait of the largest 1% of jobs; then EASY backfill's, "
    "simulated in the same run. Every schedule is verified. Venus is from SenseTime's Helios "
    "traces (Hu et al., SC 2021), KTH from the Parallel Workloads Archive (Feitelson et al.; Lars "
    "Malinowsky), and Philly from Microsoft (Jeon et al., ATC 2019)."
)


class _Mode(NamedTuple):
    """Options of simulate-trace, and its targets as multiples of EASY's waits."""

    title: str
    options: tuple[str, ...]
    mean: float
    p99: float


_ARRIVAL = _Mode("by arrival", (), 1.05, 1.05)
_SHORTEST = _Mode("shortest first", ("--order=shortest",), 0.85, 1)
_SUSPENDING = _Mode("suspending", (*_SHORTEST.options, f"--resume-seconds={_RESUME_S}"), 0.4, 0.7)
_MODES = {
    "Venus": (_ARRIVAL, _SHORTEST, _SUSPENDING),
    "KTH": (_ARRIVAL, _SHORTEST, _SUSPENDING),
    "Philly": (_ARRIVAL, _SHORTEST._replace(mean=1.05, p99=1.05)),
}


class _Played(NamedTuple):
    """One run of the command."""

    figures: Mapping[str, float]
    schedule: bytes
    wall_s: float
    cpu_s: float


def waits(run: Run) -> Iterator[Row]:
    # The slowest goes first.
    plays = [_POOLED, *((name, mode.options) for name, modes in _MODES.items() for mode in modes)]
    results = on_all_cores(lambda play: run.once(_play, *play).figures, plays)
    played = dict(zip(plays, results, strict=True))
    for name, modes in _MODES.items():
        easy = run.once(_easy, name, False)
        for mode in modes:
            ours = played[name, mode.options]
            mean, p99 = (ours[key] / (easy[key] or 1) for key in ("mean_wait_s", "p99_wait_s"))
            measured = f"{_shown(ours)}; EASY {_shown(easy)} ({mean:.2f}x / {p99:.2f}x)"
            target, met = f"{mode.mean}x / {mode.p99}x", mean <= mode.mean and p99 <= mode.p99
            if mode is _SUSPENDING:
                measured += f"; {ours['wasted_share']:.2%} wasted"
                target += f"; {_MOST_WASTED:.0%}"
                met &= ours["wasted_share"] < _MOST_WASTED
            yield Row(f"Waits, {name}, {mode.title}", measured, target, met, _NOTE)
    ours, easy = played[_POOLED], _easy(run, "Venus", True)
    met = ours["mean_wait_s"] < _MOST_POOLED_WAIT_S
    measured = f"{_shown(ours)}; EASY without quotas {_shown(easy)}"
    yield Row(
        "Waits, Venus as one pool", measured, f"mean under {_MOST_POOLED_WAIT_S} s", met, _NOTE
    )


def trace_speed(run: Run) -> Iterator[Row]:
    for name, most_s in _MOST_SECONDS.items():
        one, other = run.once(_play, name, ()), _play(run, name, ())
        if one.schedule != other.schedule:
            raise ToolError(f"two runs of {name} gave different schedules")
        wall_s, cpu_s = other.wall_s, other.cpu_s  # The first may have shared the machine.
        measured = f"{wall_s:.0f} s, and {cpu_s:.0f} s of processor time; twice the same schedule"
        yield Row(f"simulate-trace, {name}", measured, f"{most_s} s", wall_s < most_s)


def _shown(of: Mapping[str, float]) -> str:
    return f"{of['mean_wait_s']:,} / {of['p99_wait_s']:,} / {of['largest_mean_wait_s']:,} s"


def trace_of(run: Run, name: str, pooled: bool = False) -> tuple[Path, JobTrace]:
    """Its file, and as many of its jobs as the run's scale asks for."""
    path = run.queueing / TRACES[name]
    if not path.exists():
        raise CannotRunError(f"there is no {path}: give the folder of the traces with --queueing")
    jobs = run.scaled(len(read_trace(path).jobs), least=20)
    return path, read_trace(path, jobs, pooled)


def _easy(run: Run, name: str, pooled: bool) -> Mapping[str, float]:
    _, trace = trace_of(run, name, pooled)
    timetable = easy_schedule(trace)
    if fault := next(faults(trace, timetable), None):
        raise ToolError(f"EASY's schedule of {name}: {fault}")
    return figures(trace, timetable)


def _play(run: Run, name: str, options: tuple[str, ...]) -> _Played:
    path, trace = trace_of(run, name, "--pooled" in options)
    with tempfile.TemporaryDirectory() as folder:
        schedule, before = Path(folder, "schedule.csv"), os.times()
        command = [sys.executable, "-m", "schedsvc", "simulate-trace", str(path), *options]
        command += [f"--first={len(trace.jobs)}", f"--schedule={schedule}"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise ToolError(done.stderr)
        after = os.times()
        cpu_s = after.children_user + after.children_system
        cpu_s -= before.children_user + before.children_system
        wall_s = after.elapsed - before.elapsed
        resume_s = _RESUME_S if options == _SUSPENDING.options else None
        timetable = read_verified(schedule, trace, resume_s)
        return _Played(figures(trace, timetable), schedule.read_bytes(), wall_s, cpu_s)
