"""Notices nodes that fall silent. Heartbeats are never stored; only the verdict is."""

from collections.abc import Sequence

from schedsvc.core.controller import Controller
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.model.node import Node
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft


class Heartbeats(Controller):
    """Keeps an alarm for each node that has a timeout, which every heartbeat puts off."""

    minds_starts = False

    def reset(self, cluster: Cluster, now_ms: int) -> None:
        """Every node gets its full time again."""
        watched = (node for node in cluster.node_records.values() if node.heartbeat_timeout_ms)
        for node in sorted(watched, key=lambda node: node.name):
            self.heard_from(node, now_ms)

    def heard_from(self, node: Node, now_ms: int) -> None:
        timeout_ms = node.heartbeat_timeout_ms
        self.alarms.set(node.name, None if timeout_ms is None else now_ms + timeout_ms)

    def observe(self, cluster: Cluster, changes: Sequence[Change], now_ms: int) -> None:
        for old, new in changes:
            if type(new) is Node and not new.unreachable and _clock_restarts(old, new):
                self.heard_from(new, now_ms)
            elif type(old) is Node and new is None:
                self.alarms.set(old.name, None)

    def run(self, draft: Draft) -> Steps[None]:
        for name in self.alarms.take():
            node = draft.cluster.node_records.get(name)
            # A heartbeat is read against the durable state, where a timeout may linger.
            if node and not node.unreachable and node.heartbeat_timeout_ms is not None:
                draft.put(node, unreachable=True)
            yield


def _clock_restarts(old: object, new: Node) -> bool:
    return (
        not isinstance(old, Node)
        or old.unreachable
        or old.heartbeat_timeout_ms != new.heartbeat_timeout_ms
    )
