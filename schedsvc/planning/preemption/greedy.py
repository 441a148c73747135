"""Gives members room one node at a time, each time where it does the least harm for each."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from schedsvc.model.allocation import Allocation, Assignment
from schedsvc.model.base import Steps
from schedsvc.planning import capacity_bounds, demand
from schedsvc.planning.gangs import Kind
from schedsvc.planning.preemption.bounds import Prospect
from schedsvc.planning.preemption.harm import UNBOUNDED, capacity_in
from schedsvc.planning.preemption.node import NodeSearch
from schedsvc.planning.preemption.way import SearchContext, Way, allocations_of, completed
from schedsvc.state.load import Horizon

_MAX_MEMBERS_PLACED_SINGLY = 32
"""With more than this left, a node that can be cleared without waste is cleared at once."""
_MAX_COUNTS_ALL_TRIED = 8
_UNITS_PER_NODE = 2


class Frontier:
    """Nodes in the order of their *rates*: the least harm that they could do for each member."""

    def __init__(self, prospect: Prospect, floor: int = 0) -> None:
        self.prospect, self._floor = prospect, floor
        self._unseen = map(int, prospect.rows)
        self._heap: list[tuple[int, bool, int]] = []
        self._rates: dict[int, int] = {}
        """By row that has been seen: its entry in the heap, or -1. Other entries are outdated."""
        self._draw()

    def _draw(self) -> None:
        for row in islice(self._unseen, 1):
            heapq.heappush(self._heap, (max(self.prospect.floor(row), self._floor), True, row))

    def pop(self, limit: int) -> tuple[int, int] | None:
        """A row and its rate, if one is under the limit."""
        while self._heap and self._heap[0][0] < limit:
            rate, is_new, row = heapq.heappop(self._heap)
            if is_new:
                self._draw()
            if self._rates.get(row) == (None if is_new else rate):
                self._rates[row] = -1
                return row, rate
        return None

    def put(self, row: int, rate: int) -> None:
        self._rates[row] = rate
        heapq.heappush(self._heap, (rate, False, row))


def member_by_member(context: SearchContext, prospects: Sequence[Prospect]) -> Steps[Way | None]:
    """`prospects` are by kind."""
    way, needed = Way(context.request.draft), context.request.work.needed
    kinds, changed = list(zip(context.request.kinds, prospects, strict=True)), set[int]()
    while kinds and len(way.members) < needed:
        before, stuck = len(way.members), []
        for kind, prospect in kinds:
            done = len(way.members)
            way = yield from _place_kind(context, way, kind[: needed - done], prospect, changed)
            left = kind[len(way.members) - done :]
            # A member that is placed later may be the neighbour that these lack.
            if left and context.traits(left).order_matters:
                stuck.append((left, prospect))
        kinds = stuck if len(way.members) > before else []
    return way if len(way.members) == needed else None


def _place_kind(
    context: SearchContext, way: Way, left: Kind, prospect: Prospect, changed: set[int]
) -> Steps[Way]:
    """As many as it can. `changed` gathers the rows that members or victims lie on."""
    frontier, row_of, news = Frontier(prospect), way.trial.cluster.table().rows, set(changed)
    starts_over = bool(left) and context.traits(left).order_matters
    while left:
        step = yield from _in_free_room(context, way, left[0])
        if step is None:
            if starts_over:
                checks = context.placer.compiled(left[0]).checks
                rows = demand.could_pass(way.trial.cluster, checks)
                frontier, news = Frontier(prospect.within(rows)), set(changed)
            for row in sorted(news):
                if _has_more_to_give(context, way, frontier.prospect, row):
                    frontier.put(row, 0)
            news = set()
            step = yield from next_step(context, way, left, frontier, UNBOUNDED)
        if step is None:
            break
        fresh = allocations_of(step.taken.victims[len(way.taken.victims) :])
        rows_left = {row_of[e.node] for e in (*fresh, step.members[-1]) if e.node in row_of}
        news |= rows_left
        changed |= rows_left
        way, left = step, left[len(step.members) - len(way.members) :]
    return way


def sparing_the_lines(context: SearchContext, prospects: Sequence[Prospect]) -> Steps[Way | None]:
    """Where the least harmful nodes would use up what one queue can give before the gang is whole.
    Each step goes to the node that takes the least of what its queues have left to give."""
    way, needed = Way(context.request.draft), context.request.work.needed
    for kind, prospect in zip(context.request.kinds, prospects, strict=True):
        left, rows = kind[: needed - len(way.members)], prospect.rows
        while left:
            step = yield from _in_free_room(context, way, left[0])
            if step is None:
                strain = (
                    context.bounds.strain(way.taken, context.leeway)[rows] / prospect.most[rows]
                )
                rows = rows[np.argsort(strain, kind="stable")]
            while step is None and len(rows):
                frontier = Frontier(prospect._replace(rows=rows[:1]))
                step = yield from next_step(context, way, left, frontier, UNBOUNDED)
                if step is None or not _has_more_to_give(context, step, prospect, rows.item(0)):
                    rows = rows[1:]
            if step is None:
                break
            way, left = step, left[len(step.members) - len(way.members) :]
    return way if len(way.members) == needed else None


def _has_more_to_give(context: SearchContext, way: Way, prospect: Prospect, row: int) -> bool:
    residents = context.candidates.residents.on_row[row]
    is_cleared = all(each.allocation.id in way.taken.by_id for each in residents)
    return bool(prospect.most[row]) and (context.request.reaches_far or not is_cleared)


def _in_free_room(context: SearchContext, way: Way, member: Assignment) -> Steps[Way | None]:
    if not capacity_bounds.slots(way.trial.cluster.table(), member.task.shape, Horizon.LATER).any():
        return None
    trial = way.trial.trial()
    result = context.placer.place(trial, member)
    yield
    if not isinstance(result, Allocation):
        return None
    return (yield from completed(context, way, trial, way.taken, [result]))


def next_step(
    context: SearchContext, way: Way, left: Kind, frontier: Frontier, limit: int
) -> Steps[Way | None]:
    """The step with the lowest rate under the limit. The frontier learns what nodes really cost."""
    best: Way | None = None
    seen, is_lone = [], context.request.is_lone
    names, is_large = way.trial.cluster.table().names, len(left) > _MAX_MEMBERS_PLACED_SINGLY
    most = len(left) if not is_lone and context.can_share_a_step(left) else 1
    while entry := frontier.pop(limit):
        row, floor = entry
        is_good_enough = best and is_large and capacity_in(limit) <= capacity_in(floor)
        if is_good_enough or not context.spend(_UNITS_PER_NODE, has_answer=best is not None):
            seen.append(entry)
            break
        floor = max(floor, frontier.prospect.floor(row))
        for count in _counts(min(most, frontier.prospect.most.item(row))):
            search = NodeSearch(context, way, names[row], left[:count])
            bar = limit if best is None else limit * count
            if step := (yield from search.best(bar, best is not None, is_last=is_lone)):
                best, limit = step, (step.taken.harm - way.taken.harm) // count
                if limit <= floor or (is_large and capacity_in(limit) <= capacity_in(floor)):
                    break
        if best:
            seen.append((row, limit))
    for row, rate in seen:
        if best is None or names[row] != best.members[-1].node:
            frontier.put(row, rate)
    return best


def _counts(most: int) -> Iterator[int]:
    """How many members to ask of a node at once: by halves, and then each of the last few."""
    while most:
        yield most
        most = most - 1 if most <= _MAX_COUNTS_ALL_TRIED else max(most // 2, _MAX_COUNTS_ALL_TRIED)
