"""Records as the rows of `schedsvc get`."""

from collections.abc import Iterable, Mapping

from schedsvc.cli.output import use_bar
from schedsvc.v1.allocation_pb2 import Allocation
from schedsvc.v1.device_pb2 import DeviceGrant
from schedsvc.v1.disruption_pb2 import DisruptionBudgetStatus
from schedsvc.v1.node_pb2 import NodeStatus, Usage
from schedsvc.v1.queue_pb2 import QueueStatus, WorkloadStatus
from schedsvc.v1.window_pb2 import Window
from schedsvc_client.quantity import format_bytes, format_milli
from schedsvc_tools import words
from schedsvc_tools.cards import cards_of
from schedsvc_tools.fleet import FleetSummary, gpus_among

NODE_HEADERS = ["NAME", "STATUS", "CPU", "MEMORY", "DEVICES", "TASKS"]
ALLOCATION_HEADERS = ["NAMESPACE", "NAME", "STATE", "NODE", "CPU", "MEMORY", "DEVICES", "ID"]
QUEUE_HEADERS = [
    "NAME",
    "PARENT",
    "WEIGHT",
    "PENDING",
    "RESOURCE",
    "USED/FAIR SHARE",
    "DEMAND",
    "QUOTA",
    "LIMIT",
]
WORKLOAD_HEADERS = ["NAME", "QUEUE", "PRIORITY", "PLACED", "PENDING", "REASON", "PREEMPTION"]
BUDGET_HEADERS = ["NAMESPACE", "NAME", "BOUND", "EXPECTED", "AVAILABLE", "REQUIRED", "MAY GO"]
WINDOW_HEADERS = ["NAME", "START", "LENGTH", "NODES", "FOR QUEUE", "EVICTS"]


def node_row(status: NodeStatus, is_booked: bool = False) -> list[object]:
    usage, cards = status.usage, cards_of(status, with_promised=False)
    cpu, memory = (usage.resources.get(name, Usage()) for name in ("cpu", "memory"))
    cards = gpus_among(cards) or cards
    return [
        status.node.name,
        words.node_status(status, is_booked),
        use_bar(cpu.now, cpu.capacity, format_milli),
        use_bar(memory.now, memory.capacity, format_bytes),
        use_bar(sum(card.load for card in cards), sum(card.size for card in cards), format_milli),
        usage.allocation_count,
    ]


def use_rows(status: NodeStatus) -> list[list[object]]:
    """A row for each of a node's resources and cards."""
    rows: list[list[object]] = [
        [name, "-", use_bar(use.now, use.capacity, words.amount_format(name))]
        for name, use in sorted(status.usage.resources.items())
    ]
    for card in cards_of(status, with_promised=False):
        name = card.id + " (unusable)" * (not card.is_usable)
        rows.append([name, card.model or card.driver, use_bar(card.load, card.size, format_milli)])
    return rows


def fleet_lines(fleet: FleetSummary) -> list[str]:
    parts = ["used", "free", "fragmented", "stranded", "unavailable"]
    parts += ["booked"] * bool(fleet.booked)
    amounts = ", ".join(f"{words.whole_units(getattr(fleet, part))} {part}" for part in parts)
    gpus = f"{words.whole_units(fleet.total)} GPUs on {words.counted(fleet.nodes, 'node')}"
    return [f"{gpus}: {amounts}"] * bool(fleet.total) + fleet.notes()


def window_row(window: Window) -> list[object]:
    return [
        window.name,
        words.instant(window.start_time_unix_ms),
        words.duration(window.end_time_unix_ms - window.start_time_unix_ms),
        words.booked_nodes(window),
        window.queue or "-",
        "yes" if window.evict else "no",
    ]


def allocation_row(allocation: Allocation) -> list[object]:
    spec = allocation.task.spec
    state = words.allocation_state(allocation)
    return [
        spec.namespace or "default",
        allocation.task.name + " (canary)" * allocation.task.canary,
        state + ",evicted" * allocation.evicted + ",duplicate" * allocation.duplicate_name,
        allocation.node,
        _amount("cpu", spec.resources),
        _amount("memory", spec.resources),
        ",".join(map(_grant, allocation.devices)) or "-",
        allocation.id,
    ]


def _grant(grant: DeviceGrant) -> str:
    if grant.exclusive:
        return grant.device_id
    parts = [format_milli(grant.compute_milli)] if grant.compute_milli else []
    parts += [format_bytes(grant.memory_bytes)] if grant.memory_bytes else []
    return f"{grant.device_id}({' '.join(parts) or 'shared'})"


def queue_rows(status: QueueStatus, drivers: set[str]) -> Iterable[list[object]]:
    queue = status.queue
    weight = queue.weight if queue.HasField("weight") else 1
    head: list[object] = [queue.name, queue.parent or "-", weight, status.pending_workload_count]
    names = sorted({*status.used, *status.demand, *queue.quota, *queue.limit})
    if not names:
        yield head + ["-"] * 5
    for name in names:
        show = words.amount_format(name, drivers)
        bar = use_bar(status.used.get(name, 0), status.fair_share.get(name, 0), show)
        others = (status.demand, queue.quota, queue.limit)
        yield [*head, name, bar, *(show(each[name]) if name in each else "-" for each in others)]
        head = [""] * len(head)


def workload_row(status: WorkloadStatus) -> list[object]:
    return [
        status.name,
        status.terms.queue or "default",
        status.terms.priority,
        status.placed_count,
        len(status.pending_tasks),
        status.reason.message or "-",
        status.preemption.message or "-",
    ]


def budget_row(status: DisruptionBudgetStatus) -> list[object]:
    budget = status.budget
    field = budget.WhichOneof("bound") or "min_available"
    bound = field.removesuffix("_percent").replace("_", " ")
    return [
        budget.namespace,
        budget.name,
        f"{bound} {getattr(budget, field)}{'%' * field.endswith('_percent')}",
        status.expected_count,
        status.available_count,
        status.required_count,
        status.allowed_count,
    ]


def _amount(name: str, resources: Mapping[str, int]) -> str:
    return words.amount_format(name)(resources[name]) if name in resources else "-"
