"""Runs the benchmarks, and prints their rows as a Markdown table or as JSON."""

import argparse
import json
import os
import pkgutil
import platform
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import grpc

from schedsvc_client import SchedsvcError
from schedsvc_tools.bench.suite import BENCHMARKS, CannotRunError, Row, Run
from schedsvc_tools.errors import ToolError

_VERDICTS = {True: "met", False: "MISSED", None: ""}


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 1 if a benchmark broke. A missed target is a result, not a failure."""
    given = _parse(arguments)
    run = Run(
        tuple(given.names or BENCHMARKS),
        given.scale,
        with_peer=not given.no_peer,
        openb=given.openb,
        queueing=given.queueing,
        released=given.released,
    )
    rows: list[Row] = []
    status = 0
    for name in run.selected:
        started, before = time.monotonic(), len(rows)
        try:
            rows.extend(pkgutil.resolve_name(f"{__package__}.{BENCHMARKS[name]}")(run))
        except CannotRunError as reason:
            rows.append(Row(name, f"skipped: {reason}"))
        except (ToolError, SchedsvcError, grpc.RpcError, OSError, RuntimeError) as error:
            rows.append(Row(name, f"failed: {' '.join(str(error).split())}", met=False))
            status = 1
        for row in rows[before:]:
            took = time.monotonic() - started
            print(f"[{name}, {took:.0f} s] {row.title}: {row.measured}", file=sys.stderr)
    print(json.dumps([asdict(row) for row in rows], indent=2) if given.json else _report(run, rows))
    return status


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m schedsvc_tools.bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size; up to 1")
    parser.add_argument("--openb", type=Path, metavar="DIR", help="the trace, for packing")
    parser.add_argument(
        "--queueing", type=Path, default=Run.queueing, metavar="DIR", help="the job traces"
    )
    parser.add_argument(
        "--released", type=Path, default=Run.released, metavar="FILE", help="the release's source"
    )
    parser.add_argument(
        "--no-peer", action="store_true", help="leave out kube-scheduler, Nomad and the release"
    )
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args(arguments)
    if unknown := [name for name in given.names if name not in BENCHMARKS]:
        parser.error(f"no benchmark {unknown[0]!r}: choose from {', '.join(BENCHMARKS)}")
    if not 0 < given.scale <= 1:
        parser.error("--scale must be above 0 and at most 1")
    if given.openb and not given.openb.is_dir():
        parser.error(f"--openb: there is no folder {given.openb}")
    return given


def _report(run: Run, rows: Sequence[Row]) -> str:
    notes = list(dict.fromkeys(row.note for row in rows if row.note))
    table = [["Benchmark", "Measured", "Target", "Result"]]
    for row in rows:
        mark = f" [{notes.index(row.note) + 1}]" if row.note else ""
        table.append([row.title + mark, row.measured, row.target, _VERDICTS[row.met]])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    lines = [
        f"{run.nodes:,} nodes and {run.pods:,} pods; {os.cpu_count()} cores, {platform.machine()}, "
        f"Python {platform.python_version()}."
        + " Scaled down: the targets are meant for full size."
        * (run.scale < 1),
        "",
        *(f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in table),
        "",
        *(f"{number}. {note}" for number, note in enumerate(notes, 1)),
    ]
    return "\n".join(lines).rstrip()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # stop the children
    sys.exit(main())
