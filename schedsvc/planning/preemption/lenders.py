"""The queues that some waiting work could take from, in the order in which it should."""

import math
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from schedsvc.model import limits
from schedsvc.model.base import Steps
from schedsvc.placement.minimum import Standing
from schedsvc.planning.preemption.eligibility import Ground, is_movable
from schedsvc.planning.preemption.findings import Notes
from schedsvc.planning.preemption.rights import Rights, Stance, token_charge
from schedsvc.planning.residents import Residents
from schedsvc.planning.shares import ROOT, FairShares
from schedsvc.state.cluster import Cluster


class LenderOrder(NamedTuple):
    """Other queues come first, the furthest over its share before the others. Then comes the work's
    own queue, and last those that it may take from only beside victims of its own."""

    standings: dict[str, int]
    """By queue, from 1."""
    credit_standing: int | None = None
    """From here up, victims of its own would let it take more from others."""


class Borrowers(NamedTuple):
    """Who has work that somebody could reclaim. It is the same for all waiting work."""

    sides: Mapping[str, set[str]]
    """By parent: the sides below it that have any work."""
    queues: Mapping[str, Mapping[str, list[str]]]
    """By parent and side: the queues there with work that the side's quota may not cover."""
    outranked: set[str]
    """The queues with work that a higher priority may evict from anywhere."""


def rank_queues(rights: Rights, residents: Residents, notes: Notes) -> Steps[LenderOrder]:
    own, present = rights.work.terms.queue, residents.tiers_by_queue
    if rights.work.terms.critical:
        return LenderOrder(_in_order(rights, set(present)))
    elastic = tiers_with_extras(rights.cluster, residents, rights.shares, own)
    grounds = (
        (rights.eligibility.ground(residents.tiers[code]), code) for code in present.get(own, ())
    )
    has_own = bool(rights.work.suspendable) or any(
        g and (g is not Ground.EXTRA or code in elastic) for g, code in grounds
    )
    borrowers = borrowers_in(rights.cluster, residents, rights.shares)
    lenders, on_credit, is_helped = yield from _lenders(rights, borrowers, has_own, notes)
    standings = _in_order(rights, (lenders | borrowers.outranked) - {own})
    own_standing = max(standings.values(), default=0) + 1
    if has_own:
        standings[own] = own_standing
    standings |= dict.fromkeys(on_credit - standings.keys(), own_standing + 1)
    return LenderOrder(standings, own_standing if is_helped else None)


def _in_order(rights: Rights, queues: set[str]) -> dict[str, int]:
    if len(queues) < 2:
        return dict.fromkeys(queues, 1)
    keys = {queue: _order_key(rights, queue) for queue in queues}
    places = {key: place for place, key in enumerate(sorted(set(keys.values())), 1)}
    return {queue: places[key] for queue, key in keys.items()}


def _order_key(rights: Rights, queue: str) -> tuple[float, ...]:
    """By its side first, and then by each account from there down to the queue. Of those,
    one that is within its quota comes last."""
    path = rights.tree.path(queue)
    shared = sum(one == other for one, other in zip(rights.path, path[:-1], strict=False))
    key = [-rights.contest.saturation(rights.cluster, each) for each in path[shared:]]
    for depth, account in enumerate(path[shared + 1 : -1], 1):
        # It would only reclaim the room from its siblings in turn.
        if max(rights.guarantee(account, ROOT).excess().values(), default=1) <= 0:
            key[depth] = math.inf
    return (*key, *key[-1:] * (limits.MAX_QUEUE_DEPTH + 1 - len(key)))


def _lenders(
    rights: Rights, borrowers: Borrowers, has_credit: bool, notes: Notes
) -> Steps[tuple[set[str], set[str], bool]]:
    """Those that it could take from by itself, and those only beside victims of its own side.
    Also whether such victims would better its stance against anyone."""
    lenders, on_credit, is_helped = set[str](), set[str](), False
    for parent, own_side in reversed(list(zip((ROOT, *rights.path), rights.path, strict=False))):
        rivals = borrowers.sides.get(parent, set())
        if len(rivals) == (own_side in rivals):
            continue
        # The root reserves no devices, so against it the work's stance is at its best.
        best = rights.hope(own_side, ROOT, with_credit=False)
        notes.is_entitled |= best is Stance.ENTITLED
        if best is Stance.OVER_SHARE:
            notes.side_over_share = notes.side_over_share or own_side
        if rights.hope(own_side, ROOT, has_credit) is Stance.OVER_SHARE:
            continue
        for side, queues in borrowers.queues.get(parent, {}).items():
            if side != own_side:
                alone = rights.hope(own_side, side, with_credit=False)
                helped = rights.hope(own_side, side, has_credit)
                if _could_lend(rights, side, alone):
                    lenders.update(queues)
                elif _could_lend(rights, side, helped):
                    on_credit.update(queues)
                is_helped |= helped > alone
                yield
        has_credit |= bool(lenders)
    if lenders:
        notes.side_over_share = None
    return lenders, on_credit, is_helped


def _could_lend(rights: Rights, side: str, stance: Stance) -> bool:
    if stance is Stance.BORROWER:
        return max(rights.share_excess(side).values(), default=0) > 0
    return stance is Stance.ENTITLED


def tiers_with_extras(
    cluster: Cluster, residents: Residents, shares: FairShares, queue: str
) -> set[int]:
    """The codes of those of a queue's tiers in which some gang could lose a member."""

    def find() -> set[int]:
        found = set()
        for code in residents.gang_tiers.intersection(residents.tiers_by_queue.get(queue, ())):
            members = residents.gang_codes[(residents.tier_codes == code) & residents.in_gang]
            if any(
                Standing(cluster, *residents.gangs[each]).spare for each in set(members.tolist())
            ):
                found.add(code)
        return found

    return shares.once(cluster, ("tiers with extras", queue), find)


def movable_queues(cluster: Cluster, residents: Residents, shares: FairShares) -> set[str]:
    """Those that have work, and allow it to be moved."""

    def find() -> set[str]:
        return {queue for queue in residents.tiers_by_queue if is_movable(cluster, queue)}

    return shares.once(cluster, "movable", find)


def borrowers_in(cluster: Cluster, residents: Residents, shares: FairShares) -> Borrowers:
    return shares.once(cluster, "borrowers", partial(_borrowers, cluster, residents, shares))


def _borrowers(cluster: Cluster, residents: Residents, shares: FairShares) -> Borrowers:
    outranked = set[str]()
    sides: dict[str, set[str]] = {}
    queues: dict[str, dict[str, list[str]]] = {}
    for queue, codes in residents.tiers_by_queue.items():
        tiers = [tier for code in codes if (tier := residents.tiers[code]).is_evictable]
        if any(tier.never_reclaimed for tier in tiers):
            outranked.add(queue)
        uses = {tier.names for tier in tiers if not (tier.critical or tier.never_reclaimed)}
        path = shares.tree(cluster).path(queue)
        for parent, side in zip((ROOT, *path), path, strict=False):
            sides.setdefault(parent, set()).add(side)
            weakest = shares.weakest_guarantee(cluster, side)
            if any(weakest.leaves_borrowed(token_charge(names)) for names in uses):
                queues.setdefault(parent, {}).setdefault(side, []).append(queue)
    return Borrowers(sides, queues, outranked)
