"""The nodes as numpy columns, so that a plugin answers for all of them at once.

The table is a cache that a cluster and all its forks share. It follows whichever of them asks:
each keeps a trail of the nodes that it has changed, and the table walks from one trail to the
other. A view of the table (a column, a tally, a ranking) then catches up on the rows that changed
since it was last used. Rows are in name order, so the first best row breaks a tie by name.
"""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from schedsvc.state.node_state import NodeState

if TYPE_CHECKING:
    from schedsvc.state.cluster import Cluster

Mask: TypeAlias = NDArray[np.bool_]
Ints: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float64]
Trail: TypeAlias = tuple[str, "Trail | None", int]
"""The node changed last, the trail before that, and its length."""

H = TypeVar("H", bound=Hashable)
ViewT = TypeVar("ViewT", bound="View")

_MAX_TRAIL = 4096
_RECENT_ROWS = 256
_MAX_VIEWS = 8192
_MAX_VIEW_CELLS = 12_000_000


def extend_trail(trail: Trail, name: str) -> Trail:
    """A long trail is cut, to bound memory. Crossing the cut costs one look at every node."""
    return (name, trail, trail[2] + 1) if trail[2] < _MAX_TRAIL else (name, None, 0)


def _names_between(one: Trail | None, other: Trail | None) -> set[str] | None:
    """The nodes changed on either trail since they parted, or None if they never meet."""
    names = set()
    while one is not other:
        if one is None or other is None:
            return None
        if one[2] < other[2]:
            one, other = other, one
        names.add(one[0])
        one = one[1]
    return None if one is None else names


class DirtyRows:
    """Which rows changed when."""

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

    def since(self, clock: int) -> Collection[int]:
        behind = self.clock - clock
        if behind <= len(self._recent):
            return set(self._recent[-behind:]) if behind else ()
        rows: list[int] = np.flatnonzero(self._changed_at > clock).tolist()
        return rows


class View(ABC):
    """Something computed from the table's rows, and kept up to date row by row."""

    values: NDArray[Any]
    static = False
    """It reads only what nodes report, not what is placed on them."""
    reads_forecasts = False
    """It is dropped when an outlook changes."""
    clock = 0

    @abstractmethod
    def build(self, table: "NodeTable") -> None:
        """Compute it from nothing."""

    def update(self, table: "NodeTable", rows: Collection[int]) -> None:
        """Catch up on rows that have changed."""
        self.build(table)

    def content(self) -> list[Any]:
        """What the audit compares with a fresh build."""
        content: list[Any] = self.values.tolist()
        return content


class Column(View):
    """One number for each node."""

    def __init__(self, read: Callable[[NodeState], Any], dtype: DTypeLike, static: bool) -> None:
        self._read, self._dtype, self.static = read, dtype, static

    def build(self, table: "NodeTable") -> None:
        self.values = np.fromiter(map(self._read, table.states), self._dtype, len(table.states))

    def update(self, table: "NodeTable", rows: Collection[int]) -> None:
        for row in rows:
            self.values[row] = self._read(table.states[row])


class Classes(View, Generic[H]):
    """Nodes grouped by a value, so that a test runs once for each distinct value."""

    values: Ints
    """Each node's index into `distinct`, which may also hold values that no node has any more."""
    distinct: list[H]

    def __init__(self, read: Callable[[NodeState], H], static: bool) -> None:
        self._read, self.static = read, static

    def build(self, table: "NodeTable") -> None:
        codes: dict[H, int] = {}
        found = [codes.setdefault(value, len(codes)) for value in map(self._read, table.states)]
        self._codes, self.distinct, self.values = codes, list(codes), np.array(found, np.int64)

    def update(self, table: "NodeTable", rows: Collection[int]) -> None:
        for row in rows:
            value = self._read(table.states[row])
            if value not in self._codes:
                self._codes[value] = len(self.distinct)
                self.distinct.append(value)
            self.values[row] = self._codes[value]
        if len(self.distinct) > 2 * len(self.values):
            self.build(table)

    def where(self, test: Callable[[H], bool]) -> Mask:
        return np.fromiter(map(test, self.distinct), np.bool_, len(self.distinct))[self.values]

    def among(self, values: Iterable[H]) -> Mask:
        chosen = np.zeros(len(self.distinct), np.bool_)
        chosen[[self._codes[value] for value in values if value in self._codes]] = True
        return chosen[self.values]

    def content(self) -> list[Any]:
        return [self.distinct[code] for code in self.values.tolist()]


