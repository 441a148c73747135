"""The planner of one Schedule request."""

from collections.abc import Sequence

from schedsvc.core.carry_over import PlanExtent, carry_over
from schedsvc.core.plan_applier import ProposalApplier
from schedsvc.core.write import AtomicPlanner, Routine, StalePlanError
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.model.plan import Outcome, Unplaced
from schedsvc.model.rejection import APPLIER, Rejection, Remedy, Summary
from schedsvc.model.workload import WorkloadSpec
from schedsvc.placement.rules import Rules
from schedsvc.placement.task_run import TaskRun
from schedsvc.planning.proposal import Decision, Proposal
from schedsvc.planning.schedule import schedule
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft

OVERTAKEN = Rejection(
    APPLIER, "plan_stale", "the cluster changed under each search for room", remedy=Remedy.TIME
)


class SchedulePlanner(AtomicPlanner[Outcome]):
    """A stale decision is mended in the writer if that takes no search. Otherwise the whole
    request is planned again, since it has one reply and so one commit."""

    def __init__(
        self,
        rules: Rules,
        search_units: int,
        workloads: Sequence[WorkloadSpec],
        manager: str,
        preempt: bool,
    ) -> None:
        self._rules, self._search_units = rules, search_units
        self._workloads, self._manager, self._preempt = workloads, manager, preempt

    def routine(self) -> Routine | None:
        """For a request of one workload."""
        return Routine(self._rules, self._place_in) if len(self._workloads) == 1 else None

    def _place_in(self, run: TaskRun, _cluster: Cluster) -> Outcome | None:
        placed = run.schedule(self._workloads[0], self._manager)
        return Outcome([placed]) if placed else None

    def plan(self, fork: Draft) -> Steps[Outcome]:
        self.proposal = Proposal(self._search_units)
        return schedule(
            fork, self._rules, self._workloads, self._manager, self._preempt, self.proposal
        )

    def replay(self, draft: Draft, base: Cluster) -> Steps[Outcome]:
        applier, outcome = ProposalApplier(draft, self._rules, base, self.insists), Outcome()
        run = TaskRun(draft, self._rules)
        for spec, planned in zip(self._workloads, self.proposal.decisions, strict=True):
            decision = (yield from applier.apply_in(run, planned)) or (
                yield from self._mend(draft, spec, planned)
            )
            outcome.placed += decision.placed
            outcome.evicted += decision.evicted
            outcome.unplaced += decision.unplaced
            yield
        run.end()
        self._extent = PlanExtent([each.name for each in self._workloads])
        yield from self._extent.add(draft.changes)
        return outcome

    def carry_over(
        self, draft: Draft, result: Outcome, overtaking: Sequence[Change]
    ) -> Steps[bool]:
        stopping = draft.cluster.stopping
        if not (yield from carry_over(draft, self._extent, overtaking)):
            return False
        left = draft.cluster.allocations
        result.evicted = [e for e in result.evicted if e.id in left or e.id not in stopping]
        return True

    def _mend(self, draft: Draft, spec: WorkloadSpec, stale: Decision) -> Steps[Decision]:
        quick = Proposal(search_units=0)
        yield from schedule(draft, self._rules, [spec], self._manager, False, quick)
        [decision] = quick.decisions
        was_simple = len(spec.tasks) == 1 and not self._preempt
        if was_simple or len(decision.placed) >= len(stale.placed):
            return decision
        if not self.insists:
            self.stale_plans += 1
            raise StalePlanError
        reason = Summary(cause=OVERTAKEN)
        return decision._replace(unplaced=[Unplaced(e.task, reason) for e in decision.unplaced])
