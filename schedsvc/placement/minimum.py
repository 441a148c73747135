"""A gang's minimum: what it lacks of it, and which members it can lose. Only this computes either.

A gang is a tree of subgroups. One is *met* if it has its `min_tasks`, live or succeeded, and its
`min_subgroups` are met. The members of a subgroup that is not met are of no use.
"""

import copy
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from immutables import Map

from schedsvc.model.allocation import Allocation, Assignment
from schedsvc.model.gang import ROOT, GangTree, rank_order, tree_of
from schedsvc.model.workload import Workload, WorkloadSpec
from schedsvc.placement.gangs import GangRecord, members_of, record_of
from schedsvc.state.cluster import Cluster
from schedsvc.state.gangs import Cohort
from schedsvc.state.maps import EMPTY


class Tally:
    """How many tasks each subgroup has, in it or below it, and whether that meets its minimum."""

    def __init__(self, tree: GangTree, minimum: int, counts: Mapping[str, int]) -> None:
        """`minimum` is the root's `min_tasks`, and `counts` are by the subgroup that tasks name."""
        self.tree, self.minimum = tree, minimum
        totals: Counter[str] = Counter()
        for name, count in counts.items():
            for group in tree.path(name):
                totals[group] += count
        self._counts = Map(totals)
        self._met_children: Map[str, int] = EMPTY
        self._count_met(ROOT)

    def _count_met(self, name: str) -> bool:
        if met := sum(map(self._count_met, self.tree.children[name])):
            self._met_children = self._met_children.set(name, met)
        return self.is_met(name)

    def plus(self, subgroup: str, count: int) -> "Tally":
        """With so many more tasks in a subgroup, or fewer if the count is negative."""
        other, change = copy.copy(self), 0
        for name in self.tree.path(subgroup):
            other._counts = other._counts.set(name, self.count(name) + count)
            if change:
                met = self._met_children.get(name, 0) + change
                other._met_children = other._met_children.set(name, met)
            change = other.is_met(name) - self.is_met(name)
        return other

    def plus_all(self, counts: Mapping[str, int], sign: int = 1) -> "Tally":
        tally = self
        for subgroup, count in counts.items():
            tally = tally.plus(subgroup, sign * count)
        return tally

    def count(self, name: str = ROOT) -> int:
        return self._counts.get(name, 0)

    def min_tasks(self, name: str) -> int:
        return self.minimum if name == ROOT else self.tree.groups[name].min_tasks or 0

    def tasks_lacking(self, name: str) -> int:
        return max(self.min_tasks(name) - self.count(name), 0)

    def subgroups_lacking(self, name: str) -> int:
        return max(self.tree.min_subgroups(name) - self._met_children.get(name, 0), 0)

    def is_met(self, name: str = ROOT) -> bool:
        return not (self.tasks_lacking(name) or self.subgroups_lacking(name))

    def needed(self, name: str = ROOT) -> int:
        """No fewer tasks than this can meet it."""
        lacking = self.subgroups_lacking(name)
        unmet = (child for child in self.tree.children[name] if not self.is_met(child))
        cheapest = sorted(map(self.needed, unmet))[:lacking] if lacking else ()
        return max(self.tasks_lacking(name), sum(cheapest))

    def shortage(self, name: str = ROOT) -> str:
        """In words, the first thing that keeps it from being met. Empty if it is."""
        if self.subgroups_lacking(name):
            return next(filter(None, map(self.shortage, self.tree.children[name])))
        where = f" in subgroup {name}" if name else ""
        here = f"{self.count(name)} of {self.min_tasks(name)} are here{where}"
        return here if self.tasks_lacking(name) else ""

    def outermost_unmet(self, subgroup: str) -> str | None:
        """Of a subgroup and those that hold it."""
        return next((g for g in reversed(self.tree.path(subgroup)) if not self.is_met(g)), None)


def by_subgroup(members: Iterable[Allocation | Assignment]) -> Counter[str]:
    return Counter(member.task.subgroup for member in members)


class Loss(NamedTuple):
    """What the eviction of one member takes from its gang."""

    members: tuple[Allocation, ...]
    """That one, then the others that would be of no use without it."""
    of_minimum: bool
    """The gang stops. Otherwise these are extras."""


