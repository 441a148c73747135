"""Clears nodes: at the deadline of a drain, and during a window that evicts."""

from collections.abc import Sequence

from schedsvc.core.controller import Controller
from schedsvc.model.allocation import Allocation, State
from schedsvc.model.base import Record, Steps
from schedsvc.model.change import Change
from schedsvc.model.node import Node
from schedsvc.model.window import Window
from schedsvc.placement import lifecycle
from schedsvc.placement.forced_exits import drain_deadline_ms
from schedsvc.placement.plugins.windows import binding, booked_rows
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.node_state import NodeState

_WINDOWS = None


class Clearances(Controller):
    """It has an alarm for each node that is to be cleared, and one for the next window."""

    minds_starts = False

    def reset(self, cluster: Cluster, now_ms: int) -> None:
        self._evicting: frozenset[Window] = frozenset()
        """The windows that evict and have started."""
        if cluster.windows:
            self.alarms.ring(_WINDOWS)
        deadlines = ((name, each.drain_deadline_ms) for name, each in cluster.node_records.items())
        for name, time_ms in sorted(each for each in deadlines if each[1] is not None):
            self.alarms.set(name, time_ms)

    def observe(self, cluster: Cluster, changes: Sequence[Change], now_ms: int) -> None:
        for old, new in changes:
            if type(new) is Allocation:
                if new.acknowledged or old is not None:
                    self._note_work(cluster, old, new)
            elif type(new) is Node:
                self._note_node(new)
            elif type(new or old) is Window:
                self.alarms.ring(_WINDOWS)

    def _note_work(self, cluster: Cluster, old: Record | None, new: Allocation) -> None:
        """Work comes to such a node only by a report, or by refusing its eviction."""
        if new.state in (State.STOPPING, State.ENDED):
            return
        has_come = (
            type(old) is not Allocation or old.state is State.STOPPING or old.node != new.node
        )
        if has_come and (node := cluster.node_records.get(new.node)):
            self._note_node(node)

    def _note_node(self, node: Node) -> None:
        if self._evicting:
            self.alarms.ring(node.name)
        else:
            self.alarms.by(node.name, node.drain_deadline_ms)

    def run(self, draft: Draft) -> Steps[None]:
        for name in self.alarms.take():
            if name is _WINDOWS:
                self._review_windows(draft.cluster, draft.now_ms)
            elif node := draft.cluster.nodes.get(name):
                yield from self._clear(draft, node)
            yield

    def _review_windows(self, cluster: Cluster, now_ms: int) -> None:
        windows = [window for window in cluster.windows.values() if window.evict]
        ahead = (window.start_ms for window in windows if window.start_ms > now_ms)
        self.alarms.set(_WINDOWS, min(ahead, default=None))
        before, self._evicting = (
            self._evicting,
            frozenset(w for w in windows if w.start_ms <= now_ms),
        )
        if started := self._evicting - before:
            table = cluster.table()
            for row in booked_rows(table, started).nonzero()[0].tolist():
                self.alarms.ring(table.names[row])

    def _clear(self, draft: Draft, node: NodeState) -> Steps[None]:
        deadline_ms = node.node.drain_deadline_ms
        if deadline_ms is not None and deadline_ms > draft.now_ms:
            self.alarms.by(node.name, deadline_ms)
        windows = {window for window in self._evicting if window.covers(node.name, node.labels)}
        for _, resident in sorted(node.allocations.items()):
            why = resident.state is not State.STOPPING and _cause(draft, node, windows, resident)
            if why and resident.protected_until_ms > draft.now_ms:
                self.alarms.by(node.name, resident.protected_until_ms)
            elif why:
                is_launched = resident.state not in lifecycle.NOT_LAUNCHED
                evict = not (is_launched and resident.terms.non_preemptible)
                lifecycle.stop(draft, resident, why, evict)
            yield


def _cause(draft: Draft, node: NodeState, windows: set[Window], resident: Allocation) -> str:
    """Why it must go now, if it must."""
    if drain_deadline_ms(node, resident) <= draft.now_ms:
        return f"the drain of node {node.name} has reached its deadline"
    met = windows and windows.intersection(binding(draft.cluster, resident.task, resident.terms))
    names = [window.name for window in met if draft.now_ms < window.end_ms]
    return f"node {node.name} is booked by window {min(names)}" if names else ""
