"""One driver's devices, as the policy sees them: without partitions.

The driver "" stands for all."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from schedsvc.model.device import Device, Share
from schedsvc.model.forecast import Need
from schedsvc.placement.devices.asks import share_memory
from schedsvc.placement.devices.columns import device_layout, device_room
from schedsvc.placement.devices.states import free_amounts
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Classes, Ints, NodeTable, View


def percent_of(share: Share | None, device: Device) -> int:
    if share is None:
        return 100
    memory = share_memory(share, device.memory_bytes) / (device.memory_bytes or 1)
    compute = share.compute_milli / (device.compute_milli or 1)
    return min(max(round(100 * max(memory, compute)), 1), 100)


def devices_of(node: NodeState, driver: str) -> Iterator[tuple[str, Device]]:
    for each in node.node.device_lists:
        if driver in ("", each.driver):
            yield from ((each.driver, device) for device in each.devices if not device.is_partition)


def model_of(driver: str, node: NodeState) -> str | None:
    """The model of a node's devices. A node with several counts as its first."""
    return next((device.model for _, device in devices_of(node, driver)), None)


def nodes_by_model(table: NodeTable, driver: str) -> Classes[str | None]:
    return table.classes(("device model", driver), partial(model_of, driver), static=True)


class Stock(View):
    """The kinds and the number of a driver's devices. `values` marks them in the device columns."""

    static = True

    def __init__(self, driver: str) -> None:
        self._driver = driver

    def build(self, table: NodeTable) -> None:
        layout = device_layout(table)
        ours = [self._driver in ("", driver) and not d.is_partition for driver, d in layout.kinds]
        self.values = np.array(ours, np.bool_)[layout.values]
        counts = Counter(dict(enumerate(np.bincount(layout.values[self.values]).tolist())))
        present = sorted(+counts, key=lambda code: (-counts[code], repr(layout.kinds[code])))
        self.kinds = tuple(layout.kinds[code] for code in present)
        """The commonest first."""
        self.size = counts.total()


def stock_of(table: NodeTable, driver: str) -> Stock:
    return table.view(("device stock", driver), lambda: Stock(driver))


def usable_column(table: NodeTable, driver: str, horizon: Horizon, usable: Ints) -> Ints:
    room = device_room(table, horizon)
    per_device = usable[room.values[room.PERCENT]] * stock_of(table, driver).values
    return device_layout(table).per_node(per_device)


class IdleNode(NamedTuple):
    """A node none of whose devices is in use."""

    model: str
    devices: int
    free: tuple[int, ...]

    def capacity_for(self, need: Need, beside: tuple[int, ...] | None = None) -> int:
        """How many of its devices tasks with this need could occupy."""
        if need.models and self.model not in need.models:
            return 0
        tasks = self.devices // need.count
        for at, amount in enumerate(need.amounts):
            if amount:
                tasks = min(tasks, max(self.free[at] - (beside[at] if beside else 0), 0) // amount)
        return tasks * need.count


def idle_node(driver: str, horizon: Horizon, node: NodeState) -> IdleNode | None:
    for key in node.loads[horizon].devices:
        if driver in ("", key[0]):
            return None
    healthy = [device for _, device in devices_of(node, driver) if not device.unhealthy]
    if len(healthy) < 2:
        return None
    return IdleNode(healthy[0].model, len(healthy), free_amounts(node, horizon))


def idle_nodes(table: NodeTable, driver: str, horizon: Horizon) -> Classes[IdleNode | None]:
    return table.classes(("idle nodes", driver, horizon), partial(idle_node, driver, horizon))


def count_idle_nodes(table: NodeTable, driver: str) -> dict[IdleNode, int]:
    idle = idle_nodes(table, driver, Horizon.LATER)
    numbers = np.bincount(idle.values, minlength=len(idle.distinct)).tolist()
    return {node: n for node, n in zip(idle.distinct, numbers, strict=True) if node and n}
