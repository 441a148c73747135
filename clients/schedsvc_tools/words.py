"""Times, amounts and events in words, for the command and the dashboard alike."""

import time
from collections.abc import Callable, Collection

from schedsvc.v1.allocation_pb2 import Allocation, AllocationState, EndReason
from schedsvc.v1.common_pb2 import Requirement
from schedsvc.v1.history_service_pb2 import HistoryEvent
from schedsvc.v1.node_pb2 import NodeStatus
from schedsvc.v1.queue_pb2 import WorkloadStatus
from schedsvc.v1.window_pb2 import Window
from schedsvc_client import GPU
from schedsvc_client.quantity import counts_devices, format_bytes, format_milli
from schedsvc_kube.durations import duration_ms
from schedsvc_kube.errors import ManifestError

_UNIT_MS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000}
_FORMATS: dict[str, Callable[[int], str]] = {"cpu": format_milli, "memory": format_bytes}


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def parse_duration(text: str) -> int:
    """Milliseconds. Raises ValueError."""
    try:
        return duration_ms(text, "") or 0
    except ManifestError as error:
        raise ValueError(str(error).removeprefix(": ")) from None


def duration(ms: float) -> str:
    """In its two largest units, such as "3h12m"."""
    parts, left = list[str](), max(round(ms), 0)
    for unit in "dhms":
        count, left = divmod(left, _UNIT_MS[unit])
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"


def instant(unix_ms: int) -> str:
    """In the local time zone."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_ms / 1000))


def amount_format(key: str, drivers: Collection[str] = ()) -> Callable[[int], str]:
    """How to show, in whole units, the amounts under a resource's name or a queue's key."""
    return format_milli if counts_devices(key, {GPU, *drivers}) else _FORMATS.get(key, str)


def whole_units(milli: int) -> str:
    """Such as "1,200.5"."""
    whole, dot, rest = format_milli(milli).partition(".")
    return f"{int(whole):,}{dot}{rest}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def node_status(status: NodeStatus, is_booked: bool = False) -> str:
    lists = status.node.device_lists
    conditions = {
        "unreachable": status.unreachable,
        "draining": status.draining,
        "cordoned": status.node.cordoned,
        "booked": is_booked,
        "overcommitted": bool(status.usage.overcommitted),
        "unhealthy-device": any(device.unhealthy for each in lists for device in each.devices),
    }
    return ",".join(name for name, holds in conditions.items() if holds) or "ready"


def drain_deadline(status: NodeStatus) -> str:
    deadline_ms = status.drain_deadline_time_unix_ms
    if not deadline_ms:
        return ""
    left_ms = deadline_ms - now_ms()
    return f"{instant(deadline_ms)}, {f'in {duration(left_ms)}' if left_ms > 0 else 'passed'}"


def booked_nodes(window: Window) -> str:
    return ",".join(window.nodes or map(_requirement, window.selector.requirements)) or "all"


def _requirement(each: Requirement) -> str:
    operator = Requirement.Operator.Name(each.operator).removeprefix("OPERATOR_").lower()
    between = "=" if operator == "in" else f" {operator} "
    return f"{each.key}{between}{'|'.join(each.values)}".strip()


def allocation_state(allocation: Allocation) -> str:
    return AllocationState.Name(allocation.state).removeprefix("ALLOCATION_STATE_").lower()


def expected_start(status: WorkloadStatus) -> str:
    """Of a workload that was read with its forecast."""
    forecast = status.forecast
    if forecast.HasField("start_time_unix_ms"):
        wait_ms = forecast.start_time_unix_ms - now_ms()
        return f"in about {duration(wait_ms)}" if wait_ms >= 1000 else "now"
    return f"unknown: {forecast.unknown.message}" if forecast.HasField("unknown") else ""


def event_kind(event: HistoryEvent) -> str:
    return HistoryEvent.Kind.Name(event.kind).removeprefix("KIND_").lower().replace("_", " ")


def event_detail(event: HistoryEvent) -> str:
    """Such as "2 tasks on n1, n2: preempted for urgent"."""
    run, parts = event.allocation, []
    if event.HasField("allocation"):
        reason = EndReason.Name(run.end_reason).removeprefix("END_REASON_").lower()
        parts.append(f"{run.name} on {run.node} {reason}")
        if run.HasField("start_time_unix_ms"):
            parts.append(f"after {duration(event.time_unix_ms - run.start_time_unix_ms)}")
    elif event.task_count:
        parts.append(counted(event.task_count, "task"))
        parts += [f"on {', '.join(event.nodes)}"] * bool(event.nodes)
    if event.HasField("wait_ms"):
        parts.append(f"after waiting {duration(event.wait_ms)}")
    return ": ".join(filter(None, (" ".join(parts), event.message)))
