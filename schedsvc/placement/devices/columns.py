"""Every device of the table's nodes as columns, one node's after another's."""

from collections.abc import Collection
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from schedsvc.model.cards import DeviceLists
from schedsvc.model.device import WHOLE, Device, Share
from schedsvc.placement.devices.asks import MIB
from schedsvc.placement.devices.states import device_states, idle_state, kind_of
from schedsvc.state.load import Horizon
from schedsvc.state.rows import NEW
from schedsvc.state.table import Ints, Mask, NodeTable, View


def _carried(values: Ints, old_starts: Ints, starts: Ints, source: Ints) -> Ints:
    """Device columns for a new arrangement of nodes. Those of NEW rows are left to be filled in."""
    result = np.empty((*values.shape[:-1], starts[-1]), values.dtype)
    kept = np.flatnonzero(source != NEW)
    breaks = np.flatnonzero((np.diff(kept) != 1) | (np.diff(source[kept]) != 1)) + 1
    for run in np.split(kept, breaks) if len(kept) else ():
        first, last = run[0], run[-1]
        old = slice(old_starts[source[first]], old_starts[source[last] + 1])
        result[..., starts[first] : starts[last + 1]] = values[..., old]
    return result


def _in_place(table: NodeTable, rows: Collection[int]) -> Ints:
    """The source for rows that have not moved, of which these have to be read."""
    source = np.arange(len(table))
    source[list(rows)] = NEW
    return source


class DeviceLayout(View):
    """What the nodes report. `values` holds each device's index into `kinds`."""

    static = portable = True
    kinds: list[tuple[str, Device]]
    """Drivers, and devices without their ids, places and attributes."""
    counts: Ints
    starts: Ints
    """Where each node's devices begin, and at the end how many there are in all."""

    def build(self, table: NodeTable) -> None:
        self._codes: dict[tuple[Any, ...], int] = {}
        self.kinds = []
        lists = [node.node.device_lists for node in table.states]
        known = {each: self._encode(each) for each in dict.fromkeys(lists)}
        rows = [known[each] for each in lists]
        self._set_counts(np.array([len(row) for row in rows], np.int64))
        self.values = np.array([code for row in rows for code in row], np.int64)

    def _set_counts(self, counts: Ints) -> None:
        self.counts, self.starts = counts, np.concatenate(([0], np.cumsum(counts)))
        self._occupied = np.flatnonzero(counts)
        self._firsts = self.starts[self._occupied]

    def update(self, table: NodeTable, rows: Collection[int]) -> None:
        codes = {row: self._encode(table.states[row].node.device_lists) for row in rows}
        if any(len(each) != self.counts[row] for row, each in codes.items()):
            self.rearrange(table, _in_place(table, rows))
        else:
            self._write(table, codes)

    def rearrange(self, table: NodeTable, source: Ints) -> None:
        rows = np.flatnonzero(source == NEW).tolist()
        if 2 * len(rows) >= len(source):
            self.build(table)
            return
        codes = {row: self._encode(table.states[row].node.device_lists) for row in rows}
        old_starts, counts = self.starts, self.counts[source]
        counts[rows] = [len(each) for each in codes.values()]
        self._set_counts(counts)
        self.values = _carried(self.values, old_starts, self.starts, source)
        self._write(table, codes)

    def _write(self, table: NodeTable, codes: dict[int, list[int]]) -> None:
        for row, each in codes.items():
            self.values[self.starts[row] : self.starts[row + 1]] = each
        if len(self.kinds) > len(self.values) + 64:  # Most are of devices that have gone.
            self.build(table)

    def _encode(self, lists: DeviceLists) -> list[int]:
        codes = []
        for each in lists:
            for d in each.devices:
                size = (d.model, d.memory_bytes, d.compute_milli, d.share_slots, d.unhealthy)
                traits = (d.profile, d.card_milli, d.taints, d.consumable, d.reach)
                kind = (each.driver, size, traits, bool(d.consumed_counters))
                code = self._codes.setdefault(kind, len(self.kinds))
                if code == len(self.kinds):
                    self.kinds.append((each.driver, kind_of(d)))
                codes.append(code)
        return codes

    def content(self) -> list[Any]:
        return [self.starts.tolist(), [self.kinds[code] for code in self.values.tolist()]]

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


class DeviceRoom(View):
    """What each device has left. The rows of `values` are named by the constants.

    MEMORY and COMPUTE are the most that one more share may have; MEMORY is -1 if it takes none.
    """

    portable = True
    MEMORY, COMPUTE, SIZE, IDLE, OPEN, PERCENT = range(6)

    def __init__(self, horizon: Horizon) -> None:
        self._horizon, self.static = horizon, horizon is Horizon.EMPTY

    def build(self, table: NodeTable) -> None:
        layout, horizon = device_layout(table), self._horizon
        idle = [idle_state(*kind).cells for kind in layout.kinds]
        self._starts = layout.starts
        self.values = np.array(idle, np.int64).reshape(-1, 6).T.take(layout.values, axis=1)
        self._write(table, [row for row, n in enumerate(table.states) if n.loads[horizon].devices])

    def update(self, table: NodeTable, rows: Collection[int]) -> None:
        if device_layout(table).starts is self._starts:
            self._write(table, rows)
        else:
            self.rearrange(table, _in_place(table, rows))

    def rearrange(self, table: NodeTable, source: Ints) -> None:
        old_starts, self._starts = self._starts, device_layout(table).starts
        self.values = _carried(self.values, old_starts, self._starts, source)
        self._write(table, np.flatnonzero(source == NEW).tolist())

    def _write(self, table: NodeTable, rows: Collection[int]) -> None:
        start = self._starts.item
        at = [place for row in rows for place in range(start(row), start(row + 1))]
        if at:
            nodes = (device_states(self._horizon, table.states[row])[0] for row in rows)
            cells = chain.from_iterable([each.cells for node in nodes for each in node])
            self.values[:, at] = np.fromiter(cells, np.int64, 6 * len(at)).reshape(-1, 6).T

    def admitting(self, share: Share | None) -> Mask:
        """The devices that have room for a share, or are idle. Counters are not looked at."""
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
