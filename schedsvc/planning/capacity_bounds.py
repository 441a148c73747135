"""Quick bounds on what could fit. They may promise too much, but never too little."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from schedsvc.model.base import Amounts
from schedsvc.model.task import Shape
from schedsvc.placement.devices.asks import inventory
from schedsvc.placement.plugins.resources import free_column
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Floats, Ints, NodeTable

WHOLE_DEVICES = ""
"""In place of a resource's name, which is never empty."""

_MAX_SLOTS = 2**20


@lru_cache(maxsize=8192)
def size_of(shape: Shape) -> Amounts:
    """The least that a task takes of any node."""
    whole = sum(
        min((each.count or 1) * (each.share is None and not each.startup_step) for each in choices)
        for choices in (request.first_available or (request,) for request in shape.devices)
    )
    return ((WHOLE_DEVICES, whole), *shape.resources) if whole else shape.resources


def smallest(shapes: Iterable[Shape]) -> Amounts:
    """What each of these tasks takes at least."""
    sizes = [dict(size_of(shape)) for shape in set(shapes)]
    least = ((name, min(size.get(name, 0) for size in sizes)) for name in sizes[0])
    return tuple(sorted((name, amount) for name, amount in least if amount))


def free(table: NodeTable, name: str, horizon: Horizon) -> Ints:
    if name != WHOLE_DEVICES:
        return free_column(table, name, horizon)

    def idle_devices(node: NodeState) -> int:
        return len(inventory(node.node.device_lists).keys() - node.loads[horizon].devices.keys())

    return table.column(("idle devices", horizon), idle_devices, static=horizon is Horizon.EMPTY)


def slots(table: NodeTable, shape: Shape, horizon: Horizon) -> Ints:
    """How many tasks of a shape each node has room for."""
    counts = np.full(len(table), 1 if shape.host_ports else _MAX_SLOTS, np.int64)
    for name, amount in size_of(shape):
        np.minimum(counts, free(table, name, horizon) // amount, out=counts)
    return counts


def roominess(table: NodeTable, shape: Shape, horizon: Horizon) -> Floats:
    """As `slots`, with fractions."""
    counts = np.full(len(table), float(_MAX_SLOTS))
    for name, amount in size_of(shape):
        np.minimum(counts, free(table, name, horizon) / amount, out=counts)
    return counts


class Largest:
    """The most that any one of some nodes, or of all, has free. Ask it about one state only."""

    def __init__(self, nodes: Iterable[str] | None = None) -> None:
        self._nodes = nodes
        self._most: dict[str, int] = {}

    def could_take(self, cluster: Cluster, size: Amounts) -> bool:
        for name, amount in size:
            if name not in self._most:
                table = cluster.table()
                amounts = free(table, name, Horizon.NOW)
                chosen = amounts if self._nodes is None else amounts[table.named(self._nodes)]
                self._most[name] = int(chosen.max(initial=0))
            if amount > self._most[name]:
                return False
        return True
