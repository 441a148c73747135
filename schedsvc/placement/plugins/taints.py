"""Taints that a task does not tolerate."""

from schedsvc.model.node import Taint, TaintEffect
from schedsvc.model.rejection import Rejection
from schedsvc.model.task import Shape, Toleration
from schedsvc.placement.plugin import Failures, NodeFactCheck
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Classes, Mask, NodeTable

UNTOLERATED = Rejection("taints", "untolerated_taint", "untolerated taint")


def untolerated(taints: tuple[Taint, ...], tolerations: tuple[Toleration, ...]) -> list[Taint]:
    return [taint for taint in taints if not any(each.tolerates(taint) for each in tolerations)]


def _blocker(taints: tuple[Taint, ...], tolerations: tuple[Toleration, ...]) -> Taint | None:
    for taint in untolerated(taints, tolerations):
        if taint.effect is not TaintEffect.PREFER_NO_SCHEDULE:
            return taint
    return None


def nodes_by_taints(table: NodeTable) -> Classes[tuple[Taint, ...]]:
    return table.classes("taints", lambda state: state.node.taints, static=True)


def blocked_nodes(table: NodeTable, tolerations: tuple[Toleration, ...]) -> Mask:
    mask: Mask = table.derived(
        ("blocked", tolerations),
        lambda table: nodes_by_taints(table).where(
            lambda taints: _blocker(taints, tolerations) is not None
        ),
    )
    return mask


class Taints(NodeFactCheck):
    """Rejects nodes with a hard taint that the task does not tolerate."""

    def __init__(self, shape: Shape, _horizon: Horizon) -> None:
        self._tolerations = shape.tolerations

    def passes(self, cluster: Cluster, node: NodeState) -> bool:
        return not (node.node.taints and _blocker(node.node.taints, self._tolerations))

    def reject(self, cluster: Cluster, node: NodeState) -> Rejection | None:
        if node.node.taints and (taint := _blocker(node.node.taints, self._tolerations)):
            return UNTOLERATED.because(f"{taint.key}={taint.value}" if taint.value else taint.key)
        return None

    def failures(self, cluster: Cluster) -> Failures:
        yield UNTOLERATED, blocked_nodes(cluster.table(), self._tolerations)
