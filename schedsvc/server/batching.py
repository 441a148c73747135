"""BatchService: runs the calls that a stream carries through the handlers of their own methods."""

import asyncio
import contextvars
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping
from typing import Any

from grpc import StatusCode

from schedsvc.codec import fields
from schedsvc.model.errors import InvalidArgumentError, UnavailableError
from schedsvc.server import logs
from schedsvc.server.calls import Handler
from schedsvc.v1 import batch_service_pb2 as pb

MAX_CALLS_PER_MESSAGE = 1000
_MAX_METADATA_ENTRIES = 16
_BYTES_PER_MESSAGE = 2**20
_MAX_UNSENT_BYTES = 8 * 2**20
"""While its caller leaves so much unread, a stream takes no more calls."""
_BYTES_PER_REPLY = 64
_LONGEST_TIMEOUT_SECONDS = 1e6
_OK = StatusCode.OK


class BatchServicer:
    """Serves streams of calls."""

    service = pb.DESCRIPTOR.services_by_name["BatchService"]

    def __init__(self) -> None:
        self.handlers: dict[str, Handler] = {}
        """Of every method with one request and one reply, by full name."""
        self._streams: set[_BatchStream] = set()

    async def batch_calls(
        self, requests: AsyncIterator[pb.BatchCallsRequest]
    ) -> AsyncIterator[pb.BatchCallsResponse]:
        stream = _BatchStream(self.handlers, logs.current_call.get(), requests)
        self._streams.add(stream)
        try:
            yield pb.BatchCallsResponse()
            while message := await stream.next_message():
                yield message
        finally:
            self._streams.remove(stream)
            stream.cancel()

    def end_streams(self, reason: str) -> None:
        """Each stream takes no more calls, and ends once it has answered those that it has."""
        for stream in self._streams:
            stream.stop_reading(UnavailableError(reason))


class _CallContext:
    """What a handler uses of gRPC's context, for one call of a stream."""

    __slots__ = ("_call", "_stream", "deadline", "details", "message", "status")

    def __init__(self, stream: Any, call: pb.BatchedCall, deadline: float) -> None:
        self._stream, self._call, self.deadline = stream, call, deadline
        self.status, self.message, self.details = _OK, "", b""

    def time_remaining(self) -> float | None:
        return None if self.deadline == math.inf else self.deadline - time.monotonic()

    def invocation_metadata(self) -> list[tuple[str, str]]:
        """The stream's credential comes first, so it is the one that counts."""
        given = self._stream.invocation_metadata() or ()
        own = [pair for pair in self._call.metadata.items() if pair[0] != "authorization"]
        return [(key, value) for key, value in given if key == "authorization"] + own

    def auth_context(self) -> Any:
        return self._stream.auth_context()

    def code(self) -> StatusCode:
        return self.status

    def set_code(self, code: StatusCode) -> None:
        self.status = code

    def set_details(self, message: str) -> None:
        self.message = message

    def set_trailing_metadata(self, trailers: tuple[tuple[str, bytes], ...]) -> None:
        self.details = dict(trailers).get("grpc-status-details-bin", b"")


