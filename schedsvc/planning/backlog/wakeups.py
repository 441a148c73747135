"""Keeps the lines, and wakes those that a change could help.

Freed room at once wakes the lines that could fit in it, so that no newcomer overtakes them. All
else that might help is a reason for a review, and reviews are spaced by what they cost.
"""

import enum
import heapq
import itertools
from collections.abc import Hashable, Iterable, Sequence

from schedsvc.model.allocation import PRESENCE, Allocation, State
from schedsvc.model.base import Amounts, Record, Steps
from schedsvc.model.change import Change
from schedsvc.model.device import Claim, DeviceClass
from schedsvc.model.node import Namespace, Node
from schedsvc.model.workload import Hold, PendingTask, Queue, Workload
from schedsvc.planning import capacity_bounds
from schedsvc.planning.backlog.equivalence import ClusterEvent, EquivalenceClass, line_key
from schedsvc.state.cluster import Cluster

_REVIEW_MS_PER_STEP = 1
_REVIEW_CREDIT_MS = 2000
"""A short backlog is reviewed without delay."""


class Recheck(enum.IntEnum):
    """How closely a line is looked at."""

    FREED_ROOM = 1
    """Only whether it fits the room that was freed."""
    REVIEW = 2
    """An attempt, unless it plainly would end as the last did."""
    FULL = 3