class Standing:
    """A gang as one state of the cluster has it. Making it costs a look at each subgroup."""

    def __init__(self, cluster: Cluster, name: str, manager: str) -> None:
        self._cluster, self._name, self._manager = cluster.fork(), name, manager
        self.record = record = record_of(cluster, name, manager)
        self._cohorts: Mapping[str, Cohort] = cluster.cohorts.get((name, manager), EMPTY)
        cohorts = self._cohorts.values()
        self._unnamed = record.finished if isinstance(record, Workload) else 0
        self.live = sum(cohort.live for cohort in cohorts)
        self.waiting = sum(cohort.waiting for cohort in cohorts)
        self.succeeded = sum(cohort.succeeded for cohort in cohorts) + self._unnamed

    @cached_property
    def tally(self) -> Tally:
        """Against the minimum that it must keep. If its terms state none, its members' do."""
        record, present = self.record, self.live + self.succeeded
        if record and (record.terms.min_tasks or record.subgroups):
            return self._tally(record, record.terms.min_tasks or 0)
        stated = (each or present for cohort in self._cohorts.values() for each in cohort.minimums)
        return self._tally(record, max(stated, default=1))

    def tally_for(self, source: GangRecord | WorkloadSpec, unplaced: int) -> Tally:
        """Against the minimum that it must reach when so many more tasks ask for a place."""
        everyone = 0 if source.subgroups else self.live + self.succeeded + unplaced
        return self._tally(source, source.terms.min_tasks or everyone)

    def _tally(self, source: GangRecord | WorkloadSpec | None, minimum: int) -> Tally:
        tree = tree_of(source.topology, source.subgroups) if source else tree_of(None, None)
        counts = {name: each.live + each.succeeded for name, each in self._cohorts.items()}
        counts[ROOT] = counts.get(ROOT, 0) + self._unnamed
        return Tally(tree, minimum, counts)

    def waits_for_room(self, tally: Tally) -> bool:
        """Whether it reaches this minimum only with its WAITING members. A lone one is no gang."""
        if not self.waiting or (tally.minimum <= 1 and not tally.tree.children[ROOT]):
            return False
        waiting = {name: cohort.waiting for name, cohort in self._cohorts.items()}
        return not tally.plus_all(waiting, -1).is_met()

    @property
    def is_broken(self) -> bool:
        """Whether it has live members, and is under its minimum."""
        return bool(self.live) and not self.tally.is_met()

    @property
    def spare(self) -> int:
        """At most how many members it can lose, and keep its minimum."""
        tally = self.tally
        least = Tally(tally.tree, tally.minimum, {}).needed()
        return max(min(self.live, tally.count() - least), 0)

    @cached_property
    def members(self) -> list[Allocation]:
        """The live ones, in rank order."""
        live = members_of(self._cluster, self._name, self._manager)
        return sorted(live, key=lambda member: (rank_order(member.task), member.id))

    @cached_property
    def _members_below(self) -> dict[str, list[Allocation]]:
        below: dict[str, list[Allocation]] = {}
        for member in self.members:
            for name in self.tally.tree.path(member.task.subgroup):
                below.setdefault(name, []).append(member)
        return below

    def loss(self, victim: Allocation, gone: Iterable[Allocation] = ()) -> Loss:
        """Who must go with a member, after those that are `gone`, which may be of any workload."""
        own = [e for e in gone if e.workload == self._name and e.manager == self._manager]
        tally = self.tally.plus_all(by_subgroup(own), -1)
        return self._loss(tally, victim, {each.id for each in own})

    def _loss(self, tally: Tally, victim: Allocation, gone: Container[str]) -> Loss:
        lost: dict[str, Allocation] = {}
        going, broken = [victim], None
        while going:
            tally = tally.plus_all(by_subgroup(going), -1)
            lost |= {member.id: member for member in going}
            broken = tally.outermost_unmet(victim.task.subgroup)
            peers = () if broken is None else self.members_in(broken)
            going = [member for member in peers if member.id not in gone and member.id not in lost]
        return Loss(tuple(lost.values()), broken == ROOT)

    def inseparable(self, victims: Sequence[Allocation]) -> list[list[Allocation]]:
        """Some of its members as the sets that can be spared only together."""
        tally = self.tally.plus_all(by_subgroup(victims), -1)
        sets: dict[tuple[str | None, str], list[Allocation]] = {}
        for victim in victims:
            subgroup = victim.task.subgroup
            broken = tally.plus(subgroup, 1).outermost_unmet(subgroup)
            sets.setdefault((broken, victim.id if broken is None else ""), []).append(victim)
        return list(sets.values())

    def extras(self) -> list[Allocation]:
        """Members that it can lose all at once and keep its minimum, the highest ranks first."""
        tally, extras, needed = self.tally, dict[str, Allocation](), set[str]()
        for member in reversed(self.members if self.spare else ()):
            if member.id in extras or member.task.subgroup in needed:
                continue
            loss = self._loss(tally, member, extras)
            if loss.of_minimum:
                needed.add(member.task.subgroup)
            else:
                tally = tally.plus_all(by_subgroup(loss.members), -1)
                extras |= {each.id: each for each in loss.members}
        return list(extras.values())

    def stranded(self) -> list[str]:
        """The subgroups, or the root, that have live members and are under their minimums."""
        live = (name for name, cohort in self._cohorts.items() if cohort.live)
        unmet = set(map(self.tally.outermost_unmet, live))
        return sorted(name for name in unmet if name is not None)

    def members_in(self, subgroup: str) -> list[Allocation]:
        """The live ones in it or below it, in rank order."""
        return self._members_below.get(subgroup, [])
