"""Counts of allocations by topology domain, kept up to date as nodes change."""

from abc import abstractmethod
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple
from weakref import ref

import numpy as np

from schedsvc.model.allocation import Allocation, Presence
from schedsvc.model.base import Value
from schedsvc.model.memo import memo
from schedsvc.model.task import AffinityTerm, Shape
from schedsvc.state.cluster import Cluster
from schedsvc.state.ledger import Ledger
from schedsvc.state.maps import EMPTY
from schedsvc.state.node_state import NodeState
from schedsvc.state.rows import NEW
from schedsvc.state.table import Ints, Mask, NodeTable, View

_MAX_REMEMBERED_SHAPES = 4096
_BYTES_PER_REMEMBERED_SHAPE = 150
_COST_OF_A_ROW = 8
_COST_OF_A_BUILD = 300
"""In allocations read. A build also costs a tenth of one for each node."""


def term_matches(cluster: Ledger, term: AffinityTerm, shape: Shape) -> bool:
    in_scope = shape.namespace in term.namespaces or (
        term.namespace_selector is not None
        and term.namespace_selector.matches(cluster.namespace_labels(shape.namespace))
    )
    return in_scope and term.selector is not None and term.selector.matches(dict(shape.labels))


class TaskMatcher(Value, frozen=True):
    """Says which allocations are counted, by their shape and presence."""

    presences: tuple[Presence, ...]

    @property
    def reads_namespaces(self) -> bool:
        return False

    @abstractmethod
    def includes(self, cluster: Ledger, shape: Shape) -> bool: ...

    @abstractmethod
    def likely_shapes(self, cluster: Ledger) -> Iterable[Shape]:
        """Shapes of allocations, each once: all that it includes, and perhaps others."""


class Matching(TaskMatcher, frozen=True, cache_hash=True):
    """Counts the allocations that match every one of some terms."""

    terms: tuple[AffinityTerm, ...]

    @property
    def reads_namespaces(self) -> bool:
        return any(term.namespace_selector is not None for term in self.terms)

    def includes(self, cluster: Ledger, shape: Shape) -> bool:
        return all(term_matches(cluster, term, shape) for term in self.terms)

    def likely_shapes(self, cluster: Ledger) -> Iterable[Shape]:
        selector = self.terms[0].selector
        anchors = selector.anchors() if selector else ()
        if anchors is None:
            return cluster.residents
        return [shape for label in anchors for shape in cluster.shapes_by_tag.get(label, EMPTY)]


class Repelling(TaskMatcher, frozen=True, cache_hash=True):
    """Counts the allocations that have an anti-affinity term."""

    term: AffinityTerm

    def includes(self, cluster: Ledger, shape: Shape) -> bool:
        return self.term in shape.anti_affinity

    def likely_shapes(self, cluster: Ledger) -> Iterable[Shape]:
        shapes: Iterable[Shape] = cluster.shapes_by_tag.get(self.term, EMPTY)
        return shapes


class CountedNodes(Value, frozen=True, cache_hash=True):
    """The nodes that are counted: those that have these labels."""

    keys: tuple[str, ...]

    def nodes(self, table: NodeTable) -> Mask:
        mask = np.ones(len(table), np.bool_)
        for key in self.keys:
            mask &= ~table.label(key).among([None])
        return mask


