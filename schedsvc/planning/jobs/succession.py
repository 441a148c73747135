"""With `max_surge`, a replica's successor starts in the canary's seat, and then takes its name."""

from msgspec.structs import replace

from schedsvc.model.allocation import Allocation
from schedsvc.model.job import Release, RolloutState
from schedsvc.planning.jobs.desired import version_of
from schedsvc.planning.jobs.seats import Seats
from schedsvc.planning.jobs.verdict import (
    NOTHING,
    Launch,
    Promote,
    Replace,
    ReplicaStatus,
    Retire,
    Step,
    StepPriority,
    Verdict,
)


class Succession(Seats):
    """The seats, while a successor is wanted or under way."""

    def _new_successor(self, misfit: bool) -> Verdict:
        """For an empty canary's seat."""
        holders = self.holders(False) if self._desired.spec.update.max_surge else ()
        if len(holders) == 1 and self._desired.wants(self._index) and self.surges(holders[0]):
            step, _ = self._next_for(holders[0], misfit)
            if isinstance(step, Replace):
                priority = StepPriority.SURGE_MOVE if step.drains else StepPriority.SURGE_UPDATE
                return Verdict((), Launch(replace(step.task, canary=True), step.terms), priority)
        return NOTHING

    def _successor(self) -> Release | None:
        """The release of the successor in the canary's seat, if there is one.

        Nothing marks a successor: it is a canary of the version that the regular seat needs next.
        One that is not placed is of use only while its predecessor serves.
        """
        desired = self._desired
        if not (desired.spec.update.max_surge and desired.wants(self._index)):
            return None
        holders = self.holders(False)
        if placed := self.holders(True):
            version = version_of(placed[0].task)
        elif holders and self.surges(holders[0]):
            version = self._unplaced_canary_version()
        else:
            return None
        release = self._next_release(holders)
        return release if release and release.version == version else None

    def _unplaced_canary_version(self) -> int:
        if pending := self._waiting(True):
            return version_of(pending.task)
        for each in self._allocations:
            if each.task.canary and each.winding_down and not self._is_lost(each):
                return version_of(each.task)
        last = self._exit(True)
        return last.version if last else 0

    def _next_release(self, holders: list[Allocation]) -> Release | None:
        """None if the regular seat needs nothing. An update that has begun outlasts a pause."""
        desired = self._desired
        if not holders:
            pending, last = self._waiting(False), self._exit(False)
            before = version_of(pending.task) if pending else last.version if last else 0
            return desired.release_after(before)
        if len(holders) > 1:
            return None
        release = desired.release_after(version_of(holders[0].task))
        if self._move(holders[0], release):
            return release
        is_held_back = desired.rollout.gated or desired.job.state is RolloutState.FAILED
        return None if is_held_back or desired.is_current(holders[0].task) else desired.release

    def _succession(self, release: Release) -> Verdict:
        """A successor that has failed keeps its seat, so that a bad version goes no further."""
        counted = (ReplicaStatus.SUCCESSOR,)
        if placed := self.holders(True):
            return Verdict(counted, self._surplus(placed, True) or self._handover(placed[0]))
        if self._waiting(True) or self._is_winding_down(True):
            return Verdict(counted)
        last = self._exit(True)
        status, wake_ms = self._back_off(last, release)
        if status:
            return Verdict((*counted, ReplicaStatus.FAILED_SUCCESSOR), wake_ms=wake_ms)
        return Verdict(counted, Launch(*self._task(release, True), last.node if last else ""))

    def _handover(self, successor: Allocation) -> Step | None:
        """It takes the name once it is ready, or once its predecessor no longer serves."""
        if move := self._move(successor, self._desired.release):
            return Retire(successor, move.why)
        holders = self.holders(False)
        if not holders:
            return Promote(successor, None)
        holder, move = holders[0], self._move(holders[0], self._desired.release)
        # Where no health is reported, running is all that a drain can wait for.
        unproven = holder.healthy is None and self._may_be_serving(successor)
        if self._may_be_serving(holder) and not (
            self._is_healthy(successor) or (move and unproven)
        ):
            return None
        why = move.why if move else f"version {self._desired.release.version} is out"
        return Promote(successor, holder, why, drains=move is not None and move.drains)
