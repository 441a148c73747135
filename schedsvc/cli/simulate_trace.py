"""`schedsvc simulate-trace`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

import typer

from schedsvc.cli.errors import CommandError
from schedsvc.cli.options import Format, Output
from schedsvc.cli.output import print_json, print_table, progress, say, warn
from schedsvc_tools.errors import ToolError

_MAX_RESUME_S = 86_400


def simulate_trace(
    trace: Annotated[
        Path,
        typer.Argument(
            metavar="TRACE", help="A .csv file with a .json file of its fleet, or a .swf file."
        ),
    ],
    schedule: Annotated[
        Path | None, typer.Option(metavar="OUT.csv", help="Write where and when each task ran.")
    ] = None,
    first: Annotated[
        int | None, typer.Option(min=1, max=10**9, metavar="N", help="Only the first N jobs.")
    ] = None,
    pooled: Annotated[
        bool, typer.Option("--pooled", help="Each queue's nodes become its quota in one pool.")
    ] = False,
    order: Annotated[
        Literal["arrival", "shortest"], typer.Option(help="The order of every queue.")
    ] = "arrival",
    resume_seconds: Annotated[
        float | None,
        typer.Option(
            metavar="S",
            help="Jobs resume from a checkpoint at this cost. With --order shortest, they are "
            "suspended for much shorter ones.",
        ),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw use, backlog and waits.")
    ] = None,
    forecast_every: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=10**9,
            metavar="N",
            help="Forecast the start of every Nth job that waits, and say how close that was.",
        ),
    ] = None,
    output: Output = Format.TEXT,
) -> None:
    """Play a history of batch jobs through the scheduler, and report how long they wait."""
    from schedsvc.cli.trace_parts import play_trace
    from schedsvc.cli.trace_player import TracePolicy
    from schedsvc_tools.job_traces.schedule import figures, figures_by_queue, write_schedule
    from schedsvc_tools.job_traces.trace import fleet_file, read_trace
    from schedsvc_tools.replay import files

    if resume_seconds is not None and not 0 <= resume_seconds <= _MAX_RESUME_S:
        raise CommandError(f"--resume-seconds must be from 0 to {_MAX_RESUME_S}")
    try:
        if plot:
            files.check_plot(plot)
        jobs = read_trace(trace, first, pooled)
        files.check_outputs([path for path in (schedule, plot) if path], [trace, fleet_file(trace)])
    except ToolError as error:
        raise CommandError(str(error)) from None
    if jobs.skipped:
        warn(f"{jobs.skipped} records were skipped: they describe no whole job that ran")
    if resume_seconds is not None and order != "shortest" and not pooled:
        warn("--resume-seconds changes nothing without --order shortest or --pooled")

    policy = TracePolicy(order, None if resume_seconds is None else round(1000 * resume_seconds))
    with progress(trace.name, len(jobs.jobs)) as advance:
        timetable, forecasts = play_trace(jobs, policy, forecast_every, advance)
    if schedule:
        write_schedule(schedule, timetable)
    if plot:
        from schedsvc_tools.job_traces.plot import write_plot

        write_plot(plot, jobs, timetable)
    totals, queues = figures(jobs, timetable), figures_by_queue(jobs, timetable)
    if output is Format.JSON:
        print_json({**totals, "queues": queues, **({"forecasts": forecasts} if forecasts else {})})
        return
    _print(totals, queues)
    if forecasts:
        close, made = forecasts["close"], forecasts["made"]
        say(f"Forecasts within a factor of 2, or 5 minutes: {close:,} of {made:,}")


def _print(totals: Mapping[str, float], queues: Mapping[str, Mapping[str, float]]) -> None:
    waits = ("mean_wait_s", "p99_wait_s", "max_wait_s")
    parts = [*(queues.items() if len(queues) > 1 else ()), ("(all)", totals)]
    print_table(
        ["QUEUE", "JOBS", "MEAN WAIT", "99TH PERCENTILE", "LONGEST"],
        ([name, f"{each['jobs']:,}", *(f"{each[w]:,} s" for w in waits)] for name, each in parts),
    )
    say()
    largest = f"Jobs of {totals['largest_from_gpus']} or more GPUs"
    say(f"{largest} wait {totals['largest_mean_wait_s']:,} s on average.")
    say(f"Mean bounded slowdown: {totals['mean_bounded_slowdown']}")
    say(f"Utilisation: {totals['utilisation']:.1%}")
    say(f"Restarts: {totals['restarts']:,}, which waste {totals['wasted_share']:.2%} of GPU time")
