"""Nodes that are held for a waiting workload. Holds bind on every path that places work."""

from msgspec.structs import replace

from schedsvc.model.rejection import Rejection, Remedy
from schedsvc.model.task import Terms
from schedsvc.model.workload import Hold
from schedsvc.placement.plugin import Check, Failures
from schedsvc.placement.quota import effective_priority
from schedsvc.state.cluster import Cluster
from schedsvc.state.maps import EMPTY
from schedsvc.state.node_state import NodeState

HELD = Rejection("holds", "node_held", "held for waiting work", remedy=Remedy.TIME)


def hold_checks(cluster: Cluster, workload: str, terms: Terms, now_ms: int) -> tuple[Check, ...]:
    """Not a plugin, because it depends on who asks and when, and not on the shape."""
    if not cluster.holds or terms.critical:
        return ()
    return (_Holds(workload, replace(terms, priority=effective_priority(cluster, terms)), now_ms),)


class _Holds(Check):
    def __init__(self, workload: str, terms: Terms, now_ms: int) -> None:
        self._workload, self._terms, self._now_ms = workload, terms, now_ms

    def _binds(self, hold: Hold) -> bool:
        runtime = self._terms.max_runtime_ms
        backfills = runtime is not None and self._now_ms + runtime <= hold.backfill_until_ms
        return (
            hold.workload != self._workload
            and self._now_ms < hold.lapse_ms
            and self._terms.priority <= hold.priority
            and not backfills
        )

    def reject(self, cluster: Cluster, node: NodeState) -> Rejection | None:
        holds = cluster.held_nodes.get(node.name, EMPTY).values()
        holder = min((hold.workload for hold in holds if self._binds(hold)), default=None)
        return None if holder is None else HELD.because(holder)

    def failures(self, cluster: Cluster) -> Failures:
        for hold in filter(self._binds, cluster.holds.values()):
            yield HELD, cluster.table().named(hold.nodes)
