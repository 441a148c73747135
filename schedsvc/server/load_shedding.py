"""Sheds load when calls arrive faster than the event loop takes them.

gRPC hands calls to Python one at a time. When the processor is what runs short, the others wait in
a line inside gRPC that no count of calls in progress can see, until all of them are too old to be
of use. So the server now and then calls itself. The line is first in, first out: while such a
marker is overdue, every call that comes out has waited longer still, and is refused.
"""

import os
import tempfile
import time
from collections import deque
from typing import Any, NamedTuple

import grpc
import structlog

from schedsvc.model.errors import OverloadedError
from schedsvc.server.address import MAX_SOCKET_PATH_BYTES

log = structlog.get_logger()

# A line is too long only if it passes both, so neither a pause nor a few slow calls shed anything.
MAX_WAIT_MS = 500
MAX_WAITING_CALLS = 256
_CALLS_BETWEEN_MARKERS = 32
_SECONDS_BETWEEN_MARKERS = 0.2
_CONNECT_SECONDS = 30
# A marker needs no handler: UNIMPLEMENTED comes only when its turn has.
_NO_SUCH_METHOD = "/line/Marker"
# The socket is gone once the channel is connected, so the channel must never rest.
_OPTIONS = (("grpc.client_idle_timeout_ms", 2**31 - 1), ("grpc.enable_http_proxy", 0))


class _Marker(NamedTuple):
    call: grpc.aio.Call
    due_time: float
    due_count: int


def _call_nothing(channel: grpc.aio.Channel, timeout: float | None = None) -> grpc.aio.Call:
    invoke: grpc.aio.UnaryUnaryMultiCallable[bytes, Any] = channel.unary_unary(_NO_SUCH_METHOD)
    return invoke(b"", timeout=timeout)


class LoadShedder:
    """Watches one server's line."""

    def __init__(self) -> None:
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._channel: grpc.aio.Channel | None = None
        self._markers: deque[_Marker] = deque()
        self._passed = 0
        self._next_marker_count = _CALLS_BETWEEN_MARKERS
        self._next_marker_time = 0.0

    def bind(self, server: grpc.aio.Server) -> None:
        """Gives the server a private socket: the public one may need a client certificate."""
        # A container's only writable folder may be /dev/shm.
        for parent in ("/tmp", "/dev/shm", os.environ.get("TMPDIR", "")):
            if len(parent) < MAX_SOCKET_PATH_BYTES // 2 and os.access(parent, os.W_OK):
                try:
                    self._folder = tempfile.TemporaryDirectory(prefix="schedsvc-", dir=parent)
                    server.add_insecure_port(f"unix://{self._folder.name}/s")
                except (OSError, RuntimeError):
                    self._folder = None
                else:
                    return
        log.warning("no temporary folder is writable, so a long line of calls will not be shed")

    async def connect(self) -> None:
        """Connects to the started server, then removes the socket, so nobody else ever can."""
        if self._folder:
            with self._folder as folder:
                self._channel = grpc.aio.insecure_channel(f"unix://{folder}/s", _OPTIONS)
                await _call_nothing(self._channel, _CONNECT_SECONDS).code()

    def check(self) -> None:
        """Call it for each call that comes out of the line."""
        self._passed += 1
        now, markers = time.monotonic(), self._markers
        if self._passed >= self._next_marker_count and now >= self._next_marker_time:
            self._send_marker(now)
        while markers and markers[0].call.done():
            markers.popleft()
        if markers and now > markers[0].due_time and self._passed > markers[0].due_count:
            raise OverloadedError("calls arrive faster than they can be served", MAX_WAIT_MS)

    def _send_marker(self, now: float) -> None:
        self._next_marker_count = self._passed + _CALLS_BETWEEN_MARKERS
        self._next_marker_time = now + _SECONDS_BETWEEN_MARKERS
        if self._channel:
            call = _call_nothing(self._channel)
            due_count = self._passed + MAX_WAITING_CALLS
            self._markers.append(_Marker(call, now + MAX_WAIT_MS / 1000, due_count))

    async def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            await channel.close(None)
        if self._folder:
            self._folder.cleanup()
