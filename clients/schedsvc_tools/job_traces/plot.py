"""A picture of a schedule."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from schedsvc_tools.job_traces.schedule import Timetable, wait_s
from schedsvc_tools.job_traces.trace import JobTrace

_POINTS = 1500
_DAY_S = 86_400
_DURATIONS = {1: "1 s", 60: "1 min", 600: "10 min", 3600: "1 h", 6 * 3600: "6 h", _DAY_S: "1 day"}
_RUNTIMES = {"under 10 min": (0, 600), "10 min to 6 h": (600, 21_600), "over 6 h": (21_600, np.inf)}


def write_plot(path: Path, trace: JobTrace, timetable: Timetable) -> None:
    """Use and backlog over time, and how long short and long jobs waited."""
    figure = Figure(figsize=(12, 5), layout="constrained")
    axes = figure.subplot_mosaic([["use", "waits"], ["backlog", "waits"]], width_ratios=[3, 2])
    first_s = trace.jobs[0].submit_s
    times = np.linspace(first_s, max(each[-1].end_s for each in timetable.values()), _POINTS)
    days = (times - first_s) / _DAY_S
    stints = [(s.start_s, s.end_s, job.gpus) for job, each in timetable.items() for s in each]
    capacity = trace.fleet.nodes * trace.fleet.gpus_per_node
    axes["use"].fill_between(days, 100 * _level(stints, times) / capacity)
    axes["use"].set(ylabel="GPUs in use, %", ylim=(0, 100))
    stays = [(job.submit_s, each[-1].end_s, 1) for job, each in timetable.items()]
    running = _level([(start_s, end_s, 1) for start_s, end_s, _ in stints], times)
    axes["backlog"].fill_between(days, _level(stays, times) - running, color="tab:orange")
    axes["backlog"].set(ylabel="Jobs waiting", xlabel="Days since the first submission", ylim=0)
    _draw_waits(axes["waits"], timetable)
    for each in axes.values():
        each.grid(alpha=0.3)
    figure.savefig(path, dpi=130)


def _level(spans: Sequence[tuple[float, float, int]], times: np.ndarray) -> np.ndarray:
    """At each time, the sum of the amounts whose span it lies in."""
    starts, ends, amounts = np.array(spans).T
    steps = [np.bincount(times.searchsorted(t), amounts, len(times) + 1) for t in (starts, ends)]
    return np.cumsum(steps[0] - steps[1])[:-1]


def _draw_waits(axes: Axes, timetable: Timetable) -> None:
    for label, (least_s, most_s) in _RUNTIMES.items():
        waits = [wait_s(job, timetable) for job in timetable if least_s <= job.runtime_s < most_s]
        if waits:
            shares = np.linspace(0, 100, len(waits) + 1)
            label = f"{label} ({len(waits):,})"
            axes.step(np.maximum([0, *sorted(waits)], 1), shares, where="post", label=label)
    axes.set(xscale="log", xlabel="Wait", ylabel="Jobs that waited no longer, %", ylim=(0, 101))
    axes.set_xticks(list(_DURATIONS), list(_DURATIONS.values()))
    axes.legend(title="Runtime", loc="lower right")
