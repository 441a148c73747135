"""`schedsvc get` and `schedsvc audit`: what a server holds."""

from typing import Annotated

import typer

from schedsvc.cli.errors import CommandError
from schedsvc.cli.options import Connection, Format, Output, client_command
from schedsvc.cli.output import as_json, print_json, print_table, say

app = typer.Typer(help="List what a server holds.", no_args_is_help=True)


@app.command()
@client_command
def nodes(connection: Connection, output: Output = Format.TEXT) -> None:
    """Nodes, with what is in use."""
    from schedsvc.cli import rows

    with connection.client() as client:
        found = client.list_nodes(manager=connection.manager)
    if output is Format.JSON:
        print_json([{"name": status.node.name, **as_json(status)} for status in found])
    else:
        print_table(rows.NODE_HEADERS, map(rows.node_row, found))


@app.command()
@client_command
def allocations(
    connection: Connection,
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
    found.sort(key=lambda each: (each.task.spec.namespace, each.task.name, each.id))
    if output is Format.JSON:
        print_json([{"name": each.task.name, **as_json(each)} for each in found])
    else:
        print_table(rows.ALLOCATION_HEADERS, map(rows.allocation_row, found))


@app.command()
@client_command
def queues(connection: Connection, output: Output = Format.TEXT) -> None:
    """Queues, with their use against their fair share."""
    from schedsvc.cli import rows

    with connection.client() as client:
        found = client.list_queues()
        if output is Format.JSON:
            print_json([{"name": status.queue.name, **as_json(status)} for status in found])
            return
        # Only the nodes tell a device driver, counted in thousandths, from a resource.
        drivers = {each.driver for s in client.list_nodes() for each in s.node.device_lists}
    print_table(rows.QUEUE_HEADERS, (row for s in found for row in rows.queue_rows(s, drivers)))


@app.command()
@client_command
def workloads(
    connection: Connection,
    queue: Annotated[str, typer.Option(help="Only those in this queue.")] = "",
    pending: Annotated[bool, typer.Option("--pending", help="Only those that wait.")] = False,
    output: Output = Format.TEXT,
) -> None:
    """Enqueued workloads, and why they wait."""
    from schedsvc.cli import rows

    with connection.client() as client:
        found = client.list_workloads(manager=connection.manager, queue=queue, pending_only=pending)
    if output is Format.JSON:
        print_json([as_json(status) for status in found])
    else:
        print_table(rows.WORKLOAD_HEADERS, map(rows.workload_row, found))


@app.command()
@client_command
def budgets(
    connection: Connection,
    namespace: Annotated[str, typer.Option("--namespace", "-n", help="Only those in it.")] = "",
    output: Output = Format.TEXT,
) -> None:
    """Disruption budgets, with how many of their tasks may go."""
    from schedsvc.cli import rows

    with connection.client() as client:
        found = client.list_disruption_budgets(namespace=namespace)
    found = [each for each in found if connection.manager in ("", each.budget.manager)]
    if output is Format.JSON:
        print_json([{"name": status.budget.name, **as_json(status)} for status in found])
    else:
        print_table(rows.BUDGET_HEADERS, map(rows.budget_row, found))


@app.command()
@client_command
def jobs(
    connection: Connection,
    namespace: Annotated[str, typer.Option("--namespace", "-n", help="Only those in it.")] = "",
    output: Output = Format.TEXT,
) -> None:
    """Jobs, with the state of their rollouts."""
    from schedsvc.cli.job_views import print_jobs

    with connection.client() as client:
        print_jobs(client.list_jobs(manager=connection.manager, namespace=namespace), output)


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
