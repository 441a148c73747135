"""Nodes that take no new work: unreachable, draining or cordoned."""

from schedsvc.model.rejection import Rejection, Remedy
from schedsvc.model.task import Shape
from schedsvc.placement.plugin import Failures, NodeFactCheck
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState

UNREACHABLE = Rejection("availability", "node_unreachable", "unreachable", remedy=Remedy.TIME)
DRAINING = Rejection("availability", "node_draining", "draining", remedy=Remedy.TIME)
CORDONED = Rejection("availability", "node_cordoned", "cordoned", remedy=Remedy.TIME)


def closure(state: NodeState) -> Rejection | None:
    """Why a node is closed, if it is."""
    node = state.node
    if node.unreachable:
        return UNREACHABLE
    if node.draining:
        return DRAINING
    return CORDONED if node.cordoned else None


class Availability(NodeFactCheck):
    """Rejects closed nodes. A task may tolerate a cordon, but nothing else."""

    def __init__(self, shape: Shape, _horizon: Horizon) -> None:
        self._tolerated = CORDONED if shape.tolerates_cordon else None

    def passes(self, cluster: Cluster, node: NodeState) -> bool:
        facts = node.node
        is_cordoned = facts.cordoned and not self._tolerated
        return not (facts.unreachable or facts.draining or is_cordoned)

    def reject(self, cluster: Cluster, node: NodeState) -> Rejection | None:
        reason = closure(node)
        return None if reason is self._tolerated else reason

    def failures(self, cluster: Cluster) -> Failures:
        nodes = cluster.table().classes("closure", closure, static=True)
        for code, reason in enumerate(nodes.distinct):
            if reason is not None and reason is not self._tolerated:
                yield reason, nodes.values == code
