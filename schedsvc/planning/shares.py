"""Fair shares: how each contested resource is divided among the queues, from the root down.

Among siblings, each first gets the least of its quota, demand and limit. What is left goes to the
highest queue priority first, and by weight among equals. What one does not want is passed on.

An *account* is a queue with all below it, or a queue's own work (see `placement/entitlement.py`).
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from schedsvc.model import limits
from schedsvc.model.base import Amounts, Steps
from schedsvc.model.cards import working_supply
from schedsvc.model.quota_key import amount_of, driver_of, includes, parts_of
from schedsvc.model.task import Shape
from schedsvc.model.workload import PendingTask, Queue, WorkloadSpec
from schedsvc.placement.entitlement import OWN_WORK, Guarantee, device_keys, guarantee_of, path_of
from schedsvc.placement.plugins.availability import closure
from schedsvc.placement.rules import Rules
from schedsvc.placement.supply import device_supply
from schedsvc.planning import demand
from schedsvc.planning.demand import ContestedPool, Reach, Shapes
from schedsvc.planning.past_use import lowered, past_amount
from schedsvc.planning.residents import Resident, resident_of, residents_of
from schedsvc.state.cluster import Cluster
from schedsvc.state.node_state import NodeState
from schedsvc.state.queue_use import NO_USE

T = TypeVar("T")

ROOT = ""
_UNLISTED = Queue("")
"""The terms of a queue's own work, and of a queue that was never put."""
_ACCOUNTS_PER_STEP = 100
_SMALLEST_SHARE = 1e-9


class Claimant(NamedTuple):
    """One of the siblings among which an amount is divided."""

    want: int
    quota: int = 0
    weight: int = 1
    priority: int = 0
    used: int = 0


class Portion(NamedTuple):
    """What a claimant is due."""

    amount: int
    open_tie: int = 0
    """An odd unit that it ties for, and that nobody holds yet. Whoever takes it first keeps it."""


def divide(total: int, claimants: Sequence[Claimant], step: int = 1) -> list[Portion]:
    """Those who cannot have all they want get multiples of `step`."""
    guaranteed = [min(each.want, each.quota) for each in claimants]
    if sum(guaranteed) > total:  # Quotas that promise more than there is are met in proportion.
        exact, scale = _fill(total, guaranteed, [each.quota for each in claimants])
        return _rounded(exact, scale, claimants, step)
    shares, left = list(map(Portion, guaranteed)), total - sum(guaranteed)
    for band in _bands(claimants):
        wants = [claimants[at].want - guaranteed[at] for at in band]
        if sum(wants) > left:
            parts, scale = _fill(left, wants, [claimants[at].weight or 1 for at in band])
            exact = [guaranteed[at] * scale + part for at, part in zip(band, parts, strict=True)]
            rounded = _rounded(exact, scale, [claimants[at] for at in band], step)
            for at, share in zip(band, rounded, strict=True):
                shares[at] = share
            break
        for at in band:
            shares[at] = Portion(claimants[at].want)
        left -= sum(wants)
    return shares


def _bands(claimants: Sequence[Claimant]) -> list[list[int]]:
    """The order in which they get what the quotas leave. Those without weight come after their
    equals, and are due nothing unless they outrank somebody."""
    bands: dict[tuple[int, bool], list[int]] = {}
    for at, each in enumerate(claimants):
        bands.setdefault((-each.priority, not each.weight), []).append(at)
    last = max(bands, default=(0, False))
    return [bands[key] for key in sorted(bands) if key != (last[0], True)]


