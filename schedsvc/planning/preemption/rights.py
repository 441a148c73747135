"""Which sets of victims quotas, shares and budgets allow some waiting work to take."""

import enum
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from schedsvc.model.allocation import Allocation
from schedsvc.model.base import Steps
from schedsvc.model.memo import memo
from schedsvc.model.quota_key import amount_of, driver_of
from schedsvc.model.rejection import Rejection
from schedsvc.placement import disruption
from schedsvc.placement.entitlement import OWN_WORK, Guarantee, guarantee_of
from schedsvc.planning import demand
from schedsvc.planning.demand import Shapes
from schedsvc.planning.preemption.eligibility import Eligibility, Ground
from schedsvc.planning.preemption.victims import Holding, Toll, Victim, VictimSet
from schedsvc.planning.residents import Resident, Tier, resident_of
from schedsvc.planning.shares import Contest, FairShares
from schedsvc.planning.work import Work
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.maps import added
from schedsvc.state.queue_use import NO_USE


class Stance(enum.IntEnum):
    """What the waiting work would be against another side, once it is placed."""

    OVER_SHARE = 0
    BORROWER = 1
    """It ends within its share."""
    ENTITLED = 2


class Leeway(NamedTuple):
    """How far one phase of the search may go."""

    crosses_quota: bool = False
    """Entitled work may take a queue under its quota, with the last victim from that queue."""
    keeps_shares: bool = False
    """Even entitled work takes only from queues that are over their share."""


