"""Judges one name of a group: how its two seats stand, and the next step for each.

This is a pure function of the goal, the name's records and the time. It reads no other replica, so
a change to one replica costs the same in a group of any size.
"""

from msgspec.structs import replace

from schedsvc.model.allocation import Allocation, State
from schedsvc.model.job import Exit, Release, RolloutState
from schedsvc.model.task import Task, Terms
from schedsvc.model.workload import CANARY_SUFFIX, PendingTask
from schedsvc.planning.jobs.desired import DesiredGroup, version_of
from schedsvc.planning.jobs.verdict import (
    NOTHING,
    Discard,
    Launch,
    Promote,
    Refit,
    Replace,
    ReplicaStatus,
    Retire,
    Step,
    StepPriority,
    Verdict,
)
from schedsvc.state.cluster import Cluster

_MISSING = (ReplicaStatus.UNSETTLED, ReplicaStatus.DOWN, ReplicaStatus.IDLE)


class ReplicaSlot:
    """The job's records under one name."""

    def __init__(self, cluster: Cluster, desired: DesiredGroup, index: int, now_ms: int) -> None:
        self._cluster, self._desired, self._index, self._now_ms = cluster, desired, index, now_ms
        self._key = key = desired.name(index).key
        self._allocations = [
            each for each in cluster.names.get(key, ()) if desired.owns(each.task, each.manager)
        ]

    def holders(self, canary: bool) -> list[Allocation]:
        """The one most worth keeping comes first."""
        holders = [
            each
            for each in self._allocations
            if each.state is not State.STOPPING and each.task.canary == canary
        ]
        return sorted(holders, key=self._worth) if len(holders) > 1 else holders

    def _worth(self, allocation: Allocation) -> tuple[object, ...]:
        node = self._cluster.node_records.get(allocation.node)
        return (
            node is None or node.unreachable,
            not self._desired.is_healthy(allocation),
            not self._desired.is_current(allocation.task),
            node is None or node.draining,
            allocation.state is not State.RUNNING,
            allocation.start_ms,
            allocation.id,
        )

    def _waiting(self, canary: bool) -> PendingTask | None:
        pending = self._cluster.pending.get(self._key + CANARY_SUFFIX if canary else self._key)
        if pending is None:
            return None
        manager = self._cluster.workloads[pending.workload].manager
        return pending if self._desired.owns(pending.task, manager) else None

    def _exit(self, canary: bool) -> Exit | None:
        return self._cluster.exits.get(Exit.key_of(self._key, canary))

    def _is_lost(self, allocation: Allocation) -> bool:
        node = self._cluster.node_records.get(allocation.node)
        return node is not None and node.unreachable

    def _is_draining(self, allocation: Allocation) -> bool:
        node = self._cluster.node_records.get(allocation.node)
        return node is not None and node.draining

    def _is_healthy(self, allocation: Allocation) -> bool:
        return self._desired.is_healthy(allocation) and not self._is_lost(allocation)

    def _may_be_serving(self, allocation: Allocation) -> bool:
        runs = allocation.state is State.RUNNING and not self._is_lost(allocation)
        return runs and allocation.healthy is not False

    def surges(self, holder: Allocation) -> bool:
        """Whether it is to run on until its successor is ready."""
        return self._desired.spec.update.max_surge > 0 and self._may_be_serving(holder)

    def _is_winding_down(self, canary: bool) -> bool:
        """Only its exit will tell whether it has finished or failed."""
        return any(
            each.winding_down and each.task.canary == canary and not self._is_lost(each)
            for each in self._allocations
        )

    def _task(self, release: Release, canary: bool = False) -> tuple[Task, Terms]:
        return self._desired.task(self._index, release, canary), release.template.terms

    def clear(self, canary: bool, why: str) -> Step | None:
        """The next step towards an empty seat. That work has finished outlasts scaling."""
        # An eviction can be refused, so an evicted replica is told to stop for good too.
        evicted = [
            each for each in self._allocations if each.evicted and each.task.canary == canary
        ]
        if unwanted := self.holders(canary) or evicted:
            return Retire(unwanted[0], why)
        if pending := self._waiting(canary):
            return Discard(pending)
        last, desired = self._exit(canary), self._desired
        return (
            Discard(last)
            if last and (last.failures or desired.job.stopped or desired.removed)
            else None
        )

    def _surplus(self, holders: list[Allocation], canary: bool) -> Step | None:
        if len(holders) > 1:
            return Retire(holders[-1], f"its name is also held by {holders[0].id}")
        pending = self._waiting(canary)
        return Discard(pending) if pending else None

    def _move(self, holder: Allocation, release: Release) -> Replace | None:
        # Batch work is left to finish on a draining node.
        is_lost = self._is_lost(holder)
        if not is_lost and (not self._is_draining(holder) or self._desired.job.spec.batch):
            return None
        why = f"node {holder.node} is {'unreachable' if is_lost else 'draining'}"
        return Replace(holder, *self._task(release, holder.task.canary), why, drains=not is_lost)

    def _back_off(
        self, last: Exit | None, release: Release
    ) -> tuple[ReplicaStatus | None, int | None]:
        """Whether an empty seat is to stay so, and until when. A new version is tried at once."""
        if last is None or last.version != release.version:
            return None, None
        policy = self._desired.spec.reschedule
        if policy.max_failures is not None and last.failures >= policy.max_failures:
            return ReplicaStatus.FAILED, None
        retry_ms = last.time_ms + policy.delay_after(last.failures)
        return (ReplicaStatus.BACKING_OFF, retry_ms) if self._now_ms < retry_ms else (None, None)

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

    def _next_for(self, holder: Allocation, misfit: bool) -> tuple[Step | None, StepPriority]:
        desired, healthy = self._desired, self._is_healthy(holder)
        if move := self._move(holder, desired.release_after(version_of(holder.task))):
            if healthy:
                return move, StepPriority.MOVE
            unproven = holder.state is State.RUNNING and holder.healthy is None
            return move, StepPriority.MOVE_UNPROVEN if unproven and not self._is_lost(
                holder
            ) else StepPriority.MEND
        if desired.is_current(holder.task) or not desired.rolling:
            return None, StepPriority.MEND
        if not (misfit or desired.needs_restart(holder.task)):
            return Refit(holder, *self._task(desired.release)), StepPriority.MEND
        if desired.rollout.gated:
            return None, StepPriority.MEND
        update = Replace(
            holder, *self._task(desired.release), f"version {desired.release.version} is out"
        )
        if desired.job.spec.batch:
            return update, StepPriority.MEND
        return update, StepPriority.UPDATE if healthy else StepPriority.UPDATE_UNHEALTHY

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
