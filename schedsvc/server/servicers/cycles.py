"""The open cycles. Each holds a compiled task, and nothing of a cluster."""

import itertools
import secrets
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from schedsvc.core.facts.definitions import Definition
from schedsvc.model.errors import NotFoundError
from schedsvc.model.task import Terms
from schedsvc.placement.compiled_task import CompiledTask


@dataclass(slots=True)
class OpenCycle:
    compiled: CompiledTask
    workload: str
    terms: Terms
    supposed: Sequence[Definition] = ()
    subgroup: str = ""
    task_key: str = ""
    last_used: float = 0.0


class Cycles:
    """A cycle ends when it is closed, has not been used for too long, or is the least recently
    used of too many."""

    def __init__(self, limit: int, ttl_ms: int) -> None:
        self.ttl_ms, self._limit = ttl_ms, limit
        self._open: OrderedDict[str, OpenCycle] = OrderedDict()
        # An id from another process, or from before a restart, must not find a cycle here.
        self._prefix, self._numbers = secrets.token_hex(6), itertools.count(1)

    def __len__(self) -> int:
        self._expire(time.monotonic())
        return len(self._open)

    def open(self, cycle: OpenCycle) -> str:
        cycle.last_used = time.monotonic()
        self._expire(cycle.last_used)
        if len(self._open) >= self._limit:
            self._open.popitem(last=False)
        identifier = f"{self._prefix}-{next(self._numbers)}"
        self._open[identifier] = cycle
        return identifier

    def use(self, identifier: str) -> OpenCycle:
        now, cycle = time.monotonic(), self._open.get(identifier)
        if cycle is None or self._has_expired(cycle, now):
            raise NotFoundError("the cycle is unknown or has ended: call PreFilter again")
        cycle.last_used = now
        self._open.move_to_end(identifier)
        return cycle

    def close(self, identifier: str) -> None:
        self._open.pop(identifier, None)

    def _has_expired(self, cycle: OpenCycle, now: float) -> bool:
        return (now - cycle.last_used) * 1000 > self.ttl_ms

    def _expire(self, now: float) -> None:
        while self._open and self._has_expired(next(iter(self._open.values())), now):
            self._open.popitem(last=False)
