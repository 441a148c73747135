"""One pass over a job: the steps that its budgets allow, then its rollout's next state."""

import sys
from collections.abc import Collection

from msgspec.structs import replace

from schedsvc.model.base import Steps
from schedsvc.model.job import Job, Progress, RolloutState
from schedsvc.placement.rules import Rules
from schedsvc.planning.jobs import commands
from schedsvc.planning.jobs.replica_diff import ReplicaSlot
from schedsvc.planning.jobs.replica_index import GroupIndex, ReplicaIndex, ReplicaIndexes, Seat
from schedsvc.planning.jobs.steps import SEARCHING, Preemptor, preempt_later, take
from schedsvc.planning.jobs.verdict import Refit, ReplicaStatus, Retire, Step, StepPriority
from schedsvc.state.draft import Draft

_STEPS_PER_OBSTACLE = 10
"""A step that fails may have searched for victims first."""


class Reconciler:
    """Takes at most so many steps of one job."""

    def __init__(
        self,
        draft: Draft,
        rules: Rules,
        indexes: ReplicaIndexes,
        most_steps: int,
        preemptor: Preemptor,
    ) -> None:
        self._draft, self._rules, self._indexes = draft, rules, indexes
        self._preemptor = preemptor
        self.steps_left = most_steps
        self.awaits_search = False
        """The next step must preempt, and the search for its victims has not ended."""

    @property
    def may_go_on(self) -> bool:
        return self.steps_left > 0 and not self.awaits_search

    def reconcile(self, job: Job, patient: bool = False) -> Steps[ReplicaIndex]:
        """There is more to do if no step is left, or if the job's record has changed.

        A `patient` pass fails no rollout for its deadline.
        """
        replicas = yield from self._indexes.current(self._draft.cluster, job, self._draft.now_ms)
        for name in sorted(replicas.groups):
            group = replicas.groups[name]
            yield from self._take_due_steps(group)
            yield from self._keep_canaries(group)
        if self.may_go_on:
            self._advance(replicas, patient)
        return replicas

    def _take_due_steps(self, group: GroupIndex) -> Steps[None]:
        while self.may_go_on and (seat := _next_seat(group)):
            step = group.verdicts[seat].step
            assert step is not None
            yield from self._take(group, seat, step)

    def _take(self, group: GroupIndex, seat: Seat, step: Step) -> Steps[None]:
        draft, seen = self._draft, len(self._draft.changes)
        self.steps_left -= 1
        obstacle = yield from take(
            draft, self._rules, step, group.desired.job.manager, self._preemptor
        )
        if obstacle is SEARCHING:
            self.awaits_search = True
        elif not obstacle:
            # A step can touch other names too, as when it preempts.
            self._indexes.notice(draft.cluster, draft.changes[seen:])
            yield from self._indexes.current(draft.cluster, group.desired.job, draft.now_ms)
        elif not isinstance(step, Refit):
            group.blocked[seat] = obstacle
            self.steps_left -= _STEPS_PER_OBSTACLE
        elif seat.canary:
            yield from self._take(group, seat, Retire(step.allocation, obstacle))
        else:
            group.misfits.add(seat.number)
            group.survey(draft.cluster, seat.number, draft.now_ms)
        yield

    def _keep_canaries(self, group: GroupIndex) -> Steps[None]:
        draft, desired = self._draft, group.desired
        missing = min(desired.canaries - len(group.canaries), self.steps_left)
        if missing > 0 and not group.lent_all and desired.job.state is RolloutState.RUNNING:
            for index in (yield from group.free_canary_names(draft.cluster, draft.now_ms, missing)):
                launch = ReplicaSlot(draft.cluster, desired, index, draft.now_ms).new_canary()
                yield from self._take(group, Seat(index, True), launch)
            group.lent_all = self.may_go_on
        if missing < 0:
            for index in sorted(group.canaries)[desired.canaries :]:
                while self.may_go_on and (step := self._dismiss_canary(group, index)):
                    yield from self._take(group, Seat(index, True), step)

    def _dismiss_canary(self, group: GroupIndex, index: int) -> Step | None:
        name = ReplicaSlot(self._draft.cluster, group.desired, index, self._draft.now_ms)
        return name.clear(True, "there are canaries enough")

    def _advance(self, replicas: ReplicaIndex, patient: bool) -> None:
        draft, job, groups = self._draft, replicas.job, replicas.declared
        overdue = [group for group in groups if self._track(group)]
        if job.stopped or job.state is not RolloutState.RUNNING:
            return
        if promoted := _promoted_unasked(groups):
            commands.open_gates(draft, job, promoted)
        elif all(group.is_rolled_out for group in groups):
            commands.succeed(draft, job)
        elif overdue and not patient:
            why = f"group {overdue[0].desired.spec.name} made no progress before its deadline"
            commands.fail(draft, job, why)

    def _track(self, group: GroupIndex) -> bool:
        """Keep a group's progress record, and say whether it is past its deadline."""
        draft, desired = self._draft, group.desired
        blank = Progress(desired.job.key, desired.spec.name)
        stored = draft.cluster.progress.get(blank.key)
        old = replace(stored, revision=0) if stored else blank
        new = replace(blank, blocked=next(iter(group.blocked.values()), ""))
        allowed_ms = desired.spec.update.progress_deadline_ms
        if allowed_ms is not None and _is_under_way(group):
            healthy = (
                group.counts[ReplicaStatus.ROLLED_OUT] + group.counts[ReplicaStatus.HEALTHY_CANARY]
            )
            if old.deadline_ms is None or healthy > old.most_healthy:
                new = replace(new, most_healthy=healthy, deadline_ms=draft.now_ms + allowed_ms)
            else:
                new = replace(old, blocked=new.blocked)
        if new != old:
            if new == blank:
                draft.remove(new)
            else:
                draft.put(new)
        return new.deadline_ms is not None and new.deadline_ms <= draft.now_ms


