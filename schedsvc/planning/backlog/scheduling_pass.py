"""One bounded pass over the lines that are awake. Only this records why a workload waits."""

from collections.abc import Callable

from msgspec.structs import replace

from schedsvc.model.base import Steps
from schedsvc.model.rejection import Rejection, Remedy, Summary
from schedsvc.model.workload import Workload
from schedsvc.placement.rules import Rules
from schedsvc.placement.traits import Traits
from schedsvc.placement.verify import NAME_TAKEN
from schedsvc.planning.attempt import Attempt
from schedsvc.planning.backlog.equivalence import EquivalenceClass
from schedsvc.planning.backlog.hold_review import HoldReview, names_a_hold
from schedsvc.planning.backlog.newcomers import place_all_or_none
from schedsvc.planning.backlog.queue_order import LINES_PER_STEP, QueueOrder
from schedsvc.planning.backlog.scope import scope_of
from schedsvc.planning.backlog.triage import Triage
from schedsvc.planning.backlog.wakeups import Backlog, Recheck
from schedsvc.planning.holds import HoldKeeper, HoldTimes
from schedsvc.planning.likeness import traits_of
from schedsvc.planning.preemption.phases import PreemptionOptions
from schedsvc.planning.proposal import Decision, Proposal
from schedsvc.planning.shares import FairShares
from schedsvc.planning.suspension import LONG_SERVED_MS, Suspendable, Suspensions, least_run_ms
from schedsvc.planning.work import Failure, Work, pending_work
from schedsvc.state.draft import Draft

UNITS_PER_PASS = 1000
_UNITS_PER_PREEMPTION = 40
"""Its trials are a small part of its cost."""
_MAX_SHAPES_ASKED = 64
_REASONS_PER_PASS = 2000
_LINES_PASSED_OVER_PER_UNIT = 8
_UNITS_PER_QUEUE = 2
"""For its share and its place in the order."""
_FREE_QUEUES = 32

BACKING_OFF = Rejection(
    "queue", "backing_off", "backing off after a declined placement", remedy=Remedy.TIME
)
FAULT = Rejection("queue", "internal_error", "the attempt failed: see the server's log")
_NOBODY = Suspendable()


