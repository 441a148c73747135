"""Queues' limits and quotas, which bind every path that places work."""

from collections.abc import Mapping

from schedsvc.model.base import Amounts
from schedsvc.model.rejection import APPLIER, Rejection, Remedy, Unit
from schedsvc.model.task import Terms
from schedsvc.state.cluster import Cluster
from schedsvc.state.derive import NO_USE


def missing_queue(cluster: Cluster, terms: Terms) -> Rejection | None:
    if cluster.has_queue(terms.queue):
        return None
    phrase = f"queue {terms.queue} does not exist"
    return Rejection(APPLIER, "queue_not_found", phrase, terms.queue, Remedy.TIME)


def effective_priority(cluster: Cluster, terms: Terms) -> int:
    """The priority that work counts as having: its own, capped by its queue and those above."""
    priority, queue = terms.priority, cluster.queues.get(terms.queue)
    while queue is not None:
        if queue.max_priority is not None:
            priority = min(priority, queue.max_priority)
        queue = cluster.queues.get(queue.parent)
    return priority


def is_bounded(cluster: Cluster, terms: Terms) -> bool:
    queues = filter(None, map(cluster.queues.get, cluster.lineage(terms.queue)))
    return terms.non_preemptible or any(queue.limit for queue in queues)


def over_quota(cluster: Cluster, terms: Terms, charge: Mapping[str, int]) -> Rejection | None:
    """Why a queue cannot take this much more. Only amounts that the charge names are looked at."""
    for name in cluster.lineage(terms.queue):
        queue, use = cluster.queues.get(name), cluster.queue_use.get(name, NO_USE)
        if queue is None:
            continue
        if rejection := _exceeded(name, "limit", queue.limit, use.used, charge):
            return rejection
        if terms.non_preemptible and (
            rejection := _exceeded(name, "quota", queue.quota, use.non_preemptible, charge)
        ):
            return rejection
    return None


def _exceeded(
    queue: str, bound: str, allowed: Amounts, used: Mapping[str, int], charge: Mapping[str, int]
) -> Rejection | None:
    for name, most in allowed:
        needed, left = charge.get(name, 0), most - used.get(name, 0)
        if needed and needed > left:
            # Only preemptible work can be evicted, and it does not count towards the quota.
            remedy = Remedy.EVICTION if bound == "limit" else Remedy.TIME
            return Rejection(
                APPLIER,
                f"queue_{bound}_exceeded",
                f"over the {name} {bound} of queue {queue}",
                name,
                remedy if needed <= most else Remedy.NONE,
                unit=Unit.of_resource(name),
            ).short(needed, left)
    return None
