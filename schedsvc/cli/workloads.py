"""`schedsvc submit`, `cancel` and `reprioritize`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from schedsvc.cli.completion import names_of
from schedsvc.cli.errors import CommandError
from schedsvc.cli.options import Connection, Format, Output, client_command
from schedsvc.cli.output import confirm, warn
from schedsvc.cli.values import duration_ms, flag, pairs
from schedsvc.model.limits import MAX_BATCH

if TYPE_CHECKING:
    from schedsvc_client import Client

_Names = Annotated[
    list[str],
    typer.Argument(metavar="NAME...", show_default=False, autocompletion=names_of("workload")),
]
_PRIORITY: dict[str, Any] = {"min": -(2**31), "max": 2**31 - 1}


def _each(help_text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help_text, rich_help_panel="For each task", **more)


@client_command
def submit(
    connection: Connection,
    name: Annotated[str, typer.Argument(help="The workload.", show_default=False)],
    queue: Annotated[
        str,
        typer.Option(help="Its queue.", show_default="default", autocompletion=names_of("queue")),
    ] = "",
    user: Annotated[str, typer.Option(help="Whose work it is.")] = "",
    tasks: Annotated[int, typer.Option(min=1, max=MAX_BATCH, help="NAME-0, NAME-1...")] = 1,
    min_tasks: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_BATCH, help="How many start together.", show_default="all"),
    ] = None,
    priority: Annotated[int, typer.Option(help="Higher goes first.", **_PRIORITY)] = 0,
    max_runtime: Annotated[str | None, typer.Option(metavar="TIME", help="Such as 2h.")] = None,
    within: Annotated[str, typer.Option(metavar="LABEL", help="All in one such domain.")] = "",
    requeue: Annotated[bool, typer.Option("--requeue", help="Wait again if evicted.")] = False,
    non_preemptible: Annotated[
        bool, typer.Option("--non-preemptible", help="Never evict it.")
    ] = False,
    namespace: Annotated[str, typer.Option("--namespace", "-n", help="Of its tasks.")] = "",
    gpus: Annotated[str, _each("Whole GPUs, or a share such as 0.5.")] = "0",
    gpu_model: Annotated[list[str] | None, _each("Only GPUs of these models.")] = None,
    gpu_profile: Annotated[list[str] | None, _each("Partitions, such as 3g.40gb.")] = None,
    cpu: Annotated[str | None, _each("Cores.")] = None,
    memory: Annotated[str | None, _each("Such as 16Gi.")] = None,
    node_selector: Annotated[list[str] | None, _each("Labels.", metavar="KEY=VALUE")] = None,
    output: Output = Format.TEXT,
) -> None:
    """Enqueue a workload: a gang of equal tasks. `describe` shows how it fares."""
    from schedsvc_client import task, workload

    selector, runtime_ms = (
        pairs(node_selector, "--node-selector"),
        duration_ms(max_runtime, "--max-runtime"),
    )
    if not name.strip():
        raise typer.BadParameter("is empty", param_hint="NAME")
    if (min_tasks or 0) > tasks:
        raise typer.BadParameter(f"is more than the {tasks} of --tasks", param_hint="--min-tasks")
    with flag():
        asks: dict[str, Any] = {"cpu": cpu, "memory": memory}
        asks |= {"gpu_models": gpu_model or (), "gpu_profiles": gpu_profile or ()}
        each = task(
            gpus=0 if gpus == "0" else gpus, namespace=namespace, node_selector=selector, **asks
        )
        terms: dict[str, Any] = {"queue": queue, "user": user, "priority": priority}
        terms |= {"min_tasks": min_tasks, "max_runtime_ms": runtime_ms, "requeue": requeue}
        built = workload(name, (), required_level=within, non_preemptible=non_preemptible, **terms)
    for index in range(tasks):
        built.tasks.add(name=f"{name}-{index}", spec=each.spec)
    with connection.client() as client:
        if _owners(client, name):
            raise CommandError(f"workload {name} exists: cancel it first, or choose another name")
        reply = client.enqueue(built)
    for hint in reply.hints:
        warn(hint)
    confirm("workload", {name: "submitted"}, output)


@client_command
def cancel(connection: Connection, names: _Names, output: Output = Format.TEXT) -> None:
    """Call workloads off: pending tasks go, and placed ones are told to stop."""
    with connection.client() as client:
        _require_own(client, names, connection.manager)
        client.cancel(names)
    confirm("workload", dict.fromkeys(names, "cancelled"), output)


@client_command
def reprioritize(
    connection: Connection,
    names: _Names,
    priority: Annotated[int, typer.Option(help="Higher goes first.", **_PRIORITY)],
    output: Output = Format.TEXT,
) -> None:
    """Change the priority of enqueued workloads, and of their allocations."""
    with connection.client() as client:
        _require_own(client, names, connection.manager)
        client.reprioritize(names, priority)
    confirm("workload", dict.fromkeys(names, f"has priority {priority}"), output)


def _owners(client: "Client", name: str) -> set[str]:
    from schedsvc_client import NotFoundError

    try:
        return {client.get_workload(name).manager}
    except NotFoundError:
        return {each.manager for each in client.list_allocations(workload=name)} if name else set()


def _require_own(client: "Client", names: list[str], manager: str) -> None:
    """The service passes over what is not there, which would hide a typing error."""
    for name in names:
        if not (owners := _owners(client, name)):
            raise CommandError(f"there is no workload {name}")
        if (manager or "default") not in owners:
            raise CommandError(f"workload {name} is another manager's: add --manager {min(owners)}")
