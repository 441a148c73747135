"""Keeps a task off nodes that are booked for a time at which it would still run."""

from collections.abc import Iterable

from schedsvc.model.allocation import Allocation, Assignment
from schedsvc.model.rejection import Rejection, Remedy
from schedsvc.model.task import Task, Terms
from schedsvc.model.window import Window
from schedsvc.model.workload import PendingTask
from schedsvc.placement.plugin import Check, Failures
from schedsvc.placement.plugins.node_affinity import selected_nodes
from schedsvc.placement.runtimes import expected_stay_ms, longest_stay_ms, served_ms
from schedsvc.placement.traits import OF_NODE_FACTS, Traits
from schedsvc.state.cluster import Cluster
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Mask, NodeTable

BOOKED = Rejection("windows", "node_booked", "booked before it would end", remedy=Remedy.TIME)


def window_checks(cluster: Cluster, member: Assignment, start_ms: int) -> tuple["WindowCheck", ...]:
    """For a task that would start then. Not a plugin, as it depends on who asks and when."""
    if not cluster.windows:
        return ()
    pending = cluster.pending.get(PendingTask.key_of(member.task))
    served_ms = pending.served_ms if pending else 0
    windows = _met(cluster, member.task, member.terms, served_ms, start_ms)
    return (WindowCheck(windows),) if windows else ()


def late_start(cluster: Cluster, members: Iterable[Allocation], now_ms: int) -> Rejection | None:
    """Why work that has waited for its victims may no longer start where it is."""
    for each in members if cluster.windows else ():
        check = WindowCheck(_met(cluster, each.task, each.terms, each.served_ms, now_ms))
        if (node := cluster.nodes.get(each.node)) and (rejection := check.reject(cluster, node)):
            return rejection
    return None


def could_come_back(cluster: Cluster, running: Allocation, now_ms: int, back_ms: int) -> bool:
    """Whether the windows on its node would let work that is suspended now resume at that time."""
    met = _met(cluster, running.task, running.terms, served_ms(running, now_ms), back_ms)
    node = cluster.nodes.get(running.node)
    return not (node and WindowCheck(met).reject(cluster, node))


def binding(cluster: Cluster, task: Task, terms: Terms) -> list[Window]:
    """The windows in which a task may not run."""
    if task.shape.tolerates_cordon:
        return []
    own = cluster.lineage(terms.queue)
    return [window for window in cluster.windows.values() if window.queue not in own]


def _met(
    cluster: Cluster, task: Task, terms: Terms, served_ms: int, start_ms: int
) -> frozenset[Window]:
    """The binding windows that it would run into."""
    expected_ms = start_ms + expected_stay_ms(cluster, task, terms, served_ms)
    latest_ms = start_ms + longest_stay_ms(cluster, task, terms, served_ms)
    met = []
    for window in binding(cluster, task, terms):
        end_ms = latest_ms if window.require_max_runtime else expected_ms
        is_announced = window.notice_ms is None or window.start_ms - window.notice_ms <= start_ms
        if (
            is_announced
            and start_ms < window.end_ms
            and window.start_ms < max(end_ms, start_ms + 1)
        ):
            met.append(window)
    return frozenset(met)


def booked_rows(table: NodeTable, windows: frozenset[Window]) -> Mask:
    def compute(table: NodeTable) -> Mask:
        rows = table.named({name for window in windows for name in window.nodes})
        for selector in {window.selector for window in windows}:
            if selector is not None:
                rows = rows | selected_nodes(table, selector, ())
        return rows

    rows: Mask = table.derived(("booked", windows), compute)
    return rows


class WindowCheck(Check):
    """The windows that one task would run into."""

    def __init__(self, windows: frozenset[Window]) -> None:
        self.windows = windows

    def planning_traits(self, cluster: Cluster) -> Traits:
        return OF_NODE_FACTS

    def reject(self, cluster: Cluster, node: NodeState) -> Rejection | None:
        here = ((w.start_ms, w.name) for w in self.windows if w.covers(node.name, node.labels))
        first = min(here, default=None)
        return None if first is None else BOOKED.because(f"window {first[1]}")

    def failures(self, cluster: Cluster) -> Failures:
        return ((BOOKED, booked_rows(cluster.table(), self.windows)),)
