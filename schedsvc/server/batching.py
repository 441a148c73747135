"""BatchService: runs the calls that a stream carries through the handlers of their own methods."""

import asyncio
import contextvars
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

    __slots__ = ("_call", "_deadline", "_stream", "reply", "status")

    def __init__(self, stream: Any, call: pb.BatchedCall) -> None:
        self._stream, self._call = stream, call
        self._deadline = time.monotonic() + call.timeout_ms / 1000 if call.timeout_ms else None
        self.reply, self.status = pb.BatchedReply(id=call.id), StatusCode.OK

    def time_remaining(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.monotonic()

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
        self.status, self.reply.code = code, code.value[0]

    def set_details(self, message: str) -> None:
        self.reply.message = message

    def set_trailing_metadata(self, trailers: tuple[tuple[str, bytes], ...]) -> None:
        self.reply.details = dict(trailers).get("grpc-status-details-bin", b"")


class _BatchStream:
    """One stream. A task reads it, each call has a task, and `next_message` gathers the replies."""

    def __init__(
        self,
        handlers: Mapping[str, Handler],
        context: Any,
        requests: AsyncIterator[pb.BatchCallsRequest],
    ) -> None:
        self._handlers, self._context = handlers, context
        self._running: dict[int, asyncio.Task[None]] = {}
        self._unsent: deque[tuple[pb.BatchedReply, int]] = deque()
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
        replies, size = [], 0
        while self._unsent and (not size or size + self._unsent[0][1] < _BYTES_PER_MESSAGE):
            reply, reply_bytes = self._unsent.popleft()
            replies.append(reply)
            size += reply_bytes
        self._unsent_bytes -= size
        self._has_room.set()
        return pb.BatchCallsResponse(replies=replies)

    def stop_reading(self, error: Exception | None) -> None:
        if self._is_reading:
            self._is_reading, self._error = False, error
            self._has_news.set()

    def cancel(self) -> None:
        for task in (self._reader, *self._running.values()):
            task.cancel()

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
        loop = asyncio.get_running_loop()
        for index, call in enumerate(message.calls):
            if call.id in self._running:
                raise InvalidArgumentError(f"calls[{index}].id", "is that of an unanswered call")
            if len(call.metadata) > _MAX_METADATA_ENTRIES:
                problem = f"has more than {_MAX_METADATA_ENTRIES} entries"
                raise InvalidArgumentError(f"calls[{index}].metadata", problem)
            answering = self._answer(call, _CallContext(self._context, call))
            # With an empty context, so that the call is no part of the stream's trace.
            self._running[call.id] = loop.create_task(answering, context=contextvars.Context())
        for identifier in message.cancelled_ids:
            if task := self._running.get(identifier):
                loop.call_soon(task.cancel)  # Once it has begun, so that it tidies up.

    async def _answer(self, call: pb.BatchedCall, context: _CallContext) -> None:
        task, loop, timer = asyncio.current_task(), asyncio.get_running_loop(), None
        assert task is not None
        if call.timeout_ms > 0:
            timer = loop.call_later(min(call.timeout_ms / 1000, 1e6), task.cancel)
        response = b""
        try:
            if handler := self._handlers.get(call.method):
                context.reply.response = response = await handler(call.request, context) or b""
            else:
                context.set_code(StatusCode.UNIMPLEMENTED)
                context.set_details("no method of that name has one request and one reply")
        except asyncio.CancelledError:
            is_late = (left := context.time_remaining()) is not None and left < 0.01
            context.set_code(StatusCode.DEADLINE_EXCEEDED if is_late else StatusCode.CANCELLED)
        if timer:
            timer.cancel()
        del self._running[call.id]
        size = len(response) + _BYTES_PER_REPLY if response else context.reply.ByteSize() + 1
        self._unsent.append((context.reply, size))
        self._unsent_bytes += size
        self._has_news.set()
