"""One bounded pass over the lines that are awake. Only this records why a workload waits."""

from collections import Counter
from collections.abc import Callable

from schedsvc.model.base import Steps
from schedsvc.model.rejection import Rejection, Remedy, Summary
from schedsvc.model.workload import Workload
from schedsvc.placement.rules import Rules
from schedsvc.placement.verify import NAME_TAKEN
from schedsvc.planning import holds
from schedsvc.planning.attempt import Attempt
from schedsvc.planning.backlog.equivalence import EquivalenceClass
from schedsvc.planning.backlog.queue_order import QueueOrder
from schedsvc.planning.backlog.triage import Triage
from schedsvc.planning.backlog.wakeups import Backlog, Recheck
from schedsvc.planning.likeness import traits_of
from schedsvc.planning.preemption.eviction import PreemptionOptions
from schedsvc.planning.proposal import Decision, Proposal
from schedsvc.planning.shares import Shares, fair_shares
from schedsvc.planning.work import Failure, Work, pending_work
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft

UNITS_PER_PASS = 1000
_REASONS_PER_PASS = 2000
_HOLD_CHANCES_PER_QUEUE = 16
_LINES_PASSED_OVER_PER_UNIT = 8

BACKING_OFF = Rejection(
    "queue", "backing_off", "backing off after a declined placement", remedy=Remedy.TIME
)
FAULT = Rejection("queue", "internal_error", "the attempt failed: see the server's log")


