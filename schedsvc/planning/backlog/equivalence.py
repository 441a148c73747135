"""Workloads that ask for the same thing wait in one line, and its first speaks for all."""

import copy
import heapq
from collections import Counter
from collections.abc import Hashable, Mapping
from itertools import chain
from typing import TypeAlias

from msgspec.structs import replace

from schedsvc.model.allocation import Assignment
from schedsvc.model.rejection import Remedy
from schedsvc.model.workload import Hold, Workload
from schedsvc.placement.order import SUSPENSION_LEAD_MS, Turn, handicap_ms, head_start_ms
from schedsvc.placement.quota import effective_priority
from schedsvc.placement.traits import ClusterEvent, Traits
from schedsvc.planning import capacity_bounds
from schedsvc.planning.backlog.scope import Scope
from schedsvc.planning.work import Failure
from schedsvc.state.cluster import Cluster

Rank: TypeAlias = tuple[int, int, int, str]
"""Higher priority first, then the time of its turn, then age. It ends with the workload's name."""
_Arrival: TypeAlias = tuple[int, int, str]
"""A workload's ticket, time of arrival and name."""

_MAX_EXTRAS_COMPARED = 256


class EquivalenceClass:
    """A line of workloads that would all fail as its first does."""

    def __init__(self, key: Hashable, cluster: Cluster, workload: Workload) -> None:
        """It is for such workloads as this one, which has yet to be added."""
        waiting = cluster.pending_by_workload[workload.name]
        self.key, self.queue = key, workload.terms.queue
        if similar := cluster.similar_pending.get(workload.name):
            samples = [next(iter(each)) for each in similar.values()]
            self.shapes = frozenset(chain.from_iterable(each.shapes for each in similar.values()))
        else:
            samples = list(waiting.values())
            self.shapes = frozenset([each.task.shape for each in samples])
        self.size = capacity_bounds.smallest(each.task.shape for each in samples)
        """The least room that could let one of its tasks in."""
        self._sample = min(samples, key=lambda each: each.key)
        self._terms = replace(workload.terms, min_tasks=workload.terms.min_tasks or len(waiting))
        self._priority = self._handicap_ms = self._head_start_ms = 0
        self.arrivals: dict[str, _Arrival] = {}
        self._order: list[_Arrival] = []
        self.take_place(cluster)
        self.failure: Failure | None = None
        """Of the last full attempt."""
        self.needed = 0
        """How many tasks that attempt had to place together, if it failed for want of room."""
        self.news = ClusterEvent.ARRIVAL
        """The least that could make another attempt end otherwise."""
        self.scope: Scope | None = None
        """The only nodes on which that could be, if they are known."""
        self.holds_seen: Mapping[str, Hold] | None = None
        """If holds were in its way: the holds of its last turn."""
        self.rests_until_ms = 0
        """After a long search in vain, it is not tried again before this."""
        self.victim_rest_ms = self.seeks_victims_from_ms = 0
        """After several, it looks for victims ever more seldom, but still takes free room."""
        self.uninformed: dict[str, None] = {}
        """The workloads whose records may not hold that failure yet."""

    def add(self, workload: Workload) -> None:
        arrival = self.arrivals[workload.name] = workload.ticket, workload.enqueue_ms, workload.name
        heapq.heappush(self._order, arrival)
        self.uninformed[workload.name] = None

    def remove(self, name: str) -> None:
        if name == self.first()[-1]:
            self.victim_rest_ms = self.seeks_victims_from_ms = 0
        del self.arrivals[name]
        self.uninformed.pop(name, None)
        if len(self._order) > 2 * len(self.arrivals) + 16:
            self._order = sorted(self.arrivals.values())

    def for_one(self, workload: Workload) -> "EquivalenceClass":
        """A line for one of its workloads alone, which knows all that this one does."""
        own = copy.copy(self)
        own.key, own.arrivals, own._order, own.uninformed = workload.name, {}, [], {}
        own.add(workload)
        return own

    def member_of(self, workload: Workload) -> Assignment:
        """Stands for any task of one of its workloads."""
        return Assignment(self._sample.task, "", (), workload.name, self._terms)

    def take_place(self, cluster: Cluster) -> None:
        """Brings its rank up to date with its queue, and with what has been learnt."""
        self._priority = effective_priority(cluster, self._terms)
        shape, served_ms = self._sample.task.shape, self._sample.served_ms
        self._head_start_ms = head_start_ms(cluster, self._terms, served_ms)
        self._handicap_ms = handicap_ms(cluster, shape, self._terms, served_ms)

    @property
    def turn(self) -> Turn:
        """That of its first."""
        turn_ms = self.first()[-3]
        return Turn(turn_ms, turn_ms + self._head_start_ms + SUSPENSION_LEAD_MS)

    @property
    def served_ms(self) -> int:
        return self._sample.served_ms

    def first(self) -> Rank:
        while self.arrivals.get(self._order[0][2]) is not self._order[0]:
            heapq.heappop(self._order)
        ticket, enqueue_ms, name = self._order[0]
        return -self._priority, enqueue_ms + self._handicap_ms - self._head_start_ms, ticket, name

    def fail(self, failure: Failure, traits: Traits) -> None:
        """Only the first hears of new counts: a long line would be rewritten at every exit."""
        if self.failure is None or _gist(self.failure) != _gist(failure):
            self.uninformed = dict.fromkeys(each[2] for each in sorted(self.arrivals.values()))
        self.uninformed[self.first()[-1]] = None
        self.failure, self.news = failure, _least_news(failure, traits)


def _gist(failure: Failure) -> Hashable:
    reason = failure.reason
    phrases = frozenset(rejection.phrase for rejection, _ in reason.counts)
    causes = (each and each.phrase for each in (reason.cause, failure.preemption))
    return reason.nodes, phrases, *causes


def _least_news(failure: Failure, traits: Traits) -> ClusterEvent:
    if traits.relents_on is ClusterEvent.ARRIVAL:
        return ClusterEvent.ARRIVAL
    if failure.reason.remedy is Remedy.NONE:
        return ClusterEvent.FACTS
    # New work may be a victim, or shift the fair shares.
    return ClusterEvent.ARRIVAL if failure.preemption else ClusterEvent.DEPARTURE


def line_key(cluster: Cluster, workload: Workload) -> Hashable:
    """Equal for workloads that ask for the same. One with a history has its name as its key."""
    name, waiting = workload.name, cluster.pending_by_workload[workload.name]
    if name in cluster.members or name in cluster.holds or workload.finished:
        return name
    if workload.subgroups or workload.overdue_rounds or (name, workload.manager) in cluster.cohorts:
        return name
    if len(waiting) - (workload.terms.min_tasks or len(waiting)) > _MAX_EXTRAS_COMPARED:
        return name
    if any(
        each.declined_on or each.served_ms or each.task.key in cluster.names
        for each in waiting.values()
    ):
        return name
    shapes = [each.task.shape for each in waiting.values()]
    asked = shapes[0] if len(shapes) == 1 else frozenset(Counter(shapes).items())
    job_groups = frozenset([each.task.job_group for each in waiting.values() if each.task.replica])
    return asked, job_groups, workload.terms, workload.topology, workload.manager
