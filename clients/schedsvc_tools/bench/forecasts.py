"""How close start forecasts come, on a real job trace."""

import csv
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from schedsvc_tools.bench.suite import Row, Run, on_all_cores
from schedsvc_tools.bench.waits import trace_of
from schedsvc_tools.errors import ToolError
from schedsvc_tools.job_traces.trace import JobTrace, fleet_file

_EVERY = 3
_NOTE = (
    f"A fixed sample: one in {_EVERY} of the jobs that had to wait, each forecast when it was "
    'submitted. Close is within a factor of 2, or 5 minutes; "unknown" counts as a miss.'
)


def forecasts(run: Run) -> Iterator[Row]:
    path, trace = trace_of(run, "KTH")
    with tempfile.TemporaryDirectory() as folder:
        honest = Path(folder, path.name)
        _write_with_true_runtimes(honest, trace)
        titles = "Start forecasts, KTH", "Start forecasts, KTH, true runtimes stated"
        yield from on_all_cores(_row, titles, (path, honest), [len(trace.jobs)] * 2, (0.6, 0.9))


def _write_with_true_runtimes(path: Path, trace: JobTrace) -> None:
    fleet_file(path).write_bytes(msgspec.json.encode(trace.fleet))
    copied = ("submit_s", "runtime_s", "tasks", "gpus_per_task", "queue", "user")
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = csv.writer(file)
        rows.writerow(["job", "requested_s", *copied])
        for job in trace.jobs:
            rows.writerow([job.name, job.runtime_s, *(getattr(job, name) for name in copied)])


def _row(title: str, path: Path, jobs: int, target: float) -> Row:
    command = [sys.executable, "-m", "schedsvc", "simulate-trace", str(path), "--output=json"]
    command += [f"--first={jobs}", f"--forecast-every={_EVERY}"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise ToolError(done.stderr)
    counts = json.loads(done.stdout)["forecasts"]
    if not counts["made"]:
        return Row(title, "too few jobs waited", f"{target:.0%}", None, _NOTE)
    part = counts["close"] / counts["made"]
    measured = f"{part:.1%} of {counts['made']:,} are close; {counts['unknown']:,} unknown"
    return Row(title, measured, f"{target:.0%}", part >= target, _NOTE)
