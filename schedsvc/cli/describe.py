"""`schedsvc describe`: all that is known of one workload, node or queue."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated

import typer

from schedsvc.cli import rows
from schedsvc.cli.completion import names_of
from schedsvc.cli.errors import CommandError
from schedsvc.cli.options import Connection, Format, Output, client_command
from schedsvc.cli.output import as_json, print_json, print_table, say
from schedsvc.cli.queue import device_drivers
from schedsvc.v1.allocation_pb2 import Allocation
from schedsvc.v1.queue_pb2 import QueueOrder, WorkloadStatus
from schedsvc_client import Client, NotFoundError
from schedsvc_tools import words
from schedsvc_tools.bookings import Bookings
from schedsvc_tools.queue_tree import subtree, workloads_in

_ROWS_SHOWN = 50
_ANY_NAME = names_of("workload", "node", "queue")


@client_command
def describe(
    connection: Connection,
    name: Annotated[
        str,
        typer.Argument(
            metavar="[KIND] NAME", help="KIND: workload, node or queue.", autocompletion=_ANY_NAME
        ),
    ],
    name_after_kind: Annotated[
        str, typer.Argument(hidden=True, metavar="", autocompletion=_ANY_NAME)
    ] = "",
    output: Output = Format.TEXT,
) -> None:
    """Show a workload's reason, place in line, expected start and story; or a node, or a queue."""
    kind, _, rest = (name, "", name_after_kind) if name_after_kind else name.partition("/")
    kind = kind.lower().removesuffix("s")
    if rest and kind in _KINDS:
        kinds, name = [kind], rest
    elif name_after_kind:
        raise typer.BadParameter(f"expected workload, node or queue, not {name!r}")
    else:
        kinds = list(_KINDS)
    with connection.client() as client:
        if not (name and any(_KINDS[kind](client, name, output) for kind in kinds)):
            raise CommandError(f"there is no {' or '.join(kinds)} {name}")


def _workload(client: Client, name: str, output: Format) -> bool:
    status = None
    with suppress(NotFoundError):
        status = client.get_workload(name, forecast=True)
    allocations, story = client.list_allocations(workload=name), client.list_history(workload=name)
    if not (status or allocations or story):
        return False
    if output is Format.JSON:
        parts = {"allocations": [*map(as_json, allocations)], "story": [*map(as_json, story)]}
        print_json({"name": name, "status": status and as_json(status), **parts})
        return True
    owner = status.terms if status else allocations[0].terms if allocations else story[-1]
    _print_facts(
        {"Workload": name, "Queue": owner.queue or "default", "User": owner.user}
        | _standing(status, allocations)
    )
    _print_section("Allocations", rows.ALLOCATION_HEADERS, [*map(rows.allocation_row, allocations)])
    told = [
        [words.instant(e.time_unix_ms), words.event_kind(e), words.event_detail(e)] for e in story
    ]
    _print_section("Story", ["TIME", "EVENT", "DETAIL"], told)
    return True


def _standing(
    status: WorkloadStatus | None, allocations: Sequence[Allocation]
) -> dict[str, object]:
    if status is None:
        return {"State": "placed" if allocations else "ended"}
    pending = len(status.pending_tasks) + status.omitted_task_count
    facts: dict[str, object] = {
        "Priority": str(status.terms.priority),
        "Manager": status.manager,
        "Enqueued": words.instant(status.enqueue_time_unix_ms),
        "State": f"{status.placed_count} placed, {pending} pending",
    }
    if pending:
        facts["Reason"], facts["Preemption"] = status.reason.message, status.preemption.message
        facts["Place in line"] = status.forecast.position
        facts["Expected start"] = words.expected_start(status)
        facts["Room held on"] = ", ".join(status.held_nodes)
    return facts


def _node(client: Client, name: str, output: Format) -> bool:
    try:
        status = client.get_node(name)
    except NotFoundError:
        return False
    allocations = client.list_allocations(node=name)
    bookings = Bookings(client.list_windows(), words.now_ms())
    windows = bookings.of(status.node)
    if output is Format.JSON:
        parts = {"allocations": [*map(as_json, allocations)], "windows": [*map(as_json, windows)]}
        print_json({"name": name, "status": as_json(status), **parts})
        return True
    machine = status.node
    facts = {
        "Node": name,
        "Manager": status.manager,
        "Status": words.node_status(status, bookings.is_booked(machine)),
        "Drain deadline": words.drain_deadline(status),
        "Labels": ", ".join(f"{key}={value}" for key, value in sorted(machine.labels.items())),
        "Taints": ", ".join(f"{each.key}={each.value}" for each in machine.taints),
    }
    _print_facts(facts)
    _print_section("Windows", rows.WINDOW_HEADERS, [*map(rows.window_row, windows)], head=True)
    _print_section("Use", ["RESOURCE", "MODEL", "USED"], rows.use_rows(status), head=True)
    _print_section("Allocations", rows.ALLOCATION_HEADERS, [*map(rows.allocation_row, allocations)])
    return True


def _queue(client: Client, name: str, output: Format) -> bool:
    everyone = client.list_queues()
    status = next((each for each in everyone if each.queue.name == name), None)
    if status is None:
        return False
    waiting = workloads_in(client, subtree(everyone, name), pending_only=True, forecast=True)
    waiting.sort(key=lambda each: (each.forecast.position, each.terms.queue))
    if output is Format.JSON:
        print_json({"name": name, "status": as_json(status), "waiting": [*map(as_json, waiting)]})
        return True
    queue = status.queue
    facts = {
        "Queue": name,
        "Below it": ", ".join(each.queue.name for each in everyone if each.queue.parent == name),
        "Priority": queue.priority,
        "Order": "shortest first" if queue.order == QueueOrder.QUEUE_ORDER_SHORTEST else "arrival",
        "Min runtime": queue.min_runtime_ms and words.duration(queue.min_runtime_ms),
        "Max runtime": queue.max_runtime_ms and words.duration(queue.max_runtime_ms),
    }
    _print_facts(facts)
    _print_section("Share", rows.QUEUE_HEADERS, [*rows.queue_rows(status, device_drivers(client))])
    line = [
        [
            e.forecast.position,
            e.name,
            e.terms.queue or "default",
            e.terms.user or "-",
            words.expected_start(e),
            e.reason.message,
        ]
        for e in waiting
    ]
    _print_section(
        "Waiting", ["PLACE", "NAME", "QUEUE", "USER", "EXPECTED START", "REASON"], line, head=True
    )
    return True


def _print_facts(facts: Mapping[str, object]) -> None:
    for label, value in facts.items():
        if value:
            say(f"{label + ':':<16}{value}")


def _print_section(
    title: str, headers: Sequence[str], table: Sequence[Sequence[object]], head: bool = False
) -> None:
    """A long table is cut to its last rows, or with `head` to its first."""
    if table:
        say()
        left_out = len(table) - _ROWS_SHOWN
        say(title + f" ({left_out:,} more with -o json)" * (left_out > 0), "bold")
        print_table(headers, table[:_ROWS_SHOWN] if head else table[-_ROWS_SHOWN:])


_KINDS: dict[str, Callable[[Client, str, Format], bool]] = {
    "workload": _workload,
    "node": _node,
    "queue": _queue,
}
