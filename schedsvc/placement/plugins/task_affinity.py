"""Affinity and anti-affinity between tasks.

A STOPPING allocation counts unless the newcomer waits for it to leave. A WAITING one always
repels, but attracts only work that can do without it, as its promise may yet be withdrawn: work
that waits too, or that could itself have been the first of the group.
"""

from collections.abc import Iterable
from weakref import ref

import numpy as np

from schedsvc.model.allocation import Allocation, Presence
from schedsvc.model.nomination import ANYTHING, Obstacle
from schedsvc.model.rejection import Rejection, Remedy
from schedsvc.model.task import AffinityTerm, Shape
from schedsvc.placement.plugin import Check, Failures, one_of
from schedsvc.placement.shortfall import Lack
from schedsvc.placement.topology_counts import (
    CountKey,
    DomainLimit,
    Matching,
    Repelling,
    TopologyCounts,
    term_matches,
)
from schedsvc.placement.traits import OF_ROOM, ClusterEvent, Traits
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon
from schedsvc.state.maps import EMPTY
from schedsvc.state.node_state import NodeState

_PLUGIN = "task_affinity"
NOT_NEAR = Rejection(_PLUGIN, "affinity_unmet", "unmet task affinity", remedy=Remedy.TIME)
TOO_NEAR = Rejection(_PLUGIN, "anti_affinity", "task anti-affinity", remedy=Remedy.EVICTION)
REPELLED = Rejection(
    _PLUGIN, "resident_anti_affinity", "other tasks' anti-affinity", remedy=Remedy.EVICTION
)

STAYING = (Presence.ALWAYS, Presence.LATER)
_ATTRACTING = {Horizon.NOW: (Presence.ALWAYS, Presence.NOW), Horizon.LATER: STAYING}
_REPELLING = {Horizon.NOW: tuple(Presence), Horizon.LATER: STAYING}


def affinity(shape: Shape, horizon: Horizon) -> Check | None:
    return _Affinity(shape, horizon) if shape.affinity and horizon != Horizon.EMPTY else None


def anti_affinity(shape: Shape, horizon: Horizon) -> Check | None:
    """Applies even to a task without terms, since the terms of running work may repel it."""
    return _AntiAffinity(shape, horizon) if horizon != Horizon.EMPTY else None


def _keys_in(terms: Iterable[AffinityTerm]) -> list[str]:
    return [each.key for term in terms if term.selector for each in term.selector.requirements]


class _Affinity(Check):
    """Rejects nodes whose domain lacks the work that the task must be near."""

    def __init__(self, shape: Shape, horizon: Horizon) -> None:
        self._shape = shape
        self._matcher = Matching(_ATTRACTING[horizon], shape.affinity)
        self._count_keys = [CountKey(self._matcher, term.topology_key) for term in shape.affinity]
        anyone = Matching(_REPELLING[horizon], shape.affinity)
        self._with_waiting = [CountKey(anyone, term.topology_key) for term in shape.affinity]

    def labels_read(self, cluster: Cluster) -> Iterable[str]:
        return _keys_in(self._shape.affinity)

    def _attractions(self, cluster: Cluster) -> list[TopologyCounts]:
        """Counts of the work that the task must be near.

        Empty if it matches its own terms and no other task does, since one has to go first.
        """
        table = cluster.table()
        all_counts = [count_key.of(table) for count_key in self._count_keys]
        if any(each.total for each in all_counts) or not self._matcher.includes(
            cluster, self._shape
        ):
            return all_counts
        all_counts = [count_key.of(table) for count_key in self._with_waiting]
        return all_counts if any(each.total for each in all_counts) else []

    def reject(self, cluster: Cluster, node: NodeState) -> Rejection | None:
        if any(count_key.key not in node.labels for count_key in self._count_keys):
            return NOT_NEAR
        row = cluster.table().rows[node.name]
        return None if all(counts.near(row) for counts in self._attractions(cluster)) else NOT_NEAR

    def failures(self, cluster: Cluster) -> Failures:
        if all_counts := self._attractions(cluster):
            return [(NOT_NEAR, np.equal(counts.near_each(), 0)) for counts in all_counts]
        return [
            (NOT_NEAR, count_key.of(cluster.table()).unlabelled) for count_key in self._count_keys
        ]

    def obstacle(self, cluster: Cluster, node: NodeState) -> Obstacle:
        if not self._matcher.includes(
            cluster, self._shape
        ):  # Else it may become its group's first.
            table = cluster.table()
            for each in self._count_keys:
                if each.key in node.labels and not each.of(table).near(table.rows[node.name]):
                    return Obstacle(domain=(each.key, node.labels[each.key]))
        return ANYTHING


