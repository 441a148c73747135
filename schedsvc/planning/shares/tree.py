"""The tree of queues, as accounts."""

from collections import Counter
from collections.abc import Mapping

from schedsvc.placement.entitlement import OWN_WORK, path_of
from schedsvc.state.cluster import Cluster
from schedsvc.state.queue_use import NO_USE

ROOT = ""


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
