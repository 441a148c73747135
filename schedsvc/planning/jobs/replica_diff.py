"""Judges one name of a group: how its two seats stand, and the next step for each.

This is a pure function of the goal, the name's records and the time. It reads no other replica, so
a change to one replica costs the same in a group of any size.
"""

import enum
from typing import TypeAlias

from schedsvc.model.allocation import Allocation, State
from schedsvc.model.base import Value
from schedsvc.model.job import Exit, Release
from schedsvc.model.task import Task, Terms
from schedsvc.model.workload import CANARY_SUFFIX, PendingTask
from schedsvc.planning.jobs.desired import DesiredGroup, version_of
from schedsvc.state.cluster import Cluster


class Launch(Value, frozen=True):
    task: Task
    terms: Terms
    avoid: str = ""
    """The node on which it last failed."""


class Retire(Value, frozen=True):
    allocation: Allocation
    why: str


class Discard(Value, frozen=True):
    record: PendingTask | Exit


class Replace(Value, frozen=True):
    """Stops an allocation and places its successor, both or neither."""

    allocation: Allocation
    task: Task
    terms: Terms
    why: str


class Refit(Value, frozen=True):
    """Changes an allocation as it runs."""

    allocation: Allocation
    task: Task
    terms: Terms


class Promote(Value, frozen=True):
    canary: Allocation
    namesake: Allocation | None


Step: TypeAlias = Launch | Retire | Discard | Replace | Refit | Promote


class StepPriority(enum.IntEnum):
    """Where a step waits for its turn. The lines are served in this order."""

    MEND = 0
    """It takes no working replica away, or one that is not wanted, so it needs no budget."""
    MOVE_UNPROVEN = 1
    """Off a draining node: a replica that runs, and of whose health nothing was reported."""
    MOVE = 2
    UPDATE_UNHEALTHY = 3
    UPDATE = 4


class ReplicaStatus(enum.IntEnum):
    """What is counted of seats."""

    PLACED = enum.auto()
    CURRENT = enum.auto()
    HEALTHY = enum.auto()
    ROLLED_OUT = enum.auto()
    PENDING = enum.auto()
    BACKING_OFF = enum.auto()
    FAILED = enum.auto()
    FINISHED = enum.auto()
    UNSETTLED = enum.auto()
    """New, or about to be, and not yet healthy: it takes up the budget of updates."""
    DOWN = enum.auto()
    """Not healthy, whatever its version: it takes up the budget of drains."""
    IDLE = enum.auto()
    """Not running: it takes up the budget of drains if no health is reported."""
    CANARY = enum.auto()
    HEALTHY_CANARY = enum.auto()


_MISSING = (ReplicaStatus.UNSETTLED, ReplicaStatus.DOWN, ReplicaStatus.IDLE)


class Verdict(Value, frozen=True):
    statuses: tuple[ReplicaStatus, ...] = ()
    step: Step | None = None
    priority: StepPriority = StepPriority.MEND
    wake_ms: int | None = None
    """When the verdict changes, even if nothing else does."""


NOTHING = Verdict()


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
        if self._is_lost(holder):
            why = f"node {holder.node} is unreachable"
        elif self._is_draining(holder) and not self._desired.job.spec.batch:
            why = f"node {holder.node} is draining"
        else:
            return None
        return Replace(holder, *self._task(release, holder.task.canary), why)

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
        if self._index >= desired.count:
            why = "its job was stopped" if desired.job.stopped else "its group was scaled down"
            return Verdict(step=self.clear(False, why))
        last = self._exit(False)
        if last and not last.failures:
            return Verdict((ReplicaStatus.FINISHED,), self.clear(False, "its work has finished"))
        if holders := self.holders(False):
            statuses = self._statuses(holders[0])
            if surplus := self._surplus(holders, False):
                return Verdict(statuses, surplus)
            return Verdict(statuses, *self._next_for(holders[0], misfit))
        return self._vacancy(last)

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

    def canary(self) -> Verdict:
        desired, holders = self._desired, self.holders(True)
        if not (holders or self._waiting(True) or self._exit(True)):
            return Verdict((ReplicaStatus.CANARY,)) if self._canary_is_leaving() else NOTHING
        if self._index >= desired.count or not desired.canaries:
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
        return (
            bool(desired.canaries) and self._index < desired.count and self._is_winding_down(True)
        )

    def _promotion(self, canaries: list[Allocation]) -> Promote | None:
        desired = self._desired
        if desired.rollout.gated or self._index >= desired.count or not canaries:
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
        regulars = self.holders(False)
        return 0 if regulars and self._desired.needs_restart(regulars[0].task) else 1
