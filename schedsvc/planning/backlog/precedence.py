"""Which of two queues, or of two users, goes first.

Each is judged by what it would have once its next request was met. So a queue that asks for much
does not pass several that ask for little, merely because it has nothing yet.
"""

from collections import Counter
from collections.abc import Mapping

from schedsvc.model.base import finish
from schedsvc.model.quota_key import amount_of, parts_of
from schedsvc.model.task import Shape
from schedsvc.placement.supply import fleet_total
from schedsvc.planning.backlog.equivalence import Rank
from schedsvc.planning.demand import demand_of
from schedsvc.planning.shares import Account, Shares
from schedsvc.state.cluster import Cluster
from schedsvc.state.maps import EMPTY
from schedsvc.state.queue_use import NO_USE

_WITHIN_QUOTA, _BORROWING, _WITHOUT_WEIGHT = range(3)


class Precedence:
    """Sort keys for one pass, lowest first. A rank names the workload that would be tried next."""

    def __init__(self, shares: Shares | None) -> None:
        self._shares = shares
        self._totals: dict[str, float] = {}

    def of_queue(self, account: Account, cluster: Cluster, rank: Rank) -> tuple[float, ...]:
        """By quota, then priority, then how far it would pass its share, then use for weight."""
        assert self._shares is not None
        request = _request(cluster, rank[-1])
        record = None if account.without else cluster.queues.get(account.name)
        priority = -record.priority if record else 0

        def after(key: str) -> int:
            used = sum(account.used(cluster, part) for part in parts_of(key))
            return used + amount_of(key, request)

        named = [
            (after(key), most) for key, most in account.quota.items() if amount_of(key, request)
        ]
        if named and all(amount <= most for amount, most in named):
            return _WITHIN_QUOTA, priority, max(amount / most for amount, most in named)
        scarce = [name for name in self._shares.scarce if name in request]
        amounts = {name: after(name) for name in scarce or request}
        excess = max([1.0, *(amounts[n] / float(account.share.get(n) or 1) for n in scarce)])
        borrowed = {name: amount - account.quota.get(name, 0) for name, amount in amounts.items()}
        part = self._largest_part(cluster, borrowed) / (account.weight or 1)
        return _BORROWING if account.weight else _WITHOUT_WEIGHT, priority, excess, part

    def of_user(self, queue: str, user: str, cluster: Cluster, rank: Rank) -> tuple[int, float]:
        """The work's priority first. Work that names no user counts as one more user's."""
        use, after = cluster.queue_use.get(queue, NO_USE), _request(cluster, rank[-1])
        after.update(use.by_user.get(user, {}) if user else use.used)
        for amounts in () if user else use.by_user.values():
            after.subtract(amounts)
        return rank[0], self._largest_part(cluster, after)

    def _largest_part(self, cluster: Cluster, amounts: Mapping[str, int]) -> float:
        """Of the fleet's resources and drivers, the largest part that these amounts are of one."""
        for name in amounts.keys() - self._totals.keys():
            self._totals[name] = fleet_total(cluster, name)
        parts = (amount / self._totals[n] for n, amount in amounts.items() if self._totals[n])
        return max(parts, default=0.0)


def _request(cluster: Cluster, name: str) -> Counter[str]:
    """About what a workload's next turn would be charged: its minimum, or else one more task."""
    pending = cluster.pending_by_workload.get(name, EMPTY)
    if not pending:
        return Counter()
    shapes: Counter[Shape] = Counter()
    if similar := cluster.similar_pending.get(name):
        for tasks in similar.values():
            shapes[next(iter(tasks)).task.shape] += tasks.count
    else:
        shapes.update(each.task.shape for each in pending.values())
    minimum = cluster.workloads[name].terms.min_tasks or len(pending)
    count = 1 if name in cluster.members else min(minimum, len(pending))
    total = finish(demand_of(cluster, shapes.items()))
    return +Counter({key: amount * count // len(pending) for key, amount in total.items()})
