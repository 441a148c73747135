"""Keeps the lines, and wakes those that a change could help.

Freed room at once wakes the lines that could fit in it, so that no newcomer overtakes them. All
else that might help is a reason for a review, and reviews are spaced by what they cost.
"""

import enum
from collections.abc import Hashable, Iterable, Sequence

from schedsvc.model.allocation import Allocation, State
from schedsvc.model.base import Amounts, Record, Steps
from schedsvc.model.change import Change
from schedsvc.model.deadlines import Alarms
from schedsvc.model.device import Claim, DeviceClass
from schedsvc.model.gang import SucceededTask
from schedsvc.model.node import Namespace, Node
from schedsvc.model.volume import StoragePool, Volume
from schedsvc.model.workload import Hold, PendingTask, Queue, Workload
from schedsvc.placement.disruption import may_allow_more
from schedsvc.placement.quota import effective_priority
from schedsvc.placement.traits import ClusterEvent
from schedsvc.planning import capacity_bounds
from schedsvc.planning.backlog.equivalence import EquivalenceClass, line_key
from schedsvc.planning.proposal import Decision
from schedsvc.state.cluster import Cluster

_REVIEW_UNITS_PER_MS = 2
_LONG_SEARCH_UNITS = 2000
_REST_UNITS_PER_MS = 4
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

    def __init__(self, cluster: Cluster, alarms: Alarms) -> None:
        """It sets an alarm for each line that waits for a time, and one for the next pass."""
        self._alarms = alarms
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
        self._changed = dict.fromkeys(sorted(cluster.pending_by_workload), True)
        """Workloads to look at again, and whether they may ask for something new."""
        self._newly_freed: set[str] = set()
        self._news = 0
        self._review_ms = 0
        self.plan_next_pass()

    def observe(self, cluster: Cluster, changes: Sequence[Change]) -> None:
        if not (cluster.pending or self._lines):
            return
        for old, new in changes:
            record = new or old
            if may_allow_more(cluster, (old, new)):
                self._hear(ClusterEvent.DEPARTURE)
            if isinstance(record, PendingTask):
                self._workload_changed(cluster, record.workload, new is not None)
                if new is None and cluster.queues:
                    self._hear(ClusterEvent.ARRIVAL)  # Less demand may leave others a larger share.
            elif isinstance(new, Allocation):
                self._allocation_changed(cluster, old, new)
            elif isinstance(record, SucceededTask):
                self._workload_changed(cluster, record.workload)
            elif isinstance(new, Workload):
                if not isinstance(old, Workload) or _request(old) != _request(new):
                    asks_anew = not isinstance(old, Workload) or old.terms != new.terms
                    self._workload_changed(cluster, new.name, asks_anew)
            else:
                self._fact_changed(cluster, old, new)
        self.plan_next_pass()

    def reconsider(self, name: str) -> None:
        self._changed[name] = True
        self._alarms.ring()

    def take_back(self, decision: Decision) -> None:
        """A pass's decision was not committed, so the room that it took on the fork is free."""
        self.reconsider(decision.workload)
        self._hear(ClusterEvent.DEPARTURE)
        self._newly_freed.update(each.node for each in decision.placed)

    def _workload_changed(self, cluster: Cluster, name: str, asks_anew: bool = False) -> None:
        if name in cluster.pending_by_workload:
            self._changed[name] = asks_anew or self._changed.get(name, False)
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
            self._changed.setdefault(new.workload, False)

    def _fact_changed(self, cluster: Cluster, old: Record | None, new: Record | None) -> None:
        record = new or old
        if isinstance(record, Node | Queue | DeviceClass | Namespace | Volume | StoragePool):
            self._hear(ClusterEvent.FACTS)
            if isinstance(record, Node):
                self._newly_freed.add(record.name)
            elif isinstance(record, Queue) and _cap(old) != _cap(new):
                self._changed.update(dict.fromkeys(self._line_of, True))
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

    def plan_next_pass(self) -> None:
        if self._changed or self.awake or self.uninformed or (self._newly_freed and self._by_size):
            self._alarms.ring()
        elif any(lines for news, lines in self._asleep.items() if news <= self._news):
            self._alarms.set(None, self._review_ms)
        else:
            self._alarms.set(None, None)

    def wake(self, cluster: Cluster, now_ms: int) -> Steps[None]:
        """Brings `awake` up to date."""
        if not self.awake:
            self.freed = set()
        if now_ms >= self._review_ms:
            for news, lines in self._asleep.items():
                if news <= self._news:
                    self._rouse(
                        lines,
                        Recheck.FULL if self._news == ClusterEvent.FACTS else Recheck.REVIEW,
                        now_ms,
                    )
            self._news = 0
        self._rouse(filter(None, self._alarms.take()), Recheck.FULL, now_ms)
        if self._newly_freed:
            self.freed |= self._newly_freed
            freed, self._newly_freed = capacity_bounds.Largest(self._newly_freed), set()
            for size, lines in self._by_size.items():
                if freed.could_take(cluster, size):
                    self._rouse(lines, Recheck.FREED_ROOM, now_ms)
                yield
        changed, self._changed = self._changed, {}
        for name, asks_anew in changed.items():
            line = self._line_of.get(name)
            # A line of its own is kept, as making one costs a look at all its tasks.
            if line and line.key == name and name in cluster.members and not asks_anew:
                self._rouse([line], Recheck.FULL, now_ms)
            else:
                self.join(cluster, name)
            yield

    def _rouse(self, lines: Iterable[EquivalenceClass], wake: Recheck, now_ms: int) -> None:
        for line in lines:
            if line.rests_until_ms > now_ms:
                self._alarms.by(line, line.rests_until_ms)
            elif self.awake.get(line, 0) < wake:
                self.awake[line] = wake

    def join(self, cluster: Cluster, name: str, alone: bool = False) -> None:
        """Puts a workload in the line for what it now asks."""
        self.leave(name)
        if name not in cluster.pending_by_workload:
            return
        workload = cluster.workloads[name]
        key = name if alone else line_key(cluster, workload)
        line = self._lines.get(key)
        if line is None:
            shapes = frozenset(e.task.shape for e in cluster.pending_by_workload[name].values())
            line = self._lines[key] = EquivalenceClass(key, workload.terms.queue, shapes)
            self.awake[line] = Recheck.FULL
        elif line.failure:
            self.uninformed[line] = None
        line.add(workload, effective_priority(cluster, workload.terms))
        self._line_of[name] = line

    def leave(self, name: str) -> None:
        line = self._line_of.pop(name, None)
        if line is None:
            return
        line.remove(name)
        if not line.ranks:
            del self._lines[line.key]
            self._alarms.set(line, None)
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
        self._alarms.by(line, line.failure.retry_ms)

    def _stop_listening(self, line: EquivalenceClass) -> None:
        for lines in self._asleep.values():
            lines.pop(line, None)
        if (alike := self._by_size.get(line.size)) is not None:
            alike.pop(line, None)
            if not alike:
                del self._by_size[line.size]

    def charge_review(self, units: int, now_ms: int) -> None:
        """Puts off the next review, for work that was done in vain."""
        start_ms = max(self._review_ms, now_ms - _REVIEW_CREDIT_MS)
        self._review_ms = start_ms + units // _REVIEW_UNITS_PER_MS

    def charge_failure(self, line: EquivalenceClass, units: int, now_ms: int) -> None:
        """A line whose search is long rests by itself, so that it delays no other's review."""
        if units > _LONG_SEARCH_UNITS:
            line.rests_until_ms = now_ms + units // _REST_UNITS_PER_MS
        elif line.failure is not None:
            self.charge_review(units, now_ms)


def _cap(queue: Record | None) -> tuple[int | None, str]:
    """What decides the effective priority of the work in a queue and below it."""
    return (queue.max_priority, queue.parent) if isinstance(queue, Queue) else (None, "")


def _request(workload: Workload) -> object:
    return workload.terms, workload.topology, workload.subgroups, workload.finished


def _effect(allocation: Allocation) -> object:
    """All that another task's chances depend on."""
    return (
        allocation.presence,
        allocation.node,
        allocation.task,
        allocation.devices,
        allocation.terms,
        allocation.workload,
    )
