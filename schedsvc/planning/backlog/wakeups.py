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
from schedsvc.model.past_use import PastUse
from schedsvc.model.volume import StoragePool, Volume
from schedsvc.model.window import Window
from schedsvc.model.workload import Hold, PendingTask, Queue, Workload
from schedsvc.placement.disruption import may_allow_more
from schedsvc.placement.traits import ClusterEvent
from schedsvc.planning import capacity_bounds
from schedsvc.planning.backlog.equivalence import EquivalenceClass, line_key
from schedsvc.planning.backlog.listeners import Listeners
from schedsvc.planning.proposal import Decision
from schedsvc.state.cluster import Cluster

_REVIEW_UNITS_PER_MS = 2
_LONG_SEARCH_UNITS = 2000
_REST_UNITS_PER_MS = 4
_LONGEST_VICTIM_REST_MS = 600_000
_MIN_CROWD = 16
"""For fewer newcomers turns cost little, and their order is kept."""
_MAX_NEWCOMERS = 2000
"""They would make one commit."""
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
        self.asleep = Listeners()
        self._held_back: dict[EquivalenceClass, None] = {}
        self._moved_holds: dict[str, Hold] = {}
        self._by_size: dict[Amounts, dict[EquivalenceClass, None]] = {}
        self._changed = dict.fromkeys(sorted(cluster.pending_by_workload), True)
        """Workloads to look at again, and whether they may ask for something new."""
        self._newly_freed: set[str] = set()
        self._review_ms = 0
        self.plan_next_pass()

    def observe(self, cluster: Cluster, changes: Sequence[Change]) -> None:
        if not (cluster.pending or self._lines):
            return
        for old, new in changes:
            record = new or old
            if may_allow_more(cluster, (old, new)):
                self.asleep.hear(ClusterEvent.DEPARTURE)
            if isinstance(record, PendingTask):
                self._workload_changed(cluster, record.workload, new is not None)
                if new is None and cluster.queues:
                    self.asleep.hear_of_demand()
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
        for allocation in decision.placed:
            self._room_freed(allocation.node)

    def _workload_changed(self, cluster: Cluster, name: str, asks_anew: bool = False) -> None:
        if name in cluster.pending_by_workload:
            self._changed[name] = asks_anew or self._changed.get(name, False)
        else:
            self.leave(name)

    def _allocation_changed(self, cluster: Cluster, old: Record | None, new: Allocation) -> None:
        if not isinstance(old, Allocation):
            self.asleep.hear_of_arrival(cluster, new)
            if new.state is State.STOPPING:
                self.asleep.hear_of_departure(new.node)
        elif new.state is not State.ENDED and _effect(old) == _effect(new):
            return
        elif new.state is State.STOPPING:
            self.asleep.hear_of_departure(old.node)
        else:
            self._room_freed(old.node)
            if new.state is not State.ENDED:
                self.asleep.hear_of_arrival(cluster, new)
        if new.workload in cluster.pending_by_workload:
            self._changed.setdefault(new.workload, False)

    def _fact_changed(self, cluster: Cluster, old: Record | None, new: Record | None) -> None:
        record = new or old
        if isinstance(record, Node | Queue | DeviceClass | Namespace | Window):
            self.asleep.hear(ClusterEvent.FACTS)
            if isinstance(record, Node):
                self._newly_freed.add(record.name)
        elif isinstance(record, Volume | StoragePool):
            self.asleep.hear_of_storage()
        elif isinstance(record, Claim):
            self.asleep.hear(ClusterEvent.DEPARTURE)
            if isinstance(old, Claim):
                self._newly_freed.add(old.node)
        elif isinstance(record, PastUse):
            self.asleep.hear_of_demand()
        elif isinstance(record, Hold):
            self._hold_changed(cluster, record.workload, old if isinstance(old, Hold) else None)

    def _hold_changed(self, cluster: Cluster, name: str, old: Hold | None) -> None:
        hold, line = cluster.holds.get(name), self._line_of.get(name)
        if hold is None:
            for node in old.nodes if old else ():
                self._room_freed(node)
        elif line is None or line.key != name:
            self._workload_changed(cluster, name)
        elif old and any(self._missed(each, hold, old) for each in self._held_back):
            self._moved_holds.setdefault(name, old)

    @staticmethod
    def _missed(line: EquivalenceClass, hold: Hold | None, old: Hold) -> bool:
        """Whether a hold that may have been in a line's way has changed since its turn."""
        if line.holds_seen is None or line.holds_seen.get(old.workload) is hold:
            return False
        return line.scope is None or not line.scope.nodes.isdisjoint(old.nodes)

    def _room_freed(self, node: str) -> None:
        self.asleep.hear_of_departure(node)
        if self.asleep.mind(node):
            self._newly_freed.add(node)

    def plan_next_pass(self) -> None:
        if self._changed or self.awake or self.uninformed or (self._newly_freed and self._by_size):
            self._alarms.ring()
        elif self.asleep.have_news or self._moved_holds:
            self._alarms.set(None, self._review_ms)
        else:
            self._alarms.set(None, None)

    def wake(self, cluster: Cluster, now_ms: int) -> Steps[None]:
        """Wakes the lines that something has happened to."""
        if not self.awake:
            self.freed = set()
        if now_ms >= self._review_ms:
            self._begin_review(cluster, now_ms)
        for line, wake in filter(None, self._alarms.take()):
            self._rouse(line, wake, now_ms)
        if self._newly_freed:
            self.freed |= self._newly_freed
            nodes, self._newly_freed = self._newly_freed, set()
            freed = capacity_bounds.Largest(nodes)
            for size, lines in self._by_size.items():
                if not lines.keys() <= self.awake.keys() and freed.could_take(cluster, size):
                    for line in lines:
                        if line.scope is None or not line.scope.nodes.isdisjoint(nodes):
                            self._rouse(line, Recheck.FREED_ROOM, now_ms)
                yield

    def newcomers(self, cluster: Cluster) -> list[str]:
        """The workloads that have changed, if they alone want a turn and stand behind no other."""
        if self.awake or len(self._changed) > _MAX_NEWCOMERS:
            return []
        names = [name for name in self._changed if name in cluster.pending_by_workload]
        if 1 < len(names) < _MIN_CROWD:
            return []
        for name in names if self._lines else ():
            if name in self._line_of or line_key(cluster, cluster.workloads[name]) in self._lines:
                return []
        return names

    def forget(self, newcomers: Iterable[str]) -> None:
        """They have been placed."""
        for name in newcomers:
            del self._changed[name]

    def line_up_changed(self, cluster: Cluster, now_ms: int) -> Steps[None]:
        changed, self._changed = self._changed, {}
        for name, asks_anew in changed.items():
            own = self._line_of.get(name)
            # A line of its own is kept, as making one costs a look at all its tasks.
            if own and own.key == name and name in cluster.members and not asks_anew:
                self._rouse(own, Recheck.FULL, now_ms)
            else:
                self.join(cluster, name)
            yield

    def _begin_review(self, cluster: Cluster, now_ms: int) -> None:
        for line, in_full in self.asleep.take():
            self._rouse(line, Recheck.FULL if in_full else Recheck.REVIEW, now_ms)
        moved, self._moved_holds = self._moved_holds, {}
        for name, old in moved.items():
            for line in self._held_back:
                if self._missed(line, cluster.holds.get(name), old):
                    self._rouse(line, Recheck.REVIEW, now_ms)

    def _rouse(self, line: EquivalenceClass, wake: Recheck, now_ms: int) -> None:
        if line.rests_until_ms > now_ms:
            self._alarms.by((line, Recheck.FULL), line.rests_until_ms)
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
            line = self._lines[key] = EquivalenceClass(key, cluster, workload)
            self.awake[line] = Recheck.FULL
        elif line.failure:
            self.uninformed[line] = None
        line.add(workload)
        self._line_of[name] = line

    def set_apart(self, workload: Workload) -> EquivalenceClass:
        """Gives a workload whose line is awake a line of its own, without another attempt."""
        name, shared = workload.name, self._line_of[workload.name]
        if shared.key == name:
            return shared
        line = self._lines[name] = shared.for_one(workload)
        self.awake[line] = self.awake[shared]
        self.leave(name)
        self._line_of[name] = line
        return line

    def leave(self, name: str) -> None:
        line = self._line_of.pop(name, None)
        if line is None:
            return
        line.remove(name)
        if line.arrivals:
            return
        del self._lines[line.key]
        for wake in (Recheck.REVIEW, Recheck.FULL):
            self._alarms.set((line, wake), None)
        for lines in (self.awake, self.uninformed, self._held_back):
            lines.pop(line, None)
        self.asleep.remove(line)
        if (alike := self._by_size.get(line.size)) is not None:
            alike.pop(line, None)
            if not alike:
                del self._by_size[line.size]

    def sleep(self, line: EquivalenceClass) -> None:
        """The line's first has failed."""
        assert line.failure is not None
        del self.awake[line]
        self.asleep.add(line)
        self._by_size.setdefault(line.size, {})[line] = None
        if line.holds_seen is None:
            self._held_back.pop(line, None)
        else:
            self._held_back[line] = None
        if line.uninformed:
            self.uninformed[line] = None
        if line.failure.retry_ms is not None:
            self._alarms.by((line, Recheck.FULL), line.failure.retry_ms)

    def remind(self, line: EquivalenceClass, time_ms: int | None) -> None:
        """Sets the time of a line's next review, if no event brings one sooner."""
        self._alarms.set((line, Recheck.REVIEW), time_ms)

    def charge_review(self, units: int, now_ms: int) -> None:
        """Puts off the next review, for work that was done in vain."""
        start_ms = max(self._review_ms, now_ms - _REVIEW_CREDIT_MS)
        self._review_ms = start_ms + units // _REVIEW_UNITS_PER_MS

    def charge_failure(
        self, line: EquivalenceClass, units: int, is_repeat: bool, now_ms: int
    ) -> None:
        """A line whose search is long rests by itself, so that it delays no other's review."""
        if units > _LONG_SEARCH_UNITS:
            rest_ms = units // _REST_UNITS_PER_MS
            line.rests_until_ms = now_ms + rest_ms
            if line.failure and line.failure.preemption and now_ms >= line.seeks_victims_from_ms:
                longer_ms = min(2 * line.victim_rest_ms, _LONGEST_VICTIM_REST_MS)
                line.victim_rest_ms = max(rest_ms, longer_ms)
                line.seeks_victims_from_ms = now_ms + line.victim_rest_ms
        elif is_repeat:
            self.charge_review(units, now_ms)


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
