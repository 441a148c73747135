"""`schedsvc history` and `schedsvc usage`."""

import csv
import json
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from schedsvc.cli.completion import names_of
from schedsvc.cli.errors import CommandError
from schedsvc.cli.options import Connection, client_command
from schedsvc.cli.output import as_csv_text, as_json, print_csv, print_json, print_table, say
from schedsvc.cli.queue import warn_if_unknown
from schedsvc.cli.values import instant_ms

if TYPE_CHECKING:
    from schedsvc.v1.history_service_pb2 import HistoryEvent
    from schedsvc_client import Client

_DIMENSIONS = ("queue", "user", "model", "day")
_SUMS = {
    "gpu_hours": "GPU-HOURS",
    "core_hours": "CORE-HOURS",
    "started_count": "STARTED",
    "mean_wait_seconds": "MEAN WAIT",
    "evicted_count": "EVICTED",
    "lost_gpu_hours": "LOST GPU-HOURS",
    "lost_core_hours": "LOST CORE-HOURS",
    "other_device_hours": "OTHER DEVICE-HOURS",
}


class TableFormat(StrEnum):
    TEXT = "text"
    JSON = "json"
    CSV = "csv"


_Output = Annotated[TableFormat, typer.Option("--output", "-o", case_sensitive=False)]
_Queue = Annotated[
    str,
    typer.Option(help="Only this queue's, with those below it.", autocompletion=names_of("queue")),
]
_Since = Annotated[str | None, typer.Option(metavar="TIME", help="Such as 7d, or 2026-03-01.")]
_Until = Annotated[str | None, typer.Option(metavar="TIME", help="Likewise.", show_default="now")]


def _period(since: str | None, until: str | None) -> tuple[int, int]:
    since_ms, until_ms = instant_ms(since, "--since", -1), instant_ms(until, "--until", -1)
    if until_ms and since_ms > until_ms:
        raise typer.BadParameter("is before --since", param_hint="--until")
    return since_ms, until_ms


@client_command
def history(
    connection: Connection,
    name: Annotated[str, typer.Argument(help="Only this workload's.", show_default=False)] = "",
    queue: _Queue = "",
    user: Annotated[str, typer.Option(help="Only this user's.")] = "",
    since: _Since = None,
    until: _Until = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="OUT.csv", help="Write a trace for simulate-trace.")
    ] = None,
    output: _Output = TableFormat.TEXT,
) -> None:
    """What has happened to work, oldest first: placements, evictions and ends."""
    from schedsvc.v1.history_service_pb2 import HistoryEvent
    from schedsvc_tools import words

    if trace and trace.suffix.lower() != ".csv":
        raise typer.BadParameter("must end in .csv", param_hint="--trace")
    since_ms, until_ms = _period(since, until)
    with connection.client() as client:
        events = client.list_history(
            workload=name,
            queue=queue,
            user=user,
            kind=HistoryEvent.KIND_ALLOCATION_ENDED if trace else HistoryEvent.KIND_UNSPECIFIED,
            since_time_unix_ms=since_ms,
            until_time_unix_ms=until_ms,
        )
        events = [each for each in events if connection.manager in ("", each.manager)]
        if queue and not events:
            warn_if_unknown(client.list_queues(), queue)
        if trace:
            _write_trace(client, events, trace, output)
            return
    if output is TableFormat.JSON:
        print_json([as_json(each) for each in events])
        return
    table = [
        [
            words.instant(e.time_unix_ms),
            e.workload,
            e.queue,
            e.user,
            words.event_kind(e),
            words.event_detail(e),
        ]
        for e in events
    ]
    headers = ["time", "workload", "queue", "user", "event", "detail"]
    if output is TableFormat.CSV:
        print_csv(headers, table)
    else:
        print_table([each.upper() for each in headers], ([c or "-" for c in row] for row in table))


def _write_trace(
    client: "Client", ends: "list[HistoryEvent]", path: Path, output: TableFormat
) -> None:
    from schedsvc_tools.history_trace import (
        TraceJob,
        fleet_for,
        jobs_of,
        live_workloads,
        with_readable_names,
    )
    from schedsvc_tools.words import counted

    jobs = with_readable_names(jobs_of(ends, live_workloads(client)), as_csv_text)
    if not jobs:
        raise CommandError("no work with GPUs has run to its end in that time")
    fleet, fleet_path = fleet_for(jobs, client.list_nodes()), path.with_suffix(".json")
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([TraceJob._fields, *jobs])
    fleet_path.write_text(json.dumps(fleet, indent=2) + "\n")
    if output is TableFormat.JSON:
        print_json({"jobs": len(jobs), "trace": str(path), "fleet": str(fleet_path)})
    else:
        say(f"Wrote {counted(len(jobs), 'job')} to {path}, and the fleet to {fleet_path}")


@client_command
def usage(
    connection: Connection,
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="|".join(_DIMENSIONS), help="One or more.", show_default="queue"),
    ] = None,
    queue: _Queue = "",
    since: _Since = None,
    until: _Until = None,
    output: _Output = TableFormat.TEXT,
) -> None:
    """GPU-hours and core-hours, with waits and the work lost to evictions."""
    asked = (each.strip().lower() for text in by or ["queue"] for each in text.split(","))
    dimensions = list(dict.fromkeys(asked))
    if unknown := set(dimensions).difference(_DIMENSIONS):
        problem = f"expected {', '.join(_DIMENSIONS)}, not {min(unknown)!r}"
        raise typer.BadParameter(problem, param_hint="--by")
    since_ms, until_ms = _period(since, until)
    with connection.client() as client:
        found = client.list_usage(
            dimensions,
            queue=queue,
            since_time_unix_ms=since_ms,
            until_time_unix_ms=until_ms,
        )
        if queue and not found:
            warn_if_unknown(client.list_queues(), queue)
    columns = [*dimensions, *_SUMS]
    table = [{name: getattr(row, name) for name in columns} for row in found]
    if output is TableFormat.JSON:
        print_json(table)
    elif output is TableFormat.CSV:
        print_csv(
            columns,
            ([round(v, 6) if isinstance(v, float) else v for v in r.values()] for r in table),
        )
    else:
        _print_usage(dimensions, table)


def _print_usage(dimensions: list[str], table: list[dict[str, Any]]) -> None:
    """With a last row of totals."""
    from schedsvc_tools.words import duration

    if len(table) > 1:
        total: dict[str, Any] = {name: sum(row[name] for row in table) for name in _SUMS}
        waited = sum(row["mean_wait_seconds"] * row["started_count"] for row in table)
        total["mean_wait_seconds"] = waited / (total["started_count"] or 1)
        table.append(dict.fromkeys(dimensions, " ") | {dimensions[0]: "(total)"} | total)
    columns = [*dimensions, *_SUMS]
    if not any(row["other_device_hours"] for row in table):
        columns.remove("other_device_hours")
    for row in table:
        wait_ms = 1000 * row["mean_wait_seconds"]
        row["mean_wait_seconds"] = duration(wait_ms) if row["started_count"] else ""
    headers = [_SUMS.get(name, name.upper()) for name in columns]
    print_table(headers, ([_cell(row[name]) for name in columns] for row in table))


def _cell(value: str | float) -> str:
    if isinstance(value, str):
        return value or "-"
    return f"{value:,.2f}" if isinstance(value, float) else f"{value:,}"