def settle(draft: Draft, rules: Rules, job: Job) -> Steps[Job]:
    """Take every step that a job's budgets allow now, for a caller who waits to see it done.

    It ends at a step that must preempt: that one and the rest are left to the controller.
    """
    yield from Reconciler(draft, rules, ReplicaIndexes(), sys.maxsize, preempt_later).reconcile(
        job, patient=True
    )
    return draft.cluster.jobs[job.key]


def _next_seat(group: GroupIndex) -> Seat | None:
    for priority in StepPriority:
        if (seat := group.first(priority)) and has_budget(group, priority):
            return seat
    return None


def has_budget(group: GroupIndex, priority: StepPriority) -> bool:
    counts, most = group.counts, group.desired.spec.update.max_parallel
    may_surge = counts[ReplicaStatus.SUCCESSOR] < group.desired.spec.update.max_surge
    match priority:
        case StepPriority.CLEAR | StepPriority.MEND:
            return True
        case StepPriority.MOVE_UNPROVEN:
            # Where others are reported healthy this one is not yet; where none is, all are alike.
            return counts[ReplicaStatus.HEALTHY] > 0 or counts[ReplicaStatus.IDLE] < most
        case StepPriority.MOVE:
            return counts[ReplicaStatus.DOWN] < most
        case StepPriority.UPDATE_UNHEALTHY | StepPriority.UPDATE:
            return counts[ReplicaStatus.UNSETTLED] < most
        case StepPriority.SURGE_MOVE:
            return may_surge
        case StepPriority.SURGE_UPDATE:
            return may_surge and counts[ReplicaStatus.UNSETTLED] < most


def _is_under_way(group: GroupIndex) -> bool:
    """A deadline does not run while it is a person's turn."""
    desired = group.desired
    if desired.job.stopped or desired.job.state is not RolloutState.RUNNING:
        return False
    return not (group.canaries_are_healthy if desired.rollout.gated else group.is_rolled_out)


def _promoted_unasked(groups: list[GroupIndex]) -> Collection[str]:
    gated = [group for group in groups if group.desired.rollout.gated]
    all_healthy = all(group.canaries_are_healthy for group in gated)
    return [
        group.desired.spec.name
        for group in gated
        if not group.desired.canaries or (all_healthy and group.desired.spec.update.auto_promote)
    ]
