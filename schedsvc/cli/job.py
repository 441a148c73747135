"""`schedsvc job` and `schedsvc drain`."""

from typing import TYPE_CHECKING, Annotated

import typer

from schedsvc.cli.completion import names_of
from schedsvc.cli.errors import CommandError
from schedsvc.cli.options import Connection, Format, Output, client_command
from schedsvc.cli.output import as_json, confirm, print_json, print_table, say
from schedsvc.cli.values import duration_ms

if TYPE_CHECKING:
    from schedsvc.v1.job_pb2 import JobStatus
    from schedsvc.v1.job_service_pb2 import PutJobResponse

app = typer.Typer(help="Keep replicas running, and roll changes out.", no_args_is_help=True)

_File = Annotated[str, typer.Option("--file", "-f", help="A job in YAML or JSON; - is stdin.")]
_Name = Annotated[str, typer.Argument(help="The job's name.", show_default=False)]
_Namespace = Annotated[str, typer.Option("--namespace", "-n", help="The job's namespace.")]
_Expected = Annotated[
    int | None,
    typer.Option(
        "--if-version", min=0, max=2**63 - 1, help="Fail unless the job has this version."
    ),
]


def _put(
    connection: Connection, file: str, dry_run: bool, expected: int | None
) -> "PutJobResponse":
    from schedsvc_client import InvalidArgumentError
    from schedsvc_tools.job_file import read_job_file

    job = read_job_file(file)
    with connection.client() as client:
        try:
            return client.put_job(job, dry_run=dry_run, expected_version=expected)
        except InvalidArgumentError as error:
            raise CommandError(f"{file}: {error}") from None


def _confirm(status: "JobStatus", done: str, output: Format) -> None:
    from schedsvc.cli.job_views import headline, print_status

    if output is Format.JSON:
        print_status(status, output)
    else:
        say(f"{done}. {headline(status)}")


@app.command()
@client_command
def run(
    connection: Connection, file: _File, expected: _Expected = None, output: Output = Format.TEXT
) -> None:
    """Add or change a job. Returns at once; `job status` shows how it goes."""
    from schedsvc.cli.job_views import print_put

    print_put(_put(connection, file, False, expected), output)


@app.command()
@client_command
def plan(connection: Connection, file: _File, output: Output = Format.TEXT) -> None:
    """Show what `job run` would do, and change nothing."""
    from schedsvc.cli.job_views import print_put

    print_put(_put(connection, file, True, None), output, dry_run=True)


@app.command()
@client_command
def status(
    connection: Connection,
    name: Annotated[str, typer.Argument(help="A job's name; without one, all jobs.")] = "",
    namespace: _Namespace = "",
    output: Output = Format.TEXT,
) -> None:
    """Show a job's replicas and the progress of its rollout."""
    from schedsvc.cli import job_views

    with connection.client() as client:
        if name:
            job_views.print_status(client.get_job(name, namespace=namespace), output)
        else:
            found = client.list_jobs(manager=connection.manager, namespace=namespace)
            job_views.print_jobs(found, output)


@app.command()
@client_command
def history(
    connection: Connection, name: _Name, namespace: _Namespace = "", output: Output = Format.TEXT
) -> None:
    """List the versions that a job can be reverted to."""
    from schedsvc.cli import job_views

    with connection.client() as client:
        versions = client.get_job_history(name, namespace=namespace)
    if output is Format.JSON:
        print_json([as_json(each) for each in versions])
    else:
        print_table(job_views.VERSION_HEADERS, map(job_views.version_row, versions))


@app.command()
@client_command
def promote(
    connection: Connection,
    name: _Name,
    group: Annotated[list[str] | None, typer.Option(help="Only this group. Repeatable.")] = None,
    namespace: _Namespace = "",
    expected: _Expected = None,
    output: Output = Format.TEXT,
) -> None:
    """Promote healthy canaries, so that the rollout goes on."""
    with connection.client() as client:
        reply = client.promote_rollout(
            name, group or (), namespace=namespace, expected_version=expected
        )
    _confirm(reply.job, "Promoted", output)


@app.command()
@client_command
def pause(
    connection: Connection, name: _Name, namespace: _Namespace = "", output: Output = Format.TEXT
) -> None:
    """Hold a rollout where it is."""
    with connection.client() as client:
        _confirm(client.pause_rollout(name, namespace=namespace).job, "Paused", output)


@app.command()
@client_command
def resume(
    connection: Connection, name: _Name, namespace: _Namespace = "", output: Output = Format.TEXT
) -> None:
    """Let a paused or failed rollout go on."""
    with connection.client() as client:
        _confirm(client.resume_rollout(name, namespace=namespace).job, "Resumed", output)


@app.command()
@client_command
def fail(
    connection: Connection, name: _Name, namespace: _Namespace = "", output: Output = Format.TEXT
) -> None:
    """Give a rollout up. A job with auto_revert goes back to its stable version."""
    with connection.client() as client:
        _confirm(client.fail_rollout(name, namespace=namespace).job, "Rollout given up", output)


@app.command()
@client_command
def revert(
    connection: Connection,
    name: _Name,
    version: Annotated[
        int | None,
        typer.Argument(min=1, max=2**63 - 1, help="By default the latest stable one that differs."),
    ] = None,
    namespace: _Namespace = "",
    expected: _Expected = None,
    output: Output = Format.TEXT,
) -> None:
    """Roll an earlier version out again."""
    from schedsvc.cli.job_views import print_put

    with connection.client() as client:
        reply = client.revert_job(name, version, namespace=namespace, expected_version=expected)
    print_put(reply, output)


@app.command()
@client_command
def stop(
    connection: Connection,
    name: _Name,
    purge: Annotated[bool, typer.Option("--purge", help="Forget the job too.")] = False,
    namespace: _Namespace = "",
    output: Output = Format.TEXT,
) -> None:
    """Tell all of a job's replicas to stop."""
    from schedsvc.cli.job_views import print_status

    with connection.client() as client:
        stopped = client.stop_job(name, namespace=namespace, purge=purge).job
    if output is Format.JSON:
        print_status(stopped, output)
        return
    say(f"Job {stopped.job.namespace}/{stopped.job.name} is {'purged' if purge else 'stopped'}.")
    say("Its replicas hold their room until their exit is reported.")


@client_command
def drain(
    connection: Connection,
    nodes: Annotated[
        list[str],
        typer.Argument(metavar="NODE...", show_default=False, autocompletion=names_of("node")),
    ],
    undo: Annotated[bool, typer.Option("--undo", help="End the drain.")] = False,
    deadline: Annotated[
        str | None, typer.Option(metavar="TIME", help="After this, the rest is told to stop.")
    ] = None,
    output: Output = Format.TEXT,
) -> None:
    """Close nodes to new work, and move jobs' replicas away a few at a time."""
    from schedsvc.cli.job_views import print_drain

    with connection.client() as client:
        if undo:
            client.drain_nodes(nodes, undo=True)
            if output is Format.JSON:
                confirm("node", dict.fromkeys(nodes, "no longer draining"), output)
            else:
                say(f"No longer draining: {', '.join(nodes)}")
            return
        # Listed first, because replicas start to leave at once.
        residents = {node: client.list_allocations(node=node) for node in nodes}
        client.drain_nodes(nodes, deadline_ms=duration_ms(deadline, "--deadline"))
        jobs = client.list_jobs() if any(residents.values()) else []
    if output is Format.JSON:
        confirm("node", dict.fromkeys(nodes, "draining"), output)
        return
    for node, allocations in residents.items():
        print_drain(node, allocations, jobs)
