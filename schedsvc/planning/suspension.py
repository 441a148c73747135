"""Which running work a queue may suspend for waiting work whose turn comes well before.

This only offers victims. The search in `preemption` takes them or others, under all its rules.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from schedsvc.model.allocation import Allocation, Assignment, State
from schedsvc.model.base import Amounts, Steps
from schedsvc.model.budget import Budget
from schedsvc.model.task import Shape, Terms
from schedsvc.placement.order import Turn, handicap_ms
from schedsvc.placement.plugins.windows import could_come_back
from schedsvc.placement.quota import effective_priority
from schedsvc.placement.rules import Rules
from schedsvc.placement.runtimes import expected_stay_ms, served_ms
from schedsvc.planning import capacity_bounds
from schedsvc.planning.demand import reach_of
from schedsvc.planning.residents import residents_of
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon

LONG_SERVED_MS = 7 * 24 * 3_600_000
"""Work that has run this long suspends nobody. Otherwise endless work would take turns for ever."""
_RESIDENTS_PER_UNIT = 20


class _Rival(NamedTuple):
    """A gang, or a task that can go alone."""

    turn_ms: int
    name: str
    free_from_ms: int
    """The end of its least run."""
    members: Sequence[Allocation]


class Suspendable(NamedTuple):
    """The ids of allocations that may be suspended."""

    fewest: frozenset[str] = frozenset()
    """Of those whose turns come last, enough to free the amounts that are needed."""
    everyone: frozenset[str] = frozenset()
    retry_ms: int | None = None
    """When more will have had their least run."""


def least_run_ms(cluster: Cluster, terms: Terms) -> int | None:
    """None unless work on these terms can suspend other work."""
    queue = cluster.queues.get(terms.queue)
    return None if queue is None or terms.never_preempts else queue.suspend_after_ms


class Suspensions:
    """Serves one pass."""

    def __init__(self, draft: Draft, rules: Rules, budget: Budget) -> None:
        self._draft, self._rules, self._budget = draft, rules, budget
        self._rivals: dict[tuple[str, int], list[_Rival]] = {}

    def offer(
        self, member: Assignment, turn: Turn, shapes: Iterable[Shape], needed: int
    ) -> Steps[Suspendable]:
        """For so many tasks of these shapes, on the terms of this one. Nobody, if all of them
        would free too little."""
        cluster, now_ms = self._draft.cluster, self._draft.now_ms
        behind, retries = list[_Rival](), list[int]()
        for rival in (yield from self._rivals_of(member.terms)):
            if rival.turn_ms <= turn.suspends_after_ms:
                break
            if rival.free_from_ms > now_ms:
                retries.append(rival.free_from_ms)
            elif cluster.allocations.get(rival.members[0].id) is rival.members[0]:
                behind.append(rival)
        if cluster.windows:
            back_ms = now_ms + expected_stay_ms(cluster, member.task, member.terms)
            behind = [
                rival
                for rival in behind
                if all(could_come_back(cluster, each, now_ms, back_ms) for each in rival.members)
            ]
        self._budget.spend(len(behind) // _RESIDENTS_PER_UNIT)
        fewest = _Count(cluster, self._rules, shapes).fewest(behind, needed) if behind else None
        if fewest is None:
            return Suspendable(retry_ms=min(retries, default=None))
        return Suspendable(_ids(fewest or behind), _ids(behind), min(retries, default=None))

    def _rivals_of(self, terms: Terms) -> Steps[list[_Rival]]:
        """The queue's resumable work of the same priority, the last in turn first."""
        cluster = self._draft.cluster
        key = terms.queue, effective_priority(cluster, terms)
        if key not in self._rivals:
            units: dict[str, list[Allocation]] = {}
            for each in (yield from self._resumable(*key)):
                is_gang = (each.terms.min_tasks or 1) > 1 or each.task.subgroup
                units.setdefault(each.workload if is_gang else each.id, []).append(each)
            rivals = []
            for name, members in units.items():
                rivals.append(self._rival(name, members, least_run_ms(cluster, terms) or 0))
                yield
            self._rivals[key] = sorted(rivals, reverse=True)
        return self._rivals[key]

    def _resumable(self, queue: str, priority: int) -> Steps[list[Allocation]]:
        cluster, found = self._draft.cluster, list[Allocation]()
        residents = yield from residents_of(cluster)
        codes = [
            code
            for code in residents.tiers_by_queue.get(queue, ())
            if (tier := residents.tiers[code]).is_evictable
            and not (tier.critical or tier.never_reclaimed)
            and effective_priority(cluster, Terms(queue, tier.priority)) == priority
        ]
        present = np.zeros(len(residents.tiers), np.bool_)
        present[codes] = True
        tiers = {residents.tiers[code] for code in codes}
        for row in np.unique(residents.rows[present[residents.tier_codes]]).tolist():
            found += (e.allocation for e in residents.on_row[row] if e.tier in tiers)
            yield
        self._budget.spend(len(found) // _RESIDENTS_PER_UNIT)
        return [each for each in found if _can_resume(cluster, each)]

    def _rival(self, name: str, members: Sequence[Allocation], least_ms: int) -> _Rival:
        cluster, first = self._draft.cluster, min(members, key=lambda each: each.task.key)
        served = served_ms(first, self._draft.now_ms)
        handicap = handicap_ms(cluster, first.task.shape, first.terms, served)
        free_from_ms = max(each.start_ms for each in members) + least_ms
        turn_ms = cluster.workloads[first.workload].enqueue_ms + handicap
        return _Rival(turn_ms, name, free_from_ms, members)


def _can_resume(cluster: Cluster, allocation: Allocation) -> bool:
    """Only enqueued work comes back by itself."""
    workload = cluster.workloads.get(allocation.workload)
    return (
        allocation.state in (State.ASSIGNED, State.RUNNING)
        and allocation.terms.resume_cost_ms is not None
        and workload is not None
        and workload.manager == allocation.manager
        and workload.terms.requeue
    )


def _ids(rivals: Iterable[_Rival]) -> frozenset[str]:
    return frozenset([member.id for rival in rivals for member in rival.members])


class _Count:
    """At most how many waiting tasks the nodes could take, as rivals leave and come back."""

    def __init__(self, cluster: Cluster, rules: Rules, shapes: Iterable[Shape]) -> None:
        shapes = list(shapes)
        self._suitable = np.logical_or.reduce([reach_of(cluster, rules, e).rows for e in shapes])
        self._size, table = capacity_bounds.smallest(shapes), cluster.table()
        self._rows = table.rows
        self._free = [capacity_bounds.free(table, n, Horizon.LATER).tolist() for n, _ in self._size]
        slots = [capacity_bounds.slots(table, shape, Horizon.LATER) for shape in shapes]
        self._slots = int(np.maximum.reduce(slots)[self._suitable].sum())

    def fewest(self, rivals: Sequence[_Rival], needed: int) -> list[_Rival] | None:
        """Takes them in order until there is room, and then spares those that it can. Empty if
        amounts are not what is lacking."""
        taken = []
        for rival in rivals:
            if self._slots >= needed:
                break
            taken.append(rival)
            self._change(rival, 1)
        if self._slots < needed:
            return None
        kept = []
        for rival in reversed(taken):
            self._change(rival, -1)
            if self._slots < needed:
                self._change(rival, 1)
                kept.append(rival)
        return kept

    def _change(self, rival: _Rival, sign: int) -> None:
        for member in rival.members:
            row = self._rows.get(member.node)
            if row is not None and self._suitable[row]:
                self._slots -= self._slots_on(row)
                for free, amount in zip(self._free, _freed(member, self._size), strict=True):
                    free[row] += sign * amount
                self._slots += self._slots_on(row)

    def _slots_on(self, row: int) -> int:
        pairs = zip(self._free, self._size, strict=True)
        slots: int = min([free[row] // amount for free, (_, amount) in pairs], default=0)
        return slots


def _freed(allocation: Allocation, size: Amounts) -> Iterator[int]:
    """At most: a share is taken to free its whole device."""
    resources = dict(allocation.task.shape.resources)
    resources[capacity_bounds.WHOLE_DEVICES] = len(allocation.devices)
    return (resources.get(name, 0) for name, _ in size)