class Rights:
    """What some waiting work may do to the work that runs, in one state."""

    def __init__(
        self, draft: Draft, work: Work, shares: FairShares, contest: Contest, shapes: Shapes
    ) -> None:
        """`shapes` is the least that it must place."""
        self.cluster = cluster = draft.cluster.fork()
        self.work, self.shares, self.contest, self.now_ms = work, shares, contest, draft.now_ms
        self.shapes = shapes
        prices = [(demand.reach_of(cluster, shares.rules, s).price, s, n) for s, n in shapes]
        self.charge = demand.total_of((price, count) for price, _, count in prices)
        """An estimate: what it is charged in the end can depend on the devices that it gets."""
        self.least_charge = demand.total_of((price.least(s), count) for price, s, count in prices)
        self.tree = shares.tree(cluster)
        self.path = self.tree.path(work.terms.queue)
        self.eligibility = Eligibility(cluster, work, shares)
        self._guarantees: dict[tuple[str, str], Guarantee] = {}
        self._hopes: dict[tuple[str, str, bool], Stance] = {}

    # What a set takes.

    def sides(self, queue: str) -> tuple[str, str]:
        """The waiting work's side, and that of another queue."""
        pairs = zip(self.path, self.tree.path(queue), strict=False)
        return next(pair for pair in pairs if pair[0] != pair[1])

    def guarantee(self, side: str, against: str) -> Guarantee:
        if (side, against) not in self._guarantees:
            self._guarantees[side, against] = guarantee_of(self.cluster, side, against)
        return self._guarantees[side, against]

    def adding(self, taken: VictimSet, victims: Sequence[Victim]) -> VictimSet:
        """Each victim must have been made for the set as it is before it."""
        by_id, by_gang, budgeted = taken.by_id.mutate(), taken.by_gang, taken.budgeted
        tolls, credits = dict(taken.tolls), dict(taken.credits)
        alike: dict[Hashable, list[Victim]] = {}
        for victim in victims:
            allocations = tuple([each.allocation for each in victim.members])
            for each in allocations:
                by_id[each.id] = victim
            gang = (allocations[0].workload, allocations[0].manager)
            if is_in_gang := self.eligibility.gang_of(*gang) is not None:
                by_gang = by_gang.set(gang, by_gang.get(gang, ()) + allocations)
            if self.cluster.disruption_budgets:
                budgeted += tuple(e for e in allocations if disruption.budgets_of(self.cluster, e))
            if self.contest.divisions and not victim.is_moved:
                key = id(victim) if is_in_gang else self._booked_as(victim.members[0])
                alike.setdefault(key, []).append(victim)
        for first, *others in alike.values():
            for queue in {each.tier.queue for each in first.members}:
                self._book(first, 1 + len(others), queue, tolls, credits)
        harm = taken.harm + sum([each.harm for each in victims])
        everyone = (*taken.victims, *victims)
        return VictimSet(everyone, by_id.finish(), by_gang, budgeted, tolls, credits, harm)

    def _booked_as(self, alone: Resident) -> Hashable:
        """Equal for lone tasks that take the same from the same accounts."""
        return alone.tier, *alone.charge.items(), *self.contest.held_by((alone,)).values()

    def _book(
        self,
        victim: Victim,
        times: int,
        queue: str,
        tolls: dict[str, Toll],
        credits: dict[str, Holding],
    ) -> None:
        members = [each for each in victim.members if each.tier.queue == queue]
        charge, held = charge_of(members), self.contest.held_by(members)
        for account, theirs in zip(self.path, self.tree.path(queue), strict=False):
            if account != theirs:
                break
            own = credits.get(account, Holding())
            credits[account] = Holding(
                added(own.charge, charge.items(), times), added(own.held, held.items(), times)
            )
        grounds = {self.eligibility.ground(each.tier) for each in members}
        if grounds.isdisjoint((Ground.BORROWED, Ground.OUTRANKED)):
            return
        own_side, side = self.sides(queue)
        _, of_quota, of_share = tolls.get(side) or Toll(own_side)
        last = self._without_extras(victim, members)
        used = token_charge(frozenset().union(*(each.tier.names for each in members)))
        if keys := self.guarantee(side, own_side).keys_covering(used):
            at_last = charge if last is members else charge_of(last)
            of_quota = of_quota.plus(keys, _by_key(keys, charge), _by_key(keys, at_last), times)
        if Ground.BORROWED in grounds:
            held_last = held if last is members else self.contest.held_by(last)
            names = tuple(name for name in self.contest.names if name in used)
            of_share = of_share.plus(names, held, held_last, times)
        tolls[side] = Toll(own_side, of_quota, of_share)

    def _without_extras(self, victim: Victim, members: list[Resident]) -> list[Resident]:
        """A gang's extras go before its minimum, which must find its queue still over the line."""
        first = members[0].allocation
        gang = self.eligibility.gang_of(first.workload, first.manager)
        if not (gang and victim.of_minimum and gang.spare):
            return members
        extras = {each.id for each in gang.extras()}
        return [resident_of(self.cluster, each) for each in gang.members if each.id not in extras]

    # Which sets may go.

    def stance(
        self,
        own_side: str,
        side: str,
        charge: Mapping[str, int],
        held: Mapping[str, int],
        credit: Holding,
    ) -> Stance:
        """`held` is the part of the work's charge that lies in the contested pools."""
        if self.guarantee(own_side, side).entitles(charge, credit.charge):
            return Stance.ENTITLED
        passed = self.share_passed(own_side, held, credit.held)
        return Stance.OVER_SHARE if passed else Stance.BORROWER

    def share_passed(
        self, account: str, held: Mapping[str, int], freed: Mapping[str, int]
    ) -> tuple[str, int, int] | None:
        """A resource whose share the work would pass, what it needs of it, and what is left."""
        for division in self.contest.divisions:
            name = division.name
            left = division.claimable(account) - division.used(self.cluster, account)
            if held.get(name, 0) > max(left + freed.get(name, 0), 0):
                return name, held[name], left
        return None

    def hope(self, own_side: str, side: str, with_credit: bool) -> Stance:
        """The best stance that the work could have, whichever devices and victims it gets."""
        key = own_side, side, with_credit
        if key not in self._hopes:
            queue = own_side.removesuffix(OWN_WORK)
            used = self.cluster.queue_use.get(queue, NO_USE).used if with_credit else {}
            charges = demand.with_models(self.charge, self.contest.models)
            self._hopes[key] = max(
                self.stance(own_side, side, each, self.charge, Holding(used, used))
                for each in charges
            )
        return self._hopes[key]

    def only_borrows_from(self, tier: Tier) -> bool:
        """Whether a fair share is the only ground on which it could evict such work."""
        if self.eligibility.ground(tier) is not Ground.BORROWED:
            return False
        return self.hope(*self.sides(tier.queue), with_credit=True) is not Stance.ENTITLED

    def share_excess(self, side: str) -> dict[str, int]:
        return {
            each.name: each.used(self.cluster, side) - each.protected(side)
            for each in self.contest.divisions
        }

    def left_to_give(self, queue: str, taken: VictimSet, leeway: Leeway) -> list[tuple[str, int]]:
        """By each line that binds another queue's side: how far it is still over, after these."""
        own_side, side = self.sides(queue)
        _, of_quota, of_share = taken.tolls.get(side) or Toll(own_side)
        lines = [(of_quota, self.guarantee(side, own_side).excess())]
        if leeway.keeps_shares or self.hope(own_side, side, False) is not Stance.ENTITLED:
            lines.append((of_share, self.share_excess(side)))
        return [
            (key, left)
            for drawdown, excess in lines
            for key, left in drawdown.left(excess).items()
            if excess[key] > 0
        ]

    def _may_take(self, side: str, toll: Toll, stance: Stance, leeway: Leeway) -> bool:
        is_entitled = stance is Stance.ENTITLED
        if toll.of_share.groups and (leeway.keeps_shares or not is_entitled):
            if stance is Stance.OVER_SHARE:
                return False
            if not toll.of_share.is_over_until_the_last(self.share_excess(side)):
                return False
        if not toll.of_quota.groups:
            return True
        excess = self.guarantee(side, toll.own_side).excess()
        if is_entitled and leeway.crosses_quota:
            return toll.of_quota.is_over_until_the_last(excess)
        return toll.of_quota.stops_at_the_line(excess)

    def could_allow(self, taken: VictimSet, leeway: Leeway, with_credit: bool) -> bool:
        """If not, neither this set nor any larger one may go."""
        return all(
            self._may_take(side, toll, self.hope(toll.own_side, side, with_credit), leeway)
            for side, toll in taken.tolls.items()
        )

    def stances(self, taken: VictimSet, placed: Holding) -> dict[str, Stance]:
        """By the victims' side. `placed` is what the work is charged where it is placed."""
        return {
            side: self.stance(
                own, side, placed.charge, placed.held, taken.credits.get(own, Holding())
            )
            for side, (own, _, _) in taken.tolls.items()
        }

    def allows(self, taken: VictimSet, placed: Holding, leeway: Leeway) -> bool:
        return all(
            self._may_take(side, taken.tolls[side], stance, leeway)
            for side, stance in self.stances(taken, placed).items()
        )

    def refusal(self, taken: VictimSet) -> Rejection | None:
        """By a disruption budget."""
        return disruption.refusal(self.cluster, taken.budgeted) if taken.budgeted else None

    def usage(self, cluster: Cluster, placed: Iterable[Allocation], before: Holding) -> Holding:
        """`before`, plus what these placements are charged in that cluster."""
        if not self.contest.divisions:
            return before
        residents = [resident_of(cluster, each) for each in placed]
        return Holding(
            added(before.charge, charge_of(residents).items(), 1),
            added(before.held, self.contest.held_by(residents).items(), 1),
        )


def rights_of(draft: Draft, work: Work, shapes: Shapes, shares: FairShares) -> Steps[Rights]:
    cluster, contest = draft.cluster, Contest(())
    if shapes and (cluster.queues or any(each != work.terms.queue for each in cluster.queue_use)):
        contest = yield from shares.contest(cluster, shapes)
        yield from contest.recount(cluster)
    return Rights(draft, work, shares, contest, shapes)


def charge_of(residents: Sequence[Resident]) -> Mapping[str, int]:
    if len(residents) == 1:
        return residents[0].charge
    total: Counter[str] = Counter()
    for each in residents:
        total.update(each.charge)
    return total


@memo()
def token_charge(names: frozenset[str]) -> Mapping[str, int]:
    """A charge that uses these base names, for asking which keys count it."""
    models = Counter(driver_of(name) for name in names if driver_of(name) != name)
    return {name: models[name] or 1 for name in names}


def _by_key(keys: Iterable[str], charge: Mapping[str, int]) -> dict[str, int]:
    return {key: amount_of(key, charge) for key in keys}
