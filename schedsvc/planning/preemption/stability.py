"""The tests of a whole way that keep queues from evicting each other in turn."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from schedsvc.model.allocation import Allocation
from schedsvc.model.base import Steps
from schedsvc.model.task import Shape, Terms
from schedsvc.placement.entitlement import quota_of
from schedsvc.placement.quota import effective_priority
from schedsvc.planning import demand
from schedsvc.planning.preemption.eligibility import Ground
from schedsvc.planning.preemption.rights import Leeway, Rights, Stance, charge_of
from schedsvc.planning.preemption.victims import NOBODY, Holding, Victim, VictimSet
from schedsvc.planning.preemption.way import (
    SearchContext,
    Way,
    allocations_of,
    placed_as_before,
    unplaced,
    without,
)
from schedsvc.planning.residents import resident_of
from schedsvc.planning.shares import Contest
from schedsvc.planning.work import Work
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.maps import added

_MOST_SHAPES_TRIED = 8


def is_stable(context: SearchContext, way: Way) -> Steps[bool]:
    if not way.taken.credits and not way.taken.tolls:
        return True
    if (yield from _pads_its_credit(context, way)):
        return False
    return not (
        yield from could_be_undone(context.rights, way.trial, way.taken, way.members, way.usage)
    )


def _pads_its_credit(context: SearchContext, way: Way) -> Steps[bool]:
    """Whether it may reclaim only thanks to a victim of its own whose room it does not need."""
    rights, taken = context.rights, way.taken
    if rights.allows(taken._replace(credits={}), way.usage, context.leeway):
        return False
    for victim in taken.victims:
        if victim.is_moved or rights.tree.path(victim.members[0].tier.queue)[0] != rights.path[0]:
            continue
        others = [each for each in taken.victims if each is not victim]
        rest = context.taking(NOBODY, others)
        if rest is None or victim.id not in rest.by_id:
            context.placer.budget.spend(len(taken.by_id))
            trial = yield from without(context.request.draft, allocations_of(others))
            if (yield from placed_as_before(context, trial, way.members)) is not None:
                return True
    return False


def could_be_undone(
    rights: Rights, after: Draft, taken: VictimSet, members: Sequence[Allocation], usage: Holding
) -> Steps[bool]:
    """Whether a victim, once it waits again, could get the same room back."""
    if _swaps_quota_for_borrowing(rights, taken, usage):
        return True
    stances, alike = rights.stances(taken, usage), dict[object, list[Victim]]()
    if Stance.BORROWER not in stances.values():
        return False
    if (yield from _would_be_preempted(rights, after, members)):
        return True
    for victim in taken.victims:
        first = victim.members[0]
        is_reclaimed = (
            not victim.is_moved and rights.eligibility.ground(first.tier) is Ground.BORROWED
        )
        if is_reclaimed and stances[rights.sides(first.tier.queue)[1]] is Stance.BORROWER:
            alike.setdefault(_request(victim), []).append(victim)
    for victims in alike.values():
        if (yield from _could_evict(rights, after, victims, members)):
            return True
    return False


def _swaps_quota_for_borrowing(rights: Rights, taken: VictimSet, usage: Holding) -> bool:
    """Whether work that would be over its share preempts work that would still be entitled.

    Another queue would reclaim the room from the one, and the other would reclaim it from that.
    """
    terms, cluster = rights.work.terms, rights.cluster
    own = [
        victim
        for victim in taken.victims
        if not victim.is_moved and victim.members[0].tier.queue == terms.queue
    ]
    for side in rights.path if own and not (terms.critical or terms.non_preemptible) else ():
        freed = taken.credits[side]
        if quota_of(cluster, side) and rights.share_passed(side, usage.held, freed.held):
            guarantee = rights.shares.weakest_guarantee(cluster, side)
            used = added(added(guarantee.used, usage.charge.items(), 1), freed.charge.items(), -1)
            after = guarantee._replace(used=used, reserved_devices=())
            is_entitled = guarantee.entitles(usage.charge, freed.charge)
            if not is_entitled and any(after.entitles(charge_of(each.members)) for each in own):
                return True
    return False


def _would_be_preempted(rights: Rights, after: Draft, members: Sequence[Allocation]) -> Steps[bool]:
    """Whether waiting work of its own queue would take the room from it at once. That work had no
    right to those victims, so they could then evict it in turn."""
    terms, shares = rights.work.terms, rights.shares
    if terms.non_preemptible:
        return False
    priority = effective_priority(rights.cluster, terms)
    waiting = shares.throughout("top priorities", partial(_top_priorities, rights.cluster))
    higher = [shape for shape, top in waiting.get(terms.queue, {}).items() if top > priority]
    if not higher:
        return False
    vacated = yield from without(after, members)
    for shape in sorted(higher, key=lambda each: each.resources)[:_MOST_SHAPES_TRIED]:
        fits = partial(demand.free_slots, rules=shares.rules, shape=shape)
        if shape in after.cluster.pending_shapes.get(terms.queue, ()) and (
            fits(vacated.cluster) and not fits(after.cluster)
        ):
            return True
        yield
    return False


def _top_priorities(cluster: Cluster) -> dict[str, dict[Shape, int]]:
    """By queue and shape, of the waiting tasks that may preempt and need no others beside them."""
    tops: dict[str, dict[Shape, int]] = {}
    for name, pending in sorted(cluster.pending_by_workload.items()):
        terms = cluster.workloads[name].terms
        if len(pending) == 1 == (terms.min_tasks or 1) and not terms.never_preempts:
            [only], priority = pending.values(), effective_priority(cluster, terms)
            of_queue = tops.setdefault(terms.queue, {})
            of_queue[only.task.shape] = max(priority, of_queue.get(only.task.shape, priority))
    return tops


def _request(victim: Victim) -> tuple[Terms, frozenset[tuple[Shape, int]]]:
    shapes = Counter(each.allocation.task.shape for each in victim.members)
    return victim.members[0].allocation.terms, frozenset(shapes.items())


def _could_evict(
    rights: Rights, after: Draft, alike: Sequence[Victim], members: Sequence[Allocation]
) -> Steps[bool]:
    allocations, shares = allocations_of(alike[:1]), rights.shares
    first, shapes = allocations[0], list(Counter(each.task.shape for each in allocations).items())
    spare = (demand.free_slots(after.cluster, shares.rules, s) - n * len(alike) for s, n in shapes)
    if first.terms.never_preempts or min(spare) >= 0:
        return False
    names = yield from demand.lacking_names(after.cluster, shares.rules, shapes)
    # Demand is as it was before: the victims' use has only turned into waiting work.
    contest = yield from shares.contest(rights.cluster, shapes, names)
    yield from contest.recount(after.cluster)
    work = Work(list(map(unplaced, allocations)), len(allocations), first.terms, first.manager)
    # Past use only holds evictions back, and may fade.
    plain = Contest([each.without_past() for each in contest.divisions])
    theirs = Rights(after, work, shares, plain, shapes)
    residents = tuple(resident_of(after.cluster, each) for each in members)
    could = (
        any(contest.held_by(residents).values())
        and theirs.eligibility.ground(residents[0].tier) is not None
    )
    if could:
        taken = theirs.adding(NOBODY, [Victim(residents, of_minimum=True, is_moved=False)])
        could = theirs.could_allow(taken, Leeway(crosses_quota=True), with_credit=False)
    yield from contest.recount(rights.cluster)
    return could
