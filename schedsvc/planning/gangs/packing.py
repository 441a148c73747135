"""Bin packing on numbers alone: kinds of item with sizes, and nodes with room.

Nodes are filled one after another. A *pattern* says how many of each kind one node takes. Only
what is left to place matters to the nodes that follow, so each remainder is tried once, however
many ways lead to it. That is what makes equal nodes and equal tasks cheap.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import permutations
from typing import NamedTuple, TypeAlias

import numpy as np

from schedsvc.model.base import Steps
from schedsvc.model.budget import Budget
from schedsvc.state.table import Ints

Pattern: TypeAlias = tuple[int, ...]
Filling: TypeAlias = dict[int, Pattern]
"""The pattern of each node that is used, by its row in the node table."""
Vetoes: TypeAlias = Mapping[int, Callable[[Pattern], bool]]
"""For some rows, a test of the patterns that are known not to work there."""

MAX_KINDS = 128
_MAX_KINDS_PAIRED = 6
_MAX_COUNT_PAIRED = 32
_KIND_STEPS_PER_UNIT = 32
_ROUNDING = 1 + 1e-9
"""Totals of room are floats, as they can pass int64. They are rounded up."""


class OutOfBudgetError(Exception):
    """A search has given up. What it sought may or may not exist."""


class Item(NamedTuple):
    """One kind of thing to pack."""

    size: tuple[int, ...]
    available: int
    part: int
    """The index of the need that it can meet."""
    slots: Ints
    """At most how many each node can take, if it takes nothing else."""


class Packing:
    """One problem: meet each part's need with its items, within the nodes' room."""

    def __init__(self, items: Sequence[Item], needs: Sequence[int], rows: Ints, room: Ints) -> None:
        """`room` has a line for each of the `rows`, and a column for each amount in a size."""
        self._items, self._needs, self._rows, self._room = items, needs, rows, room
        self._slots = np.array([item.slots for item in items], np.int64).T
        self._sizes = np.array([item.size for item in items], np.float64)
        self._useful_room = np.minimum(room, self._slots @ self._sizes)
        self._smallest_first = [
            sorted((item.size[axis], index) for index, item in enumerate(items))
            for axis in range(room.shape[1])
        ]

    def is_plainly_impossible(self) -> bool:
        available = tuple(item.available for item in self._items)
        slots, room = self._slots.sum(0).tolist(), self._useful_room.sum(0).tolist()
        return not self._may_suffice(available, self._needs, slots, room) or self._is_crowded()

    def may_be_possible(self, budget: Budget) -> Steps[bool]:
        """False is certain."""
        if self.is_plainly_impossible():
            return False
        try:
            return (yield from self.solve(budget, {})) is not None
        except OutOfBudgetError:
            return True

    def _may_suffice(
        self, left: Pattern, needs: Sequence[int], slots: Sequence[int], room: Sequence[float]
    ) -> bool:
        """Whether these totals allow the needs to be met, with the smallest items that are left."""
        usable, unmet = list(map(min, left, slots)), list(needs)
        for item, count in zip(self._items, usable, strict=True):
            unmet[item.part] -= count
        if max(unmet) > 0:
            return False
        for amounts, total in zip(self._smallest_first, room, strict=True):
            unmet, least = list(needs), 0
            for amount, index in amounts:
                part = self._items[index].part
                count = min(usable[index], unmet[part])
                least, unmet[part] = least + amount * count, unmet[part] - count
            if least > total * _ROUNDING:
                return False
        return True

    def _is_crowded(self) -> bool:
        """Whether one kind, wherever it goes, takes away too many of another's slots."""
        if len(self._items) > _MAX_KINDS_PAIRED:
            return False
        spare = [-need for need in self._needs]
        for item in self._items:
            spare[item.part] += item.available
        bound = [(item, item.available - spare[item.part]) for item in self._items]
        return any(
            self._slots_beside(other, one, count) < needed
            for (one, count), (other, needed) in permutations(bound, 2)
            if count > 0 and needed > 0 and one.slots.max() <= _MAX_COUNT_PAIRED
        )

    def _slots_beside(self, item: Item, other: Item, count: int) -> int:
        """At most how many slots an item keeps if `count` of the other go where they cost least."""
        size, taken = np.array(item.size, np.int64), np.array(other.size, np.int64)
        axes, before, losses = size > 0, item.slots, []
        for placed in range(1, int(other.slots.max()) + 1):
            fits = (self._room - placed * taken)[:, axes] // size[axes]
            after = np.minimum(item.slots, fits.min(1, initial=item.available))
            losses.append((before - after)[other.slots >= placed])
            before = after
        return int(item.slots.sum() - np.sort(np.concatenate(losses))[:count].sum())

    def solve(self, budget: Budget, vetoes: Vetoes) -> Steps[Filling | None]:
        """None if there is no way. It raises `OutOfBudgetError`."""
        if len(self._items) > MAX_KINDS:
            raise OutOfBudgetError
        # A fuller pattern is never worse, unless a later node has vetoes: so those come first.
        vetoed = np.isin(self._rows, list(vetoes))
        order = np.lexsort((-self._slots.sum(1), ~vetoed))
        slots_on = self._slots[order][::-1].cumsum(0)[::-1]
        room_on = self._useful_room[order][::-1].cumsum(0)[::-1]
        lines, rows = order.tolist(), self._rows[order].tolist()
        tried_at: dict[Pattern, int] = {}
        """For a remainder that cannot be placed: the earliest node from which that is known."""
        stack: list[tuple[Pattern, Iterator[Pattern | None]]] = []
        left, steps = tuple(item.available for item in self._items), 0
        while any(needs := self._needs_after(left)):
            at = len(stack)
            if at < tried_at.get(left, len(rows)) and self._may_suffice(
                left, needs, slots_on[at].tolist(), room_on[at].tolist()
            ):
                stack.append((left, self._patterns(lines[at], left, needs, vetoes.get(rows[at]))))
            pattern = None
            while pattern is None:
                if not stack:
                    return None
                units, steps = divmod(steps + len(left) + 4, _KIND_STEPS_PER_UNIT)
                if units:
                    if not budget.spend(units):
                        raise OutOfBudgetError
                    yield
                left, patterns = stack[-1]
                try:
                    pattern = next(patterns)
                except StopIteration:
                    stack.pop()
                    tried_at[left] = len(stack)
            left = _minus(left, pattern)
        lefts = [each for each, _ in stack] + [left]
        used = ((rows[at], _minus(lefts[at], lefts[at + 1])) for at in range(len(stack)))
        return {row: pattern for row, pattern in used if any(pattern)}

    def _needs_after(self, left: Pattern) -> list[int]:
        needs = list(self._needs)
        for item, count in zip(self._items, left, strict=True):
            needs[item.part] -= item.available - count
        return needs

    def _patterns(
        self, line: int, left: Pattern, needs: list[int], veto: Callable[[Pattern], bool] | None
    ) -> Iterator[Pattern | None]:
        """One node's patterns, most of the first kinds first. None stands for one passed over.

        Without a veto, only those are given to which nothing can be added.
        """
        items, room = self._items, self._room[line].tolist()
        limits, taken = list(map(min, left, self._slots[line].tolist())), [0] * len(left)

        def more_of(index: int) -> int:
            item = items[index]
            fits = (free // amount for free, amount in zip(room, item.size, strict=True) if amount)
            return min(limits[index] - taken[index], needs[item.part], *fits)

        def take(index: int, count: int) -> None:
            taken[index] += count
            needs[items[index].part] -= count
            for axis, amount in enumerate(items[index].size):
                room[axis] -= amount * count

        start = 0
        while True:
            for index in range(start, len(items)):
                take(index, more_of(index))
            pattern = tuple(taken)
            unwanted = veto(pattern) if veto else any(map(more_of, range(start)))
            yield None if unwanted else pattern
            if not veto:  # Fewer of the last kind would only leave room for it.
                take(len(items) - 1, -taken[-1])
            last = next((index for index in reversed(range(len(items))) if taken[index]), None)
            if last is None:
                return
            take(last, -1)
            start = last + 1


def _minus(counts: Pattern, pattern: Pattern) -> Pattern:
    return tuple(count - taken for count, taken in zip(counts, pattern, strict=True))
