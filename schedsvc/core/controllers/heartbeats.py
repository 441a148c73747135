"""Notices nodes that fall silent. Heartbeats are never stored; only the verdict is."""

import heapq
import time
from collections.abc import Sequence

from schedsvc.core.controller import Controller
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.model.node import Node
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft


def _steady_ms() -> int:
    """A step of the wall clock must not silence a fleet."""
    return time.monotonic_ns() // 1_000_000


class Heartbeats(Controller):
    def __init__(self) -> None:
        self._deadlines: dict[str, int] = {}
        # One entry for each node, unless its timeout was shortened. A heartbeat moves only the
        # deadline, and the entry is put back when its time comes.
        self._checks: list[tuple[int, str]] = []
        self._check_at: dict[str, int] = {}

    def reset(self, cluster: Cluster, now_ms: int) -> None:
        """Every node gets its full time again."""
        self._deadlines, self._checks, self._check_at = {}, [], {}
        for node in cluster.node_records.values():
            self.heard_from(node)

    def heard_from(self, node: Node) -> None:
        if node.heartbeat_timeout_ms is None:
            self._deadlines.pop(node.name, None)
        else:
            self._deadlines[node.name] = _steady_ms() + node.heartbeat_timeout_ms
            self._plan_check(node.name)

    def _plan_check(self, name: str) -> None:
        deadline = self._deadlines[name]
        if name not in self._check_at or deadline < self._check_at[name]:
            self._check_at[name] = deadline
            heapq.heappush(self._checks, (deadline, name))

    def observe(self, cluster: Cluster, changes: Sequence[Change], now_ms: int) -> None:
        for old, new in changes:
            if type(new) is Node and not new.unreachable and _clock_restarts(old, new):
                self.heard_from(new)

    def due_in_ms(self, cluster: Cluster, now_ms: int) -> int | None:
        return self._checks[0][0] - _steady_ms() if self._checks else None

    def run(self, draft: Draft) -> Steps[None]:
        now = _steady_ms()
        while self._checks and self._checks[0][0] <= now:
            time_ms, name = heapq.heappop(self._checks)
            if self._check_at.get(name) == time_ms:
                del self._check_at[name]
                self._check(draft, name, now)
            yield

    def _check(self, draft: Draft, name: str, now: int) -> None:
        if self._deadlines.get(name, 0) > now:
            self._plan_check(name)
            return
        node = draft.cluster.node_records.get(name)
        if self._deadlines.pop(name, None) is None or node is None or node.unreachable:
            return
        # A heartbeat is read against the durable state, where a timeout may linger.
        if node.heartbeat_timeout_ms is not None:
            draft.put(node, unreachable=True)


def _clock_restarts(old: object, new: Node) -> bool:
    return (
        not isinstance(old, Node)
        or old.unreachable
        or old.heartbeat_timeout_ms != new.heartbeat_timeout_ms
    )
