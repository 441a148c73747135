"""One contested pool, divided down the tree of queues."""

import copy
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from schedsvc.model.base import Amounts, Steps
from schedsvc.model.quota_key import amount_of, includes, parts_of
from schedsvc.model.workload import Queue
from schedsvc.placement.entitlement import OWN_WORK
from schedsvc.planning.past_use import lowered, past_amount
from schedsvc.planning.residents import Resident, residents_of
from schedsvc.planning.shares.pools import ContestedPool
from schedsvc.planning.shares.portions import Claimant, divide
from schedsvc.planning.shares.tree import ROOT, QueueTree
from schedsvc.state.cluster import Cluster
from schedsvc.state.queue_use import NO_USE

_UNLISTED = Queue("")
"""The terms of a queue's own work, and of a queue that was never put."""
_ACCOUNTS_PER_STEP = 100
_SMALLEST_SHARE = 1e-9


class Division:
    """One resource or driver, divided among the accounts that use or want it."""

    def __init__(self, tree: QueueTree, name: str, pool: ContestedPool | None = None) -> None:
        """Without a pool it is of the whole fleet."""
        self.name, self.pool, self._tree = name, pool, tree
        self.demand: Counter[str] = Counter()
        self.quota: dict[str, int] = {}
        self.share: dict[str, int] = {}
        self.plain_share = self.share
        """What the shares would be without past use."""
        self._open_ties: dict[str, int] = {}
        self.supply: Mapping[str, int] = {}
        self.is_scarce = False
        self._counted: tuple[Cluster, Counter[str]] | None = None
        """A state, and each account's use of the pool in it. None if the pool is all there is."""

    def used(self, cluster: Cluster, account: str) -> int:
        """Exact in the state of the last `recount`. Later changes all count as in the pool."""
        used = self._tree.used(cluster, account, self.name)
        if self._counted is None:
            return used
        then, inside = self._counted
        return inside[account] + used - self._tree.used(then, account, self.name)

    def claimable(self, account: str) -> int:
        """How far a borrower may evict. Past use changes by itself, so an eviction must be right
        both with and without it, or queues would take turns for ever."""
        return min(self.share.get(account, 0), self.plain_share.get(account, 0))

    def protected(self, account: str) -> int:
        """How much no borrower may evict, for the same reason."""
        return max(self.attainable(account), self.plain_share.get(account, 0))

    def attainable(self, account: str) -> int:
        """Its share, once it has taken any odd unit that it ties for."""
        return self.share.get(account, 0) + self._open_ties.get(account, 0)

    def without_past(self) -> "Division":
        twin = copy.copy(self)
        twin.share, twin._open_ties = self.plain_share, {}
        return twin

    def saturation(self, cluster: Cluster, account: str) -> float:
        """The part of its share that an account uses. Those without a share go by their use."""
        return self.used(cluster, account) / (self.share.get(account) or _SMALLEST_SHARE)

    def recount(self, cluster: Cluster) -> Steps[None]:
        if self._counted and self._counted[0].allocations is not cluster.allocations:
            yield from self._count(cluster)

    def _count(self, cluster: Cluster) -> Steps[Mapping[str, int]]:
        """Returns the use of each queue's own work."""
        pool, by_queue = self.pool, Counter[str]()
        if pool is None or pool.is_all_there_is(cluster):
            self._counted = None
            return self._tree.own_use(cluster, self.name)
        residents = yield from residents_of(cluster)
        inside = np.flatnonzero(pool.rows[residents.rows])
        totals = np.bincount(residents.tier_codes[inside], residents.amounts(self.name, inside))
        for code in np.flatnonzero(totals).tolist():
            by_queue[residents.tiers[code].queue] += int(totals[code])
        for node in {node for node, _ in pool.unusable}:
            row = cluster.table().rows[node]
            for each in residents.on_row[row]:
                by_queue[each.tier.queue] += pool.held_by(each) - each.charge.get(self.name, 0)
            yield
        self._counted = cluster.fork(), self._tree.summed(by_queue)
        return +by_queue

    def work_out(
        self, cluster: Cluster, supply: Mapping[str, int], waiting: Mapping[str, int]
    ) -> Steps[None]:
        """`supply` is by the narrowest base names, and `waiting` is demand by queue."""
        self.supply, own_use = supply, (yield from self._count(cluster))
        wanted = Counter(own_use) + Counter(waiting)
        used, self.demand = self._tree.summed(own_use), self._tree.summed(wanted)
        children: defaultdict[str, set[str]] = defaultdict(set)
        for path in map(self._tree.path, wanted):
            for parent, account in zip((ROOT, *path), path, strict=False):
                children[parent].add(account)
        yield
        claimants: dict[str, Claimant] = {}
        keys = _Keys(self.name, tuple(supply), self.pool is None or self.pool.is_devices)
        top_down = [ROOT]
        for account in top_down:
            top_down += sorted(children.get(account, ()))
        for count, account in enumerate(reversed(top_down[1:]), 1):
            queue, below = cluster.queues.get(account, _UNLISTED), children.get(account)
            want = sum(claimants[each].want for each in below) if below else self.demand[account]
            if queue.limit:
                want = keys.capped(want, queue, cluster, used[account])
            self.quota[account] = quota = keys.counted(queue.quota) if queue.quota else 0
            claimants[account] = Claimant(want, quota, queue.weight, queue.priority, used[account])
            if not count % _ACCOUNTS_PER_STEP:
                yield
        self.share[ROOT] = sum(supply.values())
        self.is_scarce = wanted.total() > self.share[ROOT]
        past = cluster.past_uses and self.is_scarce
        self.plain_share = dict(self.share) if past else self.share
        for count, parent in enumerate(top_down, 1):
            if parent in children:
                siblings = {each: claimants[each] for each in sorted(children[parent])}
                self._hand_down(self.plain_share, parent, siblings)
                if past:
                    self._hand_down(self.share, parent, self._with_past(cluster, parent, siblings))
            if not count % _ACCOUNTS_PER_STEP:
                yield

    def _hand_down(
        self, share: dict[str, int], parent: str, siblings: Mapping[str, Claimant]
    ) -> None:
        if list(siblings) == [parent + OWN_WORK]:
            share[parent + OWN_WORK] = share[parent]
        else:
            step = self.pool.step if self.pool else 1
            shares = divide(share[parent], list(siblings.values()), step)
            for account, each in zip(siblings, shares, strict=True):
                share[account], self._open_ties[account] = each

    def _with_past(
        self, cluster: Cluster, parent: str, siblings: Mapping[str, Claimant]
    ) -> dict[str, Claimant]:
        """With their weights lowered by what they have used beyond their quotas."""
        claimants = siblings.values()
        borrowed = [max(self._past(cluster, name) - e.quota, 0) for name, e in siblings.items()]
        surplus = self.share[parent] - sum(min(each.want, each.quota) for each in claimants)
        weights = lowered([each.weight for each in claimants], borrowed, surplus)
        pairs = zip(siblings.items(), weights, strict=True)
        return {name: each._replace(weight=weight) for (name, each), weight in pairs}

    def _past(self, cluster: Cluster, account: str) -> float:
        names = [self.name] if self.name in self.supply else self.supply
        queue = account.removesuffix(OWN_WORK)
        below = self._tree.below.get(queue, ()) if queue != account else ()
        others = sum(past_amount(cluster, each, names) for each in below)
        return past_amount(cluster, queue, names) - others


