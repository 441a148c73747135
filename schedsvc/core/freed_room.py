"""Room that has come free since a planner forked, and that its victims could be spared for."""

from collections.abc import Iterable

from schedsvc.model.allocation import Presence
from schedsvc.model.task import Shape
from schedsvc.placement.rules import Rules
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState
from schedsvc.state.trail import nodes_between


class FreedRoom:
    """The nodes that work has left, or that report something new, between two states."""

    def __init__(self, rules: Rules, base: Cluster, head: Cluster) -> None:
        changed = nodes_between(base.trail, head.trail, 64 + len(head.nodes))
        self._rules = rules
        self.nodes = {
            name
            for name in (head.nodes if changed is None else changed)
            if name in head.nodes and _has_gained(base.nodes.get(name), head.nodes[name])
        }
        self._untried: dict[Shape, list[str]] = {}

    def could_take_any(self, cluster: Cluster, shapes: Iterable[Shape]) -> bool:
        """The cluster may only fill up between two calls."""
        for shape in shapes:
            compiled = self._rules.compiled(shape, Horizon.LATER)
            if shape not in self._untried:
                self._untried[shape] = list(self.nodes)
            untried = self._untried[shape]
            while untried and compiled.reject(cluster, cluster.nodes[untried[-1]]):
                untried.pop()
            if untried:
                return True
        return False


def _has_gained(old: NodeState | None, new: NodeState) -> bool:
    if old is None or old.node is not new.node:
        return True
    return old is not new and any(
        each.presence & Presence.LATER
        and not (key in new.allocations and new.allocations[key].presence & Presence.LATER)
        for key, each in old.allocations.items()
    )
