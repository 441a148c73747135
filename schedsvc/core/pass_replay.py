"""Commits a pass over the backlog that other writes have overtaken."""

from collections import deque
from collections.abc import Callable
from functools import partial

from schedsvc.core.plan_applier import ProposalApplier
from schedsvc.core.write import Planner
from schedsvc.model.base import Steps
from schedsvc.model.workload import Hold
from schedsvc.placement.rules import Rules
from schedsvc.placement.task_run import TaskRun
from schedsvc.planning.backlog.wakeups import Backlog
from schedsvc.planning.proposal import Decision
from schedsvc.planning.work import Failure
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft

_CHANGES_PER_COMMIT = 200


class PassReplay:
    """Its decisions are independent, so it takes several small commits, and exits go between."""

    def __init__(
        self, rules: Rules, backlog: Backlog, planner: Planner[None], base: Cluster, fork: Draft
    ) -> None:
        self._rules, self._backlog, self.was_stale = rules, backlog, False
        self._applier = ProposalApplier(fork, rules, base, planner.insists)
        proposal = planner.proposal
        self._decisions = deque(proposal.decisions)
        changed = (new or old for old, new in fork.changes)
        held = {record.key: None for record in changed if isinstance(record, Hold)}
        holds = [(name, base.holds.get(name), fork.cluster.holds.get(name)) for name in held]
        # Holds go first and come back last, as the pass may have moved them to place other work.
        self._steps: deque[Callable[[Draft], Steps[None]]] = deque(
            [
                *(partial(self._lift_hold, name) for name in held),
                self._decide_some,
                *(partial(self._put_hold, *each) for each in holds),
                *(partial(self._record_reason, *each) for each in proposal.reasons.items()),
            ]
        )

    def commit_part(self, draft: Draft) -> Steps[bool]:
        """Says whether that was the last."""
        self._applier.go_on_with(draft)
        while self._steps and len(draft.changes) < _CHANGES_PER_COMMIT:
            yield from self._steps.popleft()(draft)
        return not self._steps

    def _lift_hold(self, name: str, draft: Draft) -> Steps[None]:
        if hold := draft.cluster.holds.get(name):
            draft.remove(hold)
        yield

    def _decide_some(self, draft: Draft) -> Steps[None]:
        run = TaskRun(draft, self._rules)
        while self._decisions and len(draft.changes) < _CHANGES_PER_COMMIT:
            yield from self._decide(self._decisions.popleft(), draft, run)
        run.end()
        if self._decisions:
            self._steps.appendleft(self._decide_some)

    def _decide(self, decision: Decision, draft: Draft, run: TaskRun) -> Steps[None]:
        """Once one is stale, those after it go back too: they could take what it now needs."""
        if self.was_stale:
            self._applier.refuse(decision)
            self._backlog.take_back(decision)
        elif (yield from self._applier.apply_in(run, decision)) is None:
            self._backlog.take_back(decision)
            self.was_stale = decision.workload in draft.cluster.pending_by_workload
        yield

    def _put_hold(
        self, name: str, before: Hold | None, planned: Hold | None, draft: Draft
    ) -> Steps[None]:
        """A workload whose placement was stale keeps the hold that it had."""
        hold = planned if self._applier.asks_the_same(name) else before
        if hold and name in draft.cluster.pending_by_workload:
            draft.put(hold)
        yield

    def _record_reason(self, name: str, failure: Failure, draft: Draft) -> Steps[None]:
        if name in draft.cluster.pending_by_workload:
            if self._applier.asks_the_same(name):
                workload = draft.cluster.workloads[name]
                draft.put(workload, reason=failure.reason, preemption=failure.preemption)
            else:
                self._backlog.reconsider(name)
        yield
