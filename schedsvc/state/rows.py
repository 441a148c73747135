"""The rows of a node table: one for each node, in name order, with a log of how they changed."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import compress
from operator import attrgetter, is_, is_not
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from schedsvc.state.node_state import NodeState
from schedsvc.state.trail import Trail, nodes_between

Mask: TypeAlias = NDArray[np.bool_]
Ints: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float64]
T = TypeVar("T")

NEW = -1
"""In a *source* array, which gives each row's earlier position: a row that had none."""

_RECENT_ROWS = 256
_RECORD = attrgetter("node")


class DirtyRows:
    """Which rows changed when, by a clock that ticks at each change."""

    def __init__(self, size: int) -> None:
        self.clock = 0
        self._recent: list[int] = []
        self._changed_at = np.zeros(size, np.int64)

    def note(self, row: int) -> None:
        self.clock += 1
        self._changed_at[row] = self.clock
        self._recent.append(row)
        if len(self._recent) > 2 * _RECENT_ROWS:
            del self._recent[:_RECENT_ROWS]

    def rearrange(self, source: Ints) -> None:
        self.clock += 1
        self._changed_at = np.append(self._changed_at, self.clock)[source]  # NEW takes the last.
        self._recent = []

    def since(self, clock: int) -> Collection[int]:
        behind = self.clock - clock
        if behind <= len(self._recent):
            return set(self._recent[-behind:]) if behind else ()
        rows: list[int] = (self._changed_at > clock).nonzero()[0].tolist()
        return rows


class RowOrder(NamedTuple):
    """Which node was in which row, between two times at which nodes came or went."""

    serials: Ints
    """A row's number for life. One that is added later has a higher number."""
    next_serial: int


class NodeRows:
    """The nodes of the state that was last followed.

    `names` and `states` are replaced when a node comes or goes. Otherwise `states` is changed in
    place.
    """

    def __init__(self) -> None:
        self.trail: Trail | None = None
        self._start([], [])

    def _start(self, names: list[str], states: list[NodeState]) -> None:
        self.names, self.states = names, states
        self.changes = DirtyRows(len(names))
        self.node_changes = DirtyRows(len(names))
        """Only changes to what a node reports, not to the work on it."""
        self.order = RowOrder(np.arange(len(names)), len(names))

    def __len__(self) -> int:
        return len(self.states)

    @cached_property
    def rows(self) -> dict[str, int]:
        """Each node's row. It is made when it is first needed after a node has come or gone."""
        return dict(zip(self.names, range(len(self.names)), strict=True))

    def named(self, names: Iterable[str]) -> Mask:
        mask, rows = np.zeros(len(self.states), np.bool_), self.rows
        mask[[rows[name] for name in names if name in rows]] = True
        return mask

    def _follow_nodes(self, nodes: Mapping[str, NodeState], trail: Trail) -> None:
        changed: Iterable[str] | None = (trail.node,)
        if trail.before is not self.trail or trail.before is None:
            changed = nodes_between(self.trail, trail, 64 + len(self.states) // 2)
        self.trail = trail
        names, states = self.names, self.states
        come, gone = [], []
        for name in self._all_that_differ(nodes) if changed is None else changed:
            row, state = bisect_left(names, name), nodes.get(name)
            if row == len(names) or names[row] != name:
                if state is not None:
                    come.append(name)
            elif state is None:
                gone.append(row)
            elif state is not states[row]:
                if state.node is not states[row].node:
                    self.node_changes.note(row)
                states[row] = state
                self.changes.note(row)
        if come or gone:
            self._splice(nodes, sorted(come), gone)

    def _all_that_differ(self, nodes: Mapping[str, NodeState]) -> Iterator[str]:
        present = list(map(nodes.get, self.names))
        yield from compress(self.names, map(is_not, present, self.states))
        if sum(map(bool, present)) < len(nodes):
            yield from set(nodes).difference(self.names)

    def _splice(self, nodes: Mapping[str, NodeState], come: list[str], gone: list[int]) -> None:
        stays = np.ones(len(self.names), np.bool_)
        stays[gone] = False
        names, states = self.names, self.states
        if gone:
            flags = stays.tolist()
            names, states = list(compress(names, flags)), list(compress(states, flags))
        places = [bisect_left(names, name) for name in come]
        self.names = _inserted(names, places, come)
        self.states = _inserted(states, places, [nodes[name] for name in come])
        self.__dict__.pop("rows", None)
        source = np.insert(np.flatnonzero(stays), places, NEW)
        self.changes.rearrange(source)
        self.node_changes.rearrange(source)
        serials, first = self.order
        serials = np.insert(serials[stays], places, np.arange(first, first + len(come)))
        self.order = RowOrder(serials, first + len(come))

    def source_since(self, earlier: RowOrder, dirty: Collection[int]) -> Ints:
        """Where each row was in an earlier order. The `dirty` rows count as NEW."""
        serials = self.order.serials
        source = np.full(len(serials), NEW)
        source[serials < earlier.next_serial] = np.flatnonzero(np.isin(earlier.serials, serials))
        source[list(dirty)] = NEW
        return source

    def source_in(self, other: "NodeRows", static: bool) -> Ints:
        """Where each row is in another table, or NEW if it is not there or not the same.

        With `static`, only what the node reports has to be the same.
        """
        if self.names == other.names:
            source, theirs = np.arange(len(self)), other.states
        else:
            rows = [other.rows.get(name, NEW) for name in self.names]
            source, theirs = np.array(rows, np.int64), [other.states[row] for row in rows]
        pairs = (self.states, theirs)
        same = map(is_, *[map(_RECORD, each) for each in pairs]) if static else map(is_, *pairs)
        return np.where(np.fromiter(same, np.bool_, len(self)), source, NEW)


def _inserted(items: list[T], places: list[int], news: list[T]) -> list[T]:
    """A new list, with each of the `news` before the item at its place."""
    if not items:
        return news
    result: list[T] = []
    start = 0
    for place, new in zip(places, news, strict=True):
        result += items[start:place]
        result.append(new)
        start = place
    return result + items[start:]