class _BatchStream:
    """One stream. A task reads it, each call has a task, and `next_message` gathers the replies."""

    def __init__(
        self,
        handlers: Mapping[str, Handler],
        context: Any,
        requests: AsyncIterator[pb.BatchCallsRequest],
    ) -> None:
        self._handlers, self._context = handlers, context
        self._loop = asyncio.get_running_loop()
        self._running: dict[int, tuple[asyncio.Task[None], _CallContext]] = {}
        self._unsent: deque[tuple[int, bytes, _CallContext, int]] = deque()
        """Each call's id, response and outcome, and their size."""
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        """One timer serves all the deadlines. It is set no later than the first."""
        self._unsent_bytes = 0
        self._has_news, self._has_room = asyncio.Event(), asyncio.Event()
        self._is_reading = True
        self._error: Exception | None = None
        self._reader = asyncio.create_task(self._read(requests))

    async def next_message(self) -> pb.BatchCallsResponse | None:
        """None, or the error that ended the stream, once every call has been answered."""
        while not self._unsent:
            if not (self._is_reading or self._running):
                if self._error:
                    raise self._error
                return None
            self._has_news.clear()
            await self._has_news.wait()
        message, size = pb.BatchCallsResponse(), 0
        add = message.replies.add
        while self._unsent and (not size or size + self._unsent[0][-1] < _BYTES_PER_MESSAGE):
            identifier, response, context, reply_bytes = self._unsent.popleft()
            reply = add(id=identifier, response=response)
            if context.status is not _OK:
                reply.code = context.status.value[0]
                reply.message, reply.details = context.message, context.details
            size += reply_bytes
        self._unsent_bytes -= size
        self._has_room.set()
        return message

    def stop_reading(self, error: Exception | None) -> None:
        if self._is_reading:
            self._is_reading, self._error = False, error
            self._has_news.set()

    def cancel(self) -> None:
        self._reader.cancel()
        for task, _ in self._running.values():
            task.cancel()
        if self._timer:
            self._timer.cancel()

    async def _read(self, requests: AsyncIterator[pb.BatchCallsRequest]) -> None:
        try:
            async for message in requests:
                if not self._is_reading:
                    return
                self._take(message)
                while self._unsent_bytes > _MAX_UNSENT_BYTES:
                    self._has_room.clear()
                    await self._has_room.wait()
        except Exception as error:
            self.stop_reading(error)
        self.stop_reading(None)

    def _take(self, message: pb.BatchCallsRequest) -> None:
        fields.bounded(message.calls, "calls", MAX_CALLS_PER_MESSAGE)
        fields.bounded(message.cancelled_ids, "cancelled_ids", MAX_CALLS_PER_MESSAGE)
        now = time.monotonic()
        for index, call in enumerate(message.calls):
            identifier, timeout_ms = call.id, call.timeout_ms
            if identifier in self._running:
                raise InvalidArgumentError(f"calls[{index}].id", "is that of an unanswered call")
            if len(call.metadata) > _MAX_METADATA_ENTRIES:
                problem = f"has more than {_MAX_METADATA_ENTRIES} entries"
                raise InvalidArgumentError(f"calls[{index}].metadata", problem)
            deadline = now + timeout_ms / 1000 if timeout_ms else math.inf
            context = _CallContext(self._context, call, deadline)
            answering = self._answer(identifier, call, context)
            # With an empty context, so that the call is no part of the stream's trace.
            task = self._loop.create_task(answering, context=contextvars.Context())
            self._running[identifier] = task, context
            if now < deadline < self._timer_at:
                self._set_timer(deadline)
        for identifier in message.cancelled_ids:
            if running := self._running.get(identifier):
                self._loop.call_soon(running[0].cancel)  # Once it has begun, so that it tidies up.

    def _set_timer(self, deadline: float) -> None:
        if self._timer:
            self._timer.cancel()
        seconds = min(deadline - time.monotonic(), _LONGEST_TIMEOUT_SECONDS)
        self._timer, self._timer_at = self._loop.call_later(seconds, self._expire), deadline

    def _expire(self) -> None:
        due = max(time.monotonic(), self._timer_at)
        self._timer, self._timer_at, first = None, math.inf, math.inf
        for task, context in self._running.values():
            if context.deadline <= due:
                self._loop.call_soon(task.cancel)
            else:
                first = min(first, context.deadline)
        if first < math.inf:
            self._set_timer(first)

    async def _answer(self, identifier: int, call: pb.BatchedCall, context: _CallContext) -> None:
        response = b""
        try:
            if handler := self._handlers.get(call.method):
                response = await handler(call.request, context) or b""
            else:
                context.set_code(StatusCode.UNIMPLEMENTED)
                context.set_details("no method of that name has one request and one reply")
        except asyncio.CancelledError:
            is_late = (left := context.time_remaining()) is not None and left < 0.01
            context.set_code(StatusCode.DEADLINE_EXCEEDED if is_late else StatusCode.CANCELLED)
        del self._running[identifier]
        size = _BYTES_PER_REPLY + len(response) + 4 * len(context.message) + len(context.details)
        self._unsent.append((identifier, response, context, size))
        self._unsent_bytes += size
        self._has_news.set()
