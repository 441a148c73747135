"""Tells cheaply that another attempt would fail, so that a long backlog is quick to review."""

from collections.abc import Callable, Iterable

from schedsvc.model.base import Steps
from schedsvc.model.task import Terms
from schedsvc.planning import capacity_bounds
from schedsvc.planning.backlog.equivalence import EquivalenceClass
from schedsvc.planning.preemption.policies import Tier, is_movable, tiers_in
from schedsvc.planning.shares import Shares
from schedsvc.state.cluster import Cluster


class Triage:
    """It serves one pass."""

    def __init__(self, freed: Iterable[str], shares: Callable[[Cluster], Steps[Shares]]) -> None:
        self._freed_nodes, self._shares = freed, shares
        self._tiers: set[Tier] | None = None
        self.forget_room()

    def forget_room(self) -> None:
        self._freed, self._anywhere = (
            capacity_bounds.Largest(self._freed_nodes),
            capacity_bounds.Largest(),
        )

    def fits_freed_room(self, cluster: Cluster, line: EquivalenceClass) -> bool:
        return self._freed.could_take(cluster, line.size)

    def is_still_stuck(self, cluster: Cluster, line: EquivalenceClass, terms: Terms) -> Steps[bool]:
        """Whether it lacked room, no node has any for it, and it may evict nobody."""
        assert line.failure is not None
        if not line.failure.reason.nodes or self._anywhere.could_take(cluster, line.size):
            return False
        if terms.never_preempts:
            return True
        if self._tiers is None:
            self._tiers = tiers_in(cluster)
        others = False
        for queue, priority in self._tiers:
            if (queue == terms.queue and priority < terms.priority) or is_movable(cluster, queue):
                return False
            others |= queue != terms.queue
        finding = line.failure.preemption
        if not others:
            return True
        if finding is None or finding.code != "over_fair_share":
            return False
        account, name = (yield from self._shares(cluster)).paths[terms.queue][-1], finding.subject
        return account.used(cluster, name) + (finding.needed or 0) > int(account.share.get(name, 0))
