"""Workloads that ask for the same thing wait in one line, and its first speaks for all."""

import heapq
from collections import Counter
from collections.abc import Hashable
from typing import TypeAlias

from schedsvc.model.rejection import Remedy
from schedsvc.model.task import Shape
from schedsvc.model.workload import Workload
from schedsvc.placement.traits import ClusterEvent, Traits
from schedsvc.planning import capacity_bounds
from schedsvc.planning.work import Failure
from schedsvc.state.cluster import Cluster

Rank: TypeAlias = tuple[int, int, str]
"""Higher priority first, then age. It ends with the workload's name."""


class EquivalenceClass:
    """A line of workloads that would all fail as its first does."""

    def __init__(self, key: Hashable, queue: str, shapes: frozenset[Shape]) -> None:
        self.key, self.queue, self.shapes = key, queue, shapes
        self.size = capacity_bounds.smallest(shapes)
        """The least room that could let one of its tasks in."""
        self.ranks: dict[str, Rank] = {}
        self._order: list[Rank] = []
        self.failure: Failure | None = None
        """Of the last full attempt."""
        self.news = ClusterEvent.ARRIVAL
        """The least that could make another attempt end otherwise."""
        self.rests_until_ms = 0
        """After a long search in vain, it is not tried again before this."""
        self.uninformed: dict[str, None] = {}
        """The workloads whose records may not hold that failure yet."""

    def add(self, workload: Workload, priority: int) -> None:
        rank = self.ranks[workload.name] = (-priority, workload.ticket, workload.name)
        heapq.heappush(self._order, rank)
        self.uninformed[workload.name] = None

    def remove(self, name: str) -> None:
        del self.ranks[name]
        self.uninformed.pop(name, None)
        if len(self._order) > 2 * len(self.ranks) + 16:
            self._order = sorted(self.ranks.values())

    def first(self) -> Rank:
        while self.ranks.get(self._order[0][2]) is not self._order[0]:
            heapq.heappop(self._order)
        return self._order[0]

    def fail(self, failure: Failure, traits: Traits) -> None:
        """Only the first hears of new counts: a long line would be rewritten at every exit."""
        if self.failure is None or _gist(self.failure) != _gist(failure):
            self.uninformed = dict.fromkeys(rank[2] for rank in sorted(self.ranks.values()))
        self.uninformed[self.first()[2]] = None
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
    name, waiting = workload.name, cluster.pending_by_workload[workload.name].values()
    if name in cluster.members or name in cluster.holds or workload.finished:
        return name
    if workload.subgroups or (name, workload.manager) in cluster.cohorts:
        return name
    if any(each.declined_on or each.task.key in cluster.names for each in waiting):
        return name
    shapes = [each.task.shape for each in waiting]
    asked = shapes[0] if len(shapes) == 1 else frozenset(Counter(shapes).items())
    job_groups = frozenset([each.task.job_group for each in waiting if each.task.replica])
    return asked, job_groups, workload.terms, workload.topology, workload.manager