class _Derived(View):
    static = True

    def __init__(self, compute: Callable[["NodeTable"], NDArray[Any]]) -> None:
        self._compute = compute

    def build(self, table: "NodeTable") -> None:
        self.values = self._compute(table)


class NodeTable:
    """Arrays that it returns belong to it: read them, and keep none across a change or a pause."""

    cluster: "Cluster" = None  # type: ignore[assignment]  # Set before anyone gets the table.

    def __init__(self) -> None:
        self.trail: Trail | None = None
        self._definitions: tuple[object, object] = (None, None)
        self._outlooks: dict[str, object] = {}
        self._reset([])

    def _reset(self, states: list[NodeState]) -> None:
        self.states = states
        self.names = [state.node.name for state in states]
        self.rows = {name: row for row, name in enumerate(self.names)}
        self.views: OrderedDict[Hashable, View] = OrderedDict()
        self.changes, self.node_changes = DirtyRows(len(states)), DirtyRows(len(states))
        self._max_views = min(_MAX_VIEWS, 64 + _MAX_VIEW_CELLS // max(len(states), 1))

    def __len__(self) -> int:
        return len(self.states)

    def follow(self, cluster: "Cluster") -> None:
        self.cluster = cluster
        if self.trail is cluster.trail:
            return
        changed = _names_between(self.trail, cluster.trail)
        self.trail = cluster.trail
        nodes = cluster.nodes
        if len(nodes) != len(self.states) or not self._take(
            self.names if changed is None else changed
        ):
            self._reset([nodes[name] for name in sorted(nodes)])
        if (
            cluster.namespaces is not self._definitions[0]
            or cluster.device_classes is not self._definitions[1]
        ):
            self._definitions = (cluster.namespaces, cluster.device_classes)
            self.views.clear()
        if cluster.forecasts or self._outlooks:
            self._follow_forecasts()

    def _follow_forecasts(self) -> None:
        outlooks: dict[str, object] = {k: v.outlook for k, v in self.cluster.forecasts.items()}
        if outlooks != self._outlooks:
            for key in [key for key, view in self.views.items() if view.reads_forecasts]:
                del self.views[key]
        self._outlooks = outlooks

    def _take(self, names: Iterable[str]) -> bool:
        """Take over the named nodes. False if one of them has come or gone."""
        nodes, states = self.cluster.nodes, self.states
        for name in names:
            row, state = self.rows.get(name), nodes.get(name)
            if row is None or state is None:
                if row is not None or state is not None:
                    return False
            elif state is not states[row]:
                if state.node is not states[row].node:
                    self.node_changes.note(row)
                states[row] = state
                self.changes.note(row)
        return True

    def view(self, key: Hashable, make: Callable[[], ViewT]) -> ViewT:
        """The up-to-date view under this key. Equal keys must make equal views."""
        view: ViewT | None = self.views.get(key)  # type: ignore[assignment]
        if view is None:
            view = make()
            view.build(self)
            view.clock = (self.node_changes if view.static else self.changes).clock
            self.views[key] = view
            if len(self.views) > self._max_views:
                self.views.popitem(last=False)
            return view
        self.views.move_to_end(key)
        journal = self.node_changes if view.static else self.changes
        if view.clock != journal.clock:
            view.update(self, journal.since(view.clock))
            view.clock = journal.clock
        return view

    def column(
        self,
        key: Hashable,
        read: Callable[[NodeState], Any],
        dtype: DTypeLike = np.int64,
        static: bool = False,
    ) -> NDArray[Any]:
        return self.view(key, lambda: Column(read, dtype, static)).values

    def classes(
        self, key: Hashable, read: Callable[[NodeState], H], static: bool = False
    ) -> Classes[H]:
        return self.view(key, lambda: Classes(read, static))

    def derived(self, key: Hashable, compute: Callable[["NodeTable"], NDArray[Any]]) -> Any:
        """An array computed from static views, and again whenever a node reports a change."""
        return self.view(key, lambda: _Derived(compute)).values

    def label(self, key: str) -> Classes[str | None]:
        """The nodes by the value of one label. None is a missing label."""
        return self.classes(("label", key), lambda state: state.labels.get(key), static=True)

    def named(self, names: Iterable[str]) -> Mask:
        mask = np.zeros(len(self.states), np.bool_)
        mask[[self.rows[name] for name in names if name in self.rows]] = True
        return mask