class Backlog:
    """Only a hint of where there is work: it can be built again from the cluster."""

    def __init__(self, cluster: Cluster) -> None:
        self.awake: dict[EquivalenceClass, Recheck] = {}
        self.freed: set[str] = set()
        """The nodes for whose room lines are awake."""
        self.uninformed: dict[EquivalenceClass, None] = {}
        self._lines: dict[Hashable, EquivalenceClass] = {}
        self._line_of: dict[str, EquivalenceClass] = {}
        self._asleep: dict[ClusterEvent, dict[EquivalenceClass, None]] = {
            news: {} for news in ClusterEvent
        }
        self._by_size: dict[Amounts, dict[EquivalenceClass, None]] = {}
        self._changed = dict.fromkeys(sorted(cluster.pending_by_workload))
        self._newly_freed: set[str] = set()
        self._news = 0
        self._review_ms = 0
        self._alarms: list[tuple[int, int, Hashable]] = []
        self._alarm_of: dict[Hashable, int] = {}
        self._numbers = itertools.count()

    def observe(self, cluster: Cluster, changes: Sequence[Change]) -> None:
        if not (cluster.pending or self._lines):
            return
        for old, new in changes:
            record = new or old
            if isinstance(record, PendingTask):
                self._workload_changed(cluster, record.workload)
                if new is None and cluster.queues:
                    self._hear(ClusterEvent.ARRIVAL)  # Less demand may leave others a larger share.
            elif isinstance(new, Allocation):
                self._allocation_changed(cluster, old, new)
            elif isinstance(new, Workload):
                if not isinstance(old, Workload) or _request(old) != _request(new):
                    self._workload_changed(cluster, new.name)
            else:
                self._fact_changed(cluster, old, new)

    def _workload_changed(self, cluster: Cluster, name: str) -> None:
        if name in cluster.pending_by_workload:
            self._changed[name] = None
        else:
            self.leave(name)

    def _allocation_changed(self, cluster: Cluster, old: Record | None, new: Allocation) -> None:
        if not isinstance(old, Allocation):
            self._hear(
                ClusterEvent.DEPARTURE if new.state is State.STOPPING else ClusterEvent.ARRIVAL
            )
        elif new.state is not State.ENDED and _effect(old) == _effect(new):
            return
        else:
            self._hear(ClusterEvent.DEPARTURE)
            if new.state is not State.STOPPING:
                self._newly_freed.add(old.node)
        if new.workload in cluster.pending_by_workload:
            self._changed[new.workload] = None

    def _fact_changed(self, cluster: Cluster, old: Record | None, new: Record | None) -> None:
        record = new or old
        if isinstance(record, Node | Queue | DeviceClass | Namespace):
            self._hear(ClusterEvent.FACTS)
            if isinstance(record, Node):
                self._newly_freed.add(record.name)
        elif isinstance(record, Claim):
            self._hear(ClusterEvent.DEPARTURE)
            if isinstance(old, Claim):
                self._newly_freed.add(old.node)
        elif isinstance(record, Hold):
            self._workload_changed(cluster, record.workload)
            if isinstance(old, Hold):
                self._hear(ClusterEvent.DEPARTURE)
                self._newly_freed.update(old.nodes)

    def _hear(self, news: ClusterEvent) -> None:
        self._news = max(self._news, news)

    def due_in_ms(self, now_ms: int) -> int | None:
        if not (self._lines or self._changed):
            return None
        if self._changed or self.awake or self.uninformed or (self._newly_freed and self._by_size):
            return 0
        times = [self._alarms[0][0]] if self._alarms else []
        if any(lines for news, lines in self._asleep.items() if news <= self._news):
            times.append(self._review_ms)
        return min(times) - now_ms if times else None

    def wake(self, cluster: Cluster, now_ms: int) -> Steps[None]:
        """Brings `awake` up to date."""
        if not self.awake:
            self.freed = set()
        if now_ms >= self._review_ms:
            for news, lines in self._asleep.items():
                if news <= self._news:
                    self._rouse(
                        lines, Recheck.FULL if self._news == ClusterEvent.FACTS else Recheck.REVIEW
                    )
            self._news = 0
        while self._alarms and self._alarms[0][0] <= now_ms:
            time_ms, _, key = heapq.heappop(self._alarms)
            if self._alarm_of.get(key) == time_ms:
                del self._alarm_of[key]
                self.awake[self._lines[key]] = Recheck.FULL
        if self._newly_freed:
            self.freed |= self._newly_freed
            freed, self._newly_freed = capacity_bounds.Largest(self._newly_freed), set()
            for size, lines in self._by_size.items():
                if freed.could_take(cluster, size):
                    self._rouse(lines, Recheck.FREED_ROOM)
                yield
        changed, self._changed = self._changed, {}
        for name in changed:
            self.join(cluster, name)
            yield

    def _rouse(self, lines: Iterable[EquivalenceClass], wake: Recheck) -> None:
        self.awake.update([(line, wake) for line in lines if self.awake.get(line, 0) < wake])

    def join(self, cluster: Cluster, name: str, alone: bool = False) -> None:
        """Puts a workload in the line for what it now asks."""
        self.leave(name)
        if name not in cluster.pending_by_workload:
            return
        workload = cluster.workloads[name]
        key = name if alone else line_key(cluster, workload)
        line = self._lines.get(key)
        if line is None:
            size = capacity_bounds.smallest(
                e.task.shape for e in cluster.pending_by_workload[name].values()
            )
            line = self._lines[key] = EquivalenceClass(key, workload.terms.queue, size)
            self.awake[line] = Recheck.FULL
        elif line.failure:
            self.uninformed[line] = None
        line.add(workload)
        self._line_of[name] = line

    def leave(self, name: str) -> None:
        line = self._line_of.pop(name, None)
        if line is None:
            return
        line.remove(name)
        if not line.ranks:
            del self._lines[line.key]
            self._alarm_of.pop(line.key, None)
            self.awake.pop(line, None)
            self.uninformed.pop(line, None)
            self._stop_listening(line)

    def sleep(self, line: EquivalenceClass) -> None:
        """The line's first has failed."""
        assert line.failure is not None
        del self.awake[line]
        if line not in self._asleep[line.news]:
            self._stop_listening(line)
            self._asleep[line.news][line] = None
            self._by_size.setdefault(line.size, {})[line] = None
        if line.uninformed:
            self.uninformed[line] = None
        time_ms = line.failure.retry_ms
        if time_ms is not None and self._alarm_of.get(line.key) != time_ms:
            self._alarm_of[line.key] = time_ms
            heapq.heappush(self._alarms, (time_ms, next(self._numbers), line.key))

    def _stop_listening(self, line: EquivalenceClass) -> None:
        for lines in self._asleep.values():
            lines.pop(line, None)
        if (alike := self._by_size.get(line.size)) is not None:
            alike.pop(line, None)
            if not alike:
                del self._by_size[line.size]

    def charge_review(self, steps: int, now_ms: int) -> None:
        """Puts off the next review, for steps that were spent in vain."""
        start_ms = max(self._review_ms, now_ms - _REVIEW_CREDIT_MS)
        self._review_ms = start_ms + steps * _REVIEW_MS_PER_STEP


def _request(workload: Workload) -> object:
    return workload.terms, workload.topology, workload.finished


def _effect(allocation: Allocation) -> object:
    """All that another task's chances depend on."""
    return (
        PRESENCE[allocation.state],
        allocation.node,
        allocation.task,
        allocation.devices,
        allocation.terms,
        allocation.workload,
    )
