"""`apply`, `explain` and `simulate`: the commands that read Kubernetes manifests."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from schedsvc.cli.errors import CommandError
from schedsvc.cli.options import Connection, Format, Output, client_command
from schedsvc.cli.output import print_json, print_table, say, warn

if TYPE_CHECKING:
    from schedsvc_kube.explain import Verdict
    from schedsvc_kube.simulate import Outcome
    from schedsvc_kube.staging import Stage

_MAX_WARNINGS = 20
_MAX_NODES_SHOWN = 10

Files = Annotated[
    list[str],
    typer.Option(
        "--filename",
        "-f",
        metavar="FILE",
        help="YAML or JSON, a folder of them, or - for standard input. Repeatable.",
    ),
]
Dump = Annotated[
    list[str] | None,
    typer.Option(
        "--cluster", metavar="FILE", help="A dump to use in place of a server. Repeatable."
    ),
]


@client_command
def apply(
    connection: Connection,
    files: Files,
    enqueue: Annotated[
        bool, typer.Option("--enqueue", help="Also queue the pods that have no node.")
    ] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Remove what this manager has and the files do not.")
    ] = False,
) -> None:
    """Load Kubernetes nodes, pods and device objects into a server."""
    from schedsvc_kube.apply import apply as apply_manifests
    from schedsvc_kube.manifests import read_manifests

    with _refusing_bad_manifests(), connection.client() as client:
        applied = apply_manifests(client, read_manifests(files), enqueue=enqueue, prune=prune)
    _warn_of(applied.notes)
    counts = [_counted(count, what) for what, count in applied.counts.items()]
    removed = f"; removed {_counted(applied.removed, 'record')}" if prune else ""
    say(f"applied {', '.join(counts) or 'nothing'}{removed}")


@client_command
def explain(
    connection: Connection, files: Files, cluster: Dump = None, output: Output = Format.TEXT
) -> None:
    """Say where each Kubernetes pod could run, and why not elsewhere."""
    from schedsvc_kube.explain import explain as explain_pods

    with _staged(connection, files, cluster, all_replicas=False) as stage:
        verdicts = explain_pods(stage)
    if stage.extra_nodes:
        warn("nodes given with -f are not judged; give them with --cluster, or apply them")
    if output is Format.JSON:
        print_json({k: {"feasible": v.feasible, "message": v.message} for k, v in verdicts.items()})
        _warn_of(f"{key}: {caveat}" for key, each in verdicts.items() for caveat in each.caveats)
    else:
        for key, verdict in verdicts.items():
            _show_verdict(key, verdict)


@client_command
def simulate(
    connection: Connection, files: Files, cluster: Dump = None, output: Output = Format.TEXT
) -> None:
    """Say what it would take to place Kubernetes pods together, evictions included."""
    from schedsvc_kube.simulate import simulate as simulate_pods

    with _staged(connection, files, cluster, all_replicas=True) as stage:
        outcome = simulate_pods(stage)
    _warn_of(outcome.notes)
    if output is Format.JSON:
        print_json(
            {
                "placements": outcome.placements,
                "evictions": list(outcome.evictions),
                "unplaced": outcome.unplaced,
            }
        )
    else:
        _show_outcome(outcome)


@contextmanager
def _staged(
    connection: Connection, files: list[str], cluster: list[str] | None, *, all_replicas: bool
) -> Iterator["Stage"]:
    from schedsvc_kube.manifests import read_manifests
    from schedsvc_kube.staging import stage_dump, stage_live
    from schedsvc_tools.local_server import LocalServer

    if [*files, *(cluster or ())].count("-") > 1:
        raise CommandError("standard input can be read only once")
    with _refusing_bad_manifests():
        given = read_manifests(files)
        if cluster:
            dump = read_manifests(cluster)
            with LocalServer() as server, server.client(timeout=connection.timeout) as client:
                stage = stage_dump(client, given, dump, all_replicas=all_replicas)
                _warn_of(stage.notes)
                yield stage
        else:
            with connection.client() as client:
                stage = stage_live(client, given, all_replicas=all_replicas)
                _warn_of(stage.notes)
                yield stage


@contextmanager
def _refusing_bad_manifests() -> Iterator[None]:
    from schedsvc_kube.errors import ManifestError

    try:
        yield
    except ManifestError as error:
        raise CommandError(str(error).replace("\n", "\\n")) from None


def _warn_of(notes: Iterable[str]) -> None:
    distinct = list(dict.fromkeys(notes))
    for note in distinct[:_MAX_WARNINGS]:
        warn(note)
    if len(distinct) > _MAX_WARNINGS:
        warn(f"and {len(distinct) - _MAX_WARNINGS} more")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def _show_verdict(key: str, verdict: "Verdict") -> None:
    say(f"{key}: {verdict.summary}", "bold green" if verdict.feasible else "bold red")
    if verdict.best:
        shown, rest = verdict.feasible[:_MAX_NODES_SHOWN], verdict.feasible[_MAX_NODES_SHOWN:]
        more = f" and {len(rest)} more" if rest else ""
        say(f"  fits: {', '.join(shown)}{more} (best: {verdict.best})")
    if verdict.misses:
        say("  nearest misses:")
    for miss in verdict.misses:
        say(f"    {miss.node}: {miss.rejection.message}")
    for caveat in verdict.caveats:
        say(f"  {caveat}", "yellow")


def _show_outcome(outcome: "Outcome") -> None:
    rows = [("place", key, node, "") for key, node in outcome.placements.items()]
    rows += (("evict", key, each.node, each.message) for key, each in outcome.evictions.items())
    rows += (("unplaced", key, "-", reason) for key, reason in outcome.unplaced.items())
    print_table(["OUTCOME", "POD", "NODE", "WHY"], rows)
    say(
        f"{len(outcome.placements)} placed, {len(outcome.evictions)} evicted, "
        f"{len(outcome.unplaced)} unplaced; nothing was changed"
    )
