"""The lines that sleep, grouped by what could help them, so that an event costs what it touches."""

from collections.abc import Iterator
from typing import NamedTuple

from schedsvc.model.allocation import Allocation
from schedsvc.model.workload import Workload
from schedsvc.placement.traits import ClusterEvent
from schedsvc.planning.backlog.equivalence import EquivalenceClass
from schedsvc.planning.backlog.scope import Scope, could_evict
from schedsvc.state.cluster import Cluster

_EVENTS = tuple(ClusterEvent)


class Stirred(NamedTuple):
    """A line for which something has happened."""

    line: EquivalenceClass
    in_full: bool
    """It needs an attempt, whatever triage says."""


class Listeners:
    """A line with a scope hears of work only on those nodes. The others hear of all work."""

    def __init__(self) -> None:
        self._groups: dict[Scope | ClusterEvent, dict[EquivalenceClass, None]] = {}
        self._group_of: dict[EquivalenceClass, Scope | ClusterEvent] = {}
        self._scopes_on: dict[str, dict[Scope, None]] = {}
        self._stirred: dict[Scope, bool] = {}
        self._youngest: dict[Scope | None, int] = {None: 0}
        """When the youngest work that has started there came."""
        self._news = self._news_for_all = 0
        self._with_volumes: dict[EquivalenceClass, None] = {}
        self._storage_changed = False

    def add(self, line: EquivalenceClass) -> None:
        group = line.scope or line.news
        if self._group_of.get(line) == group:
            return
        self.remove(line)
        if group not in self._groups and isinstance(group, Scope):
            for node in group.nodes:
                self._scopes_on.setdefault(node, {})[group] = None
        self._groups.setdefault(group, {})[line] = None
        self._group_of[line] = group
        if any(shape.volumes for shape in line.shapes):
            self._with_volumes[line] = None

    def remove(self, line: EquivalenceClass) -> None:
        if (group := self._group_of.pop(line, None)) is None:
            return
        self._with_volumes.pop(line, None)
        del self._groups[group][line]
        if self._groups[group]:
            return
        del self._groups[group]
        if isinstance(group, Scope):
            self._stirred.pop(group, None)
            self._youngest.pop(group, None)
            for node in group.nodes:
                del self._scopes_on[node][group]
                if not self._scopes_on[node]:
                    del self._scopes_on[node]

    def mind(self, node: str) -> bool:
        """Whether any line could use room on this node."""
        return node in self._scopes_on or any(news in self._groups for news in _EVENTS)

    def is_overtaken(self, line: EquivalenceClass, workload: Workload) -> bool:
        """Whether work that came after it has started, where it might have run."""
        return self._youngest.get(line.scope, 0) > workload.enqueue_ms

    def hear(self, news: ClusterEvent) -> None:
        """Of a change that may matter to any line."""
        self._news_for_all = max(self._news_for_all, news)

    def hear_of_storage(self) -> None:
        """Of a change to a volume or a pool, which no other line needs to hear."""
        self._storage_changed = bool(self._with_volumes)

    def hear_of_demand(self) -> None:
        """Less demand may leave others a larger share."""
        self._news = max(self._news, ClusterEvent.ARRIVAL)

    def hear_of_departure(self, node: str) -> None:
        self._news = ClusterEvent.DEPARTURE
        for scope in self._scopes_on.get(node, ()):
            self._stirred.setdefault(scope, False)

    def hear_of_arrival(self, cluster: Cluster, allocation: Allocation) -> None:
        self.hear_of_demand()
        workload = cluster.workloads.get(allocation.workload)
        came_ms = workload.enqueue_ms if workload else allocation.start_ms
        self._youngest[None] = max(self._youngest[None], came_ms)
        for scope in self._scopes_on.get(allocation.node, ()):
            self._youngest[scope] = max(self._youngest.get(scope, 0), came_ms)
            if could_evict(cluster, scope.queue, scope.priority, allocation):
                self._stirred[scope] = True

    @property
    def have_news(self) -> bool:
        news = max(self._news, self._news_for_all)
        if self._stirred or self._storage_changed or (self._groups and self._news_for_all):
            return True
        return any(each <= news and each in self._groups for each in _EVENTS)

    def take(self) -> Iterator[Stirred]:
        """The lines that have heard something since the last call."""
        news, for_all, stirred = (
            max(self._news, self._news_for_all),
            self._news_for_all,
            self._stirred,
        )
        self._news, self._news_for_all, self._stirred = 0, 0, {}
        is_anew = news == ClusterEvent.FACTS
        groups = [each for each in _EVENTS if each <= news]
        scopes = [each for each in self._groups if isinstance(each, Scope)] if for_all else stirred
        for group in (*groups, *scopes):
            in_full = is_anew or (isinstance(group, Scope) and stirred.get(group, False))
            yield from [Stirred(line, in_full) for line in self._groups.get(group, ())]
        if self._storage_changed:
            self._storage_changed = False
            yield from [Stirred(line, True) for line in self._with_volumes]
