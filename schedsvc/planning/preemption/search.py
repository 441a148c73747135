"""The least harmful room for a task or a gang, with the victims under one ceiling.

Members are given room where it does the least harm for each. For a lone task that is the optimum.
A gang then spares the victims that it can do without, and tries other sets of the most likely ones.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from schedsvc.model.base import Steps
from schedsvc.model.gang import ROOT
from schedsvc.placement.quota import bounds_of
from schedsvc.planning import capacity_bounds
from schedsvc.planning.placer import Barred
from schedsvc.planning.preemption import greedy, whole_gang
from schedsvc.planning.preemption.bounds import Prospect
from schedsvc.planning.preemption.harm import UNBOUNDED, HarmPart
from schedsvc.planning.preemption.stability import is_stable
from schedsvc.planning.preemption.way import SearchContext, Way
from schedsvc.planning.topology import Level, Levels, keys_to_try
from schedsvc.planning.work import Work
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon


class _Domain(NamedTuple):
    """Nodes that the work's topology lets it lie within."""

    floor: int
    """No victims there do less harm."""
    spread: int
    """The harm of its being above the preferred level."""
    fence: Barred | None
    prospects: Sequence[Prospect]
    """By kind."""


def is_conceivable(context: SearchContext) -> bool:
    """By arithmetic alone."""
    if _floor_for_limits(context) is None:
        return False
    context.candidates.notes.could_meet_limits = True
    request, most = context.request, 0
    for kind, rows in zip(request.kinds, request.rows, strict=True):
        most += min(len(kind), int(context.bounds.most(kind[0].task.shape, rows).sum()))
    return most >= request.work.needed


def _floor_for_limits(context: SearchContext) -> int | None:
    """None if no victims could bring the work's queues within their limits."""
    rights, floor = context.rights, 0
    for bound in bounds_of(rights.cluster, rights.work.terms):
        if bound.yields_to_eviction and bound.is_passed_by(rights.least_charge):
            excess = bound.needed(rights.least_charge) - bound.left
            payers = context.bounds.payers(bound, excess)
            if payers.total < excess:
                return None
            floor = max(floor, payers.floor)
    return floor


def least_harmful(context: SearchContext) -> Steps[Way | None]:
    """In any domain that the work's topology allows."""
    best, least, budget = None, UNBOUNDED, context.placer.budget
    for domain in (yield from _domains(context)):
        if domain.floor + domain.spread >= least or not context.spend(1, best is not None):
            break
        inner = (
            context._replace(placer=context.placer.inside(domain.fence))
            if domain.fence
            else context
        )
        spent, search = budget.spent, _for_one_task if context.request.is_lone else _for_a_gang
        way = yield from search(inner, domain, least - domain.spread)
        if best:
            context.polish.spend(budget.spent - spent)
        if way and way.taken.harm + domain.spread < least:
            best, least = way, way.taken.harm + domain.spread
    return best


def _for_one_task(context: SearchContext, domain: _Domain, limit: int) -> Steps[Way | None]:
    frontier = greedy.Frontier(domain.prospects[0], domain.floor)
    return greedy.next_step(
        context, Way(context.request.draft), context.request.kinds[0], frontier, limit
    )


def _for_a_gang(context: SearchContext, domain: _Domain, _limit: int) -> Steps[Way | None]:
    way = None
    if not context.request.work.subgroups:
        way = yield from greedy.member_by_member(context, domain.prospects)
        if way is None and context.candidates.notes.was_denied and context.candidates.lenders:
            way = yield from greedy.sparing_the_lines(context, domain.prospects)
    if way is None and not _are_alike(context):
        way = yield from whole_gang.around_a_placement(context, domain.prospects)
    if way:
        way = yield from whole_gang.trimmed(context, way)
        if not (yield from is_stable(context, way)):
            way = None
    if way and (way.taken.harm <= domain.floor or _steps_are_independent(context, domain, way)):
        return way
    return (yield from whole_gang.recombined(context, domain.prospects, way))


def _are_alike(context: SearchContext) -> bool:
    """Whether members are all of one size, and mind neither their order nor each other."""
    kinds = context.request.kinds
    return (
        len(kinds) == 1
        and not context.request.work.subgroups
        and context.can_share_a_step(kinds[0])
    )


