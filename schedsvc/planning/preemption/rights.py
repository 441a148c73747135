"""Whose work may be taken for some waiting work, and which sets of it."""

import enum
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from schedsvc.model.allocation import Allocation, State
from schedsvc.model.base import Steps
from schedsvc.model.gang import tree_of
from schedsvc.model.memo import memo
from schedsvc.model.quota_key import amount_of, driver_of
from schedsvc.model.rejection import Rejection
from schedsvc.model.task import Terms
from schedsvc.placement import disruption
from schedsvc.placement.entitlement import OWN_WORK, Guarantee, guarantee_of
from schedsvc.placement.gangs import record_of
from schedsvc.placement.minimum import Standing
from schedsvc.placement.quota import effective_priority
from schedsvc.planning import demand
from schedsvc.planning.demand import Shapes
from schedsvc.planning.preemption.victims import Holding, Toll, Victim, VictimSet
from schedsvc.planning.residents import NEVER_STARTED, Resident, Tier, resident_of
from schedsvc.planning.shares import Contest, FairShares
from schedsvc.planning.work import Work
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.maps import added
from schedsvc.state.queue_use import NO_USE


class Ground(enum.Enum):
    """Why work may be evicted."""

    PRIORITY = enum.auto()
    """It has a lower priority: in the same queue, or in any if the waiting work is critical."""
    EXTRA = enum.auto()
    """It has the same queue and priority, so a minimum may take its extras, or suspend it."""
    OUTRANKED = enum.auto()
    """It is never reclaimed, but has a lower priority. Its quota still protects it."""
    BORROWED = enum.auto()
    """It is another queue's, and may be reclaimed as far as quotas and shares allow."""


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
        self._priority = effective_priority(cluster, work.terms)
        self._own_workloads = {member.workload for member in work.members} - {""}
        # Only a rollout's budget decides when one replica makes way for another.
        self._own_job_groups = {member.task.job_group for member in work.members} - {None}
        self._grounds: dict[Tier, Ground | None] = {}
        self._guarantees: dict[tuple[str, str], Guarantee] = {}
        self._hopes: dict[tuple[str, str, bool], Stance] = {}
        self._gangs: dict[tuple[str, str], Standing] = {}
        self._min_runtimes: dict[str, int] = {}

    # Who may be a victim at all.

    def priority_of(self, tier: Tier) -> int:
        return effective_priority(self.cluster, Terms(tier.queue, tier.priority))

    def ground(self, tier: Tier) -> Ground | None:
        """On what ground such work could be evicted, if on any."""
        if tier not in self._grounds:
            self._grounds[tier] = self._ground(tier) if tier.is_evictable else None
        return self._grounds[tier]

    def _ground(self, tier: Tier) -> Ground | None:
        terms, lead = self.work.terms, self._priority - self.priority_of(tier)
        if lead > 0 and (terms.critical or tier.queue == terms.queue):
            return Ground.PRIORITY
        if tier.critical:
            return None
        if tier.never_reclaimed:
            return Ground.OUTRANKED if lead > 0 else None
        if tier.queue == terms.queue:
            return Ground.EXTRA if lead == 0 and not self.work.is_extra else None
        # Work of a higher priority could evict this again, whatever the quotas.
        return None if terms.never_reclaimed and lead < 0 else Ground.BORROWED

    def may_move(self, tier: Tier) -> bool:
        lead = self._priority - self.priority_of(tier)
        return (
            tier.is_evictable
            and tier.manager == self.work.manager
            and lead >= (tier.critical or tier.never_reclaimed)
            and is_movable(self.cluster, tier.queue)
        )

    def min_runtime_ms(self, queue: str) -> int:
        if queue not in self._min_runtimes:
            records = filter(None, map(self.cluster.queues.get, self.tree.path(queue)))
            self._min_runtimes[queue] = max((e.min_runtime_ms for e in records), default=0)
        return self._min_runtimes[queue]

    def protected_until_ms(self, resident: Resident) -> int:
        """By its minimum runtime, or because it has refused an eviction."""
        runtime_ms, start_ms = self.min_runtime_ms(resident.tier.queue), resident.start_ms
        until_ms = start_ms + runtime_ms if runtime_ms and start_ms != NEVER_STARTED else 0
        return max(until_ms, resident.allocation.protected_until_ms)

    def _is_off_limits(self, allocation: Allocation) -> bool:
        return (
            # What this very commit has placed has no id that a plan could name.
            allocation.revision == self.cluster.revision
            or allocation.workload in self._own_workloads
            or allocation.id in self.work.spared
            or (bool(self._own_job_groups) and allocation.task.job_group in self._own_job_groups)
        )

    def gang_of(self, workload: str, manager: str) -> Standing | None:
        """None for a task that is alone."""
        if len(self.cluster.members.get(workload, ())) < 2:
            return None
        if (workload, manager) not in self._gangs:
            self._gangs[workload, manager] = Standing(self.cluster, workload, manager)
        return self._gangs[workload, manager]

    def has_extras(self, workload: str, manager: str) -> bool:
        def look() -> bool:
            return Standing(self.cluster, workload, manager).spare > 0

        return self.shares.once(self.cluster, ("extras", workload, manager), look)

    def victim(self, resident: Resident, is_moved: bool, after: VictimSet) -> Victim | None:
        """The resident and all that must go with it, if each may. It may still be protected."""
        allocation = resident.allocation
        members, of_minimum = [resident], True
        if gang := self.gang_of(allocation.workload, allocation.manager):
            gone = after.by_gang.get((allocation.workload, allocation.manager), ())
            if len(gone) < gang.spare and not (gang.record and gang.record.subgroups):
                of_minimum = False
            else:
                lost, of_minimum = gang.loss(allocation, gone)
                members += (resident_of(self.cluster, each) for each in lost[1:])
                if len(lost) > 1 and any(after.by_id[e.id].is_moved != is_moved for e in gone):
                    return None
        for each in members:
            if self._is_off_limits(each.allocation):
                return None
            if not (self._can_move(each) if is_moved else self._can_evict(each, of_minimum)):
                return None
        return Victim(tuple(members), of_minimum, is_moved)

    def _can_evict(self, resident: Resident, of_minimum: bool) -> bool:
        ground = self.ground(resident.tier)
        if ground is Ground.EXTRA and of_minimum:
            return resident.allocation.id in self.work.suspendable
        return ground is not None

    def _can_move(self, resident: Resident) -> bool:
        allocation = resident.allocation
        if allocation.state is State.WAITING or not self.may_move(resident.tier):
            return False
        record = record_of(self.cluster, allocation.workload, allocation.manager)
        return not (record and tree_of(record.topology, record.subgroups).has_topology)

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
        for victim in victims:
            allocations = tuple([each.allocation for each in victim.members])
            for each in allocations:
                by_id[each.id] = victim
            gang = (allocations[0].workload, allocations[0].manager)
            if gang in self._gangs:
                by_gang = by_gang.set(gang, by_gang.get(gang, ()) + allocations)
            if self.cluster.disruption_budgets:
                budgeted += tuple(e for e in allocations if disruption.budgets_of(self.cluster, e))
            if self.contest.divisions and not victim.is_moved:
                for queue in {each.tier.queue for each in victim.members}:
                    self._book(victim, queue, tolls, credits)
        harm = taken.harm + sum([each.harm for each in victims])
        everyone = (*taken.victims, *victims)
        return VictimSet(everyone, by_id.finish(), by_gang, budgeted, tolls, credits, harm)

    def _book(
        self, victim: Victim, queue: str, tolls: dict[str, Toll], credits: dict[str, Holding]
    ) -> None:
        members = [each for each in victim.members if each.tier.queue == queue]
        charge, held = charge_of(members), self.contest.held_by(members)
        for account, theirs in zip(self.path, self.tree.path(queue), strict=False):
            if account != theirs:
                break
            own = credits.get(account, Holding())
            credits[account] = Holding(
                added(own.charge, charge.items(), 1), added(own.held, held.items(), 1)
            )
        grounds = {self.ground(each.tier) for each in members}
        if grounds.isdisjoint((Ground.BORROWED, Ground.OUTRANKED)):
            return
        own_side, side = self.sides(queue)
        _, of_quota, of_share = tolls.get(side) or Toll(own_side)
        last = self._without_extras(victim, members)
        used = token_charge(frozenset().union(*(each.tier.names for each in members)))
        if keys := self.guarantee(side, own_side).keys_covering(used):
            at_last = charge if last is members else charge_of(last)
            of_quota = of_quota.plus(keys, _by_key(keys, charge), _by_key(keys, at_last))
        if Ground.BORROWED in grounds:
            held_last = held if last is members else self.contest.held_by(last)
            names = tuple(name for name in self.contest.names if name in used)
            of_share = of_share.plus(names, held, held_last)
        tolls[side] = Toll(own_side, of_quota, of_share)

    def _without_extras(self, victim: Victim, members: list[Resident]) -> list[Resident]:
        """A gang's extras go before its minimum, which must find its queue still over the line."""
        first = members[0].allocation
        gang = self._gangs.get((first.workload, first.manager))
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


def is_movable(cluster: Cluster, queue: str) -> bool:
    records = filter(None, map(cluster.queues.get, cluster.lineage(queue)))
    return any(record.movable for record in records)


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
