"""The nodes as numpy columns, so that a plugin answers for all of them at once.

A table is a cache with one owner: the writer, the reads, or one search or what-if at a time. It
follows whichever of its owner's forks asks, by taking over the nodes that differ. A view of the
table (a column, a count, a ranking) catches up on the rows that changed when it is next used. If it
is missing or far behind, it starts from a copy of another table's, which is only read.

Rows are always in name order, so the first best row breaks a tie by name, whatever the history.
"""

import copy
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any, Generic, TypeVar
from weakref import WeakSet

import numpy as np
from numpy.typing import DTypeLike, NDArray

from schedsvc.model.memo import MIB, cache_budget, weight
from schedsvc.state.ledger import Ledger
from schedsvc.state.node_state import NodeState
from schedsvc.state.rows import NEW, DirtyRows, NodeRows, RowOrder
from schedsvc.state.rows import Floats as Floats
from schedsvc.state.rows import Ints as Ints
from schedsvc.state.rows import Mask as Mask

H = TypeVar("H", bound=Hashable)
ViewT = TypeVar("ViewT", bound="View")

FAR_BEHIND_ROWS = 256
_VIEW_OVERHEAD_BYTES = 1000
_BYTES_PER_CLASS = 200
_CHANGES_PER_MEASURING = 256


def max_view_bytes(nodes: int) -> int:
    """What one table's views may hold. The last term is for the device columns of a large fleet."""
    return min(16 * MIB + 16_384 * nodes, 96 * MIB, cache_budget.max_bytes) + 1024 * nodes


class View(ABC):
    """Something computed from the table's rows, and kept up to date row by row."""

    values: NDArray[Any]
    static = False
    """It reads only what nodes report, not what is placed on them."""
    portable = False
    """It is slow to build and quick to `rearrange`, so other tables copy it."""

    def inputs(self, cluster: Ledger) -> object:
        """The definitions that it reads besides the nodes. It is built again if they change."""
        return None

    @abstractmethod
    def build(self, table: "NodeTable") -> None:
        """Compute it from nothing."""

    def update(self, table: "NodeTable", rows: Collection[int]) -> None:
        """Catch up on rows that have changed."""
        self.build(table)

    def rearrange(self, table: "NodeTable", source: Ints) -> None:
        """Catch up after nodes have come or gone. `source` gives each row's position when the view
        was last up to date, or NEW for a row that has to be read."""
        self.build(table)

    def copy(self: ViewT) -> ViewT:
        """A twin that shares no array, list or dict with it."""
        twin = copy.copy(self)
        for name, member in vars(self).items():
            if isinstance(member, np.ndarray | list | dict):
                setattr(twin, name, member.copy())
        return twin

    def nbytes(self) -> int:
        """About how many bytes it holds."""
        return sum([each.nbytes for each in vars(self).values() if isinstance(each, np.ndarray)])

    def content(self) -> list[Any]:
        """What the audit compares with a fresh build."""
        content: list[Any] = self.values.tolist()
        return content


class RowView(View):
    """A view with one value for each node, whose `update` works out any row from nothing."""

    def rearrange(self, table: "NodeTable", source: Ints) -> None:
        rows = np.flatnonzero(source == NEW).tolist()
        if 2 * len(rows) >= len(source):
            self.build(table)
        else:
            self.values = self.values[source]
            self.update(table, rows)


class Column(RowView):
    """One number for each node."""

    portable = True

    def __init__(
        self, read: Callable[[NodeState], Any], dtype: DTypeLike, static: bool, node_only: bool
    ) -> None:
        self._read, self._dtype, self.static, self._node_only = read, dtype, static, node_only

    def inputs(self, cluster: Ledger) -> object:
        return None if self._node_only else cluster.definitions()

    def build(self, table: "NodeTable") -> None:
        self.values = np.fromiter(map(self._read, table.states), self._dtype, len(table.states))

    def update(self, table: "NodeTable", rows: Collection[int]) -> None:
        for row in rows:
            self.values[row] = self._read(table.states[row])


class Classes(RowView, Generic[H]):
    """Nodes grouped by a value, so that a test runs once for each distinct value."""

    portable = True
    values: Ints
    """Each node's index into `distinct`."""
    distinct: list[H]
    """Its order depends on the table's history, and it may hold values that no node has now."""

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

    def nbytes(self) -> int:
        return self.values.nbytes + _BYTES_PER_CLASS * len(self.distinct)

    def content(self) -> list[Any]:
        return [self.distinct[code] for code in self.values.tolist()]


class _Derived(View):
    """An array that is computed whole, by numpy, from static views."""

    static = True

    def __init__(self, compute: Callable[["NodeTable"], NDArray[Any]]) -> None:
        self._compute = compute

    def build(self, table: "NodeTable") -> None:
        self.values = self._compute(table)


class _KeptView:
    """A view in a table, and how far it has caught up."""

    __slots__ = ("clock", "edition", "inputs", "key_bytes", "log", "order", "size", "view")

    view: View
    log: DirtyRows
    clock: int
    order: RowOrder
    edition: object
    inputs: object
    key_bytes: int
    size: int