class SchedulingPass:
    """Gives turns to lines until its budget is spent, and notes what it decides in a proposal."""

    def __init__(
        self,
        draft: Draft,
        rules: Rules,
        backlog: Backlog,
        times: holds.HoldTimes,
        proposal: Proposal,
        on_fault: Callable[[str, Exception], None],
    ) -> None:
        self._draft, self._rules, self._backlog, self._on_fault = draft, rules, backlog, on_fault
        self._times, self._proposal = times, proposal
        self._rights = PreemptionOptions(self._fair_shares, can_stay_pending=True)
        self._passed_over = 0
        self._shares: Shares | None = None
        self._under_way: dict[str, tuple[Attempt, int | None]] = {}
        """Workloads that have extras left, which take a turn each."""
        self._triage = Triage(backlog.freed, self._fair_shares)
        self._hold_chances: Counter[str] = Counter()

    def run(self) -> Steps[None]:
        draft, backlog = self._draft, self._backlog
        yield from backlog.wake(draft.cluster, draft.now_ms)
        self._triage = Triage(backlog.freed, self._fair_shares)
        if len({line.queue for line in backlog.awake}) > 1:
            yield from self._fair_shares(draft.cluster)
        turns = QueueOrder(draft.cluster, backlog.awake, self._shares)
        budget, learner = self._proposal.budget, self._rules.learner(draft)
        limit = budget.spent + UNITS_PER_PASS + len(backlog.awake) // 4
        while budget.spent < limit and (line := turns.next()):
            yield from self._serve(line)
            if learner.is_due():
                yield from learner.catch_up()
            turns.done(draft.cluster, line if line in backlog.awake else None)
        backlog.charge_review(self._passed_over // _LINES_PASSED_OVER_PER_UNIT, draft.now_ms)
        yield from self._record_reasons()
        backlog.plan_next_pass()

    def _fair_shares(self, cluster: Cluster, _already_counted: object = None) -> Steps[Shares]:
        """Placing work leaves demand as it is, so they hold for the whole pass."""
        if self._shares is None:
            self._shares = yield from fair_shares(cluster)
        return self._shares

    def _serve(self, line: EquivalenceClass) -> Steps[None]:
        draft, backlog, name = self._draft, self._backlog, line.first()[2]
        in_full = backlog.awake[line] is not Recheck.FREED_ROOM
        if name not in draft.cluster.pending_by_workload:
            backlog.leave(name)
            return
        if not (yield from self._is_worth_trying(line, draft.cluster.workloads[name])):
            self._passed_over += 1
            backlog.sleep(line)
            yield
            return
        budget = self._proposal.budget
        spent, changes = budget.spent, len(draft.changes)
        budget.spend()
        try:
            failure = yield from self._take_turn(name, in_full)
        except Exception as error:  # One workload must not hold up the others.
            self._on_fault(f"workload {name}", error)
            self._under_way.pop(name, None)
            failure = Failure(Summary(cause=FAULT))
        if len(draft.changes) > changes:
            self._triage.forget_room()
        if failure is None:
            if name not in self._under_way:
                backlog.leave(name)
        elif line.key != name and self._is_own(name, failure):
            backlog.join(draft.cluster, name, alone=True)
        else:
            backlog.charge_failure(line, budget.spent - spent, draft.now_ms)
            if in_full:
                line.fail(failure, traits_of(draft.cluster, self._rules, line.shapes))
            backlog.sleep(line)

    def _is_worth_trying(self, line: EquivalenceClass, workload: Workload) -> Steps[bool]:
        draft, wake = self._draft, self._backlog.awake[line]
        if wake is Recheck.FREED_ROOM:
            return self._triage.fits_freed_room(draft.cluster, line)
        if wake is Recheck.FULL or line.failure is None or line.key == workload.name:
            return True
        if self._hold_chances[line.queue] < _HOLD_CHANCES_PER_QUEUE and holds.wants_hold(
            draft, workload, line.failure, self._times
        ):
            self._hold_chances[line.queue] += 1
            return True
        return not (yield from self._triage.is_still_stuck(draft.cluster, line, workload.terms))

    def _is_own(self, name: str, failure: Failure) -> bool:
        """Whether the failure says nothing of the others in its line."""
        cluster = self._draft.cluster
        return name in cluster.members or failure.reason.code in (NAME_TAKEN.code, FAULT.code)

    def _take_turn(self, name: str, in_full: bool) -> Steps[Failure | None]:
        """Places a workload's minimum, or one of its extras."""
        draft = self._draft
        if name in self._under_way:
            attempt, ready_ms = self._under_way.pop(name)
            before = len(attempt.placed)
            while attempt.extras and len(attempt.placed) == before:
                yield from attempt.place_extra()
            self._proposal.expect(1)
            self._proposal.decisions.append(Decision(name, attempt.placed[before:]))
        else:
            work, ready_ms = pending_work(
                draft.cluster, draft.cluster.workloads[name], draft.now_ms
            )
            if ready_ms is not None and (work.shortage() or not work.members):
                return Failure(Summary(cause=BACKING_OFF), retry_ms=ready_ms)
            attempt = Attempt(
                draft, self._rules, work, self._proposal.budget_for(max(work.needed, 1))
            )
            if failure := (yield from attempt.place_minimum(self._rights if in_full else None)):
                yield from self._review_hold(work, failure)
                return failure.or_retry_at(ready_ms)
            self._proposal.decisions.append(
                Decision(name, attempt.placed[:], attempt.evicted[:], work=work)
            )
            if hold := draft.cluster.holds.get(name):
                draft.remove(hold)
        if attempt.extras:
            self._under_way[name] = attempt, ready_ms
            return None
        if attempt.left_over:
            reasons = (reason for _, reason in attempt.left_over)
            return Failure(max(reasons, key=lambda reason: reason.remedy), retry_ms=ready_ms)
        return None if ready_ms is None else Failure(Summary(cause=BACKING_OFF), retry_ms=ready_ms)

    def _review_hold(self, work: Work, failure: Failure) -> Steps[None]:
        draft, workload = self._draft, self._draft.cluster.workloads[work.name]
        holds.drop_useless_hold(draft, self._rules, work, failure)
        if not (work.needed and holds.wants_hold(draft, workload, failure, self._times)):
            return
        if draft.cluster.queues:
            shares = yield from self._fair_shares(draft.cluster)
            if not holds.is_within_share(draft.cluster, shares, workload.terms.queue):
                return
        yield from holds.hold_nodes(draft, self._rules, workload, work, self._times)

    def _record_reasons(self) -> Steps[None]:
        draft, uninformed, left = self._draft, self._backlog.uninformed, _REASONS_PER_PASS
        for line in list(uninformed):
            assert line.failure is not None
            reason, preemption = line.failure.reason, line.failure.preemption
            names = [] if line in self._backlog.awake else list(line.uninformed)
            for name in names[:left]:
                del line.uninformed[name]
                workload = draft.cluster.workloads[name]
                if (workload.reason, workload.preemption) != (reason, preemption):
                    draft.put(workload, reason=reason, preemption=preemption)
                    self._proposal.reasons[name] = line.failure
                yield
            if (left := left - len(names)) < 0:
                return
            del uninformed[line]
