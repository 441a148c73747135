"""One bounded pass over the lines that are awake. Only this records why a workload waits."""

from collections import Counter
from collections.abc import Callable

from schedsvc.model.base import Steps
from schedsvc.model.rejection import Rejection, Remedy, Summary
from schedsvc.model.workload import Workload
from schedsvc.placement.plugins.holds import HELD, LIMIT_HELD
from schedsvc.placement.quota import BoundKind
from schedsvc.placement.rules import Rules
from schedsvc.placement.traits import Traits
from schedsvc.placement.verify import NAME_TAKEN
from schedsvc.planning.attempt import Attempt
from schedsvc.planning.backlog.equivalence import EquivalenceClass
from schedsvc.planning.backlog.queue_order import QueueOrder
from schedsvc.planning.backlog.scope import scope_of
from schedsvc.planning.backlog.triage import Triage
from schedsvc.planning.backlog.wakeups import Backlog, Recheck
from schedsvc.planning.holds import HoldKeeper, HoldTimes
from schedsvc.planning.likeness import traits_of
from schedsvc.planning.placer import Placer
from schedsvc.planning.preemption.phases import PreemptionOptions
from schedsvc.planning.proposal import Decision, Proposal
from schedsvc.planning.shares import FairShares
from schedsvc.planning.work import Failure, Work, pending_work
from schedsvc.state.draft import Draft

UNITS_PER_PASS = 1000
_REASONS_PER_PASS = 2000
_NEW_HOLDS_TRIED_PER_QUEUE = 16
_LINES_PASSED_OVER_PER_UNIT = 8

