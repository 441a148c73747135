"""Tells cheaply that another attempt would fail, so that a long backlog is quick to review."""

from collections.abc import Iterable

from schedsvc.model.base import Steps
from schedsvc.model.task import Shape
from schedsvc.model.workload import Workload
from schedsvc.placement.compiled_task import UNFIT
from schedsvc.placement.plugins.holds import hold_checks
from schedsvc.placement.rules import Rules
from schedsvc.planning import capacity_bounds
from schedsvc.planning.backlog.equivalence import EquivalenceClass
from schedsvc.planning.backlog.scope import Scope
from schedsvc.planning.preemption.precheck import may_evict_nobody
from schedsvc.planning.shares import FairShares
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon
from schedsvc.state.table import Ints


class Triage:
    """What it works out about free room holds until `forget_room`."""

    def __init__(self, rules: Rules, freed: Iterable[str], shares: FairShares) -> None:
        self._rules, self._freed_nodes, self._shares = rules, freed, shares
        self.forget_room()

    def forget_room(self) -> None:
        self._freed = capacity_bounds.Largest(self._freed_nodes)
        self._largest: dict[Scope | None, capacity_bounds.Largest] = {}
        self._slots: dict[Shape, Ints] = {}

    def _largest_for(self, line: EquivalenceClass) -> capacity_bounds.Largest:
        if line.scope not in self._largest:
            self._largest[line.scope] = capacity_bounds.Largest(line.scope and line.scope.nodes)
        return self._largest[line.scope]

    def has_idle_room(self, cluster: Cluster, line: EquivalenceClass) -> bool:
        """Whether any of what it needs is free, for other work to take."""
        largest = self._largest_for(line)
        return not line.size or any(largest.could_take(cluster, ((n, 1),)) for n, _ in line.size)

    def _lacks_room(self, draft: Draft, line: EquivalenceClass, workload: Workload) -> bool:
        cluster = draft.cluster
        if not self._largest_for(line).could_take(cluster, line.size):
            return True
        if len(line.shapes) > 1 or not line.needed:
            return False
        [shape] = line.shapes
        compiled = self._rules.compiled(shape, Horizon.NOW)
        if compiled.traits(cluster).order_matters:
            return False
        if shape not in self._slots:
            slots = capacity_bounds.slots(cluster.table(), shape, Horizon.NOW)
            self._slots[shape] = slots * (compiled.ranking(cluster) > UNFIT)
        slots = self._slots[shape]
        if slots.sum() < line.needed:
            return True
        if line.holds_seen is None:  # If they are in its way now, its reason must say so.
            return False
        member = line.member_of(workload)
        for check in hold_checks(cluster, self._rules, Horizon.NOW, member, draft.now_ms):
            for _, held in check.failures(cluster):
                slots = slots * ~held
        return bool(slots.sum() < line.needed)

    def fits_freed_room(self, cluster: Cluster, line: EquivalenceClass) -> bool:
        return self._freed.could_take(cluster, line.size)

    def is_still_stuck(
        self, draft: Draft, line: EquivalenceClass, workload: Workload
    ) -> Steps[bool]:
        """Whether it lacked room, there is still too little, and it may evict nobody."""
        assert line.failure is not None
        cluster, terms = draft.cluster, workload.terms
        if not (line.failure.reason.nodes and self._lacks_room(draft, line, workload)):
            return False
        if terms.never_preempts or line.scope:
            return True
        finding = line.failure.preemption
        return (yield from may_evict_nobody(cluster, self._shares, terms, line.shapes, finding))
