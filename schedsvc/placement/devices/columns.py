"""Every device of the table's nodes as columns, one node's after another's."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from schedsvc.model.device import UNUSED, WHOLE, Device, DeviceUse, Share
from schedsvc.placement.devices.asks import MIB, DeviceLists, closed_drivers
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Ints, Mask, NodeTable, View


class DeviceLayout(View):
    """What the nodes report. `values` holds each device's index into `kinds`."""

    static = True
    kinds: list[tuple[str, Device]]
    """Drivers, and devices with nothing but their model, size and health."""

    def build(self, table: NodeTable) -> None:
        self._lists = [node.node.device_lists for node in table.states]
        self._codes: dict[tuple[Any, ...], int] = {}
        self.kinds = []
        known = {lists: self._encode(lists) for lists in dict.fromkeys(self._lists)}
        rows = [known[lists] for lists in self._lists]
        self.counts = np.array([len(row) for row in rows], np.int64)
        self.starts: list[int] = [0, *np.cumsum(self.counts).tolist()]
        self.values = np.array([code for row in rows for code in row], np.int64)
        self._occupied = np.flatnonzero(self.counts)
        self._firsts = np.array(self.starts, np.int64)[self._occupied]

    def update(self, table: NodeTable, rows: Collection[int]) -> None:
        for row in rows:
            lists = table.states[row].node.device_lists
            if lists != self._lists[row]:
                codes = self._encode(lists)
                if len(codes) != self.counts[row]:
                    self.build(table)
                    return
                self._lists[row] = lists
                self.values[self.starts[row] : self.starts[row + 1]] = codes

    def _encode(self, lists: DeviceLists) -> list[int]:
        codes = []
        for each in lists:
            for d in each.devices:
                kind = (d.model, d.memory_bytes, d.compute_milli, d.share_slots, d.unhealthy)
                code = self._codes.setdefault((each.driver, kind), len(self.kinds))
                if code == len(self.kinds):
                    self.kinds.append((each.driver, Device("", *kind)))
                codes.append(code)
        return codes

    def content(self) -> list[Any]:
        return [self.starts, [self.kinds[code] for code in self.values.tolist()]]

    def per_node(self, values: NDArray[Any], combine: np.ufunc = np.add) -> NDArray[Any]:
        """Each node's sum, or other reduction, of a column. It is 0 for a node without devices."""
        dtype = np.int16 if values.dtype == np.bool_ and len(values) < 2**15 else None
        if len(self._firsts) == len(self.counts) > 0:
            return combine.reduceat(values, self._firsts, dtype=dtype)
        reduced = combine.reduceat(values, self._firsts, dtype=dtype)
        result = np.zeros(len(self.counts), reduced.dtype)
        result[self._occupied] = reduced
        return result


def device_layout(table: NodeTable) -> DeviceLayout:
    return table.view("device layout", DeviceLayout)


def free_percent(device: Device, use: DeviceUse) -> int:
    """The part of a device that new work could get: the smaller of its memory and compute."""
    if device.unhealthy or use.exclusive_grants:
        return 0
    if not use.grants:
        return 100
    if device.share_slots is not None and use.grants >= device.share_slots:
        return 0
    memory, compute = device.memory_bytes or 1, device.compute_milli or 1
    taken = max(-(-100 * use.memory_bytes // memory), -(-100 * use.compute_milli // compute), 1)
    return max(100 - taken, 0)


class DeviceRoom(View):
    """What each device has left. The rows of `values` are named by the constants."""

    MEMORY, COMPUTE, SIZE, IDLE, OPEN, PERCENT = range(6)

    def __init__(self, horizon: Horizon) -> None:
        self._horizon, self.static = horizon, horizon is Horizon.EMPTY

    def build(self, table: NodeTable) -> None:
        self._starts = device_layout(table).starts
        cells = [cell for node in table.states for cell in self._read(node)]
        self.values = np.array(cells, np.int64).reshape(-1, 6).T.copy()

    def update(self, table: NodeTable, rows: Collection[int]) -> None:
        starts = device_layout(table).starts
        if starts is not self._starts:
            self.build(table)
            return
        at = [place for row in rows for place in range(starts[row], starts[row + 1])]
        if at:
            cells = [cell for row in rows for cell in self._read(table.states[row])]
            self.values[:, at] = np.array(cells, np.int64).reshape(-1, 6).T

    def _read(self, node: NodeState) -> Iterator[int]:
        """MEMORY is -1 if a device takes no more shares; COMPUTE is the most that one may have."""
        lists, uses = node.node.device_lists, node.loads[self._horizon].devices
        closed = closed_drivers(lists, uses)
        for each in lists:
            driver, is_open = each.driver, each.driver not in closed
            for device in each.devices:
                use = uses.get((driver, device.id), UNUSED)
                memory, compute = device.memory_bytes, device.compute_milli
                if use is not UNUSED:
                    slots, free = device.share_slots, compute - use.compute_milli
                    full = (slots is not None and use.grants >= slots) or (compute and free <= 0)
                    memory = -1 if full or use.exclusive_grants else memory - use.memory_bytes
                    memory, compute = max(memory, -1), max(min(free, compute - 1), 0)
                yield from (memory, compute, device.memory_bytes, use is UNUSED, is_open)
                yield free_percent(device, use)

    def admitting(self, share: Share | None) -> Mask:
        """The devices that have room for a share, or are idle. As `Seat.admits`."""
        values = self.values
        if share is None:
            return self._idle()
        memory: int | Ints = share.memory_bytes
        if share.memory_milli:
            memory = values[self.SIZE] * share.memory_milli // (WHOLE * MIB) * MIB
        room: Mask = (values[self.MEMORY] >= memory) & (values[self.COMPUTE] >= share.compute_milli)
        return room & self._idle() if share.needs_unused_device else room

    def _idle(self) -> Mask:
        idle: Mask = self.values[self.IDLE] != 0
        return idle


def device_room(table: NodeTable, horizon: Horizon) -> DeviceRoom:
    return table.view(("device room", horizon), lambda: DeviceRoom(horizon))
