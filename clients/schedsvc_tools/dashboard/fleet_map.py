"""The fleet's GPUs, by rack."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from schedsvc.v1.allocation_pb2 import Allocation
from schedsvc.v1.node_pb2 import NodeStatus
from schedsvc_tools import words
from schedsvc_tools.bookings import Bookings
from schedsvc_tools.cards import WHOLE, Card, cards_of
from schedsvc_tools.dashboard.palette import Palette
from schedsvc_tools.fleet import FleetSummary, gpus_among, is_open

_MOST_GPUS_DRAWN = 2048
"""A larger fleet gets one square for each node."""
_MOST_ALLOCATIONS_READ = 5000
"""With more, squares do not show whose they are."""


class Cell(NamedTuple):
    """A GPU, or a whole node."""

    level: int
    series: str = ""
    """The colour of a queue that uses it."""
    is_closed: bool = False


class Tile(NamedTuple):
    """A node."""

    name: str
    title: str
    cells: list[Cell]


@dataclass
class Rack:
    """Amounts are thousandths of a GPU."""

    name: str
    tiles: list[Tile] = field(default_factory=list)
    models: set[str] = field(default_factory=set)
    used: int = 0
    total: int = 0


class FleetMap:
    """The sum of all nodes, and a drawing of those that have GPUs."""

    def __init__(self, nodes: Sequence[NodeStatus], bookings: Bookings) -> None:
        self.summary, self._bookings = FleetSummary(bookings), bookings
        self._nodes: list[tuple[NodeStatus, list[Card]]] = []
        for status in nodes:
            self.summary.add(status, cards := cards_of(status))
            if gpus := gpus_among(cards):
                self._nodes.append((status, gpus))
        self.shows_gpus = sum(len(gpus) for _, gpus in self._nodes) <= _MOST_GPUS_DRAWN
        count = sum(status.usage.allocation_count for status in nodes)
        self.shows_queues = self.shows_gpus and 0 < count <= _MOST_ALLOCATIONS_READ

    def racks(self, label: str, allocations: Iterable[Allocation], palette: Palette) -> list[Rack]:
        by_node, racks = defaultdict[str, list[Allocation]](list), dict[str, Rack]()
        for each in allocations:
            by_node[each.node].append(each)
        for status, gpus in sorted(self._nodes, key=lambda each: _natural(each[0].node.name)):
            name = _rack_of(status, label)
            rack = racks.setdefault(name, Rack(name))
            rack.tiles.append(self._tile(status, gpus, by_node[status.node.name], palette))
            rack.models.update(card.model for card in gpus if card.model)
            rack.used += sum(card.load for card in gpus)
            rack.total += sum(card.size for card in gpus)
        return [racks[name] for name in sorted(racks, key=_natural)]

    def _tile(
        self, status: NodeStatus, gpus: Sequence[Card], held: Sequence[Allocation], palette: Palette
    ) -> Tile:
        used, total = sum(card.load for card in gpus), sum(card.size for card in gpus)
        is_booked = self._bookings.is_booked(status.node)
        is_closed = is_booked or not is_open(status)
        if self.shows_gpus:
            series = {
                (grant.driver, grant.device_id): palette.series(each.terms.queue or "default")
                for each in held
                for grant in each.devices
            }
            cells = [
                Cell(
                    _level(card.load, card.size),
                    next(filter(None, (series.get((card.driver, i)) for i in card.device_ids)), ""),
                    is_closed or not card.is_usable,
                )
                for card in gpus
            ]
        else:
            cells = [Cell(_level(used, total), is_closed=is_closed)]
        title = (
            f"{status.node.name}: {used / WHOLE:g} of {total / WHOLE:g} GPUs in use, "
            + words.node_status(status, is_booked)
        )
        return Tile(status.node.name, title, cells)


def _level(load: int, size: int) -> int:
    """From 0 to 4. Only what is unused looks empty, and only what is full, full."""
    return 4 if load >= size else -(-3 * load // size)


def _rack_of(status: NodeStatus, label: str) -> str:
    labels = status.node.labels
    if not label:
        label = min((k for k in labels if k.rpartition("/")[2].endswith("rack")), default="")
    return labels.get(label or "topology.kubernetes.io/zone", "")


def _natural(name: str) -> str:
    """Sorts "rack 2" before "rack 10"."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(12), name)
