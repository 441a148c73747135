"""`schedsvc loadtest`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from schedsvc.cli.errors import CommandError
from schedsvc.cli.options import Connection, Format, Output, own_server_command
from schedsvc.cli.output import print_json, print_table

if TYPE_CHECKING:
    from schedsvc_tools.loadtest.run import Result


@own_server_command
def loadtest(
    connection: Connection,
    nodes: Annotated[int, typer.Option(min=1, max=500_000, help="Nodes to register.")] = 5000,
    batch: Annotated[int, typer.Option(min=1, max=10_000, help="Tasks in a request.")] = 100,
    scenario: Annotated[
        Literal["plain", "spread", "anti-affinity"],
        typer.Option(help="No constraint, even across 10 zones, or one task to a node."),
    ] = "plain",
    tasks: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=2_000_000,
            help="Tasks to place.",
            show_default="4 a node, or 1 with anti-affinity; at most 20,000",
        ),
    ] = None,
    in_flight: Annotated[
        int | None,
        typer.Option(
            min=1, max=10_000, help="Requests at once.", show_default="4, or 64 with --batch 1"
        ),
    ] = None,
    shapes: Annotated[int, typer.Option(min=1, max=100_000, help="Distinct task shapes.")] = 6,
    fractional_gpus: Annotated[
        bool, typer.Option("--fractional-gpus", help="8 GPUs a node, and a part of one a task.")
    ] = False,
    loops: Annotated[
        int,
        typer.Option(
            min=0, max=1000, help="Competing PreFilter, Filter, SubmitPlan loops, not Schedule."
        ),
    ] = 0,
    output: Output = Format.TEXT,
) -> None:
    """Measure durable placements a second, then audit."""
    from schedsvc_tools.loadtest.run import run_loadtest
    from schedsvc_tools.loadtest.workload import Load

    load = Load(nodes, scenario, shapes, fractional_gpus)
    with connection.or_own_server() as target, target.client() as client:
        result = run_loadtest(
            client,
            target.async_client,
            load,
            task_count=tasks or load.default_task_count(),
            batch=batch,
            in_flight=in_flight or (64 if batch == 1 else 4),
            loops=loops,
        )
    if output is Format.JSON:
        print_json(asdict(result))
    else:
        print_table(["FIGURE", "VALUE"], _rows(result))
    if drift := result.audit["drift"]:
        raise CommandError(f"the audit found drift: {drift[0]}")


def _rows(result: "Result") -> list[tuple[str, object]]:
    figures = asdict(result)
    figures["latency_ms"] = ", ".join(f"{name} {ms:.1f}" for name, ms in result.latency_ms.items())
    findings = [f"{kind}: {line}" for kind, lines in result.audit.items() for line in lines]
    figures["audit"] = "; ".join(findings) or "no drift"
    return list(figures.items())
