"""The queues' use against their quotas and fair shares."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from schedsvc.v1.queue_pb2 import QueueStatus
from schedsvc_client import GPU
from schedsvc_client.quantity import counts_devices
from schedsvc_tools import words


class QueueBar(NamedTuple):
    """A queue's use of one resource, in words and in percent of the bar's width."""

    key: str
    used: str
    quota: str
    share: str
    limit: str
    used_percent: float
    quota_percent: float | None
    share_percent: float


class QueueLine(NamedTuple):
    """A queue at its depth in the tree."""

    name: str
    depth: int
    waiting: int
    bars: list[QueueBar]


def queue_lines(queues: Sequence[QueueStatus], drivers: Collection[str]) -> list[QueueLine]:
    """Parents come before their children. Bars of one resource have one scale."""
    names = {status.queue.name for status in queues}
    children, scales = defaultdict[str, list[QueueStatus]](list), Counter[str]()
    for status in queues:
        children[status.queue.parent if status.queue.parent in names else ""].append(status)
        for amounts in (status.used, status.queue.quota, status.fair_share):
            scales |= Counter(dict(amounts))

    def below(parent: str, depth: int) -> Iterable[QueueLine]:
        for status in children[parent]:
            bars = [_bar(status, key, scales[key] or 1, drivers) for key in _keys(status, drivers)]
            yield QueueLine(status.queue.name, depth, status.pending_workload_count, bars)
            yield from below(status.queue.name, depth + 1)

    return list(below("", 0))


def _keys(status: QueueStatus, drivers: Collection[str]) -> list[str]:
    """Those of its quota and limit, and the drivers that it wants beside them; else cpu."""
    keys = {*status.queue.quota, *status.queue.limit}
    for driver in (key for key in status.demand if key in drivers):
        named = sum(status.demand.get(key, 0) for key in keys if counts_devices(key, [driver]))
        if status.demand[driver] > named:
            keys.add(driver)
    keys = keys or {"cpu"} & status.demand.keys()
    return sorted(keys, key=lambda key: (not counts_devices(key, drivers), key))


def _bar(status: QueueStatus, key: str, scale: int, drivers: Collection[str]) -> QueueBar:
    show = words.amount_format(key, drivers)
    used, share = status.used.get(key, 0), status.fair_share.get(key, 0)
    quota, limit = status.queue.quota.get(key), status.queue.limit.get(key)
    return QueueBar(
        key.replace(f"{GPU}:", "").replace(GPU, "GPUs"),
        show(used),
        "" if quota is None else show(quota),
        show(share),
        "" if limit is None else show(limit),
        100 * used / scale,
        None if quota is None else 100 * quota / scale,
        100 * share / scale,
    )
