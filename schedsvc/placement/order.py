"""The order of a queue's work of one priority, as the time at which each workload's turn comes.

By arrival, that is when it was enqueued. With `Order.SHORTEST` a handicap is added, which grows
with the logarithm of what it has left to run. So a workload is overtaken only by those that arrive
within its handicap, and two waiting workloads change places only when something is learnt.
"""

import math
from typing import NamedTuple

from schedsvc.model.task import Shape, Terms
from schedsvc.model.workload import Order, Queue
from schedsvc.placement.runtimes import likely_runtime_ms
from schedsvc.state.cluster import Cluster

_HOUR_MS = 3_600_000


class _Weights(NamedTuple):
    """How a handicap follows from what is left to run."""

    doubling_ms: int
    """The wait that makes up for running twice as long."""
    short_ms: int
    """All that is shorter than this counts alike."""
    size_exponent: float
    """The part that its number of devices plays, beside its runtime."""


# Wide work is hard to fit, so it gets a head start.
_WAITING = _Weights(3 * _HOUR_MS // 2, 600_000, -0.25)
# Suspensions make room for it, at a cost to others. They also undo a wrong guess, so guesses
# count for more.
_SUSPENDING = _Weights(6 * _HOUR_MS, 10_000, 0.25)
SUSPENSION_LEAD_MS = _SUSPENDING.doubling_ms
"""How far ahead work must be of the work that it suspends."""


class Turn(NamedTuple):
    """Where a waiting workload stands in its queue."""

    at_ms: int
    suspends_after_ms: int
    """It may suspend running work whose turn is after this."""


def ordering_queue(cluster: Cluster, terms: Terms) -> Queue | None:
    """The work's queue, if that serves the shortest first."""
    queue = cluster.queues.get(terms.queue)
    return queue if queue is not None and queue.order is Order.SHORTEST else None


def head_start_ms(cluster: Cluster, terms: Terms, served_ms: int) -> int:
    """How far a waiting workload's turn is brought forward. Suspended work keeps the lead that it
    had while it ran, so only work that could have suspended it takes the room that it left."""
    queue = cluster.queues.get(terms.queue) if served_ms else None
    return SUSPENSION_LEAD_MS if queue and queue.suspend_after_ms is not None else 0


def handicap_ms(cluster: Cluster, shape: Shape, terms: Terms, served_ms: int = 0) -> int:
    """For tasks like this that have run for so long, which does not count as waiting.

    A gang's terms must have its `min_tasks`.
    """
    queue = ordering_queue(cluster, terms)
    if queue is None:
        return 0
    # Runtimes have a long tail: the longer work has run, the longer it is likely to go on.
    left_ms: float = max(likely_runtime_ms(cluster, shape, terms) - served_ms, 2 * served_ms)
    if terms.max_runtime_ms is not None and served_ms < terms.max_runtime_ms:
        left_ms = min(left_ms, terms.max_runtime_ms - served_ms)
    weights = _WAITING if queue.suspend_after_ms is None else _SUSPENDING
    size = (terms.min_tasks or 1) * (sum(request.count or 1 for request in shape.devices) or 1)
    cost = max(left_ms / weights.short_ms, 1) * size**weights.size_exponent
    return served_ms + round(weights.doubling_ms * math.log2(cost))
