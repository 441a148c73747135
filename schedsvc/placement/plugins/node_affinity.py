"""A task's node selector and required node affinity."""

import numpy as np

from schedsvc.model.rejection import Rejection
from schedsvc.model.selector import Operator, Selector
from schedsvc.model.task import NodeTerm, Shape
from schedsvc.placement.plugin import Check, Failures, NodeFactCheck
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Mask, NodeTable

MISMATCH = Rejection("node_affinity", "node_affinity_mismatch", "unmatched node selector")


def node_affinity(shape: Shape, _horizon: Horizon) -> Check | None:
    if shape.node_selector.requirements or shape.node_affinity:
        return _NodeAffinity(shape)
    return None


def _selector_mask(table: NodeTable, selector: Selector) -> Mask:
    mask = np.ones(len(table), np.bool_)
    for requirement in selector.requirements:
        label = table.label(requirement.key)
        if requirement.operator is Operator.IN:
            mask &= label.among(requirement.values)
        elif requirement.operator is Operator.NOT_IN:
            mask &= ~label.among(requirement.values)
        else:
            mask &= label.where(requirement.accepts)
    return mask


def term_mask(table: NodeTable, term: NodeTerm) -> Mask:
    if term.is_empty:
        return np.zeros(len(table), np.bool_)
    mask = _selector_mask(table, term.selector) & ~table.named(term.excluded_names)
    return mask & table.named(term.names) if term.names else mask


def selected_nodes(table: NodeTable, selector: Selector, terms: tuple[NodeTerm, ...]) -> Mask:
    """The nodes that match a node selector and, if there are any terms, one of them."""

    def compute(table: NodeTable) -> Mask:
        mask = _selector_mask(table, selector)
        if terms:
            mask &= np.logical_or.reduce([term_mask(table, term) for term in terms])
        return mask

    mask: Mask = table.derived(("selected", selector, terms), compute)
    return mask


class _NodeAffinity(NodeFactCheck):
    """Rejects nodes that fail the selector, or match none of the terms."""

    def __init__(self, shape: Shape) -> None:
        self._selector, self._terms = shape.node_selector, shape.node_affinity

    def reject(self, cluster: Cluster, node: NodeState) -> Rejection | None:
        matches = self._selector.matches(node.labels) and (
            not self._terms or any(term.matches(node.name, node.labels) for term in self._terms)
        )
        return None if matches else MISMATCH

    def failures(self, cluster: Cluster) -> Failures:
        yield MISMATCH, ~selected_nodes(cluster.table(), self._selector, self._terms)

    def candidates(self, cluster: Cluster) -> frozenset[str] | None:
        if self._terms and all(term.names or term.is_empty for term in self._terms):
            return frozenset(name for term in self._terms for name in term.names)
        return None
