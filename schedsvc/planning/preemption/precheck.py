"""Tells without a search that work could evict nobody, so that a backlog is quick to review."""

from collections.abc import Collection
from functools import partial

from schedsvc.model.base import Steps
from schedsvc.model.rejection import Rejection
from schedsvc.model.task import Shape, Terms
from schedsvc.placement.entitlement import guarantee_of
from schedsvc.placement.quota import effective_priority
from schedsvc.planning import demand
from schedsvc.planning.preemption.findings import OVER_FAIR_SHARE
from schedsvc.planning.preemption.lenders import borrowers_in, movable_queues, tiers_with_extras
from schedsvc.planning.residents import Residents, residents_of
from schedsvc.planning.shares import ROOT, FairShares
from schedsvc.state.cluster import Cluster


def may_evict_nobody(
    cluster: Cluster,
    shares: FairShares,
    terms: Terms,
    shapes: Collection[Shape],
    last: Rejection | None,
) -> Steps[bool]:
    """True is certain. `last` is what its last search found."""
    if terms.never_preempts:
        return True
    residents = yield from residents_of(cluster)
    borrowers = borrowers_in(cluster, residents, shares)
    if terms.critical or borrowers.outranked or movable_queues(cluster, residents, shares):
        return False
    lowest = shares.once(
        cluster, ("lowest", terms.queue), partial(_lowest, cluster, residents, shares, terms.queue)
    )
    if lowest is not None and lowest < 2 * effective_priority(cluster, terms):
        return False
    path = shares.tree(cluster).path(terms.queue)
    for parent, side in zip((ROOT, *path), path, strict=False):
        rivals = borrowers.queues.get(parent, {})
        if len(rivals) > (side in rivals) and not (
            yield from _is_over_share(cluster, shares, side, shapes, last)
        ):
            return False
    return True


def _lowest(cluster: Cluster, residents: Residents, shares: FairShares, queue: str) -> int | None:
    """Twice the lowest priority of a queue's own work, less one where that has extras."""
    elastic = tiers_with_extras(cluster, residents, shares, queue)
    return min(
        (
            2 * effective_priority(cluster, Terms(queue, tier.priority)) - (code in elastic)
            for code in residents.tiers_by_queue.get(queue, ())
            if (tier := residents.tiers[code]).is_evictable
        ),
        default=None,
    )


def _is_over_share(
    cluster: Cluster,
    shares: FairShares,
    side: str,
    shapes: Collection[Shape],
    last: Rejection | None,
) -> Steps[bool]:
    """Whether it would still pass the share that stopped it, and is still not entitled."""
    if last is None or last.code != OVER_FAIR_SHARE or len(shapes) > 1:
        return False
    [shape] = shapes
    if last.subject not in (yield from demand.lacking_names(cluster, shares.rules, [(shape, 1)])):
        return False
    contest = yield from shares.contest(cluster, [(shape, 1)], [last.subject])
    yield from contest.recount(cluster)
    [division] = contest.divisions
    if division.used(cluster, side) + (last.needed or 0) <= division.share.get(side, 0):
        return False
    charge = demand.total_of([(demand.reach_of(cluster, shares.rules, shape).price, 1)])
    guarantee = guarantee_of(cluster, side, ROOT)
    return not any(map(guarantee.entitles, demand.with_models(charge, contest.models)))
