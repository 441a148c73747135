"""Which of two queues, or of two users, goes first.

Each is judged by what it would have once its next request was met. So a queue that asks for much
does not pass several that ask for little, merely because it has nothing yet.
"""

from collections import Counter
from collections.abc import Mapping
from typing import TypeAlias

from schedsvc.model.base import finish
from schedsvc.model.quota_key import amount_of
from schedsvc.model.task import Shape
from schedsvc.model.workload import Queue
from schedsvc.placement.supply import fleet_total
from schedsvc.planning.backlog.equivalence import Rank
from schedsvc.planning.demand import reach_of, total_of
from schedsvc.planning.past_use import past_by_user
from schedsvc.planning.shares import FairShares
from schedsvc.state.cluster import Cluster
from schedsvc.state.maps import EMPTY
from schedsvc.state.queue_use import NO_USE

_WITHIN_QUOTA, _BORROWING = range(2)

_Request: TypeAlias = tuple[frozenset[Shape], Counter[str]]


class Precedence:
    """Sort keys for one pass, lowest first. A rank names the workload that would be tried next."""

    def __init__(self, shares: FairShares) -> None:
        self._shares = shares
        self._totals: dict[str, float] = {}
        self._lone_requests: dict[Shape, _Request] = {}
        self._past: dict[str, Mapping[str, Counter[str]]] = {}

    def of_queue(self, account: str, cluster: Cluster, rank: Rank) -> tuple[float, ...]:
        """By quota, then priority, then how far it would pass its share, then use for weight.

        Shares and use are those among the nodes and devices that the request could use.
        """
        shapes, request = self._request(cluster, rank[-1])
        record = cluster.queues.get(account) or Queue(account)
        used = cluster.queue_use.get(account, NO_USE).used
        named = [
            (amount_of(key, used) + amount_of(key, request), most)
            for key, most in record.quota
            if amount_of(key, request)
        ]
        if named and all(amount <= most for amount, most in named):
            return _WITHIN_QUOTA, -record.priority, max(amount / most for amount, most in named)
        excess, borrowed = 1.0, {}
        for each in finish(self._shares.contest_on_all(cluster, shapes)).divisions:
            after = each.used(cluster, account) + request[each.name]
            borrowed[each.name] = after - each.quota.get(account, 0)
            if each.is_scarce:
                excess = max(excess, after / (each.attainable(account) or 1))
        part = self._largest_part(cluster, borrowed) / (record.weight or 1)
        return _BORROWING, -record.priority, not record.weight, excess, part

    def of_user(self, queue: str, user: str, cluster: Cluster, rank: Rank) -> tuple[int, float]:
        """The work's priority first, then present and past use. Work that names no user counts as
        one more user's."""
        use = cluster.queue_use.get(queue, NO_USE)
        after = self._request(cluster, rank[-1])[1].copy()
        after.update(use.by_user.get(user, {}) if user else use.used)
        for amounts in () if user else use.by_user.values():
            after.subtract(amounts)
        if queue not in self._past:
            self._past[queue] = past_by_user(cluster, queue)
        after.update(self._past[queue].get(user, {}))
        return rank[0], self._largest_part(cluster, after)

    def _largest_part(self, cluster: Cluster, amounts: Mapping[str, int]) -> float:
        """Of the fleet's resources and drivers, the largest part that these amounts are of one."""
        for name in amounts.keys() - self._totals.keys():
            self._totals[name] = fleet_total(cluster, name)
        parts = (amount / self._totals[n] for n, amount in amounts.items() if self._totals[n])
        return max(parts, default=0.0)

    def _request(self, cluster: Cluster, name: str) -> _Request:
        """A workload's shapes, and about what its minimum, or else one more task, would cost."""
        pending = cluster.pending_by_workload.get(name, EMPTY)
        if not pending:
            return frozenset(), Counter()
        if len(pending) > 1 or (shape := next(iter(pending.values())).task.shape).claims:
            return self._priced(cluster, name)
        if shape not in self._lone_requests:
            self._lone_requests[shape] = self._priced(cluster, name)
        return self._lone_requests[shape]

    def _priced(self, cluster: Cluster, name: str) -> _Request:
        pending, shapes = cluster.pending_by_workload[name], Counter[Shape]()
        if similar := cluster.similar_pending.get(name):
            for tasks in similar.values():
                shapes[next(iter(tasks)).task.shape] += tasks.count
        else:
            shapes.update(each.task.shape for each in pending.values())
        minimum = cluster.workloads[name].terms.min_tasks or len(pending)
        count = 1 if name in cluster.members else min(minimum, len(pending))
        rules = self._shares.rules
        total = total_of((reach_of(cluster, rules, each).price, n) for each, n in shapes.items())
        charge = +Counter({key: amount * count // len(pending) for key, amount in total.items()})
        return frozenset(shapes), charge
