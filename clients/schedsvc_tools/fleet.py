"""How much of a fleet's GPUs could be used, and why the rest could not."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from schedsvc.drivers import is_gpu_driver
from schedsvc.v1.node_pb2 import NodeStatus
from schedsvc_tools import words
from schedsvc_tools.bookings import Bookings
from schedsvc_tools.cards import WHOLE, Card, cards_of

_LEAST_BESIDE_A_GPU = {"cpu": 1000, "memory": 2**30}


def is_open(status: NodeStatus) -> bool:
    return not (status.unreachable or status.draining or status.node.cordoned)


def gpus_among(cards: Iterable[Card]) -> list[Card]:
    return [card for card in cards if is_gpu_driver(card.driver)]


@dataclass
class FleetSummary:
    """Amounts are thousandths of a GPU. Those from `used` to `booked` add up to `total`."""

    bookings: Bookings
    nodes: int = 0
    total: int = 0
    used: int = 0
    free: int = 0
    """Idle GPUs that work could get."""
    fragmented: int = 0
    """What is left of GPUs that are partly used, and idle partitions that were cut beforehand."""
    stranded: int = 0
    """Idle GPUs without a core and 1 GiB of memory each left beside them."""
    unavailable: int = 0
    """What is unused on closed nodes, and of unhealthy or tainted GPUs."""
    booked: int = 0
    """What is unused on nodes whose window has begun."""
    free_until_booked: int = 0
    """The part of `free` that takes only work that ends before a window."""
    free_by_node: Counter[int] = field(default_factory=Counter)
    """How many nodes have each number of free GPUs."""
    other_total: Counter[str] = field(default_factory=Counter)
    """Devices that are not GPUs, by driver."""
    other_used: Counter[str] = field(default_factory=Counter)
    _networked: set[tuple[str, str]] = field(default_factory=set)

    def add(self, status: NodeStatus, cards: Sequence[Card]) -> None:
        self.nodes += 1
        gpus = []
        for card in filter(self._is_new, cards):
            if is_gpu_driver(card.driver):
                gpus.append(card)
            else:
                self.other_total[card.driver] += card.size
                self.other_used[card.driver] += card.load
        if gpus:
            self._add_gpus(status, gpus)

    def _is_new(self, card: Card) -> bool:
        """Several nodes list a networked device."""
        if not card.is_networked:
            return True
        is_new = (card.driver, card.id) not in self._networked
        self._networked.add((card.driver, card.id))
        return is_new

    def _add_gpus(self, status: NodeStatus, gpus: Sequence[Card]) -> None:
        total, used = sum(card.size for card in gpus), sum(card.load for card in gpus)
        self.total += total
        self.used += used
        usable = [card for card in gpus if card.is_usable] if is_open(status) else []
        unused = sum(card.size - card.load for card in usable)
        self.unavailable += total - used - unused
        windows = self.bookings.of(status.node)
        if any(map(self.bookings.has_begun, windows)):
            self.booked += unused
            return
        idle = sum(card.size // WHOLE for card in usable if not card.load)
        free = min(idle, _gpus_fed(status)) if idle else 0
        self.fragmented += unused - WHOLE * idle
        self.stranded += WHOLE * (idle - free)
        self.free += WHOLE * free
        self.free_by_node[free] += 1
        if any(map(self.bookings.binds, windows)):
            self.free_until_booked += WHOLE * free

    def notes(self) -> list[str]:
        """The largest gang that would fit, and what the GPUs' amounts leave unsaid."""
        lines = [f"Largest gang that would fit: {self._largest_gang()}"] * bool(self.total)
        if self.free_until_booked:
            count = words.whole_units(self.free_until_booked)
            lines.append(f"Free only for work that ends before a booked window: {count}")
        for driver, total in sorted(self.other_total.items()):
            used = words.whole_units(self.other_used[driver])
            lines.append(f"Devices of {driver} in use: {used} of {words.whole_units(total)}")
        return lines

    def _largest_gang(self) -> str:
        """By free GPUs alone: of tasks as large as any node could take, and of the smallest."""
        most = max(self.free_by_node, default=0)
        if not most:
            return "none"
        sizes = {most: self.free_by_node[most], 1: self.free // WHOLE}
        return ", or ".join(f"{tasks:,} x {gpus} GPU" for gpus, tasks in sizes.items())


def _gpus_fed(status: NodeStatus) -> int:
    """How many more GPUs the node's spare cores and memory would do for."""
    counts = [len(status.usage.devices)]
    for name, least in _LEAST_BESIDE_A_GPU.items():
        if (use := status.usage.resources.get(name)) and use.capacity:
            counts.append(max(use.capacity - max(use.now, use.later), 0) // least)
    return min(counts)


def summarize(nodes: Iterable[NodeStatus], bookings: Bookings) -> FleetSummary:
    summary = FleetSummary(bookings)
    for status in nodes:
        summary.add(status, cards_of(status))
    return summary
