"""Searches that take a set of victims as given, and ask the gang planner whether it is enough."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby

from schedsvc.model.allocation import Allocation
from schedsvc.model.base import Steps
from schedsvc.planning import capacity_bounds
from schedsvc.planning.gangs import BUDGET_SPENT, could_fit, place_minimum
from schedsvc.planning.placer import Placer
from schedsvc.planning.preemption.bounds import Prospect
from schedsvc.planning.preemption.findings import Notes
from schedsvc.planning.preemption.harm import UNBOUNDED
from schedsvc.planning.preemption.node import NodeSearch
from schedsvc.planning.preemption.room_sums import RoomSums
from schedsvc.planning.preemption.stability import is_stable
from schedsvc.planning.preemption.victims import NOBODY, Victim, VictimSet
from schedsvc.planning.preemption.way import (
    RoomRequest,
    SearchContext,
    Way,
    allocations_of,
    completed,
    placed_as_before,
    unplaced,
    without,
)
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon

_MAX_VICTIMS_ALWAYS_TRIMMED = 64
_MAX_VICTIMS_COMBINED = 12
_UNITS_TO_RECOMBINE = 1000
_UNITS_PER_FIT = 500
_UNITS_PER_MEMBER = 8


def fit(
    request: RoomRequest, placer: Placer, trial: Draft, notes: Notes | None = None
) -> Steps[list[Allocation] | None]:
    """Places the minimum in the room that a trial has, or leaves it as it was."""
    work = request.work
    if len(work.members) > 1 and not (
        yield from could_fit(trial, placer, request.kinds, work.needed)
    ):
        return None
    placed = yield from place_minimum(trial, placer, work)
    if isinstance(placed, list):
        return placed
    if notes and placed.code == BUDGET_SPENT.code:
        notes.was_cut_short = True
    return None


def _fit_briefly(context: SearchContext, trial: Draft) -> Steps[list[Allocation] | None]:
    units = _UNITS_PER_FIT + _UNITS_PER_MEMBER * len(context.request.work.members)
    return fit(context.request, context.placer.limited(units), trial, context.candidates.notes)


def _with_exactly(
    context: SearchContext, taken: VictimSet, like: Sequence[Allocation] = ()
) -> Steps[Way | None]:
    """The way with these victims, if there is one. It first tries the places that are given."""
    cleared = yield from without(context.request.draft, taken.allocations())
    trial = cleared.trial()
    members = (yield from placed_as_before(context, trial, like)) if like else None
    if members is None:
        trial = cleared.trial()
        members = yield from _fit_briefly(context, trial)
    return (
        members
        and (yield from completed(context, Way(context.request.draft), trial, taken, members))
    ) or None


def _likely_rows(prospects: Sequence[Prospect]) -> list[int]:
    """The best for each kind first."""
    ranked = sorted(entry for each in prospects for entry in enumerate(each.rows.tolist()))
    return list(dict.fromkeys(row for _, row in ranked))


def _victims_on(context: SearchContext, rows: Iterable[int]) -> Iterator[Victim]:
    candidates = context.candidates
    for row in rows:
        for resident in candidates.residents.on_row[row]:
            yield from candidates.victims(resident, context.ceiling, NOBODY)


def around_a_placement(context: SearchContext, prospects: Sequence[Prospect]) -> Steps[Way | None]:
    """Clears ever more nodes until the gang fits, and then finds victims for the nodes it got."""
    rows, cleared, done = _likely_rows(prospects), context.request.draft, 0
    while done < len(rows):
        more = rows[done : max(2 * done, 1)]
        done += len(more)
        present = cleared.cluster.allocations
        victims = {e.id: e for e in allocations_of(_victims_on(context, more)) if e.id in present}
        if not context.spend(len(victims) + len(more), has_answer=False):
            break
        cleared = yield from without(cleared, victims.values())
        trial, notes = cleared.trial(), context.candidates.notes
        is_last = done == len(rows)
        search = (
            fit(context.request, context.placer, trial, notes)
            if is_last
            else _fit_briefly(context, trial)
        )
        if members := (yield from search):
            way = yield from _on_their_nodes(context, members)
            if way := way or (yield from _with_their_nodes_cleared(context, members)):
                return way
    return None


def _with_their_nodes_cleared(
    context: SearchContext, members: Sequence[Allocation]
) -> Steps[Way | None]:
    """For members that fit only on the very devices that the gang planner gave them."""
    row_of = context.rights.cluster.table().rows
    victims = _victims_on(context, sorted({row_of[each.node] for each in members}))
    taken = context.taking(NOBODY, (each for each in victims if not each.is_moved))
    return taken and (yield from _with_exactly(context, taken, members))


def _on_their_nodes(context: SearchContext, members: Sequence[Allocation]) -> Steps[Way | None]:
    way = Way(context.request.draft)
    for (node, _), alike in groupby(members, lambda each: (each.node, each.task.shape)):
        search = NodeSearch(context, way, node, list(map(unplaced, alike)))
        step = yield from search.best(UNBOUNDED, has_answer=False, is_last=False)
        if step is None:
            return None
        way = step
    return way


def trimmed(context: SearchContext, way: Way) -> Steps[Way]:
    """Spares each victim that the gang can do without, the most valued first."""
    request, table, victims = context.request, way.trial.cluster.table(), way.taken.victims
    slots = capacity_bounds.slots(table, request.kinds[0][0].task.shape, Horizon.LATER)
    is_tight = len(request.kinds) == 1 and not slots.any()
    if len(victims) < 2 or (is_tight and len(victims) > _MAX_VICTIMS_ALWAYS_TRIMMED):
        return way
    cleared = yield from without(request.draft, way.taken.allocations())
    for victim in sorted(victims, key=lambda each: (each.grade, each.harm, each.id), reverse=True):
        spared = cleared.trial()
        for member in victim.members:
            spared.put(member.allocation)
        if not (yield from could_fit(spared, context.placer, request.kinds, request.work.needed)):
            continue
        if not context.placer.budget.spend(len(way.taken.by_id) // 2):
            break
        rest = context.taking(NOBODY, (each for each in way.taken.victims if each.id != victim.id))
        if (
            rest
            and rest.harm < way.taken.harm
            and (better := (yield from _with_exactly(context, rest, way.members)))
        ):
            way, cleared = better, (yield from without(request.draft, rest.allocations()))
    return way


def recombined(
    context: SearchContext, prospects: Sequence[Prospect], best: Way | None
) -> Steps[Way | None]:
    """The best of all sets of a few victims: those of the best way so far, and the next likely."""
    victims, whole = _shortlist(context, prospects, best), context.placer.budget
    if not victims:
        return best
    sums = RoomSums(context, prospects, victims)
    stack: list[tuple[VictimSet, tuple[int, ...], int]] = [(NOBODY, (), 0)]
    budget = context.polish.part(_UNITS_TO_RECOMBINE) if best else context.request.rescue
    while stack and budget.spend():
        yield
        taken, chosen, decided = stack.pop()
        rest = [at for at in range(decided, len(victims)) if victims[at].id not in taken.by_id]
        if (best and taken.harm >= best.taken.harm) or not sums.could_do([*chosen, *rest]):
            continue
        if chosen and chosen[-1] == decided - 1 and sums.could_do(chosen):
            spent = whole.spent
            way = yield from _with_exactly(context, taken)
            is_found = way and (yield from is_stable(context, way))
            budget.spend(whole.spent - spent + len(taken.by_id))
            if is_found:
                best = way
                continue
        if rest:
            if more := context.taking(taken, [victims[rest[0]]]):
                stack.append((more, (*chosen, rest[0]), rest[0] + 1))
            stack.append((taken, chosen, rest[0] + 1))
    return best


def _shortlist(
    context: SearchContext, prospects: Sequence[Prospect], best: Way | None
) -> list[Victim]:
    """The most harmful first. There is none if the best way alone has too many."""
    likely = {(each.id, each.is_moved): each for each in best.taken.victims} if best else {}
    if len(likely) > _MAX_VICTIMS_COMBINED:
        return []
    elsewhere = context.bounds.rows_with_candidates() if context.request.reaches_far else ()
    for victim in _victims_on(context, chain(_likely_rows(prospects), elsewhere)):
        if len(likely) == _MAX_VICTIMS_COMBINED:
            break
        likely.setdefault((victim.id, victim.is_moved), victim)
    return sorted(likely.values(), key=lambda each: (each.harm, each.id), reverse=True)
