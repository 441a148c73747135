"""Judges one name of a group: how its two seats stand, and the next step for each.

This is a pure function of the goal, the name's records and the time. It reads no other replica, so
a change to one replica costs the same in a group of any size.
"""

from schedsvc.model.allocation import Allocation, State
from schedsvc.model.job import Exit
from schedsvc.model.workload import CANARY_SUFFIX
from schedsvc.planning.jobs.desired import version_of
from schedsvc.planning.jobs.succession import Succession
from schedsvc.planning.jobs.verdict import (
    NOTHING,
    Discard,
    Launch,
    Promote,
    Refit,
    Replace,
    ReplicaStatus,
    Retire,
    Verdict,
)

_MISSING = (ReplicaStatus.UNSETTLED, ReplicaStatus.DOWN, ReplicaStatus.IDLE)


class ReplicaSlot(Succession):
    """The verdict on each of a name's seats."""

    def regular(self, misfit: bool = False) -> Verdict:
        """`misfit` says that an update in place was tried, and is not possible."""
        desired = self._desired
        if not desired.wants(self._index):
            why = "its job was stopped" if desired.job.stopped else "its group was scaled down"
            return Verdict(step=self.clear(False, why))
        last = self._exit(False)
        if last and not last.failures:
            return Verdict((ReplicaStatus.FINISHED,), self.clear(False, "its work has finished"))
        if holders := self.holders(False):
            statuses = self._statuses(holders[0])
            if surplus := self._surplus(holders, False):
                return Verdict(statuses, surplus)
            if self._successor():
                return Verdict(statuses)
            step, priority = self._next_for(holders[0], misfit)
            if not (isinstance(step, Replace) and self.surges(holders[0])):
                return Verdict(statuses, step, priority)
            is_held_up = step.drains and ReplicaStatus.CANARY in self.canary().statuses
            return Verdict((*statuses, ReplicaStatus.BEHIND_CANARY) if is_held_up else statuses)
        return Verdict(_MISSING) if self._successor() else self._vacancy(last)

    def scaling_rank(self) -> int:
        """Scaling down keeps the names that rank lowest."""
        holders = self.holders(False)
        if not holders:
            return 4
        if self._is_healthy(holders[0]):
            return int(self._is_draining(holders[0]))
        return 2 if self._may_be_serving(holders[0]) else 3

    def _statuses(self, holder: Allocation) -> tuple[ReplicaStatus, ...]:
        current = self._desired.is_current(holder.task)
        statuses = (
            [ReplicaStatus.PLACED, ReplicaStatus.CURRENT] if current else [ReplicaStatus.PLACED]
        )
        if self._is_healthy(holder):
            statuses += (
                (ReplicaStatus.HEALTHY, ReplicaStatus.ROLLED_OUT)
                if current
                else (ReplicaStatus.HEALTHY,)
            )
        else:
            statuses += (
                (ReplicaStatus.DOWN, ReplicaStatus.UNSETTLED) if current else (ReplicaStatus.DOWN,)
            )
            if holder.state is not State.RUNNING or self._is_lost(holder):
                statuses.append(ReplicaStatus.IDLE)
        return tuple(statuses)

    def _vacancy(self, last: Exit | None) -> Verdict:
        pending = self._waiting(False)
        before = version_of(pending.task) if pending else last.version if last else 0
        release = self._desired.release_after(before)
        if pending and before == release.version:
            # One that merely finds no room must not hold up a rollout, which may make that room.
            tried = self._cluster.workloads[pending.workload].reason is not None
            excused = tried and not pending.declined_on
            return Verdict(
                (ReplicaStatus.PENDING,) if excused else (ReplicaStatus.PENDING, *_MISSING)
            )
        if pending:
            return Verdict(_MISSING, Discard(pending))
        if self._is_winding_down(False):
            return Verdict(_MISSING)
        status, wake_ms = self._back_off(last, release)
        if status:
            return Verdict((status, *_MISSING), wake_ms=wake_ms)
        return Verdict(_MISSING, Launch(*self._task(release), last.node if last else ""))

    def canary(self, misfit: bool = False) -> Verdict:
        desired, holders = self._desired, self.holders(True)
        if release := self._successor():
            return self._succession(release)
        if not (holders or self._waiting(True) or self._exit(True)):
            if self._canary_is_leaving():
                return Verdict((ReplicaStatus.CANARY,))
            return self._new_successor(misfit)
        if not (desired.wants(self._index) and desired.canaries):
            step = self._promotion(holders) or self.clear(True, "no canary is wanted")
            return Verdict(step=step)
        if not holders:
            return self._canary_vacancy()
        canary = holders[0]
        if desired.needs_restart(canary.task):
            return Verdict(step=Retire(canary, f"version {desired.release.version} is out"))
        step = self._surplus(holders, True) or self._move(canary, desired.release)
        if step is None and not desired.is_current(canary.task):
            step = Refit(canary, *self._task(desired.release, True))
        healthy = self._is_healthy(canary) and desired.is_current(canary.task)
        return Verdict(
            (ReplicaStatus.CANARY, ReplicaStatus.HEALTHY_CANARY)
            if healthy
            else (ReplicaStatus.CANARY,),
            step,
        )

    def _canary_is_leaving(self) -> bool:
        desired = self._desired
        return bool(desired.canaries) and desired.wants(self._index) and self._is_winding_down(True)

    def _promotion(self, canaries: list[Allocation]) -> Promote | None:
        desired = self._desired
        if desired.rollout.gated or not desired.wants(self._index) or not canaries:
            return None
        canary, regulars = canaries[0], self.holders(False)
        if len(regulars) > 1 or not (desired.is_current(canary.task) and self._is_healthy(canary)):
            return None
        return Promote(canary, regulars[0] if regulars else None)

    def _canary_vacancy(self) -> Verdict:
        """A canary that has failed keeps its seat, and comes back as a canary."""
        desired, pending, last = self._desired, self._waiting(True), self._exit(True)
        if pending:
            current = desired.is_current(pending.task)
            return Verdict((ReplicaStatus.CANARY,)) if current else Verdict(step=Discard(pending))
        if self._canary_is_leaving():
            return Verdict((ReplicaStatus.CANARY,))
        if last is None:
            return NOTHING
        if last.version != desired.release.version:
            return Verdict(step=Discard(last))
        status, wake_ms = self._back_off(last, desired.release)
        if status:
            return Verdict((ReplicaStatus.CANARY,), wake_ms=wake_ms)
        return Verdict(
            (ReplicaStatus.CANARY,), Launch(*self._task(desired.release, True), last.node)
        )

    def new_canary(self) -> Launch:
        return Launch(*self._task(self._desired.release, True))

    def canary_rank(self) -> int | None:
        """None if the name cannot be lent to a canary now. Those of the replicas that a canary
        would replace rank first, at 0."""
        if self._key + CANARY_SUFFIX in self._cluster.pending or self._cluster.holders(
            self._key, True
        ):
            return None
        if self._successor() or self._new_successor(misfit=False).step:
            return None
        regulars = self.holders(False)
        return 0 if regulars and self._desired.needs_restart(regulars[0].task) else 1
