"""The preferred forms of node affinity, taints, task affinity and spread.

Each can outweigh the node policy, which rates from 0 to 1.
"""

import numpy as np

from schedsvc.model.node import Taint, TaintEffect
from schedsvc.model.task import Shape
from schedsvc.placement.plugin import Score
from schedsvc.placement.plugins.node_affinity import term_mask
from schedsvc.placement.plugins.taints import nodes_by_taints, untolerated
from schedsvc.placement.plugins.task_affinity import STAYING
from schedsvc.placement.plugins.topology_spread import CompiledSpread, compile_spread
from schedsvc.placement.topology_counts import CountKey, Matching
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Floats, Mask, NodeTable

_TERMS_WORTH = 4.0
"""Shared among a task's preferred terms of one kind, by weight."""
_TAINT_COST = 6.0
_SPREAD_COST = 2.0
"""What a node loses for each matching task in its domain."""


def preferred_nodes(shape: Shape, _horizon: Horizon) -> Score | None:
    return _PreferredNodes(shape) if shape.preferred_node_affinity else None


def preferred_neighbours(shape: Shape, horizon: Horizon) -> Score | None:
    wanted = shape.preferred_affinity and horizon != Horizon.EMPTY
    return _PreferredNeighbours(shape) if wanted else None


def preferred_spread(shape: Shape, horizon: Horizon) -> Score | None:
    constraints = compile_spread(shape, preferred=True)
    return _PreferredSpread(constraints) if constraints and horizon != Horizon.EMPTY else None


class _PreferredNodes(Score):
    """Rates a node by the weights of the preferred terms that it matches."""

    local = True
    may_look_node_up = False

    def __init__(self, shape: Shape) -> None:
        self._terms = shape.preferred_node_affinity
        self._scale = _TERMS_WORTH / sum(weight for weight, _ in self._terms)

    def inputs(self, cluster: Cluster) -> object:
        return None

    def rate(self, cluster: Cluster, node: NodeState) -> float:
        met = sum(weight for weight, term in self._terms if term.matches(node.name, node.labels))
        return met * self._scale

    def rate_all(self, cluster: Cluster, feasible: Mask) -> Floats:
        ratings: Floats = cluster.table().derived(("preferred", self._terms), self._compute)
        return ratings

    def _compute(self, table: NodeTable) -> Floats:
        met = np.zeros(len(table))
        for weight, term in self._terms:
            met += weight * term_mask(table, term)
        return met * self._scale


class AvoidedTaints(Score):
    """Charges for each soft taint that the task does not tolerate."""

    local = True
    may_look_node_up = False

    def __init__(self, shape: Shape, _horizon: Horizon) -> None:
        self._tolerations = shape.tolerations

    def inputs(self, cluster: Cluster) -> object:
        return None

    def _rate_taints(self, taints: tuple[Taint, ...]) -> float:
        effects = [taint.effect for taint in untolerated(taints, self._tolerations)]
        return -_TAINT_COST * effects.count(TaintEffect.PREFER_NO_SCHEDULE)

    def rate(self, cluster: Cluster, node: NodeState) -> float:
        return self._rate_taints(node.node.taints) if node.node.taints else 0.0

    def rate_all(self, cluster: Cluster, feasible: Mask) -> Floats:
        ratings: Floats = cluster.table().derived(("avoided", self._tolerations), self._compute)
        return ratings

    def _compute(self, table: NodeTable) -> Floats:
        nodes = nodes_by_taints(table)
        return np.array([self._rate_taints(each) for each in nodes.distinct])[nodes.values]


class _PreferredNeighbours(Score):
    """A term's pull grows with the number of neighbours, and never passes its worth."""

    def __init__(self, shape: Shape) -> None:
        scale = _TERMS_WORTH / sum(abs(weight) for weight, _ in shape.preferred_affinity)
        self._terms = [
            (weight * scale, CountKey(Matching(STAYING, (term,)), term.topology_key))
            for weight, term in shape.preferred_affinity
        ]

    def rate(self, cluster: Cluster, node: NodeState) -> float:
        table, rating = cluster.table(), 0.0
        for worth, count_key in self._terms:
            near = count_key.of(table).near(table.rows[node.name])
            rating += worth * (near / (near + 1))
        return rating

    def rate_all(self, cluster: Cluster, feasible: Mask) -> Floats:
        table = cluster.table()
        ratings = np.zeros(len(table))
        for worth, count_key in self._terms:
            near = count_key.of(table).near_each()
            ratings += worth * (near / (near + 1))
        return ratings


class _PreferredSpread(Score):
    """A node without the label is rated below every node that has it."""

    def __init__(self, constraints: list[CompiledSpread]) -> None:
        self._count_keys = [constraint.count_key for constraint in constraints]

    def rate(self, cluster: Cluster, node: NodeState) -> float:
        table, crowding = cluster.table(), 0
        for count_key in self._count_keys:
            counts, row = count_key.of(table), table.rows[node.name]
            crowding += counts.total + 1 if counts.unlabelled[row] else counts.near(row)
        return -_SPREAD_COST * crowding

    def rate_all(self, cluster: Cluster, feasible: Mask) -> Floats:
        table = cluster.table()
        crowding = np.zeros(len(table))
        for count_key in self._count_keys:
            counts = count_key.of(table)
            crowding += np.where(counts.unlabelled, counts.total + 1, counts.near_each())
        return -_SPREAD_COST * crowding
