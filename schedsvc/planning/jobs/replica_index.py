"""The name index of a job: the verdict on each seat, counted, and in line for its turn.

It is a cache. It can be built from the cluster alone, and is then kept up to date one name at
a time.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from schedsvc.model.allocation import Allocation
from schedsvc.model.base import Record, Steps
from schedsvc.model.change import Change
from schedsvc.model.job import Exit, Job, ReplicaName
from schedsvc.model.node import Node
from schedsvc.model.workload import PendingTask, Workload
from schedsvc.planning.jobs.desired import DesiredGroup, desired_groups
from schedsvc.planning.jobs.replica_diff import ReplicaSlot
from schedsvc.planning.jobs.verdict import NOTHING, ReplicaStatus, StepPriority, Verdict
from schedsvc.state.cluster import Cluster
from schedsvc.state.maps import EMPTY


class Seat(NamedTuple):
    """One of the two places under a replica's name."""

    number: int
    """The replica's index."""
    canary: bool


class GroupIndex:
    """The verdicts on one group's seats."""

    def __init__(self, desired: DesiredGroup) -> None:
        self.desired = desired
        self.verdicts: dict[Seat, Verdict] = {}
        self.counts: Counter[ReplicaStatus] = Counter()
        self.canaries: set[int] = set()
        self.blocked: dict[Seat, str] = {}
        """Seats whose step could not be taken, and why. They are out of line until `unblock`."""
        self.misfits: set[int] = set()
        """Replicas that cannot be updated in place."""
        self.lent_all = False
        """No name was free for a canary, and none has changed since."""
        self._steps_due: dict[StepPriority, list[tuple[bool, int, Seat]]] = {
            priority: [] for priority in StepPriority
        }
        self._listed: set[tuple[StepPriority, Seat]] = set()
        self._alarms: list[tuple[int, int]] = []

    def survey(self, cluster: Cluster, index: int, now_ms: int) -> None:
        name = ReplicaSlot(cluster, self.desired, index, now_ms)
        self._record(Seat(index, False), name.regular(index in self.misfits))
        canary = name.canary(index in self.misfits)
        self._record(Seat(index, True), canary)
        (self.canaries.add if ReplicaStatus.CANARY in canary.statuses else self.canaries.discard)(
            index
        )
        self.lent_all = False

    def _record(self, seat: Seat, verdict: Verdict) -> None:
        old = self.verdicts.get(seat, NOTHING)
        if verdict == old:
            return
        for status in old.statuses:
            self.counts[status] -= 1
        for status in verdict.statuses:
            self.counts[status] += 1
        if verdict == NOTHING:
            del self.verdicts[seat]
        else:
            self.verdicts[seat] = verdict
        if verdict.wake_ms is not None and verdict.wake_ms != old.wake_ms:
            heapq.heappush(self._alarms, (verdict.wake_ms, seat.number))
        self.blocked.pop(seat, None)
        self._list(seat, verdict)

    def _list(self, seat: Seat, verdict: Verdict) -> None:
        """What is not wanted goes first, from the highest index; the rest from the lowest."""
        if verdict.step and (verdict.served_at, seat) not in self._listed:
            self._listed.add((verdict.served_at, seat))
            wanted = self.desired.wants(seat.number)
            order = seat.number if wanted else -seat.number
            heapq.heappush(self._steps_due[verdict.served_at], (wanted, order, seat))

    def first(self, priority: StepPriority) -> Seat | None:
        waiting = self._steps_due[priority]
        while waiting:
            seat = waiting[0][2]
            verdict = self.verdicts.get(seat, NOTHING)
            if verdict.step and verdict.served_at is priority and seat not in self.blocked:
                return seat
            heapq.heappop(waiting)
            self._listed.remove((priority, seat))
        return None

    def unblock(self) -> None:
        blocked, self.blocked, self.lent_all = self.blocked, {}, False
        for seat in blocked:
            self._list(seat, self.verdicts.get(seat, NOTHING))

    @property
    def wake_ms(self) -> int | None:
        return self._alarms[0][0] if self._alarms else None

    def woken(self, now_ms: int) -> Iterator[int]:
        while self._alarms and self._alarms[0][0] <= now_ms:
            yield heapq.heappop(self._alarms)[1]

    def free_canary_names(self, cluster: Cluster, now_ms: int, most: int) -> Steps[list[int]]:
        """The lowest indexes that no canary holds, first those of replicas to be replaced."""
        ranked: tuple[list[int], list[int]] = ([], [])
        for index in self.desired.indexes():
            if len(ranked[0]) == most:
                break
            if index not in self.canaries:
                rank = ReplicaSlot(cluster, self.desired, index, now_ms).canary_rank()
                if rank is not None:
                    ranked[rank].append(index)
            yield
        return [*ranked[0], *ranked[1]][:most]

    @property
    def canaries_are_healthy(self) -> bool:
        return self.counts[ReplicaStatus.HEALTHY_CANARY] >= self.desired.canaries

    @property
    def is_rolled_out(self) -> bool:
        return self.counts[ReplicaStatus.ROLLED_OUT] == self.desired.count


