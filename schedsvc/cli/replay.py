"""`schedsvc replay`."""

from pathlib import Path
from typing import Annotated

import typer

from schedsvc.cli.errors import CommandError
from schedsvc.cli.options import Connection, Format, Output, own_server_command
from schedsvc.cli.output import print_json, print_table, progress, warn

_PERCENTAGES = ("arrived_load", "load_", "allocation_", "gpu_")


@own_server_command
def replay(
    connection: Connection,
    nodes: Annotated[Path, typer.Argument(metavar="NODES.csv", help="The fleet.")],
    pods: Annotated[Path, typer.Argument(metavar="PODS.csv", help="The pods, in order.")],
    placements: Annotated[
        Path | None,
        typer.Option(
            metavar="OUT.csv", help="Write where pods went; OUT.POLICY.csv with several policies."
        ),
    ] = None,
    policy: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Repeat it to compare.", show_default="the server's"),
    ] = None,
    timed: Annotated[
        bool, typer.Option("--timed", help="Pods come and go by creation_time and deletion_time.")
    ] = False,
    speedup: Annotated[
        float, typer.Option(help="With --timed: pods arrive this much faster, and stay as long.")
    ] = 1.0,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw allocation against load.")
    ] = None,
    batch: Annotated[int, typer.Option(min=1, max=10_000, help="Pods in a request.")] = 100,
    output: Output = Format.TEXT,
) -> None:
    """Replay a GPU cluster trace, and report how well it packs."""
    from schedsvc_tools.replay import files, run, trace

    if not 1e-9 <= speedup <= 1e12 or (speedup != 1 and not timed):
        raise CommandError("--speedup needs --timed, and a number above 0")
    policies = list(dict.fromkeys(policy or [""]))
    targets = _placement_files(placements, policies)
    if plot:
        files.check_plot(plot)
    files.check_outputs([*targets.values(), *([plot] if plot else [])], [nodes, pods])
    fleet, arrivals = trace.read_nodes(nodes), trace.read_pods(pods, timed=timed)
    if unknown := trace.unknown_models(fleet, arrivals):
        warn(f"pods ask for GPU models that no node has: {', '.join(unknown[:10])}")

    outcomes = []
    for name in policies:
        # A server each, so that no policy learns from the run before it.
        with connection.or_own_server() as target, target.client() as client:
            run.check_policies(client, policies)
            with progress(name or "replay", len(arrivals)) as advance:
                outcome = run.replay(
                    client,
                    fleet,
                    arrivals,
                    policy=name,
                    timed=timed,
                    speedup=speedup,
                    batch=batch,
                    advance=advance,
                )
        outcomes.append(outcome)
        if targets:
            files.write_placements(targets[name], outcome)
    if plot:
        files.write_plot(plot, outcomes)
    _print([outcome.summary() for outcome in outcomes], output)


def _placement_files(path: Path | None, policies: list[str]) -> dict[str, Path]:
    if path is None:
        return {}
    if len(policies) == 1:
        return {policies[0]: path}
    return {
        name: path.parent / f"{path.stem}.{name or 'default'}{path.suffix}" for name in policies
    }


def _print(summaries: list[dict[str, object]], output: Format) -> None:
    if output is Format.JSON:
        print_json(summaries)
        return
    header, *rows = (
        [name, *(_cell(name, summary[name]) for summary in summaries)] for name in summaries[0]
    )
    print_table(header, rows)


def _cell(name: str, value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}%" if name.startswith(_PERCENTAGES) else str(value)
