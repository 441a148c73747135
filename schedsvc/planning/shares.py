"""Fair shares, in exact arithmetic.

Each resource is divided from the root down. A queue first gets the least of its quota, demand and
limit; what is left goes by weight, and what a satisfied queue leaves is passed on. The work of a
queue that has queues below it competes with them as one more, of weight 1 and no quota.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from schedsvc.model.base import DEFAULT, Steps
from schedsvc.model.workload import Queue
from schedsvc.placement.quota import shown_use
from schedsvc.placement.supply import device_supply
from schedsvc.planning.demand import capacity, demand_of
from schedsvc.state.cluster import Cluster
from schedsvc.state.queue_use import NO_USE


@dataclass(eq=False)
class Account:
    name: str
    quota: Mapping[str, int] = field(default_factory=dict)
    limit: Mapping[str, int] = field(default_factory=dict)
    weight: int = 1
    children: list["Account"] = field(default_factory=list)
    without: Sequence[str] = ()
    """For a queue's own work: the queues below it."""
    demand: Counter[str] = field(default_factory=Counter)
    claim: dict[str, int] = field(default_factory=dict)
    """The demand, as far as limits here and below allow."""
    share: dict[str, Fraction] = field(default_factory=dict)

    def used(self, cluster: Cluster, name: str) -> int:
        uses = cluster.queue_use
        total = uses.get(self.name, NO_USE).used.get(name, 0)
        for child in self.without:
            total -= uses.get(child, NO_USE).used.get(name, 0)
        return total


class Shares:
    def __init__(self, cluster: Cluster) -> None:
        records = {DEFAULT: Queue(DEFAULT)} | dict(cluster.queues.items())
        for name in cluster.queue_use:  # Reported work may name any queue.
            records.setdefault(name, Queue(name))
        self.root = Account("")
        self.accounts = {
            name: Account(name, dict(queue.quota), dict(queue.limit), queue.weight)
            for name, queue in sorted(records.items())
        }
        for name, account in self.accounts.items():
            self.accounts.get(records[name].parent, self.root).children.append(account)
        self.paths: dict[str, list[Account]] = {}
        """By queue: the accounts from the top down to the one that its work is booked on."""
        self._trace(self.root.children, [])
        self.guaranteed = {name for queue in records.values() for name, _ in queue.quota}
        """The names that any queue has a quota of."""
        self.scarce: list[str] = []
        """The names of which more is wanted than there is."""

    def _trace(self, accounts: Sequence[Account], above: list[Account]) -> None:
        for account in accounts:
            path = self.paths[account.name] = [*above, account]
            if account.children:
                self._trace(account.children, path)
                own = Account(account.name, without=[each.name for each in account.children])
                account.children.append(own)
                self.paths[account.name] = [*path, own]


def fair_shares(cluster: Cluster, asked: Mapping[str, Counter[str]] | None = None) -> Steps[Shares]:
    """`asked` is demand, by queue, that is not enqueued."""
    shares, supply = Shares(cluster), device_supply(cluster)
    for queue, path in shares.paths.items():
        demand = path[-1].demand
        if queue in cluster.pending_shapes:
            demand += yield from demand_of(cluster, cluster.pending_shapes[queue].items())
        if asked and queue in asked:
            demand += asked[queue]
        used = cluster.queue_use.get(queue, NO_USE).used
        for name in shown_use(cluster, queue, supply).keys() & used:
            demand[name] += path[-1].used(cluster, name)
        yield
    yield from _sum_up(shares.root)
    for name in sorted(shares.root.demand):
        total = capacity(cluster, name)
        if shares.root.demand[name] > total:
            shares.scarce.append(name)
        yield from _divide(shares.root, name, Fraction(total))
    return shares


def _sum_up(account: Account) -> Steps[None]:
    claim = Counter(account.demand)
    for child in account.children:
        yield from _sum_up(child)
        account.demand.update(child.demand)
        claim.update(child.claim)
    account.claim = {name: min(n, account.limit.get(name, n)) for name, n in claim.items()}
    yield


def _divide(parent: Account, name: str, total: Fraction) -> Steps[None]:
    wanting = [child for child in parent.children if child.claim.get(name)]
    quotas = [child.quota.get(name, 0) for child in wanting]
    claims = [child.claim[name] for child in wanting]
    # Quotas that promise more than there is are met in proportion.
    granted = _fill(
        total, [Fraction(min(each)) for each in zip(quotas, claims, strict=True)], quotas
    )
    unmet = [claim - grant for claim, grant in zip(claims, granted, strict=True)]
    surplus = _fill(total - sum(granted), unmet, [child.weight for child in wanting])
    for child, grant, extra in zip(wanting, granted, surplus, strict=True):
        child.share[name] = grant + extra
        yield
        if child.children:
            yield from _divide(child, name, grant + extra)


def _fill(total: Fraction, wants: Sequence[Fraction], weights: Sequence[int]) -> list[Fraction]:
    """Divides by weight, giving nobody more than they want."""
    parts = [Fraction(0)] * len(wants)
    takers = [index for index, weight in enumerate(weights) if weight and wants[index]]
    weight_left = sum(weights[index] for index in takers)
    for index in sorted(takers, key=lambda index: wants[index] / weights[index]):
        parts[index] = min(wants[index], total * weights[index] / weight_left)
        total -= parts[index]
        weight_left -= weights[index]
    return parts
