"""What a replay writes: placements and a plot."""

import csv
import importlib.util
import os
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from schedsvc_tools.errors import ToolError
from schedsvc_tools.replay.run import Outcome

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def check_outputs(outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    """Finds out before the run what would otherwise lose its result, or an input."""
    for position, path in enumerate(outputs):
        for other in (*inputs, *outputs[:position]):
            both_exist = path.exists() and other.exists()
            if path.resolve() == other.resolve() or (both_exist and path.samefile(other)):
                raise ToolError(f"writing {path} would overwrite {other}")
        if path.is_dir():
            raise ToolError(f"cannot write {path}: it is a folder")
        if not path.parent.is_dir():
            raise ToolError(f"cannot write {path}: there is no folder {path.parent}")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ToolError(f"cannot write {path}: permission denied")


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise ToolError(f"cannot draw {path}: its name must end in {', '.join(_PLOT_SUFFIXES)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ToolError("drawing needs matplotlib: install schedsvc[plot]")


def write_placements(path: Path, outcome: Outcome) -> None:
    """A row for each pod, in file order. An unplaced pod has no node."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["name", "node", "gpus"])
        for pod in outcome.pods:
            spot = outcome.spots.get(pod.name)
            where = [as_text(spot.node), "|".join(map(str, spot.gpus))] if spot else ["", ""]
            writer.writerow([as_text(pod.name), *where])


def as_text(cell: str) -> str:
    """Keeps a spreadsheet from running a name as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@")) else cell


def write_plot(path: Path, outcomes: Sequence[Outcome]) -> None:
    """Allocation against load, a line for each policy, and a closer look where they part."""
    from matplotlib.figure import Figure

    lines = {outcome.policy or "default": _allocation_by_load(outcome) for outcome in outcomes}
    peak = max(max(line) for line in lines.values())
    starts = [0, 80] if peak > 90 else [0]
    figure = Figure(figsize=(5.5 * len(starts), 4.2), layout="constrained")
    for axes, start in zip(figure.subplots(1, len(starts), squeeze=False)[0], starts, strict=True):
        ideal = [start, min(peak, 100), peak]
        axes.plot(ideal, [min(load, 100) for load in ideal], ":", color="grey", label="no waste")
        for policy, line in lines.items():
            loads = [load for load in sorted(line) if load >= start]
            axes.plot(loads, [line[load] for load in loads], label=policy.replace("$", r"\$"))
        axes.set_title(f"From {start}% load" if start else "The whole run")
        axes.set_xlabel("Load, % of GPU capacity")
        axes.set_ylabel("Allocated, % of GPU capacity")
        axes.grid(alpha=0.3)
        axes.legend(loc="best")
    figure.savefig(path, dpi=130)


def _allocation_by_load(outcome: Outcome) -> dict[float, float]:
    """Mean allocation in steps of 1% of load, or finer where the load stays low."""
    digits = 0 if outcome.percent(max(point.load for point in outcome.curve)) > 20 else 2
    bins = defaultdict(list)
    for point in outcome.curve:
        bins[round(outcome.percent(point.load), digits)].append(outcome.percent(point.allocated))
    return {load: statistics.fmean(values) for load, values in bins.items()}
