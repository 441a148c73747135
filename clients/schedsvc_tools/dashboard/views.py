"""What the pages show, worked out from the API's messages."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from schedsvc.v1.history_service_pb2 import UsageSums
from schedsvc.v1.node_pb2 import NodeStatus
from schedsvc.v1.queue_pb2 import QueueStatus
from schedsvc_client import GPU
from schedsvc_client.quantity import counts_devices
from schedsvc_tools import words
from schedsvc_tools.fleet import WHOLE, FleetSummary, device_loads, is_open

DAYS_CHARTED = 14
_QUEUES_CHARTED = 5
_MOST_GPUS_DRAWN = 2048
"""A larger fleet gets one square for each node."""


class Tile(NamedTuple):
    """A node on the map. Each cell is how full a GPU, or the whole node, is: from 0 to 4."""

    name: str
    title: str
    is_open: bool
    cells: list[int]


class FleetMap(NamedTuple):
    """The nodes that have GPUs, by rack."""

    summary: FleetSummary
    racks: list[tuple[str, list[Tile]]]
    drivers: set[str]
    shows_gpus: bool


def fleet_map(nodes: Sequence[NodeStatus], rack_label: str) -> FleetMap:
    summary, racks, drivers = FleetSummary(), defaultdict[str, list[Tile]](list), {GPU}
    shows_gpus = sum(len(status.usage.devices) for status in nodes) <= _MOST_GPUS_DRAWN
    for status in nodes:
        loads, node = device_loads(status), status.node
        summary.add(status, loads)
        if loads:
            drivers.update(each.driver for each in node.device_lists)
            parts = loads if shows_gpus else [-(-sum(loads) // len(loads))]
            in_use = f"{sum(loads) / WHOLE:g} of {len(loads)} GPUs in use"
            title = ", ".join([f"{node.name}: {in_use}", *words.node_conditions(status)])
            tile = Tile(node.name, title, is_open(status), [*map(level, parts)])
            racks[_rack_of(status, rack_label)].append(tile)
    return FleetMap(summary, sorted(racks.items()), drivers, shows_gpus)


def level(load: int) -> int:
    """Only what is unused looks empty, and only what is full, full."""
    return 4 if load >= WHOLE else -(-3 * load // WHOLE)


def _rack_of(status: NodeStatus, label: str) -> str:
    labels = status.node.labels
    if not label:
        label = min((k for k in labels if k.rpartition("/")[2].endswith("rack")), default="")
    return labels.get(label or "topology.kubernetes.io/zone", "")


class QueueBar(NamedTuple):
    """A queue's use of one resource, in words and in percent of the bar's width."""

    key: str
    used: str
    quota: str
    share: str
    used_percent: float
    quota_percent: float | None
    share_percent: float


class QueueLine(NamedTuple):
    """A queue at its depth in the tree."""

    name: str
    depth: int
    waiting: int
    bars: list[QueueBar]


def queue_lines(queues: Sequence[QueueStatus], drivers: Collection[str]) -> list[QueueLine]:
    """Parents come before their children. Bars of one resource have one scale."""
    children, scales = defaultdict[str, list[QueueStatus]](list), Counter[str]()
    for status in queues:
        children[status.queue.parent].append(status)
        for amounts in (status.used, status.queue.quota, status.fair_share):
            scales |= Counter(dict(amounts))

    def below(parent: str, depth: int) -> Iterable[QueueLine]:
        for status in children[parent]:
            bars = [_bar(status, key, scales[key] or 1, drivers) for key in _keys(status, drivers)]
            if bars or status.queue.name != "default" or len(queues) == 1:
                yield QueueLine(status.queue.name, depth, status.pending_workload_count, bars)
            yield from below(status.queue.name, depth + 1)

    return list(below("", 0))


def _keys(status: QueueStatus, drivers: Collection[str]) -> list[str]:
    """Those of its quota; else the devices that it wants; else cpu."""
    wanted = [key for key in status.demand if key in drivers] or {"cpu"} & status.demand.keys()
    return sorted(
        status.queue.quota or wanted, key=lambda key: (not counts_devices(key, drivers), key)
    )


def _bar(status: QueueStatus, key: str, scale: int, drivers: Collection[str]) -> QueueBar:
    show = words.amount_format(key, drivers)
    used, quota, share = (
        status.used.get(key, 0),
        status.queue.quota.get(key),
        status.fair_share.get(key, 0),
    )
    return QueueBar(
        key.replace(GPU, "GPU"),
        show(used),
        "none" if quota is None else show(quota),
        show(share),
        100 * used / scale,
        None if quota is None else 100 * quota / scale,
        100 * share / scale,
    )


class Segment(NamedTuple):
    """One queue's part of a day's column, in percent of the chart's height."""

    series: int
    title: str
    top: float
    height: float


class Chart(NamedTuple):
    """GPU-hours by day, stacked by queue."""

    series: list[str]
    days: list[tuple[str, list[Segment]]]
    peak: float


def usage_chart(sums: Sequence[UsageSums], now_ms: int) -> Chart:
    totals, by_day = defaultdict[str, float](float), defaultdict[str, list[UsageSums]](list)
    for each in sums:
        totals[each.queue] += each.gpu_hours
        by_day[each.day].append(each)
    busiest = sorted((name for name in totals if totals[name] > 0), key=lambda name: -totals[name])
    named = busiest[:_QUEUES_CHARTED]
    series = named + ["others"] * (len(busiest) > len(named))
    peak = max((sum(each.gpu_hours for each in rows) for rows in by_day.values()), default=0)
    days = []
    for back in reversed(range(DAYS_CHARTED if series else 0)):
        day = time.strftime("%Y-%m-%d", time.gmtime(now_ms / 1000 - back * 86_400))
        hours = [0.0] * (len(named) + 1)
        for each in by_day[day]:
            hours[named.index(each.queue) if each.queue in named else -1] += each.gpu_hours
        top, segments = 100.0, []
        for number, (name, amount) in enumerate(zip(series, hours, strict=False)):
            top -= (height := 100 * amount / peak)
            segments.append(Segment(number, f"{day}, {name}: {amount:,.1f} GPU-hours", top, height))
        days.append((day, segments))
    return Chart(series, days, peak)
