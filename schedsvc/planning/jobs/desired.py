"""What one group of a job should look like."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import chain

import msgspec

from schedsvc.model.allocation import Allocation, State
from schedsvc.model.job import (
    GroupRollout,
    GroupSpec,
    Job,
    Release,
    ReplicaName,
    RolloutState,
    Template,
)
from schedsvc.model.task import HELD_FIELDS, Replica, Shape, Task


class DesiredGroup(msgspec.Struct, frozen=True):
    """One group, with what its job's state makes of it."""

    job: Job
    spec: GroupSpec
    rollout: GroupRollout
    release: Release
    count: int
    removed: bool = False
    """The job has no such group, or no longer."""

    @staticmethod
    def of(job: Job, group: str) -> "DesiredGroup":
        for spec, rollout in zip(job.spec.groups, job.rollouts, strict=True):
            if spec.name == group:
                release = Release(rollout.version, spec.template)
                return DesiredGroup(job, spec, rollout, release, 0 if job.stopped else spec.count)
        nothing = GroupSpec(group, 0, Template(Shape()))
        return DesiredGroup(
            job, nothing, GroupRollout(0), Release(0, nothing.template), 0, removed=True
        )

    @property
    def rolling(self) -> bool:
        return self.job.state in (RolloutState.RUNNING, RolloutState.SUCCEEDED)

    @property
    def canaries(self) -> int:
        """How many there should be now."""
        if not self.rollout.gated or self.job.state is RolloutState.FAILED:
            return 0
        return min(self.spec.update.canaries, self.count)

    def wants(self, index: int) -> bool:
        """Whether a replica should have this index."""
        if index < self.count:
            return not _has(self.rollout.gaps, index)
        return self.count > 0 and _has(self.rollout.extras, index)

    def indexes(self) -> Iterator[int]:
        """The `count` indexes that are wanted, lowest first."""
        return filter(self.wants, chain(range(self.count), self.rollout.extras))

    def name(self, index: int) -> ReplicaName:
        return ReplicaName(self.job.key, self.spec.name, index)

    def task(self, index: int, release: Release, canary: bool = False) -> Task:
        job, group, template = self.job.spec.name, self.spec.name, release.template
        replica = Replica(job, group, index, release.version, template.payload)
        return Task(f"{job}.{group}[{index}]", template.shape, canary, replica=replica)

    def release_after(self, version: int) -> Release:
        """What replaces a replica of this version. While the rollout is held back, a replacement
        does not advance it."""
        fallback = self.rollout.fallback
        if fallback is None or (self.rolling and not self.rollout.gated):
            return self.release
        keeps_it = version == self.release.version and self.job.state is not RolloutState.FAILED
        return self.release if keeps_it else fallback

    def is_current(self, task: Task) -> bool:
        return version_of(task) == self.release.version

    def needs_restart(self, task: Task) -> bool:
        if self.is_current(task):
            return False
        payload = task.replica.payload if task.replica else ()
        return not launch_alike(Template(task.shape, payload=payload), self.release.template)

    def is_healthy(self, allocation: Allocation) -> bool:
        if allocation.state is not State.RUNNING:
            return False
        if allocation.healthy is None:
            return self.spec.update.healthy_when_running or self.job.spec.batch
        return allocation.healthy

    def owns(self, task: Task, manager: str) -> bool:
        """Whether a task that bears one of the group's names is the job's to keep or stop."""
        return manager == self.job.manager and not (self.removed and task.replica is None)


def _has(ascending: Sequence[int], index: int) -> bool:
    position = bisect_left(ascending, index)
    return position < len(ascending) and ascending[position] == index


def desired_groups(job: Job) -> Iterator[DesiredGroup]:
    return (DesiredGroup.of(job, group.name) for group in job.spec.groups)


def version_of(task: Task) -> int:
    return task.replica.version if task.replica else 0


def launch_alike(one: Template, other: Template) -> bool:
    """Whether a running replica of one can become a replica of the other."""
    return one.payload == other.payload and all(
        getattr(one.shape, name) == getattr(other.shape, name) for name in HELD_FIELDS
    )