BACKING_OFF = Rejection(
    "queue", "backing_off", "backing off after a declined placement", remedy=Remedy.TIME
)
FAULT = Rejection("queue", "internal_error", "the attempt failed: see the server's log")
_LIMIT_CODES = {LIMIT_HELD.code, *(kind.value for kind in BoundKind)}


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
        self._passed_over = 0
        self._under_way: dict[str, tuple[Attempt, int | None]] = {}
        """Workloads that have extras left, which take a turn each."""
        self._holds = HoldKeeper(draft, times, self._is_over_share)
        self._holds_tried: Counter[str] = Counter()

    def run(self) -> Steps[None]:
        draft, backlog = self._draft, self._backlog
        yield from backlog.wake(draft.cluster, draft.now_ms)
        self._triage = Triage(self._rules, backlog.freed, self._shares)
        for awake in backlog.awake:
            awake.take_place(draft.cluster)
        rivals = {line.queue: line.shapes for line in backlog.awake}
        for shapes in dict.fromkeys(rivals.values()) if len(rivals) > 1 else ():
            yield from self._shares.contest_on_all(draft.cluster, shapes)  # The order cannot pause.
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
                line = yield from self._review_hold(line, workload)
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
        draft, wake = self._draft, self._backlog.awake[line]
        if wake is Recheck.FREED_ROOM:
            return self._triage.fits_freed_room(draft.cluster, line)
        if wake is Recheck.FULL or line.failure is None or workload.name in draft.cluster.members:
            return True
        return not (yield from self._triage.is_still_stuck(draft, line, workload))

    def _try(self, line: EquivalenceClass, workload: Workload) -> Steps[bool]:
        """Gives the line's first its turn. Says whether that failed for the whole line."""
        draft, backlog, name = self._draft, self._backlog, workload.name
        in_full, changes = backlog.awake[line] is not Recheck.FREED_ROOM, len(draft.changes)
        self._proposal.budget.spend()
        failure = yield from self._take_turn(line, name, in_full)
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
            cluster, rules = draft.cluster, self._rules
            traits = traits_of(cluster, rules, line.shapes)
            line.fail(failure, traits)
            is_local = line.needed and failure.reason.nodes and name not in cluster.members
            line.scope = (
                scope_of(cluster, rules, line.shapes, workload.terms, traits) if is_local else None
            )
            line.holds_seen = cluster.holds if _names_a_hold(failure.reason) else None
        return True

    def _is_own(self, name: str, failure: Failure) -> bool:
        """Whether the failure says nothing of the others in its line."""
        cluster = self._draft.cluster
        return name in cluster.members or failure.reason.code == NAME_TAKEN.code

    def _take_turn(self, line: EquivalenceClass, name: str, in_full: bool) -> Steps[Failure | None]:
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
            attempt = Attempt(
                draft, self._rules, work, self._proposal.budget_for(max(work.needed, 1))
            )
            if failure := (yield from attempt.place_minimum(self._rights if in_full else None)):
                line.needed = work.needed
                return failure.or_retry_at(ready_ms)
            self._proposal.decisions.append(
                Decision(
                    name, attempt.placed[:], attempt.evicted, work=work, rooms=attempt.rooms[:]
                )
            )
            self._holds.release(name)
        if attempt.extras:
            self._under_way[name] = attempt, ready_ms
            return None
        if attempt.left_over:
            reasons = (reason for _, reason in attempt.left_over)
            return attempt.failure(max(reasons, key=lambda each: each.remedy)).or_retry_at(ready_ms)
        return None if ready_ms is None else Failure(Summary(cause=BACKING_OFF), retry_ms=ready_ms)

    def _review_hold(self, line: EquivalenceClass, workload: Workload) -> Steps[EquivalenceClass]:
        """For a line's first that goes on waiting. Returns its line, which may now be its own."""
        draft, backlog, now_ms = self._draft, self._backlog, self._draft.now_ms
        turn_ms, hold_from_ms = line.first()[1], workload.enqueue_ms + self._holds.times.after_ms
        assert line.failure is not None
        if not (line.needed and _lacks_room(line.failure.reason)):
            self._holds.release(workload.name)
            return line
        if workload.name not in draft.cluster.holds:
            if not self._could_hold(line, workload, turn_ms):
                return line
            if now_ms < hold_from_ms:
                backlog.remind(line, hold_from_ms)
                return line
            self._holds_tried[line.queue] += 1
        work, _ = pending_work(draft.cluster, workload, now_ms)
        placer = Placer(self._rules, work.manager, self._proposal.budget_for(work.needed))
        hold = yield from self._holds.renew(placer, workload, work, turn_ms)
        if hold is not None:
            line = backlog.set_apart(workload)
            times = (hold.start_ms, hold.lapse_ms, hold.suspends_until_ms)
            backlog.remind(line, min(time_ms for time_ms in times if time_ms > now_ms))
        return line

    def _could_hold(self, line: EquivalenceClass, workload: Workload, turn_ms: int) -> bool:
        """Cheap tests. There is no need while nothing has overtaken it, and nothing could."""
        if self._holds_tried[line.queue] >= _NEW_HOLDS_TRIED_PER_QUEUE:
            return False
        if not self._backlog.asleep.is_overtaken(line, workload):
            cause = line.failure and line.failure.reason.cause
            is_at_limit = cause and cause.code in _LIMIT_CODES and cause.available == 0
            if is_at_limit or not self._triage.has_idle_room(self._draft.cluster, line):
                return False
        ahead = self._holds.ahead_of(workload, turn_ms) if line.scope else ()
        return not any(line.scope and line.scope.nodes.intersection(e.nodes) for e in ahead)

    def _is_over_share(self, work: Work) -> Steps[bool]:
        """A queue that has more than its due is not starving."""
        cluster = self._draft.cluster
        if len(cluster.pending_shapes) < 2:
            return False
        shapes = frozenset(member.task.shape for member in work.members)
        contest = yield from self._shares.contest_on_all(cluster, shapes)
        return any(
            division.used(cluster, account) > division.share.get(account, 0)
            for account in self._shares.tree(cluster).path(work.terms.queue)
            for division in contest.divisions
            if division.is_scarce
        )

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


def _names_a_hold(reason: Summary) -> bool:
    rejections = (reason.cause, *(rejection for rejection, _ in reason.counts))
    return any(each and each.plugin == HELD.plugin for each in rejections)


def _lacks_room(reason: Summary) -> bool:
    """Whether exits could let it in: on the nodes, or under a limit."""
    return reason.remedy is not Remedy.NONE and (reason.nodes > 0 or reason.code in _LIMIT_CODES)