class NodeTable(NodeRows):
    """A state's nodes as rows, and the views that are computed from them.

    Its arrays belong to it: only read them, and keep none across a change or a pause.
    """

    cluster: Ledger = Ledger()
    """The state that it follows."""

    def __init__(self) -> None:
        super().__init__()
        self._entries: OrderedDict[Hashable, _KeptView] = OrderedDict()
        self._family: WeakSet[NodeTable] = WeakSet([self])
        self.view_bytes = 0

    def join(self, other: "NodeTable") -> None:
        """Let this table copy views from the other and its relatives, and them from it."""
        if self._family is not other._family:
            self._family.discard(self)
            self._family = other._family
            self._family.add(self)

    def _relatives(self) -> list["NodeTable"]:
        """The other tables of the family that have rows, the most recent first."""
        others = [each for each in self._family if each is not self and each.states]
        return sorted(others, key=lambda each: -each.cluster.revision)

    def follow(self, cluster: Ledger) -> None:
        self.cluster = cluster
        if self.trail is cluster.trail:
            return
        if self.trail is None and (relatives := self._relatives()):
            self.trail = relatives[0].trail
            self._start(relatives[0].names, relatives[0].states.copy())
        self._follow_nodes(cluster.nodes, cluster.trail)

    def forget(self) -> None:
        """Drops its views and the state that it follows, which refers back to it."""
        self.cluster, self.view_bytes = Ledger(), 0
        self._entries.clear()
        self._family.discard(self)

    def views(self) -> dict[Hashable, View]:
        """Those that it holds, which may not have caught up."""
        return {key: entry.view for key, entry in self._entries.items()}

    def view(self, key: Hashable, make: Callable[[], ViewT]) -> ViewT:
        """The up-to-date view under this key. Equal keys must make equal views."""
        entry = self._entries.get(key)
        if entry is None or (entry.edition is not self.cluster.edition and self._outdated(entry)):
            self._drop(key)
            entry = self._add(key, self._copied(key, len(self)) or self._built(make()))
        else:
            self._entries.move_to_end(key)
            if entry.clock != entry.log.clock:
                entry = self._caught_up(key, entry)
        return entry.view  # type: ignore[return-value]

    def renew(self, key: Hashable, values: NDArray[Any]) -> None:
        """Gives a view that has only `values` those that it would have once it had caught up."""
        if (entry := self._entries.get(key)) and entry.order is self.order:
            entry.view.values, entry.clock = values, entry.log.clock

    def _outdated(self, entry: _KeptView) -> bool:
        if entry.view.inputs(self.cluster) != entry.inputs:
            return True
        entry.edition, entry.inputs = self.cluster.edition, entry.view.inputs(self.cluster)
        return False

    def _built(self, view: View) -> View:
        view.build(self)
        return view

    def _caught_up(self, key: Hashable, entry: _KeptView) -> _KeptView:
        view, rows = entry.view, entry.log.since(entry.clock)
        is_far_behind = view.portable and len(rows) > FAR_BEHIND_ROWS + len(self) // 8
        if twin := is_far_behind and self._copied(key, len(rows)):
            self._drop(key)
            return self._add(key, twin, entry.key_bytes)
        if entry.order is not self.order:
            self._drop(key)  # It stays out if a plugin raises half way.
            view.rearrange(self, self.source_since(entry.order, rows))
            return self._add(key, view, entry.key_bytes)
        view.update(self, rows)
        before, entry.clock = entry.clock, entry.log.clock
        is_measured = before // _CHANGES_PER_MEASURING != entry.clock // _CHANGES_PER_MEASURING
        if is_measured and entry.key_bytes + view.nbytes() != entry.size:
            self._drop(key)
            return self._add(key, view, entry.key_bytes)
        return entry

    def _copied(self, key: Hashable, rows_to_read: int) -> View | None:
        """An up-to-date copy of a relative's view, if that saves most of the reading."""
        for other in self._relatives() if rows_to_read > FAR_BEHIND_ROWS else ():
            entry = other._entries.get(key)
            if entry and entry.view.portable and entry.view.inputs(self.cluster) == entry.inputs:
                theirs = other.source_since(entry.order, entry.log.since(entry.clock))
                source = np.append(theirs, NEW)[self.source_in(other, entry.view.static)]
                if 2 * np.count_nonzero(source == NEW) < rows_to_read:
                    view = entry.view.copy()
                    view.rearrange(self, source)
                    return view
        return None

    def _add(self, key: Hashable, view: View, key_bytes: int = 0) -> _KeptView:
        """Keep a view that is up to date, and make room for it."""
        entry = _KeptView()
        entry.view, entry.log = view, self.node_changes if view.static else self.changes
        entry.clock, entry.order = entry.log.clock, self.order
        entry.edition, entry.inputs = self.cluster.edition, view.inputs(self.cluster)
        entry.key_bytes = key_bytes or _VIEW_OVERHEAD_BYTES + weight(key)
        entry.size = entry.key_bytes + view.nbytes()
        self.view_bytes += entry.size
        while self._entries and self.view_bytes > max_view_bytes(len(self)):
            self._drop(next(iter(self._entries)))
        self._entries[key] = entry
        return entry

    def _drop(self, key: Hashable) -> None:
        if entry := self._entries.pop(key, None):
            self.view_bytes -= entry.size

    def column(
        self,
        key: Hashable,
        read: Callable[[NodeState], Any],
        dtype: DTypeLike = np.int64,
        static: bool = False,
        node_only: bool = False,
    ) -> NDArray[Any]:
        """`node_only` promises that `read` looks at no namespace or device class."""
        return self.view(key, lambda: Column(read, dtype, static, node_only)).values

    def classes(
        self, key: Hashable, read: Callable[[NodeState], H], static: bool = False
    ) -> Classes[H]:
        """`read` may look only at the node, and at what the key holds."""
        return self.view(key, lambda: Classes(read, static))

    def derived(self, key: Hashable, compute: Callable[["NodeTable"], NDArray[Any]]) -> Any:
        """An array computed from static views, and again whenever a node reports a change."""
        return self.view(key, lambda: _Derived(compute)).values

    def label(self, key: str) -> Classes[str | None]:
        """The nodes by the value of one label. None is a missing label."""
        return self.classes(("label", key), lambda state: state.labels.get(key), static=True)
