"""Workloads that ask for the same thing wait in one line, and its first speaks for all."""

import enum
import heapq
from collections import Counter
from collections.abc import Hashable
from typing import TypeAlias

from schedsvc.model.base import Amounts
from schedsvc.model.rejection import APPLIER, Remedy
from schedsvc.model.workload import Workload
from schedsvc.planning.work import Failure
from schedsvc.state.cluster import Cluster

Rank: TypeAlias = tuple[int, int, str]
"""Higher priority first, then age. It ends with the workload's name."""

# What these reject, they go on rejecting when more work is placed.
_ONLY_WANT_ROOM = frozenset(
    (
        *("availability", "node_name", "node_affinity", "taints", "holds", "topology", "gang"),
        *("devices", "resources", "host_ports", APPLIER),
    )
)


class ClusterEvent(enum.IntEnum):
    """What has happened. Whatever one of these could help, those after it could too."""

    ARRIVAL = 1
    """Work was placed."""
    DEPARTURE = 2
    """Work has left or been told to, or a claim has changed."""
    FACTS = 3
    """A node, queue or definition has changed."""


class EquivalenceClass:
    def __init__(self, key: Hashable, queue: str, size: Amounts) -> None:
        self.key, self.queue = key, queue
        self.size = size
        """The least room that could let one of its tasks in."""
        self.ranks: dict[str, Rank] = {}
        self._order: list[Rank] = []
        self.failure: Failure | None = None
        """Of the last full attempt."""
        self.news = ClusterEvent.ARRIVAL
        """The least that could make another attempt end otherwise."""
        self.uninformed: dict[str, None] = {}
        """The workloads whose records may not hold that failure yet."""

    def add(self, workload: Workload) -> None:
        rank = self.ranks[workload.name] = (
            -workload.terms.priority,
            workload.ticket,
            workload.name,
        )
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

    def fail(self, failure: Failure) -> None:
        """Only the first hears of new counts: a long line would be rewritten at every exit."""
        if self.failure is None or _gist(self.failure) != _gist(failure):
            self.uninformed = dict.fromkeys(rank[2] for rank in sorted(self.ranks.values()))
        self.uninformed[self.first()[2]] = None
        self.failure, self.news = failure, _least_news(failure)


def _gist(failure: Failure) -> Hashable:
    reason = failure.reason
    phrases = frozenset(rejection.phrase for rejection, _ in reason.counts)
    causes = (each and each.phrase for each in (reason.cause, failure.preemption))
    return reason.nodes, phrases, *causes


def _least_news(failure: Failure) -> ClusterEvent:
    reason = failure.reason
    rejections = [rejection for rejection, _ in reason.counts]
    rejections += [reason.cause] if reason.cause else []
    if any(rejection.plugin not in _ONLY_WANT_ROOM for rejection in rejections):
        return ClusterEvent.ARRIVAL
    if reason.remedy is Remedy.NONE:
        return ClusterEvent.FACTS
    # New work may be a victim, or shift the fair shares.
    return ClusterEvent.ARRIVAL if failure.preemption else ClusterEvent.DEPARTURE


def line_key(cluster: Cluster, workload: Workload) -> Hashable:
    """Its name, if anything about it is its own."""
    name, waiting = workload.name, cluster.pending_by_workload[workload.name].values()
    if name in cluster.members or name in cluster.holds or workload.finished:
        return name
    if any(each.declined_on or each.task.key in cluster.names for each in waiting):
        return name
    shapes = [each.task.shape for each in waiting]
    asked = shapes[0] if len(shapes) == 1 else frozenset(Counter(shapes).items())
    job_groups = frozenset([each.task.job_group for each in waiting if each.task.replica])
    return asked, job_groups, workload.terms, workload.topology, workload.manager
