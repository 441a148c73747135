"""Records as the rows of `schedsvc get`."""

from collections.abc import Callable, Iterable, Mapping

from schedsvc.cli.output import use_bar
from schedsvc.v1.allocation_pb2 import Allocation, AllocationState
from schedsvc.v1.device_pb2 import DeviceGrant
from schedsvc.v1.disruption_pb2 import DisruptionBudgetStatus
from schedsvc.v1.node_pb2 import NodeStatus
from schedsvc.v1.queue_pb2 import QueueStatus, WorkloadStatus
from schedsvc_client import GPU
from schedsvc_client.quantity import counts_devices, format_bytes, format_milli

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

_WHOLE_DEVICE = 1000
_FORMATS: dict[str, Callable[[int], str]] = {
    "cpu": format_milli,
    "memory": format_bytes,
    GPU: format_milli,
}


def node_row(status: NodeStatus) -> list[object]:
    usage = status.usage
    conditions = {
        "unreachable": status.unreachable,
        "draining": status.draining,
        "cordoned": status.node.cordoned,
        "overcommitted": bool(usage.overcommitted),
        "unhealthy-device": any(d.unhealthy for ls in status.node.device_lists for d in ls.devices),
    }
    cpu, memory = usage.resources["cpu"], usage.resources["memory"]
    shares = [
        max(
            _WHOLE_DEVICE * use.now // use.capacity if use.capacity else 0
            for use in (device.compute_milli, device.memory_bytes)
        )
        for device in usage.devices
    ]
    return [
        status.node.name,
        ",".join(name for name, holds in conditions.items() if holds) or "ready",
        use_bar(cpu.now, cpu.capacity, format_milli),
        use_bar(memory.now, memory.capacity, format_bytes),
        use_bar(sum(shares), _WHOLE_DEVICE * len(shares), format_milli),
        usage.allocation_count,
    ]


def allocation_row(allocation: Allocation) -> list[object]:
    spec = allocation.task.spec
    state = AllocationState.Name(allocation.state).removeprefix("ALLOCATION_STATE_").lower()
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
        show = format_milli if counts_devices(name, {GPU, *drivers}) else _FORMATS.get(name, str)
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
    return _FORMATS[name](resources[name]) if name in resources else "-"