def _fill(total: int, wants: Sequence[int], weights: Sequence[int]) -> tuple[list[int], int]:
    """Divides by weight, giving nobody more than they want. Returns numerators and their scale."""
    takers = [at for at, want in enumerate(wants) if want]
    takers.sort(key=lambda at: (wants[at] << 128) // weights[at])
    scale = sum(weights[at] for at in takers)
    for at in takers:
        if wants[at] * scale > total * weights[at]:
            break
        total, scale = total - wants[at], scale - weights[at]
    return [min(want * scale, total * w) for want, w in zip(wants, weights, strict=True)], scale


def _rounded(
    exact: list[int], scale: int, claimants: Sequence[Claimant], step: int
) -> list[Portion]:
    """By largest remainder. A tie goes to the one that already holds the odd unit."""
    unit = step * scale
    shares = [
        each.want if part == each.want * scale else part // unit * step
        for part, each in zip(exact, claimants, strict=True)
    ]
    remainders = [part - share * scale for part, share in zip(exact, shares, strict=True)]
    ranks = [(-remainders[at], each.used <= shares[at]) for at, each in enumerate(claimants)]
    order, odd_units = sorted(range(len(ranks)), key=ranks.__getitem__), sum(remainders) // unit
    rounded = list(map(Portion, shares))
    for place, at in enumerate(order if odd_units else ()):
        odd = min(step, claimants[at].want - shares[at])
        if place < odd_units:
            rounded[at] = Portion(shares[at] + odd)
        elif ranks[at] == ranks[order[odd_units - 1]] and claimants[at].used <= shares[at]:
            rounded[at] = Portion(shares[at], open_tie=odd)
    return rounded


class QueueTree:
    """The accounts of one state."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster.fork()
        self._paths: dict[str, tuple[str, ...]] = {}
        self.below: dict[str, list[str]] = {}
        """By queue: its children."""
        for queue in cluster.queues.values():
            self.below.setdefault(queue.parent, []).append(queue.name)

    def path(self, queue: str) -> tuple[str, ...]:
        if queue not in self._paths:
            self._paths[queue] = path_of(self._cluster, queue)
        return self._paths[queue]

    def summed(self, by_queue: Mapping[str, int]) -> Counter[str]:
        """By account, from the amounts of queues' own work."""
        totals: Counter[str] = Counter()
        for queue, amount in by_queue.items():
            for account in self.path(queue):
                totals[account] += amount
        return totals

    def used(self, cluster: Cluster, account: str, name: str) -> int:
        """In the whole fleet."""
        uses, queue = cluster.queue_use, account.removesuffix(OWN_WORK)
        total = uses.get(queue, NO_USE).used.get(name, 0)
        if queue != account:
            for child in self.below.get(queue, ()):
                total -= uses.get(child, NO_USE).used.get(name, 0)
        return total

    def own_use(self, cluster: Cluster, name: str) -> dict[str, int]:
        """By queue, in the whole fleet."""
        amounts = ((q, self.used(cluster, q + OWN_WORK, name)) for q in cluster.queue_use)
        return {queue: amount for queue, amount in amounts if amount}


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


class FairShares:
    """The shares of one request or pass, each worked out when it is first asked for.

    Placing work leaves demand as it is, so they hold to its end. Nodes and queues must not change.
    """

    def __init__(self, rules: Rules, asked: Sequence[WorkloadSpec] = ()) -> None:
        """`asked` is work that wants room and is not enqueued."""
        self.rules, self.asked = rules, asked
        self._tree: QueueTree | None = None
        self._lasting: dict[Hashable, Any] = {}
        self._reaches: dict[Shape, Reach] = {}
        self._pools: dict[Hashable, ContestedPool] = {}
        self._on_all: dict[frozenset[Shape], Contest] = {}
        self._divisions: dict[ContestedPool, Division] = {}
        self._state: object = None
        self._findings: dict[Hashable, Any] = {}

    def tree(self, cluster: Cluster) -> QueueTree:
        self._tree = self._tree or QueueTree(cluster)
        return self._tree

    def weakest_guarantee(self, cluster: Cluster, side: str) -> Guarantee:
        """Against a side that reserved every device that any quota names."""
        keys = (key for queue in cluster.queues.values() for key, _ in queue.quota)
        reserved = self.throughout("device keys", lambda: device_keys(cluster, set(keys)))
        return guarantee_of(cluster, side, ROOT)._replace(reserved_devices=reserved)

    def throughout(self, key: Hashable, compute: Callable[[], T]) -> T:
        """What many attempts would each work out, and that placing and evicting do not change."""
        if key not in self._lasting:
            self._lasting[key] = compute()
        found: T = self._lasting[key]
        return found

    def once(self, cluster: Cluster, key: Hashable, compute: Callable[[], T]) -> T:
        """What many attempts would each work out about the same allocations."""
        if self._state is not cluster.allocations:
            self._state, self._findings = cluster.allocations, {}
        if key not in self._findings:
            self._findings[key] = compute()
        found: T = self._findings[key]
        return found

    def contest(
        self, cluster: Cluster, shapes: Shapes, names: Iterable[str] | None = None
    ) -> Steps[Contest]:
        """For these tasks: on what they lack, unless the resources and drivers are named."""
        if names is None:
            names = yield from demand.lacking_names(cluster, self.rules, shapes)
        divisions = []
        for name in sorted(names):
            key = name, tuple([shape for shape, _ in shapes])
            if key not in self._pools or any(shape.claims for shape, _ in shapes):
                self._pools[key] = yield from demand.pool_of(cluster, self.rules, key[1], name)
            pool = self._pools[key]
            if pool not in self._divisions:
                division = Division(self.tree(cluster), name, pool)
                waiting = yield from self._waiting_in(cluster, pool)
                yield from division.work_out(cluster, pool.supply(cluster), waiting)
                self._divisions[pool] = division
            divisions.append(self._divisions[pool])
        return Contest(divisions)

    def contest_on_all(self, cluster: Cluster, shapes: frozenset[Shape]) -> Steps[Contest]:
        """On all that such tasks use and that is scarce, or else on all that they use."""
        if shapes not in self._on_all:
            prices = (demand.reach_of(cluster, self.rules, shape).price for shape in shapes)
            names = {name for price in prices for name in price.names()}
            [every] = yield from self.contest(cluster, [(shape, 1) for shape in shapes], names)
            self._on_all[shapes] = Contest([each for each in every if each.is_scarce] or every)
        return self._on_all[shapes]

    def of_fleet(self, cluster: Cluster) -> Steps[list[Division]]:
        """Of every resource and driver that is used or wanted, among all nodes."""
        waiting, supply = (yield from self._waiting(cluster, None)), device_supply(cluster)
        names = {name for use in cluster.queue_use.values() for name in use.used}
        names = names.union(*waiting.values())
        divisions = []
        for name in sorted(names):
            if driver_of(name) != name and name in supply and driver_of(name) in supply:
                continue
            models = [each for each in supply if each != name and driver_of(each) == name]
            parts = dict.fromkeys(models, 0) | {(models or [name])[0]: _capacity(cluster, name)}
            divisions.append(division := Division(self.tree(cluster), name))
            yield from division.work_out(cluster, parts, {q: n[name] for q, n in waiting.items()})
        return divisions

    def _waiting_in(self, cluster: Cluster, pool: ContestedPool) -> Steps[Counter[str]]:
        """By queue. Victims on their way out still count: they will most likely be back."""
        waiting = yield from self._waiting(cluster, pool)
        amounts = Counter({queue: each[pool.name] for queue, each in waiting.items()})
        for victim in cluster.stopping.values():
            task = victim.task
            is_back = (
                cluster.holders(task.key, task.canary)
                or PendingTask.key_of(task) in cluster.pending
            )
            if victim.evicted and not (is_back or victim.overdue):
                amounts[victim.terms.queue] += pool.held_by(resident_of(cluster, victim))
            yield
        return amounts

    def _waiting(
        self, cluster: Cluster, pool: ContestedPool | None
    ) -> Steps[dict[str, Counter[str]]]:
        """By queue: what its waiting tasks would be charged, of those that can use the pool."""
        asked: defaultdict[str, Counter[Shape]] = defaultdict(Counter)
        for spec in self.asked:
            for task in spec.tasks:
                is_pending = PendingTask.key_of(task) in cluster.pending
                if not (is_pending or cluster.holders(task.key, task.canary)):
                    asked[spec.terms.queue][task.shape] += 1
            yield
        totals = {}
        for queue in {*cluster.pending_shapes, *asked}:
            prices = []
            for shape, count in (
                *cluster.pending_shapes.get(queue, {}).items(),
                *asked[queue].items(),
            ):
                if (reach := self._reaches.get(shape)) is None or shape.claims:
                    reach = self._reaches[shape] = demand.reach_of(cluster, self.rules, shape)
                    yield
                if pool is None or demand.can_use(cluster, self.rules, shape, reach, pool):
                    prices.append((reach.price, count))
            if prices:
                totals[queue] = demand.total_of(prices)
                yield
        return totals


def _capacity(cluster: Cluster, name: str) -> int:
    offered = cluster.table().column(("shared out", name), partial(_offered, name), node_only=True)
    return sum(offered.tolist())


def _offered(name: str, node: NodeState) -> int:
    """A node that takes no new work offers only what is in use there."""
    load = node.later
    used = load.resources.get(name, 0)
    present = node.capacity.get(name, 0)
    for each in node.node.device_lists:
        if each.driver == name:
            present += working_supply(each).total()
            used += sum(use.quota_milli for key, use in load.devices.items() if key[0] == name)
    return min(used if closure(node) else max(present, used), limits.MAX_QUANTITY)