class ReplicaIndex:
    """Of one value of a job's record. When that changes, a new index is built."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.groups = {desired.spec.name: GroupIndex(desired) for desired in desired_groups(job)}
        self.stale: set[tuple[str, int]] = set()
        """The groups and indexes whose records or nodes have changed since their survey."""

    @staticmethod
    def build(cluster: Cluster, job: Job, now_ms: int) -> Steps["ReplicaIndex"]:
        replicas = ReplicaIndex(job)
        replicas.stale.update(cluster.replica_names.get(job.key, EMPTY))
        for name, group in replicas.groups.items():
            replicas.stale.update((name, index) for index in group.desired.indexes())
        yield from replicas.refresh(cluster, now_ms)
        return replicas

    def refresh(self, cluster: Cluster, now_ms: int) -> Steps[None]:
        stale, self.stale = self.stale, set()
        for name, group in self.groups.items():
            stale.update((name, index) for index in group.woken(now_ms))
        for name, index in stale:
            if name not in self.groups:
                self.groups[name] = GroupIndex(DesiredGroup.of(self.job, name))
            self.groups[name].survey(cluster, index, now_ms)
            yield

    @property
    def declared(self) -> list[GroupIndex]:
        """The groups that the job has, in its order."""
        return [self.groups[group.name] for group in self.job.spec.groups]


class ReplicaIndexes:
    """The indexes of all jobs, told of every change and refreshed when they are used."""

    def __init__(self) -> None:
        self._indexes: dict[str, ReplicaIndex] = {}

    def current(self, cluster: Cluster, job: Job, now_ms: int) -> Steps[ReplicaIndex]:
        replicas = self._indexes.get(job.key)
        if replicas is None or replicas.job is not job:
            replicas = self._indexes[job.key] = yield from ReplicaIndex.build(cluster, job, now_ms)
        else:
            yield from replicas.refresh(cluster, now_ms)
        return replicas

    def get(self, key: str) -> ReplicaIndex | None:
        return self._indexes.get(key)

    def drop(self, key: str) -> None:
        self._indexes.pop(key, None)

    def notice(self, cluster: Cluster, changes: Iterable[Change]) -> set[str]:
        """Returns the keys of the jobs that these changes bear on."""
        touched = set()
        for old, new in changes:
            record = new or old
            if type(record) is Job:
                touched.add(record.key)
            for key in _task_keys(cluster, old, new):
                name = ReplicaName.parse(key)
                if name and (replicas := self._indexes.get(name.job)):
                    replicas.stale.add((name.group, name.number))
                    touched.add(name.job)
        return touched


def _task_keys(cluster: Cluster, old: Record | None, new: Record | None) -> Iterable[str]:
    """The names whose verdicts a change can alter."""
    record = new or old
    if type(record) is Allocation:
        if type(old) is Allocation and old.task is not record.task:
            return old.task.key, record.task.key
        return (record.task.key,)
    if type(record) is PendingTask:
        return (record.task.key,)
    if type(record) is Workload:
        return (record.name,)
    if type(record) is Exit:
        return (record.task_key,)
    if type(record) is Node and _condition(old) != _condition(new):
        state = cluster.node_state(record.name)
        return [each.task.key for each in state.allocations.values()] if state else ()
    return ()


def _condition(node: Record | None) -> tuple[bool, bool] | None:
    return (node.draining, node.unreachable) if isinstance(node, Node) else None
