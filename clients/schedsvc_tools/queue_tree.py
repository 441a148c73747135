"""A queue's work is its own and that of the queues below it."""

from collections import defaultdict
from collections.abc import Iterable

from schedsvc.v1.queue_pb2 import QueueStatus, WorkloadStatus
from schedsvc_client import Client


def subtree(queues: Iterable[QueueStatus], name: str) -> set[str]:
    """A queue's name, and those of all below it."""
    children = defaultdict[str, list[str]](list)
    for status in queues:
        children[status.queue.parent].append(status.queue.name)
    names = [name]
    for each in names:
        names += children[each]
    return set(names)


def workloads_in(
    client: Client,
    queues: set[str],
    *,
    manager: str = "",
    pending_only: bool = False,
    forecast: bool = False,
) -> list[WorkloadStatus]:
    """The enqueued workloads of these queues. The service can select only one."""
    only = min(queues) if len(queues) == 1 else ""
    found = client.list_workloads(
        manager=manager, queue=only, pending_only=pending_only, forecast=forecast
    )
    return [each for each in found if (each.terms.queue or "default") in queues]
