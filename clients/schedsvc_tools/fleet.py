"""How much of a fleet's GPUs could be used, and why the rest could not."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from schedsvc.v1.node_pb2 import NodeStatus

WHOLE = 1000
_LEAST_BESIDE_A_GPU = {"cpu": 1000, "memory": 2**30}


def device_loads(status: NodeStatus) -> list[int]:
    """The thousandths of each device that are taken, now or once promises are kept."""
    loads = []
    for device in status.usage.devices:
        compute, memory = device.compute_milli, device.memory_bytes
        load = 0
        if device.grant_count or compute.later or memory.later:
            for use in (compute, memory):
                load = max(load, 1, WHOLE * max(use.now, use.later) // (use.capacity or 1))
        loads.append(min(load, WHOLE))
    return loads


def is_open(status: NodeStatus) -> bool:
    return not (status.unreachable or status.draining or status.node.cordoned)


@dataclass
class FleetSummary:
    """Amounts are thousandths of a device. All but `total` add up to it."""

    nodes: int = 0
    total: int = 0
    used: int = 0
    free: int = 0
    """Idle devices that work could get."""
    fragmented: int = 0
    """What is left of devices that are partly used."""
    stranded: int = 0
    """Idle devices without a core and 1 GiB of memory each left beside them."""
    unavailable: int = 0
    """What is unused on closed nodes, and unhealthy devices."""
    free_by_node: Counter[int] = field(default_factory=Counter)
    """How many nodes have each number of free devices."""

    def add(self, status: NodeStatus, loads: list[int]) -> None:
        self.nodes += 1
        self.total += WHOLE * len(loads)
        self.used += sum(loads)
        if not is_open(status):
            self.unavailable += WHOLE * len(loads) - sum(loads)
            return
        healthy = [not d.unhealthy for each in status.node.device_lists for d in each.devices]
        usable = [load for load, is_well in zip(loads, healthy, strict=True) if is_well]
        self.unavailable += WHOLE * (len(loads) - len(usable)) - sum(loads) + sum(usable)
        self.fragmented += sum(WHOLE - load for load in usable if load)
        free = idle = usable.count(0)
        for name, least in _LEAST_BESIDE_A_GPU.items():
            if idle and (use := status.usage.resources.get(name)) and use.capacity:
                free = min(free, max(use.capacity - max(use.now, use.later), 0) // least)
        self.free += WHOLE * free
        self.stranded += WHOLE * (idle - free)
        self.free_by_node[free] += 1

    @property
    def largest_gang(self) -> str:
        """By free GPUs alone: of tasks as large as any node could take, and of the smallest."""
        most = max(self.free_by_node, default=0)
        if not most:
            return "none"
        sizes = {most: self.free_by_node[most], 1: self.free // WHOLE}
        return ", or ".join(f"{tasks:,} x {gpus} GPU" for gpus, tasks in sizes.items())


def summarize(nodes: Iterable[NodeStatus]) -> FleetSummary:
    summary = FleetSummary()
    for status in nodes:
        summary.add(status, device_loads(status))
    return summary
