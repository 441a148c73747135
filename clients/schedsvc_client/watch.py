"""Where a watch stands, so that either client can resume it."""

import time
from collections import deque
from collections.abc import Iterable

from schedsvc.v1.cluster_service_pb2 import Kind, WatchRequest, WatchResponse
from schedsvc_client.calls import find_rpc
from schedsvc_client.channels import MAX_DEADLINE_SECONDS

WATCH = find_rpc(WatchRequest, WatchResponse)


class WatchPosition:
    def __init__(
        self,
        cursor: str,
        initial_state: bool,
        kinds: Iterable[Kind.ValueType],
        manager: str,
        timeout: float | None,
    ) -> None:
        self.request = WatchRequest(
            cursor=cursor, send_initial_state=initial_state, kinds=kinds, manager=manager
        )
        self.cursor = cursor
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._held: list[WatchResponse] = []
        self.ready: deque[WatchResponse] = deque()

    def receive(self, message: WatchResponse) -> None:
        """Holds back messages until a cursor covers them.

        An initial state that breaks off starts again, and its first part might have shown records
        that are gone by then.
        """
        self._held.append(message)
        if message.cursor:
            self.ready.extend(self._held)
            self._held.clear()
            self.request.cursor = message.cursor
            self.request.send_initial_state = False

    def deliver(self) -> WatchResponse:
        message = self.ready.popleft()
        self.cursor = message.cursor or self.cursor
        return message

    def restart(self) -> float | None:
        """Prepares for a new stream, and returns the seconds that it may last."""
        self._held.clear()
        if self._deadline is None:
            return None
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError("the watch's time is up")
        return min(left, MAX_DEADLINE_SECONDS)