class SchedulingPass:
    """Gives turns to lines until its budget is spent, and notes what it decides in a proposal."""

    def __init__(
        self,
        draft: Draft,
        rules: Rules,
        backlog: Backlog,
        times: HoldTimes,
        proposal: Proposal,
        on_fault: Callable[[str, Exception], None],
    ) -> None:
        self._draft, self._rules, self._backlog, self._on_fault = draft, rules, backlog, on_fault
        self._proposal, self._shares = proposal, FairShares(rules)
        self._rights = PreemptionOptions(self._shares, can_stay_pending=True)
        self._passed_over = self._preemptions = 0
        self._under_way: dict[str, tuple[Attempt, int | None]] = {}
        """Workloads that have extras left, which take a turn each."""
        self._holds = HoldKeeper(draft, self._shares, times)
        self._suspensions = Suspensions(draft, rules, proposal.budget)
        self._offer = _NOBODY
        """Whom the line that has its turn may suspend."""
        self.places_newcomers = False

    def run(self) -> Steps[None]:
        draft, backlog = self._draft, self._backlog
        yield from backlog.wake(draft.cluster, draft.now_ms)
        if newcomers := backlog.newcomers(draft.cluster):
            yield from self._place_newcomers(newcomers)
        yield from backlog.line_up_changed(draft.cluster, draft.now_ms)
        if backlog.awake:
            yield from self._give_turns()
        yield from self._record_reasons()
        backlog.plan_next_pass()

    def _place_newcomers(self, names: list[str]) -> Steps[None]:
        self.places_newcomers = True
        try:
            if (yield from place_all_or_none(self._draft, self._rules, names, self._proposal)):
                self._backlog.forget(names)
        except Exception as error:  # Nothing was placed, so they get their turns as others do.
            self._on_fault("new workloads", error)
        self.places_newcomers = False

    def _give_turns(self) -> Steps[None]:
        draft, backlog = self._draft, self._backlog
        self._triage = Triage(self._rules, backlog.freed, self._shares)
        self._hold_review = HoldReview(
            draft, self._holds, self._triage, backlog.asleep, self._proposal
        )
        for count, awake in enumerate(backlog.awake):
            awake.take_place(draft.cluster)
            if not count % LINES_PER_STEP:
                yield
        for suspended in [each for each in backlog.awake if each.served_ms and not each.failure]:
            yield from self._hold_review.hold_before_other_users(suspended)
        rivals = {line.queue: line.shapes for line in backlog.awake}
        for shapes in dict.fromkeys(rivals.values()) if len(rivals) > 1 else ():
            yield from self._shares.contest_on_all(draft.cluster, shapes)  # The order cannot pause.
        turns = QueueOrder(self._shares)
        yield from turns.line_up(draft.cluster, backlog.awake)
        budget, learner = self._proposal.budget, self._rules.learner(draft)
        limit = budget.spent + UNITS_PER_PASS + len(backlog.awake) // 4
        while budget.spent + self._other_units < limit and (line := turns.next()):
            name = line.first()[-1]
            yield from self._serve(line)
            if learner.is_due():
                yield from learner.catch_up()
            again = [line]
            if name in self._under_way and line.key != name:  # Its extras go after the line's rest.
                again.append(backlog.set_apart(draft.cluster.workloads[name]))
            turns.done(draft.cluster, [each for each in again if each in backlog.awake])
        in_vain = self._passed_over // _LINES_PASSED_OVER_PER_UNIT
        backlog.charge_review(
            in_vain + _UNITS_PER_QUEUE * max(len(rivals) - _FREE_QUEUES, 0), draft.now_ms
        )

    @property
    def _other_units(self) -> int:
        """What counts towards the end of a pass beside its budget. New work waits for that end."""
        return _UNITS_PER_PREEMPTION * self._preemptions + self._passed_over

    def _serve(self, line: EquivalenceClass) -> Steps[None]:
        draft, backlog, name = self._draft, self._backlog, line.first()[-1]
        if name not in draft.cluster.pending_by_workload:
            backlog.leave(name)
            return
        budget, workload = self._proposal.budget, draft.cluster.workloads[name]
        spent, is_repeat = budget.spent, line.failure is not None
        try:
            if (yield from self._is_worth_trying(line, workload)):
                if not (yield from self._try(line, workload)):
                    return
            else:
                self._passed_over += 1
                yield
            if backlog.awake[line] is not Recheck.FREED_ROOM:
                line = yield from self._look_ahead(line, workload)
        except Exception as error:  # One workload must not hold up the others.
            self._on_fault(f"workload {name}", error)
            self._under_way.pop(name, None)
            self._holds.release(name)
            line = backlog.set_apart(workload)
            line.fail(Failure(Summary(cause=FAULT)), Traits())
            line.scope = None
        if line.holds_seen is not None:
            line.holds_seen = draft.cluster.holds
        backlog.charge_failure(line, budget.spent - spent, is_repeat, draft.now_ms)
        backlog.sleep(line)

    def _is_worth_trying(self, line: EquivalenceClass, workload: Workload) -> Steps[bool]:
        draft, wake, self._offer = self._draft, self._backlog.awake[line], _NOBODY
        if wake is Recheck.FREED_ROOM:
            return self._triage.fits_freed_room(draft.cluster, line)
        if wake is Recheck.FULL or line.failure is None or workload.name in draft.cluster.members:
            return True
        if not (yield from self._triage.is_still_stuck(draft, line, workload)):
            return True
        yield from self._find_suspendable(line, workload)
        return bool(self._offer.everyone)

    def _find_suspendable(self, line: EquivalenceClass, workload: Workload) -> Steps[None]:
        terms, needed = workload.terms, line.needed
        if needed and least_run_ms(self._draft.cluster, terms) and line.served_ms < LONG_SERVED_MS:
            member = line.member_of(workload)
            self._offer = yield from self._suspensions.offer(member, line.turn, line.shapes, needed)

    def _place_minimum(
        self, line: EquivalenceClass, work: Work, may_evict: bool
    ) -> Steps[tuple[Attempt, Failure | None]]:
        """As it is, or else by suspending the last in turn, or else any that may be suspended."""
        draft, budget = self._draft, self._proposal.budget_for(max(work.needed, 1))
        line.needed = work.needed
        if may_evict and self._offer is _NOBODY:
            yield from self._find_suspendable(line, draft.cluster.workloads[work.name])
        for offered in dict.fromkeys((self._offer.fewest, self._offer.everyone)):
            work.suspendable = offered
            attempt = Attempt(draft, self._rules, work, budget)
            if not (
                failure := (yield from attempt.place_minimum(self._rights if may_evict else None))
            ):
                line.needed = 0
                break
        return attempt, failure

    def _try(self, line: EquivalenceClass, workload: Workload) -> Steps[bool]:
        """Gives the line's first its turn. Says whether that failed for the whole line."""
        draft, backlog, name = self._draft, self._backlog, workload.name
        in_full, changes = backlog.awake[line] is not Recheck.FREED_ROOM, len(draft.changes)
        self._proposal.budget.spend()
        may_evict = in_full and draft.now_ms >= line.seeks_victims_from_ms
        failure = yield from self._take_turn(line, name, may_evict)
        if len(draft.changes) > changes:
            self._triage.forget_room()
        if failure is None:
            if name not in self._under_way:
                backlog.leave(name)
            return False
        if line.key != name and self._is_own(name, failure):
            backlog.join(draft.cluster, name, alone=True)
            return False
        if in_full:
            if not may_evict and line.failure:
                failure = replace(failure, preemption=line.failure.preemption)
                failure = failure.or_retry_at(line.seeks_victims_from_ms)
            cluster, rules = draft.cluster, self._rules
            # A turn for extras has not read all their shapes, and assumes nothing of so many.
            are_known = line.needed or len(line.shapes) <= _MAX_SHAPES_ASKED
            traits = traits_of(cluster, rules, line.shapes) if are_known else Traits()
            line.fail(failure, traits)
            is_local = line.needed and failure.reason.nodes and name not in cluster.members
            line.scope = (
                scope_of(cluster, self._shares, line.shapes, workload.terms, traits)
                if is_local
                else None
            )
            line.holds_seen = cluster.holds if names_a_hold(failure.reason) else None
        return True

    def _is_own(self, name: str, failure: Failure) -> bool:
        """Whether the failure says nothing of the others in its line."""
        cluster = self._draft.cluster
        return name in cluster.members or failure.reason.code == NAME_TAKEN.code

    def _take_turn(
        self, line: EquivalenceClass, name: str, may_evict: bool
    ) -> Steps[Failure | None]:
        """Places a workload's minimum, or one of its extras."""
        draft, line.needed = self._draft, 0
        if name in self._under_way:
            attempt, ready_ms = self._under_way.pop(name)
            before, rooms_before = len(attempt.placed), len(attempt.rooms)
            while attempt.extras and len(attempt.placed) == before:
                yield from attempt.place_extra()
            self._proposal.expect(1)
            rooms = attempt.rooms[rooms_before:]
            evicted = [victim for room in rooms for victim in room.evicted]
            decision = Decision(name, attempt.placed[before:], evicted, rooms=rooms)
            self._proposal.decisions.append(decision)
        else:
            work, ready_ms = pending_work(
                draft.cluster, draft.cluster.workloads[name], draft.now_ms
            )
            if ready_ms is not None and (work.shortage() or not work.members):
                return Failure(Summary(cause=BACKING_OFF), retry_ms=ready_ms)
            attempt, failure = yield from self._place_minimum(line, work, may_evict)
            if failure:
                return failure.or_retry_at(ready_ms)
            self._proposal.decisions.append(
                Decision(
                    name, attempt.placed[:], attempt.evicted, work=work, rooms=attempt.rooms[:]
                )
            )
            self._holds.release(name)
        self._preemptions += len(self._proposal.decisions[-1].rooms)
        if attempt.extras:
            self._under_way[name] = attempt, ready_ms
            return None
        if attempt.left_over:
            reasons = (reason for _, reason in attempt.left_over)
            return attempt.failure(max(reasons, key=lambda each: each.remedy)).or_retry_at(ready_ms)
        return None if ready_ms is None else Failure(Summary(cause=BACKING_OFF), retry_ms=ready_ms)

    def _look_ahead(self, line: EquivalenceClass, workload: Workload) -> Steps[EquivalenceClass]:
        """For a line's first that goes on waiting. Returns its line: a holder has its own."""
        draft, times = self._draft, [(yield from self._hold_review.review(line, workload))]
        if least_ms := line.needed and least_run_ms(draft.cluster, workload.terms):
            # Running work falls behind as it runs, and no event tells of that.
            waited_ms = draft.now_ms - workload.enqueue_ms
            times += [self._offer.retry_ms, draft.now_ms + max(least_ms, waited_ms // 2)]
        if workload.name in draft.cluster.holds:
            line = self._backlog.set_apart(workload)
        self._backlog.remind(line, min(filter(None, times), default=None))
        return line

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
