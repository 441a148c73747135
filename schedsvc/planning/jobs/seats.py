"""What a job has under one name: a regular seat, and a canary's."""

from schedsvc.model.allocation import Allocation, State
from schedsvc.model.job import Exit, Release
from schedsvc.model.task import Task, Terms
from schedsvc.model.workload import CANARY_SUFFIX, PendingTask
from schedsvc.planning.jobs.desired import DesiredGroup, version_of
from schedsvc.planning.jobs.verdict import (
    Discard,
    Refit,
    Replace,
    ReplicaStatus,
    Retire,
    Step,
    StepPriority,
)
from schedsvc.state.cluster import Cluster


class Seats:
    """Reads the records of both seats, and gives the steps that either can need."""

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

    def _next_for(self, holder: Allocation, misfit: bool) -> tuple[Step | None, StepPriority]:
        desired, healthy = self._desired, self._is_healthy(holder)
        if move := self._move(holder, desired.release_after(version_of(holder.task))):
            if healthy:
                return move, StepPriority.MOVE
            unproven = holder.state is State.RUNNING and holder.healthy is None
            is_urgent = not unproven or self._is_lost(holder)
            return move, StepPriority.MEND if is_urgent else StepPriority.MOVE_UNPROVEN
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