class _Keys:
    """Reads queues' quotas and limits for one pool, whose parts have these base names."""

    def __init__(self, name: str, parts: Sequence[str], is_devices: bool) -> None:
        self._parts, self._is_devices = parts or (name,), is_devices

    def _covered(self, key: str) -> frozenset[str]:
        if self._is_devices:
            return frozenset(part for part in self._parts if includes(key, part))
        return frozenset(self._parts).intersection(parts_of(key))

    def counted(self, quota: Amounts) -> int:
        """The least key that covers the whole pool, or else the sum of those that cover a part."""
        covers = [(self._covered(key), amount) for key, amount in quota]
        if whole := [amount for parts, amount in covers if len(parts) == len(self._parts)]:
            return min(whole)
        total, seen = 0, set[str]()
        for parts, amount in sorted(covers, key=lambda cover: (-len(cover[0]), cover[1])):
            if parts and seen.isdisjoint(parts):
                total, seen = total + amount, seen | parts
        return total

    def capped(self, want: int, queue: Queue, cluster: Cluster, inside: int) -> int:
        """What a queue uses outside the pool takes from its limit too."""
        used = cluster.queue_use.get(queue.name, NO_USE).used
        rooms = [(self._covered(key), most - amount_of(key, used)) for key, most in queue.limit]
        left = [room for parts, room in rooms if len(parts) == len(self._parts)]
        if frozenset().union(*(parts for parts, _ in rooms)) == frozenset(self._parts):
            left.append(sum(max(room, 0) for parts, room in rooms if parts))
        return max(min([want, *(inside + room for room in left)]), 0)


class Contest(NamedTuple):
    """The divisions that decide between some waiting work and the work of other queues."""

    divisions: Sequence[Division]

    @property
    def names(self) -> list[str]:
        return [each.name for each in self.divisions]

    @property
    def models(self) -> list[str]:
        """The narrowest base names of all that is contested."""
        return [name for each in self.divisions for name in each.supply]

    def recount(self, cluster: Cluster) -> Steps[None]:
        for division in self.divisions:
            yield from division.recount(cluster)

    def saturation(self, cluster: Cluster, account: str) -> float:
        return max((each.saturation(cluster, account) for each in self.divisions), default=0.0)

    def held_by(self, residents: Sequence[Resident]) -> dict[str, int]:
        pools = filter(None, (each.pool for each in self.divisions))
        return {pool.name: sum(map(pool.held_by, residents)) for pool in pools}
