"""Affinity and anti-affinity between tasks.

A STOPPING allocation counts unless the newcomer waits for it to leave. A WAITING one always
repels, but attracts only work that waits too: its promise may yet be withdrawn.
"""

import numpy as np

from schedsvc.model.allocation import Presence
from schedsvc.model.rejection import Rejection, Remedy
from schedsvc.model.task import Shape
from schedsvc.placement.plugin import Check, Failures
from schedsvc.placement.tally import Census, Matching, Repelling, Tally, term_matches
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
    """Never skipped for want of terms: a resident's may bind any newcomer."""
    return _AntiAffinity(shape, horizon) if horizon != Horizon.EMPTY else None


def repellers(cluster: Cluster, shape: Shape) -> list[Census]:
    """Counts of the work that will stay and that a task may not be near."""
    return [census for _, census in _AntiAffinity(shape, Horizon.LATER).censuses(cluster)]


class _Affinity(Check):
    def __init__(self, shape: Shape, horizon: Horizon) -> None:
        self._shape = shape
        self._crowd = Matching(_ATTRACTING[horizon], shape.affinity)
        self._censuses = [Census(self._crowd, term.topology_key) for term in shape.affinity]
        # A group that has only WAITING members has been started, though it attracts nobody yet.
        anyone = Matching(_REPELLING[horizon], shape.affinity)
        self._started = [Census(anyone, term.topology_key) for term in shape.affinity]

    def _starts_group(self, cluster: Cluster) -> bool:
        """The first task of a group that is drawn to itself has nobody to be near."""
        table = cluster.table()
        nobody = not any(census.of(table).total for census in self._started)
        return nobody and self._crowd.includes(cluster, self._shape)

    def reject(self, cluster: Cluster, node: NodeState) -> Rejection | None:
        table = cluster.table()
        if any(census.key not in node.labels for census in self._censuses):
            return NOT_NEAR
        row = table.rows[node.name]
        near = all(census.of(table).near(row) for census in self._censuses)
        return None if near or self._starts_group(cluster) else NOT_NEAR

    def failures(self, cluster: Cluster) -> Failures:
        first = self._starts_group(cluster)
        for census in self._censuses:
            tally = census.of(cluster.table())
            yield NOT_NEAR, tally.unlabelled if first else np.equal(tally.near_each(), 0)


class _AntiAffinity(Check):
    def __init__(self, shape: Shape, horizon: Horizon) -> None:
        self._shape, self._presences = shape, _REPELLING[horizon]
        self._own = [
            (TOO_NEAR, Census(Matching(self._presences, (term,)), term.topology_key))
            for term in shape.anti_affinity
        ]
        self._all = self._own
        self._valid_for: tuple[object, object] = (EMPTY, None)

    def censuses(self, cluster: Cluster) -> list[tuple[Rejection, Census]]:
        terms, namespaces = self._valid_for
        if terms is not cluster.repelling_terms or namespaces is not cluster.namespaces:
            self._all = self._own + self._residents_terms(cluster)
            self._valid_for = (cluster.repelling_terms, cluster.namespaces)
        return self._all

    def _tallies(self, cluster: Cluster) -> list[tuple[Rejection, Tally]]:
        return [(reason, census.of(cluster.table())) for reason, census in self.censuses(cluster)]

    def _residents_terms(self, cluster: Cluster) -> list[tuple[Rejection, Census]]:
        return [
            (REPELLED, Census(Repelling(self._presences, term), term.topology_key))
            for anchor in (*self._shape.labels, None)
            for term in cluster.repelling_terms.get(anchor, EMPTY)
            if term_matches(cluster, term, self._shape)
        ]

    def reject(self, cluster: Cluster, node: NodeState) -> Rejection | None:
        if self._own or cluster.repelling_terms:
            for reason, tally in self._tallies(cluster):
                if tally.near(cluster.table().rows[node.name]):
                    return reason
        return None

    def failures(self, cluster: Cluster) -> Failures:
        if not (self._own or cluster.repelling_terms):
            return ()
        tallies = self._tallies(cluster)
        return [(reason, (each.totals > 0)[each.domains]) for reason, each in tallies if each.total]
