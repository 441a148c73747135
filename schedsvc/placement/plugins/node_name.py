"""A task that names its node."""

from schedsvc.model.rejection import Rejection
from schedsvc.model.task import Shape
from schedsvc.placement.plugin import Check, Failures, NodeFactCheck
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState

MISMATCH = Rejection("node_name", "node_name_mismatch", "not the named node")


def node_name(shape: Shape, _horizon: Horizon) -> Check | None:
    return _NodeName(shape.node_name) if shape.node_name else None


class _NodeName(NodeFactCheck):
    """Rejects every node but the one that the task names."""

    def __init__(self, name: str) -> None:
        self._name = name

    def reject(self, cluster: Cluster, node: NodeState) -> Rejection | None:
        return None if node.name == self._name else MISMATCH

    def failures(self, cluster: Cluster) -> Failures:
        yield MISMATCH, ~cluster.table().named([self._name])

    def candidates(self, cluster: Cluster) -> frozenset[str]:
        return frozenset([self._name])
