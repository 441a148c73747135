"""`schedsvc get` and `schedsvc audit`: what a server holds."""

from collections.abc import Callable
from typing import Annotated, TypeVar

import typer

from schedsvc.cli.completion import names_of
from schedsvc.cli.errors import CommandError, require_all
from schedsvc.cli.options import Connection, Format, Output, client_command
from schedsvc.cli.output import as_json, print_json, print_table, say
from schedsvc.cli.queue import device_drivers, with_those_below

app = typer.Typer(help="List what a server holds.", no_args_is_help=True)

T = TypeVar("T")
_Names = Annotated[
    list[str] | None, typer.Argument(metavar="[NAME]...", help="Only these.", show_default=False)
]
_Queue = Annotated[
    str,
    typer.Option(help="Only those in this queue, or below it.", autocompletion=names_of("queue")),
]


def _named(
    kind: str, found: list[T], names: list[str] | None, name_of: Callable[[T], str]
) -> list[T]:
    require_all(kind, names or (), {*map(name_of, found)})
    return [each for each in found if not names or name_of(each) in names]


@app.command()
@client_command
def nodes(connection: Connection, names: _Names = None, output: Output = Format.TEXT) -> None:
    """Nodes, with what is in use, and how many GPUs could still be."""
    from schedsvc.cli import rows
    from schedsvc_tools.bookings import Bookings
    from schedsvc_tools.fleet import summarize
    from schedsvc_tools.words import now_ms

    with connection.client() as client:
        found = client.list_nodes(manager=connection.manager)
        found = _named("node", found, names, lambda each: each.node.name)
        if output is Format.JSON:
            print_json([{"name": status.node.name, **as_json(status)} for status in found])
            return
        bookings = Bookings(client.list_windows(), now_ms())
    print_table(rows.NODE_HEADERS, (rows.node_row(s, bookings.is_booked(s.node)) for s in found))
    if lines := rows.fleet_lines(summarize(found, bookings)):
        for line in ("", *lines):
            say(line)


@app.command()
@client_command
def allocations(
    connection: Connection,
    names: _Names = None,
    queue: _Queue = "",
    node: Annotated[str, typer.Option(help="Only those on this node.")] = "",
    workload: Annotated[str, typer.Option(help="Only those of this workload.")] = "",
    namespace: Annotated[str, typer.Option("--namespace", "-n", help="Only those in it.")] = "",
    output: Output = Format.TEXT,
) -> None:
    """Live allocations."""
    from schedsvc.cli import rows

    with connection.client() as client:
        found = client.list_allocations(
            manager=connection.manager, node=node, workload=workload, namespace=namespace
        )
        if queue:
            wanted = with_those_below(client, queue)
            found = [each for each in found if (each.terms.queue or "default") in wanted]
    found = _named("allocation of a task", found, names, lambda each: each.task.name)
    found.sort(key=lambda each: (each.task.spec.namespace, each.task.name, each.id))
    if output is Format.JSON:
        print_json([{"name": each.task.name, **as_json(each)} for each in found])
    else:
        print_table(rows.ALLOCATION_HEADERS, map(rows.allocation_row, found))


@app.command()
@client_command
def queues(connection: Connection, names: _Names = None, output: Output = Format.TEXT) -> None:
    """Queues, with their use against their fair share."""
    from schedsvc.cli import rows

    with connection.client() as client:
        found = _named("queue", client.list_queues(), names, lambda each: each.queue.name)
        if output is Format.JSON:
            print_json([{"name": status.queue.name, **as_json(status)} for status in found])
            return
        drivers = device_drivers(client)
    print_table(rows.QUEUE_HEADERS, (row for s in found for row in rows.queue_rows(s, drivers)))


@app.command()
@client_command
def workloads(
    connection: Connection,
    names: _Names = None,
    queue: _Queue = "",
    pending: Annotated[bool, typer.Option("--pending", help="Only those that wait.")] = False,
    output: Output = Format.TEXT,
) -> None:
    """Enqueued workloads, and why they wait."""
    from schedsvc.cli import rows
    from schedsvc_tools.queue_tree import workloads_in

    with connection.client() as client:
        if queue:
            wanted = with_those_below(client, queue)
            found = workloads_in(client, wanted, manager=connection.manager, pending_only=pending)
        else:
            found = client.list_workloads(manager=connection.manager, pending_only=pending)
    found = _named("workload", found, names, lambda each: each.name)
    if output is Format.JSON:
        print_json([as_json(status) for status in found])
    else:
        print_table(rows.WORKLOAD_HEADERS, map(rows.workload_row, found))


@app.command()
@client_command
def budgets(
    connection: Connection,
    names: _Names = None,
    namespace: Annotated[str, typer.Option("--namespace", "-n", help="Only those in it.")] = "",
    output: Output = Format.TEXT,
) -> None:
    """Disruption budgets, with how many of their tasks may go."""
    from schedsvc.cli import rows

    with connection.client() as client:
        found = client.list_disruption_budgets(namespace=namespace)
    found = [each for each in found if connection.manager in ("", each.budget.manager)]
    found = _named("budget", found, names, lambda each: each.budget.name)
    if output is Format.JSON:
        print_json([{"name": status.budget.name, **as_json(status)} for status in found])
    else:
        print_table(rows.BUDGET_HEADERS, map(rows.budget_row, found))


@app.command()
@client_command
def windows(connection: Connection, names: _Names = None, output: Output = Format.TEXT) -> None:
    """Booked windows that have not ended."""
    from schedsvc.cli import rows

    with connection.client() as client:
        found = _named("window", client.list_windows(), names, lambda each: each.name)
    if output is Format.JSON:
        print_json([as_json(each) for each in found])
    else:
        print_table(rows.WINDOW_HEADERS, map(rows.window_row, found))


@app.command()
@client_command
def jobs(
    connection: Connection,
    names: _Names = None,
    namespace: Annotated[str, typer.Option("--namespace", "-n", help="Only those in it.")] = "",
    output: Output = Format.TEXT,
) -> None:
    """Jobs, with the state of their rollouts."""
    from schedsvc.cli.job_views import print_jobs

    with connection.client() as client:
        found = client.list_jobs(manager=connection.manager, namespace=namespace)
    print_jobs(_named("job", found, names, lambda each: each.job.name), output)


# As with kubectl, the singular does too.
for _command in (nodes, allocations, queues, workloads, budgets, windows, jobs):
    app.command(_command.__name__.removesuffix("s"), hidden=True)(_command)


@client_command
def audit(connection: Connection, output: Output = Format.TEXT) -> None:
    """Recount a server's totals from its ledger. Exits with 1 on drift."""
    with connection.client() as client:
        reply = client.audit()
    if output is Format.JSON:
        print_json(as_json(reply))
    else:
        for line in reply.drift:
            say(f"drift: {line}", "red")
        for line in reply.flags:
            say(f"flag: {line}", "yellow")
        say(
            f"{reply.node_count:,} nodes and {reply.allocation_count:,} allocations at revision "
            f"{reply.revision.number}: {'DRIFT' if reply.drift else 'no drift'}"
        )
    if reply.drift:
        raise CommandError("totals differ from their recount")
