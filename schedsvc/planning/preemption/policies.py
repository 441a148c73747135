"""Whose work may be taken for whom."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from msgspec.structs import replace

from schedsvc.model.allocation import Allocation, State
from schedsvc.model.rejection import Rejection, Remedy, Unit
from schedsvc.planning.shares import Account, Shares
from schedsvc.planning.work import Work
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import allocation_footprint
from schedsvc.state.node_state import NodeState

Tier: TypeAlias = tuple[str, int]
"""A queue and a priority."""
Batch: TypeAlias = tuple[Allocation, ...]
"""Victims that go together: one task, or the rest of a gang."""


def can_be_evicted(allocation: Allocation) -> bool:
    return allocation.state is not State.STOPPING and not allocation.terms.non_preemptible


def tiers_on(node: NodeState) -> frozenset[Tier]:
    residents = filter(can_be_evicted, node.allocations.values())
    return frozenset([(each.terms.queue, each.terms.priority) for each in residents])


def tiers_in(cluster: Cluster) -> set[Tier]:
    nodes = cluster.table().classes("tiers", tiers_on)
    present = np.flatnonzero(np.bincount(nodes.values)).tolist()
    return {tier for code in present for tier in nodes.distinct[code]}


class Policy:
    verb: str
    moves = False
    """Every victim must be placed again."""

    def __init__(self, tiers: Collection[Tier]) -> None:
        self.tiers = frozenset(tiers)

    def covers(self, cluster: Cluster, victim: Allocation) -> bool:
        """Asked only about victims of its tiers."""
        return True

    def permits(self, cluster: Cluster, batches: Sequence[Batch]) -> bool:
        """Whether these may all be taken. If not, no more than these may be either."""
        return True


class Preempt(Policy):
    """Work of a strictly lower priority in the same queue."""

    verb = "preempted"

    def __init__(self, work: Work, tiers: Collection[Tier]) -> None:
        queue, priority = work.terms.queue, work.terms.priority
        super().__init__([tier for tier in tiers if tier[0] == queue and tier[1] < priority])


class Consolidate(Policy):
    """The manager's own work, of no higher priority, in queues that allow it to be moved."""

    verb = "moved"
    moves = True

    def __init__(self, cluster: Cluster, work: Work, tiers: Collection[Tier]) -> None:
        self._manager = work.manager
        super().__init__(
            [t for t in tiers if t[1] <= work.terms.priority and is_movable(cluster, t[0])]
        )

    def covers(self, cluster: Cluster, victim: Allocation) -> bool:
        workload = cluster.workloads.get(victim.workload)
        bound = workload is not None and workload.topology is not None
        return victim.manager == self._manager and victim.state is not State.WAITING and not bound


class Reclaim(Policy):
    """Work of other queues, whatever its priority, while they have more than their due.

    Below the point where the two queues' paths part, the reclaimer must end within its share at
    every level, and the other must be over its own at every level until its last victim goes. So
    what is taken can never be taken back. A reclaimer that ends within its quota may take the
    other down to its quota, which counts when only some of the nodes will do.
    """

    verb = "reclaimed"

    def __init__(
        self,
        cluster: Cluster,
        work: Work,
        tiers: Collection[Tier],
        shares: Shares,
        cost: Mapping[str, int],
    ) -> None:
        self._names = sorted(name for name, amount in cost.items() if amount)
        self._floors: dict[str, list[tuple[Account, dict[str, int]]]] = {}
        self._charges: dict[str, Counter[str]] = {}
        self.obstacle: Rejection | None = None
        own = shares.paths[work.terms.queue]
        guaranteed = [name for name in self._names if name in shares.guaranteed]
        for queue in sorted({queue for queue, _ in tiers} - {work.terms.queue}):
            other = shares.paths.get(queue, [])
            mine = [account for account in own if account not in other]
            if excess := over_share(cluster, mine, cost):
                self.obstacle = self.obstacle or excess
                continue
            by_quota = all(
                account.used(cluster, name) + cost[name] <= account.quota.get(name, 0)
                for account in mine
                for name in guaranteed
            )
            floors = [
                (account, self._floor(account, guaranteed if by_quota else ()))
                for account in other
                if account not in own
            ]
            if floors and all(_is_over(cluster, *floor, Counter()) for floor in floors):
                self._floors[queue] = floors
        super().__init__([tier for tier in tiers if tier[0] in self._floors])

    def _floor(self, account: Account, by_quota: Collection[str]) -> dict[str, int]:
        floor = {name: int(account.share.get(name, 0)) for name in self._names}
        return floor | {name: min(floor[name], account.quota.get(name, 0)) for name in by_quota}

    def permits(self, cluster: Cluster, batches: Sequence[Batch]) -> bool:
        taken: dict[Account, tuple[dict[str, int], list[Counter[str]]]] = {}
        for batch in batches:
            charge = self._charge(cluster, batch[0])
            for victim in batch[1:]:
                charge = charge + self._charge(cluster, victim)
            for account, floor in self._floors[batch[0].terms.queue]:
                taken.setdefault(account, (floor, []))[1].append(charge)
        for account, (floor, charges) in taken.items():
            # The largest goes last. Only what the victims hold can put their queue over.
            amounts = {name: [charge.get(name, 0) for charge in charges] for name in floor}
            before = {name: sum(each) - max(each) for name, each in amounts.items()}
            held = {name: most for name, most in floor.items() if any(amounts[name])}
            if not _is_over(cluster, account, held, before):
                return False
        return True

    def _charge(self, cluster: Cluster, victim: Allocation) -> Counter[str]:
        if victim.id not in self._charges:
            self._charges[victim.id] = charge_of(cluster, victim)
        return self._charges[victim.id]


def is_movable(cluster: Cluster, queue: str) -> bool:
    records = filter(None, map(cluster.queues.get, cluster.lineage(queue)))
    return any(record.movable for record in records)


def charge_of(cluster: Cluster, allocation: Allocation) -> Counter[str]:
    """The most that its queue could stop paying if it went."""
    charge: Counter[str] = Counter()
    claims = map(cluster.claim_footprints.get, allocation.task.shape.claim_keys)
    for footprint in filter(None, (allocation_footprint(allocation), *claims)):
        for name, amount in footprint.quota_amounts:
            charge[name] += amount
    return charge


def _is_over(
    cluster: Cluster, account: Account, floor: Mapping[str, int], taken: Mapping[str, int]
) -> bool:
    return any(account.used(cluster, n) - taken.get(n, 0) > most for n, most in floor.items())


def over_share(
    cluster: Cluster, accounts: Sequence[Account], cost: Mapping[str, int]
) -> Rejection | None:
    for account in reversed(accounts):
        for name, needed in sorted(cost.items()):
            left = int(account.share.get(name, 0)) - account.used(cluster, name)
            if needed and needed > left:
                phrase = f"queue {account.name} would pass its fair share of {name}"
                unit = Unit.of_resource(name)
                reason = Rejection("preemption", "over_fair_share", phrase, name, Remedy.TIME)
                return replace(reason, unit=unit).short(needed, left)
    return None
