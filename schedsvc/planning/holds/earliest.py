"""Finds on the timeline when a workload's minimum will first fit, and where.

For equal tasks that mind only amounts, that is arithmetic. Otherwise the nodes that clear soonest
are emptied on a fork, and the minimum is really placed there.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from operator import le
from typing import NamedTuple

import numpy as np

from schedsvc.model.allocation import Allocation
from schedsvc.model.base import Amounts, Steps
from schedsvc.model.cards import partitions_of
from schedsvc.model.device import WHOLE, DeviceGrant, peak_use
from schedsvc.model.rejection import Rejection
from schedsvc.model.runtimes import NEVER_MS
from schedsvc.model.task import Shape
from schedsvc.placement.forced_exits import leaves_ms
from schedsvc.placement.quota import BoundKind, bounds_of, quota_charge
from schedsvc.placement.timeline import BoundTimeline, Openings, Timeline, slots_in, staying
from schedsvc.planning import capacity_bounds, gangs, topology
from schedsvc.planning.demand import reach_of
from schedsvc.planning.likeness import likeness, traits_of
from schedsvc.planning.placer import Barred, Placer
from schedsvc.planning.preemption.way import without
from schedsvc.planning.work import Work
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon
from schedsvc.state.table import Ints, Mask

_DOMAINS_TRIED = 3
_MAX_SPARE_NODES_CLEARED = 64
_NODES_PER_UNIT = 100


class Berth(NamedTuple):
    """Room that will be free for a workload."""

    start_ms: int
    kept: Mapping[str, Amounts | None]
    """By node. None is all of the node: it takes more than amounts to let the workload in."""
    charge: Amounts
    """What its queue will pay, if any limit counts that."""


class _Ask(NamedTuple):
    """What each task of one shape needs, and where it could run."""

    shape: Shape
    tasks: int
    room: dict[str, int]
    charge: Mapping[str, int]
    suitable: Mask


class EarliestRoom:
    """The search for one workload, in one state."""

    def __init__(self, draft: Draft, placer: Placer, work: Work) -> None:
        self._draft, self._placer, self._work = draft, placer, work
        shapes = Counter(member.task.shape for member in work.members)
        traits = traits_of(draft.cluster, placer.rules, shapes)
        firsts: dict[Hashable, Shape] = {}
        for shape in list(shapes):
            if (first := firsts.setdefault(likeness(shape, traits), shape)) is not shape:
                shapes[first] += shapes.pop(shape)
        self._asks = [ask for each in shapes.items() if (ask := self._ask(*each))]
        minds_others = traits.order_matters and work.needed > 1
        self._is_arithmetic = len(shapes) == 1 and not (minds_others or work.subgroups)
        self._names = tuple(sorted({name for ask in self._asks for name in ask.room}))
        least = [min(ask.room.get(name, 0) for ask in self._asks) for name in self._names]
        self._need = np.array(least, np.int64)
        """What each of its tasks needs at least."""

    @property
    def suitable(self) -> Mask:
        """The nodes that could take one of its tasks if they were empty."""
        masks = [ask.suitable for ask in self._asks] or [self._draft.cluster.table().named(())]
        rows: Mask = np.logical_or.reduce(masks) if len(masks) > 1 else masks[0]
        return rows

    def find(self, allowed: Mask) -> Steps[Berth | None]:
        """None if these nodes, or its queue's limits, are never expected to have the room."""
        draft, rows = self._draft, (allowed & self.suitable).nonzero()[0]
        charge, floor_ms = yield from self._under_limits()
        if not len(rows) or floor_ms == NEVER_MS:
            return None
        self._placer.budget.spend(2 + len(rows) // _NODES_PER_UNIT)
        timeline = yield from Timeline.of(draft.cluster, draft.now_ms, self._names, rows)
        most = self._most_on(rows)
        openings = timeline.openings(self._need, most)
        yield
        for start_ms, inside in (yield from self._soonest_domains(openings)):
            start_ms = max(start_ms, floor_ms)
            if self._is_arithmetic:
                kept = self._count_out(timeline, start_ms, most * inside[rows])
                if not self._unexplained(timeline, kept):
                    return Berth(start_ms, kept, charge)
            if found := (yield from self._try_out(openings, inside)):
                return self._berth(timeline, found, floor_ms, charge)
        return None

    def _ask(self, shape: Shape, count: int) -> _Ask | None:
        cluster, compiled = self._draft.cluster, self._placer.rules.compiled(shape, Horizon.EMPTY)
        suitable = reach_of(cluster, self._placer.rules, shape).rows.copy()
        if not suitable.any():
            return None
        grants = compiled.fit(cluster, cluster.table().states[suitable.argmax()])
        if isinstance(grants, Rejection):
            return None
        room = Counter(dict(shape.resources))
        for (driver, _), use in peak_use(grants).items():
            # Of shares, as many count on a device as fit there.
            room[driver] += WHOLE // max(WHOLE // max(use.quota_milli, 1), 1)
        return _Ask(shape, count, room, quota_charge(cluster, shape, grants), suitable)

    def least_charge(self) -> Counter[str]:
        """What its queue would pay for a minimum of the cheapest tasks."""
        charge: Counter[str] = Counter()
        for name in {name for ask in self._asks for name in ask.charge}:
            left = self._work.needed
            for amount, tasks in sorted((ask.charge.get(name, 0), ask.tasks) for ask in self._asks):
                charge[name], left = charge[name] + amount * min(tasks, left), max(left - tasks, 0)
        return +charge

    def _under_limits(self) -> Steps[tuple[Amounts, int]]:
        """What the minimum will be charged at least, and when its queue can take that."""
        cluster, now_ms = self._draft.cluster, self._draft.now_ms
        bounds = [b for b in bounds_of(cluster, self._work.terms) if b.kind != BoundKind.GUARANTEE]
        if not bounds:
            return (), now_ms
        charge = self.least_charge()
        floor_ms = now_ms
        for bound in (each for each in bounds if each.is_passed_by(charge)):
            timeline = yield from BoundTimeline.of(cluster, now_ms, bound)
            floor_ms = max(floor_ms, timeline.ready_ms(bound.needed(charge)))
        return tuple(sorted(charge.items())), floor_ms

    def _most_on(self, rows: Ints) -> Ints:
        table = self._draft.cluster.table()
        slots = [capacity_bounds.slots(table, ask.shape, Horizon.EMPTY)[rows] for ask in self._asks]
        return np.minimum(sum(slots[1:], slots[0]), self._work.needed)

    def _soonest_domains(self, openings: Openings) -> Steps[list[tuple[int, Mask]]]:
        """The first few of the domains that it may use, by when they have enough openings."""
        cluster, work = self._draft.cluster, self._work
        found = []
        for placer in topology.bounds(cluster, self._placer, work):
            fences = [each.rows for each in placer.within if isinstance(each, Barred)]
            inside = ~fences[0] if fences else ~cluster.table().named(())
            own = inside[openings.rows]
            last = openings.counts[own].cumsum().searchsorted(work.needed)
            if last < np.count_nonzero(own):
                found.append((int(openings.times[own][last]), inside))
            self._placer.budget.spend()
            yield
        return sorted(found, key=lambda each: each[0])[:_DOMAINS_TRIED]

    def _count_out(self, timeline: Timeline, start_ms: int, most: Ints) -> dict[str, Amounts]:
        """It takes the nodes that hang on the fewest exits. Of those that hang on one or none it
        takes the fullest, and so leaves idle room to others."""
        need, rows = self._need, timeline.rows
        slots = np.minimum(slots_in(timeline.room_at(start_ms), need), most)
        idle = (timeline.room_at(self._draft.now_ms) / need).min(axis=1, initial=np.inf)
        usable = slots.nonzero()[0]
        usable = usable[
            np.lexsort((idle[usable], np.maximum(timeline.exits_by(start_ms)[usable], 1)))
        ]
        names, kept, left = self._draft.cluster.table().names, {}, self._work.needed
        amounts: dict[int, Amounts] = {}
        for row, count in zip(rows[usable].tolist(), slots[usable].tolist(), strict=True):
            count = min(count, left)
            if count not in amounts:
                amounts[count] = tuple(zip(self._names, (need * count).tolist(), strict=True))
            kept[names[row]] = amounts[count]
            if not (left := left - count):
                break
        return kept

    def _unexplained(self, timeline: Timeline, kept: Mapping[str, Amounts]) -> list[str]:
        """The nodes that have these amounts free already, and yet take none of its tasks."""
        cluster, rules = self._draft.cluster, self._placer.rules
        table, room = cluster.table(), timeline.room_at(self._draft.now_ms)
        compiled = [rules.compiled(ask.shape, Horizon.LATER) for ask in self._asks]
        roomy = np.flatnonzero((room >= self._need).all(axis=1))
        found = []
        for row, free in zip(timeline.rows[roomy].tolist(), room[roomy].tolist(), strict=True):
            node = table.states[row]
            amounts = kept.get(node.name)
            has_room = amounts is not None and all(map(le, [n for _, n in amounts], free))
            if has_room and all(each.reject(cluster, node) for each in compiled):
                found.append(node.name)
        return found

    def _try_out(self, openings: Openings, inside: Mask) -> Steps[Sequence[Allocation]]:
        """Places the minimum on the fewest nodes that could do, or on twice as many, and so on."""
        work, own = self._work, inside[openings.rows]
        rows = list(dict.fromkeys(openings.rows[own].tolist()))
        enough = openings.counts[own].cumsum().searchsorted(work.needed) + 1
        fewest = len(set(openings.rows[own][:enough].tolist()))
        cleared, done = self._unbounded(), 0
        states = list(cleared.cluster.table().states)
        most = min(len(rows), 2 * work.needed + _MAX_SPARE_NODES_CLEARED)
        while done < most and self._placer.budget.left > 0:
            more = rows[done : max(2 * done, fewest)]
            done += len(more)
            leaving = [each for row in more for each in self._leavers(staying(states[row]))]
            self._placer.budget.spend(len(leaving))
            cleared = yield from without(cleared, leaving)
            fence = Barred(~cleared.cluster.table().named(states[row].name for row in rows[:done]))
            placer = self._placer.inside(fence).waiting(cleared.next_id())
            placed = yield from gangs.place_minimum(cleared.trial(), placer, work)
            if isinstance(placed, list):
                return placed
        return ()

    def _unbounded(self) -> Draft:
        """A fork without holds or limits, which the timeline has already allowed for."""
        trial = self._draft.trial()
        for hold in trial.cluster.holds.values():
            trial.remove(hold)
        for name in trial.cluster.lineage(self._work.terms.queue):
            if queue := trial.cluster.queues.get(name):
                trial.put(queue, quota=(), limit=(), user_limit=())
        return trial

    def _leavers(self, residents: Iterable[Allocation]) -> list[Allocation]:
        others = (each for each in residents if each.workload != self._work.name)
        cluster, now_ms = self._draft.cluster, self._draft.now_ms
        mortal = (each for each in others if leaves_ms(cluster, each, now_ms) < NEVER_MS)
        return sorted(mortal, key=lambda each: each.id)

    def _berth(
        self, timeline: Timeline, placed: Sequence[Allocation], floor_ms: int, charge: Amounts
    ) -> Berth | None:
        """Keeps what a trial placement took, from when the timeline has that free."""
        cluster, now_ms = self._draft.cluster, self._draft.now_ms
        kept = _amounts_by_node(self._draft.cluster, placed, self._names)
        needs, rows = (
            np.zeros((len(timeline.rows), len(self._names)), np.int64),
            cluster.table().rows,
        )
        for node, amounts in kept.items():
            needs[timeline.rows.searchsorted(rows[node])] = [amount for _, amount in amounts]
        times, whole = [floor_ms, int(timeline.ready_ms(needs).max())], set[str]()
        for node in self._unexplained(timeline, kept):
            whole.add(node)  # Who is in the way is not known, but it takes at least one exit.
            leavers = self._leavers(staying(cluster.nodes[node]))
            times.append(
                min((leaves_ms(cluster, each, now_ms) for each in leavers), default=now_ms)
            )
        if max(times) == NEVER_MS:
            return None
        return Berth(max(times), {n: None if n in whole else kept[n] for n in kept}, charge)


def _amounts_by_node(
    cluster: Cluster, placed: Sequence[Allocation], names: Sequence[str]
) -> dict[str, Amounts]:
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    grants: defaultdict[str, list[DeviceGrant]] = defaultdict(list)
    for each in placed:
        totals[each.node].update(dict(each.task.shape.resources))
        grants[each.node] += each.devices
    for node, held in grants.items():
        card_of = partitions_of(cluster.nodes[node].node.device_lists).card_key
        for driver, _ in {card_of(grant.key) for grant in held}:
            totals[node][driver] += WHOLE
    return {node: tuple((name, total[name]) for name in names) for node, total in totals.items()}
