"""The two tests of a whole way that keep queues from evicting each other in turn."""

from collections import Counter
from collections.abc import Sequence

from schedsvc.model.allocation import Allocation
from schedsvc.model.base import Steps
from schedsvc.model.task import Shape, Terms
from schedsvc.planning import demand
from schedsvc.planning.preemption.rights import Ground, Leeway, Rights, Stance
from schedsvc.planning.preemption.victims import NOBODY, Usage, Victim, VictimSet
from schedsvc.planning.preemption.way import (
    Scope,
    Way,
    allocations_of,
    placed_as_before,
    unplaced,
    without,
)
from schedsvc.planning.residents import resident_of
from schedsvc.planning.work import Work
from schedsvc.state.draft import Draft


def is_stable(scope: Scope, way: Way) -> Steps[bool]:
    if not way.taken.tolls:
        return True
    if (yield from _pads_its_credit(scope, way)):
        return False
    return not (
        yield from could_be_undone(scope.rights, way.trial, way.taken, way.members, way.usage)
    )


def _pads_its_credit(scope: Scope, way: Way) -> Steps[bool]:
    """Whether it may reclaim only thanks to a victim of its own whose room it does not need."""
    rights, taken = scope.rights, way.taken
    if rights.allows(taken._replace(credits={}), way.usage, scope.leeway):
        return False
    for victim in taken.victims:
        if victim.is_moved or rights.tree.path(victim.members[0].tier.queue)[0] != rights.path[0]:
            continue
        others = [each for each in taken.victims if each is not victim]
        rest = scope.taking(NOBODY, others)
        if rest is None or victim.id not in rest.by_id:
            scope.placer.budget.spend(len(taken.by_id))
            trial = yield from without(scope.request.draft, allocations_of(others))
            if (yield from placed_as_before(scope, trial, way)) is not None:
                return True
    return False


def could_be_undone(
    rights: Rights, after: Draft, taken: VictimSet, members: Sequence[Allocation], usage: Usage
) -> Steps[bool]:
    """Whether a victim of a borrower, once it waits again, could evict that borrower."""
    stances, alike = rights.stances(taken, usage), dict[object, list[Victim]]()
    if Stance.BORROWER not in stances.values():
        return False
    for victim in taken.victims:
        first = victim.members[0]
        is_reclaimed = not victim.is_moved and rights.ground(first.tier) is Ground.BORROWED
        if is_reclaimed and stances[rights.sides(first.tier.queue)[1]] is Stance.BORROWER:
            alike.setdefault(_request(victim), []).append(victim)
    for victims in alike.values():
        if (yield from _could_evict(rights, after, victims, members)):
            return True
    return False


def _request(victim: Victim) -> tuple[Terms, frozenset[tuple[Shape, int]]]:
    shapes = Counter(each.allocation.task.shape for each in victim.members)
    return victim.members[0].allocation.terms, frozenset(shapes.items())


def _could_evict(
    rights: Rights, after: Draft, alike: Sequence[Victim], members: Sequence[Allocation]
) -> Steps[bool]:
    allocations, shares = allocations_of(alike[:1]), rights.shares
    first, shapes = allocations[0], list(Counter(each.task.shape for each in allocations).items())
    everyone = [(shape, count * len(alike)) for shape, count in shapes]
    if first.terms.never_preempts or demand.fits_free_room(after.cluster, shares.rules, everyone):
        return False
    names = yield from demand.lacking_names(after.cluster, shares.rules, shapes)
    # Demand is as it was before: the victims' use has only turned into waiting work.
    contest = yield from shares.contest(rights.cluster, shapes, names)
    yield from contest.recount(after.cluster)
    work = Work(list(map(unplaced, allocations)), len(allocations), first.terms, first.manager)
    theirs = Rights(after, work, shares, contest, shapes)
    residents = tuple(resident_of(after.cluster, each) for each in members)
    could = (
        any(contest.held_by(residents).values()) and theirs.ground(residents[0].tier) is not None
    )
    if could:
        taken = theirs.adding(NOBODY, [Victim(residents, of_minimum=True, is_moved=False)])
        could = theirs.could_allow(taken, Leeway(crosses_quota=True), with_credit=False)
    yield from contest.recount(rights.cluster)
    return could
