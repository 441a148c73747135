"""The waste that a task adds to a node, from the tables of one mix."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from schedsvc.model.forecast import Mix
from schedsvc.placement.scorers.waste.tables import (
    FINE,
    ROW,
    TABLE_DEVICES,
    stranding_table,
    usable_table,
    waste_table,
)
from schedsvc.state.table import Floats, Ints

Number: TypeAlias = Any
"""One node's number, or a column with every node's."""

IDLE_SEAT = 2**62 + 100 * 128 + 100
"""The `seat_mark` for taking an idle device whole. It is above every other mark."""
_STRANDING_WEIGHT = 0.7
_MOST_USABLE = TABLE_DEVICES * FINE


class Formula:
    """The waste of a mix, for one node or for all. Both forms agree to the last bit."""

    def __init__(self, mix: Mix) -> None:
        self.usable, self._waste = usable_table(mix.fractions), waste_table(mix.fractions)
        self._stranding = []
        for appetite in mix.appetites:
            table = stranding_table(appetite) * _STRANDING_WEIGHT
            slope = np.diff(table, axis=0) / ROW
            self._stranding.append((appetite.cell, appetite.cells, table.ravel(), slope.ravel()))
        # One number is read far faster from a memoryview than from an array.
        self._stranding_views: list[tuple[int, int, int, Any, Any]] = [
            (at, cell, cells, base.data, slope.data)
            for at, (cell, cells, base, slope) in enumerate(self._stranding)
        ]

    def seat_mark(self, free: Number, percent: Number) -> Number:
        """Orders seats by the waste that they add, then the tightest first.

        Its low bits hold both percents, so the least mark of a node tells which seat it was.
        """
        added = self._waste[np.maximum(free - percent, 0)] - self._waste[free]
        return ((added * FINE // 1 + 8 * FINE) * 128 + free) * 128 + percent

    def seating(self, mark: Number, count: int) -> tuple[Number, Number, Number]:
        """The waste added on so many such seats, the usable amount lost, and the devices taken."""
        free, percent = mark >> 7 & 127, mark & 127
        left = np.maximum(free - percent, 0)
        waste = count * (self._waste[left] - self._waste[free]) * (percent < 100)
        return waste, count * (self.usable[free] - self.usable[left]), percent * (count / 100)

    def stranded(self, usable: int, free: Sequence[int], asked: Sequence[int]) -> float:
        """The devices that will stay idle for want of resources, once these are taken."""
        parts = usable // (_MOST_USABLE + 1) + 1
        row, within = divmod(usable // parts, ROW)
        total: float = 0.0
        for at, cell, cells, base, slope in self._stranding_views:
            left = (free[at] - asked[at]) // (parts * cell)
            place = row * cells + (0 if left < 0 else left if left < cells else cells - 1)
            total += base[place] + slope[place] * within
        return total * parts

    def all_stranded(self, usable: Ints, free: Sequence[Ints], asked: Sequence[int]) -> Floats:
        """`stranded`, for every node."""
        is_large = usable.max(initial=0) > _MOST_USABLE
        parts = usable // (_MOST_USABLE + 1) + 1 if is_large else 1
        each = usable // parts
        row = each // ROW
        within, total = each - row * ROW, np.zeros(len(usable))
        for at, (cell, cells, base, slope) in enumerate(self._stranding):
            place = row * cells + ((free[at] - asked[at]) // parts // cell).clip(0, cells - 1)
            total += base[place] + slope[place] * within
        return total * parts


formula_of = lru_cache(maxsize=16)(Formula)
