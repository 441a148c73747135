"""Counts of allocations by topology domain, kept up to date as nodes change."""

from abc import abstractmethod
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from schedsvc.model.allocation import Allocation, Presence
from schedsvc.model.base import Value
from schedsvc.model.task import AffinityTerm, Shape
from schedsvc.state.cluster import Cluster
from schedsvc.state.maps import EMPTY
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Ints, Mask, NodeTable, View

_MAX_REMEMBERED_SHAPES = 4096


def term_matches(cluster: Cluster, term: AffinityTerm, shape: Shape) -> bool:
    in_scope = shape.namespace in term.namespaces or (
        term.namespace_selector is not None
        and term.namespace_selector.matches(cluster.namespace_labels(shape.namespace))
    )
    return in_scope and term.selector is not None and term.selector.matches(dict(shape.labels))


class TaskMatcher(Value, frozen=True):
    """The allocations that are counted."""

    presences: tuple[Presence, ...]

    @abstractmethod
    def includes(self, cluster: Cluster, shape: Shape) -> bool: ...

    @abstractmethod
    def likely_shapes(self, cluster: Cluster) -> Iterable[Shape]:
        """Resident shapes, each once, among which are all that it includes."""


class Matching(TaskMatcher, frozen=True, cache_hash=True):
    """Those that match every term."""

    terms: tuple[AffinityTerm, ...]

    def includes(self, cluster: Cluster, shape: Shape) -> bool:
        return all(term_matches(cluster, term, shape) for term in self.terms)

    def likely_shapes(self, cluster: Cluster) -> Iterable[Shape]:
        selector = self.terms[0].selector
        anchors = selector.anchors() if selector else ()
        if anchors is None:
            return cluster.residents
        return [shape for label in anchors for shape in cluster.shapes_by_tag.get(label, EMPTY)]


class Repelling(TaskMatcher, frozen=True, cache_hash=True):
    """Those that have this anti-affinity term."""

    term: AffinityTerm

    def includes(self, cluster: Cluster, shape: Shape) -> bool:
        return self.term in shape.anti_affinity

    def likely_shapes(self, cluster: Cluster) -> Iterable[Shape]:
        shapes: Iterable[Shape] = cluster.shapes_by_tag.get(self.term, EMPTY)
        return shapes


class Scope(Value, frozen=True, cache_hash=True):
    """The nodes that are counted: those that have these labels."""

    keys: tuple[str, ...]

    def nodes(self, table: NodeTable) -> Mask:
        mask = np.ones(len(table), np.bool_)
        for key in self.keys:
            mask &= ~table.label(key).among([None])
        return mask


class TopologyCounts(View):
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

    def __init__(self, matcher: TaskMatcher, key: str, scope: Scope) -> None:
        self._matcher, self._key, self._scope = matcher, key, scope

    def build(self, table: NodeTable) -> None:
        cluster, matcher = table.cluster, self._matcher
        self._included: dict[Shape, bool] = {}
        counts = [0] * len(table)
        for shape in matcher.likely_shapes(cluster):
            if matcher.includes(cluster, shape):
                for (node, presence), count in cluster.residents[shape].items():
                    if presence in matcher.presences and node in table.rows:
                        counts[table.rows[node]] += count
        self.values = np.array(counts, np.int64)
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
        for row in rows:
            step = self._count(table.cluster, table.states[row]) - self.values.item(row)
            if step:
                self.values[row] += step
                if self._in_scope[row]:
                    self.totals[self.domains[row]] += step
                    self.total += step
                    self._least = None
        if self._node_clock != table.node_changes.clock:
            self._sum_domains(table)

    def _count(self, cluster: Cluster, node: NodeState) -> int:
        if len(self._included) > _MAX_REMEMBERED_SHAPES:
            self._included = {}
        included, presences, count = self._included, self._matcher.presences, 0
        for allocation in node.allocations.values():
            shape = allocation.task.shape
            counts = included.get(shape)
            if counts is None:
                counts = included[shape] = self._matcher.includes(cluster, shape)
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

    def near_each(self) -> Ints:
        return self.totals.take(self.domains)

    def content(self) -> list[Any]:
        return [self.near_each().tolist(), self.total, len(self.live_domains)]


@lru_cache(maxsize=8192)
def _shared(identity: tuple[TaskMatcher, str, Scope]) -> tuple[TaskMatcher, str, Scope]:
    """Equal keys become one object, so that finding a view compares no terms."""
    return identity


class CountKey:
    """Names a tally, so that a check can fetch it for any cluster."""

    def __init__(self, matcher: TaskMatcher, key: str, scope: Scope | None = None) -> None:
        self.matcher, self.key = matcher, key
        self._identity = _shared((matcher, key, scope or Scope((key,))))

    def of(self, table: NodeTable) -> TopologyCounts:
        return table.view(self._identity, self._make)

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
        return TopologyCounts(*self._identity)