def _steps_are_independent(context: SearchContext, domain: _Domain, way: Way) -> bool:
    """Whether each member needs a node to itself, and no node's victims bear on another's."""
    if not _are_alike(context) or domain.prospects[0].most.max(initial=0) > 1:
        return False
    notes, columns = context.candidates.notes, context.candidates.columns
    is_tied = context.request.reaches_far or columns.in_gang.any() or columns.is_movable.any()
    return not (is_tied or notes.was_denied)


def _domains(context: SearchContext) -> Steps[list[_Domain]]:
    """Those that could do, the most promising first."""
    request, prospects, domains = context.request, [], []
    cluster, work, far = request.draft.cluster, request.work, request.reaches_far
    for kind, rows in zip(request.kinds, request.rows, strict=True):
        singly = request.is_lone or not context.can_share_a_step(kind)
        prospects.append(context.bounds.prospect(kind[0].task.shape, rows, singly, far))
        yield
    for_limits = _floor_for_limits(context) or 0
    for level, fence in _fences(cluster, work, prospects):
        inside = [each.within(~fence.rows) for each in prospects] if fence else prospects
        mosts = (
            min(len(kind), int(e.most.sum())) for kind, e in zip(request.kinds, inside, strict=True)
        )
        if sum(mosts) >= work.needed:
            floor = max(for_limits, _floor(context, inside[0]) if len(inside) == 1 else 0)
            domains.append(_Domain(floor, level * HarmPart.SPREAD.unit, fence, inside))
        yield
    return sorted(domains, key=lambda domain: domain.floor + domain.spread)


def _fences(
    cluster: Cluster, work: Work, prospects: Sequence[Prospect]
) -> Iterator[tuple[int, Barred | None]]:
    """Each with a number that grows with how far it is from the preferred level."""
    if not work.tree.has_topology:
        yield 0, None
        return
    levels, subgroup = Levels(cluster, work), work.members[0].task.subgroup
    if len(work.members) == 1 and levels.is_anchored(subgroup):
        yield from enumerate(levels.surroundings(subgroup))
        return
    all_keys = keys_to_try(work.topology) if work.topology else [()]
    for level, keys in enumerate(all_keys):
        fences: Iterable[Barred | None] = [levels.around(ROOT, keys, None) if keys else None]
        if keys and fences == [None]:
            domains = levels.at(keys)
            fences = (domains.fence([code], None, ROOT) for code in range(domains.size))
        for fence in fences:
            if level and len(prospects) == 1:
                yield (
                    2 * level - 1,
                    _fewest(levels.at(all_keys[0]), fence, prospects[0], work.needed),
                )
            yield 2 * level, fence


def _fewest(preferred: Level, outer: Barred | None, prospect: Prospect, needed: int) -> Barred:
    """As few domains of the preferred level as could do. Of equals, those that stop the least."""
    most = preferred.totals(prospect.most, outer)
    stopped = [
        np.bincount(preferred.codes, part * prospect.most, preferred.size + 1)[:-1] / most.clip(1)
        for part in prospect.least[: HarmPart.SPREAD]
    ]
    order = np.lexsort((*stopped[::-1], -most))
    count = int(np.searchsorted(most[order].cumsum(), needed)) + 1
    return preferred.fence(order[:count].tolist(), outer, ROOT)


def _floor(context: SearchContext, prospect: Prospect) -> int:
    """The least harm that room for members of one kind could do, on its cheapest nodes."""
    request, rates = context.request, list[int]()
    table, shape = request.draft.cluster.table(), request.kinds[0][0].task.shape
    free = np.minimum(capacity_bounds.slots(table, shape, Horizon.LATER), prospect.most)
    lacking = 1 if request.is_lone else request.work.needed - int(free.sum())
    for row in map(int, prospect.rows):
        if lacking <= 0:
            break
        count = min(lacking, prospect.most.item(row))
        rates.append(prospect.floor(row) * count)
        lacking -= count
    # A victim that lies on several nodes counts in the floor of each.
    is_shared = request.reaches_far or context.candidates.columns.in_gang.any()
    return max(rates, default=0) if is_shared else sum(rates)