class TopologyCounts(View):
    """How many matching allocations each node has, and each domain of one topology key."""

    values: Ints
    """The count on each node."""
    domains: Ints
    """Each node's domain. Nodes without the label share one, which counts nothing."""
    totals: Ints
    """The count in each domain."""
    live_domains: Ints
    """The domains that have a node in scope."""
    unlabelled: Mask
    total: int

    def __init__(self, matcher: TaskMatcher, key: str, scope: CountedNodes) -> None:
        self._matcher, self._key, self._scope = matcher, key, scope

    def inputs(self, cluster: Ledger) -> object:
        return cluster.namespaces if self._matcher.reads_namespaces else None

    def build(self, table: NodeTable) -> None:
        cluster, matcher, rows = table.cluster, self._matcher, table.rows
        self._included: dict[ref[Shape], bool] = {}
        self.values = np.zeros(len(table), np.int64)
        self._build_cost = _COST_OF_A_BUILD + len(table) // 10
        for shape in matcher.likely_shapes(cluster):
            self._build_cost += _COST_OF_A_ROW
            if matcher.includes(cluster, shape):
                self._build_cost += 2 * len(cluster.residents[shape])
                for (node, presence), count in cluster.residents[shape].items():
                    if presence in matcher.presences and node in rows:
                        self.values[rows[node]] += count
        self._sum_domains(table)

    def _is_quicker_anew(self, table: NodeTable, rows: Collection[int]) -> bool:
        """A build reads the matching shapes' counts. An update reads all the work in each row."""
        cost = 0
        for row in rows:
            cost += _COST_OF_A_ROW + len(table.states[row].allocations)
            if cost > self._build_cost:
                return True
        return False

    def rearrange(self, table: NodeTable, source: Ints) -> None:
        rows = np.flatnonzero(source == NEW).tolist()
        if not len(self.values) or self._is_quicker_anew(table, rows):
            self.build(table)
            return
        self.values = self.values[source]
        self.values[rows] = [self._count(table.cluster, table.states[row]) for row in rows]
        self._sum_domains(table)

    def _sum_domains(self, table: NodeTable) -> None:
        label = table.label(self._key)
        self._node_clock = table.node_changes.clock
        self._in_scope = self._scope.nodes(table)
        self.domains, self.unlabelled = label.values.copy(), label.among([None])
        counted = self.domains[self._in_scope]
        self.totals = np.zeros(len(label.distinct), np.int64)
        np.add.at(self.totals, counted, self.values[self._in_scope])
        self.live_domains = np.flatnonzero(np.bincount(counted))
        self.total = int(self.totals.sum())
        self._least: int | None = None

    def update(self, table: NodeTable, rows: Collection[int]) -> None:
        if self._is_quicker_anew(table, rows):
            self.build(table)
            return
        for row in rows:
            if step := self._count(table.cluster, table.states[row]) - self.values.item(row):
                self.add(row, step)
        if self._node_clock != table.node_changes.clock:
            self._sum_domains(table)

    def add(self, row: int, step: int) -> None:
        self.values[row] = self.values.item(row) + step
        if self._in_scope[row]:
            domain = self.domains.item(row)
            before = self.totals.item(domain)
            self.totals[domain] = before + step
            self.total += step
            if step < 0 or before == self._least:
                self._least = None

    @property
    def is_by_node(self) -> bool:
        """Whether each node is a domain."""
        return len(self.live_domains) == len(self.values)

    def _count(self, cluster: Ledger, node: NodeState) -> int:
        if len(self._included) > _MAX_REMEMBERED_SHAPES:
            self._included = {}
        included, presences, count = self._included, self._matcher.presences, 0
        for allocation in node.allocations.values():
            shape = allocation.task.shape
            counts = included.get(ref(shape))  # Weak, so that it keeps no shape alive.
            if counts is None:
                counts = included[ref(shape)] = self._matcher.includes(cluster, shape)
            if counts and allocation.presence in presences:
                count += 1
        return count

    def least(self) -> int:
        """The count in the emptiest live domain. There must be one."""
        if self._least is None:
            totals = self.totals[self.live_domains]
            self._least = totals.item(totals.argmin())
        return self._least

    def near(self, row: int) -> int:
        """The count in a node's domain."""
        count: int = self.totals.item(self.domains.item(row))
        return count

    def above(self, most: int) -> Mask:
        """The nodes whose domain counts more than this."""
        if self.is_by_node:
            return self.values > most
        return (self.totals > most).take(self.domains)

    def near_each(self) -> Ints:
        return self.totals.take(self.domains)

    def nbytes(self) -> int:
        return super().nbytes() + _BYTES_PER_REMEMBERED_SHAPE * len(self._included)

    def content(self) -> list[Any]:
        return [self.near_each().tolist(), self.total, len(self.live_domains)]


@memo(8)
def _shared(
    identity: tuple[TaskMatcher, str, CountedNodes],
) -> tuple[TaskMatcher, str, CountedNodes]:
    """Equal keys become one object, so that finding a view compares no terms."""
    return identity


class CountKey:
    """Names a `TopologyCounts`, so that a check can fetch it for any cluster."""

    def __init__(self, matcher: TaskMatcher, key: str, scope: CountedNodes | None = None) -> None:
        self.matcher, self.key = matcher, key
        self.identity = _shared((matcher, key, scope or CountedNodes((key,))))

    def of(self, table: NodeTable) -> TopologyCounts:
        return table.view(self.identity, self._make)

    def near(self, cluster: Cluster, node: NodeState) -> list[Allocation]:
        """The allocations that are counted in a node's domain."""
        table = cluster.table()
        counts, row, matcher = self.of(table), table.rows[node.name], self.matcher
        if not counts.near(row):
            return []
        rows = np.flatnonzero((counts.domains == counts.domains[row]) & (counts.values > 0))
        return [
            each
            for other in rows.tolist()
            for each in table.states[other].allocations.values()
            if each.presence in matcher.presences and matcher.includes(cluster, each.task.shape)
        ]

    def _make(self) -> TopologyCounts:
        return TopologyCounts(*self.identity)


class DomainLimit(NamedTuple):
    """A task may join a domain that counts no more than a ceiling."""

    count_key: CountKey
    slack: int = 0
    min_domains: int | None = None
    """If set, it is a spread: a node needs the label, and given so many domains the ceiling is
    `slack` above the emptiest. Otherwise the ceiling is `slack` itself."""

    def ceiling(self, counts: TopologyCounts) -> int:
        if self.min_domains is None or len(counts.live_domains) < self.min_domains:
            return self.slack
        return counts.least() + self.slack
