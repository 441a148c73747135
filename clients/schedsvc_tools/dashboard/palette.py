"""Queues' colours, which are the same on the map, the bars and the chart."""

from collections import Counter
from collections.abc import Mapping, Sequence

from schedsvc.drivers import is_gpu_driver
from schedsvc.v1.queue_pb2 import QueueStatus

_COLOURS = 7
OTHERS = "others"
"""The style sheet has `series-0` to `series-6`, and `series-others`."""


class Palette:
    """The queues with the most GPUs of their own, in use or in their quota, each get a colour."""

    def __init__(self, queues: Sequence[QueueStatus]) -> None:
        own, parents = Counter[str](), {status.queue.parent for status in queues}
        for status in queues:
            own[status.queue.name] += _gpus(status.used)
            own[status.queue.parent] -= _gpus(status.used)
        sizes = {
            name: max(own[name], 0 if name in parents else _gpus(status.queue.quota))
            for status in queues
            if (name := status.queue.name) not in parents or own[name] > 0
        }
        self.names = sorted(sorted(sizes, key=lambda name: -sizes[name])[:_COLOURS])

    def series(self, queue: str) -> str:
        return str(self.names.index(queue)) if queue in self.names else OTHERS


def _gpus(amounts: Mapping[str, int]) -> int:
    """Keys overlap, so the widest stands for all."""
    return max((amount for key, amount in amounts.items() if is_gpu_driver(key)), default=0)
