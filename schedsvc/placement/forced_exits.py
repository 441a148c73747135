"""When running work is made to leave: at a drain's deadline, or by a window that evicts."""

from functools import lru_cache
from typing import NamedTuple

from immutables import Map

from schedsvc.model.allocation import Allocation
from schedsvc.model.runtimes import NEVER_MS
from schedsvc.model.window import Window
from schedsvc.model.workload import Queue
from schedsvc.placement.runtimes import expected_end_ms
from schedsvc.state.cluster import Cluster
from schedsvc.state.node_state import NodeState


def drain_deadline_ms(node: NodeState, resident: Allocation) -> int:
    """`NEVER_MS` if it has none. A node's manager has no say over other managers' work that may
    not be evicted."""
    may_stop = resident.manager == node.node.manager or not resident.terms.non_preemptible
    deadline_ms = node.node.drain_deadline_ms
    return deadline_ms if may_stop and deadline_ms is not None else NEVER_MS


class ForcedExits(NamedTuple):
    """The evicting windows of one state, each with the queues whose work it lets stay."""

    windows: frozenset[tuple[Window, frozenset[str]]] = frozenset()

    @staticmethod
    def of(cluster: Cluster) -> "ForcedExits":
        return _forced_exits(cluster.windows, cluster.queues)

    def on(self, node: NodeState) -> "ForcedExits":
        """Only the windows that cover a node."""
        if not self.windows:
            return self
        here = (each for each in self.windows if each[0].covers(node.name, node.labels))
        return ForcedExits(frozenset(here))

    def stop_ms(self, node: NodeState, resident: Allocation) -> int:
        """When it will be told to stop, or `NEVER_MS`. The windows must be those `on` its node."""
        if resident.overdue:
            return NEVER_MS
        stop_ms = drain_deadline_ms(node, resident)
        for window, spared in self.windows:
            if not (resident.task.shape.tolerates_cordon or resident.terms.queue in spared):
                stop_ms = min(stop_ms, window.start_ms)
        return stop_ms


@lru_cache(maxsize=8)
def _forced_exits(windows: "Map[str, Window]", queues: "Map[str, Queue]") -> ForcedExits:
    evicting = (each for each in windows.values() if each.evict)
    return ForcedExits(frozenset((each, queues_under(queues, each.queue)) for each in evicting))


@lru_cache(maxsize=64)
def queues_under(queues: "Map[str, Queue]", top: str) -> frozenset[str]:
    """A queue and all below it. Empty for no queue."""
    found = {top} - {""}
    while more := {name for name, each in queues.items() if each.parent in found} - found:
        found |= more
    return frozenset(found)


def leaves_ms(cluster: Cluster, resident: Allocation, now_ms: int) -> int:
    """Its expected end, or when it is made to leave if that is sooner."""
    node, end_ms = cluster.nodes[resident.node], expected_end_ms(resident, now_ms)
    stop_ms = ForcedExits.of(cluster).on(node).stop_ms(node, resident)
    return min(end_ms, max(stop_ms, 2 * now_ms - stop_ms))
