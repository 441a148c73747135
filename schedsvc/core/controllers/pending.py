"""The controller of enqueued workloads."""

from collections.abc import Sequence

from schedsvc.core.controller import Controller
from schedsvc.core.options import EngineOptions
from schedsvc.core.plan_applier import ProposalApplier
from schedsvc.core.write import Planner, Write
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.model.workload import Hold
from schedsvc.placement.rules import Rules
from schedsvc.planning.backlog.scheduling_pass import SchedulingPass
from schedsvc.planning.backlog.wakeups import Backlog
from schedsvc.planning.holds import HoldTimes
from schedsvc.planning.proposal import Proposal
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft


class PendingQueue(Controller, Planner[None]):
    """Each run is one pass over the backlog, on a fork. A workload whose decision has gone stale
    meanwhile is tried again by the next pass."""

    def __init__(self, rules: Rules, options: EngineOptions) -> None:
        self._rules, self._search_units = rules, options.search_units
        self._times = HoldTimes(
            round(options.hold_after_seconds * 1000), round(options.min_hold_seconds * 1000)
        )

    def reset(self, cluster: Cluster, now_ms: int) -> None:
        self._backlog = Backlog(cluster, self.alarms)
        self._stale_passes = 0

    def observe(self, cluster: Cluster, changes: Sequence[Change], now_ms: int) -> None:
        self._backlog.observe(cluster, changes)

    def write(self) -> Write:
        return Write(self)

    def plan(self, fork: Draft) -> Steps[None]:
        self.proposal, self._fork = Proposal(self._search_units), fork
        self.stale_plans, self._stale_passes = self._stale_passes, 0
        backlog, on_fault = self._backlog, self.report_fault
        return SchedulingPass(
            fork, self._rules, backlog, self._times, self.proposal, on_fault
        ).run()

    def replay(self, draft: Draft, base: Cluster) -> Steps[None]:
        applier, planned = ProposalApplier(draft, self._rules, base), self._fork
        noted = {record.key: None for change in planned.changes if (record := _hold_in(change))}
        for name in noted:  # First, as the pass may have given their room to others.
            if hold := draft.cluster.holds.get(name):
                draft.remove(hold)
        for decision in self.proposal.decisions:
            if (yield from applier.apply(decision)) is None:
                self._backlog.take_back(decision)
                self._stale_passes = self.stale_plans + 1
            yield
        for name in noted:
            self._keep_hold(draft, applier, planned.cluster.holds.get(name), base.holds.get(name))
        for name, failure in self.proposal.reasons.items():
            workload = draft.cluster.workloads.get(name)
            if workload and name in draft.cluster.pending_by_workload:
                if applier.asks_the_same(name):
                    draft.put(workload, reason=failure.reason, preemption=failure.preemption)
                else:
                    self._backlog.reconsider(name)
            yield

    @staticmethod
    def _keep_hold(
        draft: Draft, applier: ProposalApplier, planned: Hold | None, before: Hold | None
    ) -> None:
        """A workload whose placement was stale keeps the hold that it had."""
        if hold := planned or before:
            kept = planned if applier.asks_the_same(hold.workload) else before
            if kept and kept.workload in draft.cluster.pending_by_workload:
                draft.put(kept)


def _hold_in(change: Change) -> Hold | None:
    record = change[1] or change[0]
    return record if isinstance(record, Hold) else None
