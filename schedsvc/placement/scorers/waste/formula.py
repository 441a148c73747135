"""The waste that a task adds to a node, from the tables of one mix."""

from collections.abc import Callable, Sequence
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

Number: TypeAlias = Any
"""One node's number, or a column with every node's."""

IDLE_SEAT = 2**62 + 100 * 128 + 100
"""The `seat_mark` for taking an idle device whole. It is above every other mark."""
_STRANDING_WEIGHT = 0.7


class Formula:
    """The waste of a mix. One code serves numbers and columns, so both agree to the last bit."""

    def __init__(self, mix: Mix, columns: bool) -> None:
        hold: Callable[[Any], Any] = np.asarray if columns else memoryview
        self._least: Callable[[Number, Number], Number] = np.minimum if columns else min
        self._most: Callable[[Number, Number], Number] = np.maximum if columns else max
        self.usable = hold(usable_table(mix.fractions))
        self._waste = hold(waste_table(mix.fractions))
        self._stranding = []
        for appetite in mix.appetites:
            table = stranding_table(appetite) * _STRANDING_WEIGHT
            slope = np.diff(table, axis=0) / ROW
            self._stranding.append(
                (appetite.cell, appetite.cells, hold(table.ravel()), hold(slope.ravel()))
            )

    def seat_mark(self, free: Number, percent: Number) -> Number:
        """Orders seats by the waste that they add, then the tightest first.

        Its low bits hold both percents, so the least mark of a node tells which seat it was.
        """
        added = self._waste[self._most(free - percent, 0)] - self._waste[free]
        return ((added * FINE // 1 + 8 * FINE) * 128 + free) * 128 + percent

    def with_seats(self, usable: Number, mark: Number, count: int) -> tuple[Number, Number, Number]:
        """The waste added on the devices, the node's usable rest, and the devices taken."""
        free, percent = mark >> 7 & 127, mark & 127
        left = self._most(free - percent, 0)
        rest = self._most(usable - count * (self.usable[free] - self.usable[left]), 0)
        waste = count * (self._waste[left] - self._waste[free]) * (percent < 100)
        return waste, rest, percent * (count / 100)

    def stranded(self, usable: Number, free: Sequence[Number], asked: Sequence[int]) -> Number:
        """The devices that will stay idle for want of resources, once these are taken."""
        parts = usable // (TABLE_DEVICES * FINE + 1) + 1
        tenths = usable // parts
        row = tenths // ROW
        within = tenths - row * ROW
        total: Number = 0.0
        for at, (cell, cells, base, slope) in enumerate(self._stranding):
            left = self._most(free[at] - asked[at], 0) if asked[at] else free[at]
            place = row * cells + self._least(left // parts // cell, cells - 1)
            total += base[place] + slope[place] * within
        return total * parts


formula_of = lru_cache(maxsize=16)(Formula)