class _AntiAffinity(Check):
    """Rejects nodes whose domain holds work that the task avoids, or that avoids the task."""

    def __init__(self, shape: Shape, horizon: Horizon) -> None:
        self._shape, self._presences = shape, _REPELLING[horizon]
        self._own = [
            (TOO_NEAR, CountKey(Matching(self._presences, (term,)), term.topology_key))
            for term in shape.anti_affinity
        ]
        self._all = self._own
        self._valid_for: tuple[ref[object], ref[object]] = (ref(EMPTY), ref(EMPTY))
        """Weak, so that the terms of work that has gone do not live on here."""

    def count_keys(self, cluster: Cluster) -> list[tuple[Rejection, CountKey]]:
        terms, namespaces = self._valid_for
        if terms() is not cluster.repelling_terms or namespaces() is not cluster.namespaces:
            self._all = self._own + self._residents_terms(cluster)
            self._valid_for = (ref(cluster.repelling_terms), ref(cluster.namespaces))
        return self._all

    def _counts(self, cluster: Cluster) -> list[tuple[Rejection, TopologyCounts]]:
        table = cluster.table()
        return [(reason, count_key.of(table)) for reason, count_key in self.count_keys(cluster)]

    def _residents_terms(self, cluster: Cluster) -> list[tuple[Rejection, CountKey]]:
        return [
            (REPELLED, CountKey(Repelling(self._presences, term), term.topology_key))
            for term in self._repelling(cluster)
        ]

    def _repelling(self, cluster: Cluster) -> list[AffinityTerm]:
        """The residents' terms that match the task."""
        return [
            term
            for anchor in (*self._shape.labels, None)
            for term in cluster.repelling_terms.get(anchor, EMPTY)
            if term_matches(cluster, term, self._shape)
        ]

    def reject(self, cluster: Cluster, node: NodeState) -> Rejection | None:
        if self._own or cluster.repelling_terms:
            table = cluster.table()
            for reason, count_key in self.count_keys(cluster):
                if count_key.of(table).near(table.rows[node.node.name]):
                    return reason
        return None

    def failures(self, cluster: Cluster) -> Failures:
        if not (self._own or cluster.repelling_terms):
            return ()
        return [(reason, each.above(0)) for reason, each in self._counts(cluster) if each.total]

    def domain_limits(self, cluster: Cluster) -> Iterable[DomainLimit]:
        if not (self._own or cluster.repelling_terms):
            return ()
        return [DomainLimit(count_key) for _, count_key in self.count_keys(cluster)]

    def planning_traits(self, cluster: Cluster) -> Traits:
        is_bound = self._own or (cluster.repelling_terms and self.count_keys(cluster))
        return Traits(relents_on=ClusterEvent.DEPARTURE) if is_bound else OF_ROOM

    def labels_read(self, cluster: Cluster) -> Iterable[str]:
        return _keys_in((*self._shape.anti_affinity, *self._repelling(cluster)))

    def exclusive_levels(self, cluster: Cluster) -> Iterable[str]:
        terms = self._shape.anti_affinity
        return [term.topology_key for term in terms if term_matches(cluster, term, self._shape)]

    def shortfalls(self, cluster: Cluster, node: NodeState, count: int) -> Iterable[Lack]:
        if foes := list(self.in_the_way(cluster, node)):
            yield Lack.of_all(foes)

    def in_the_way(self, cluster: Cluster, node: NodeState) -> Iterable[Allocation]:
        return [each for _, key in self.count_keys(cluster) for each in key.near(cluster, node)]

    def obstacle(self, cluster: Cluster, node: NodeState) -> Obstacle:
        return one_of(self.in_the_way(cluster, node))
