"""Sends calls that overlap over one stream, in batches, as a gRPC call costs more than its work.

A stream is used only once its server has said that it is open. Until then, and with a server that
has no such stream, each call is made alone.
"""

import asyncio
import itertools
import math
import threading
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import grpc

from schedsvc.v1 import batch_service_pb2 as pb
from schedsvc_client.calls import Call, find_rpc

BATCH_CALLS = find_rpc(pb.BatchCallsRequest, pb.BatchCallsResponse)

# Those that come in floods and have small replies. Reports and heartbeats are made alone, so that
# they keep their own line on an overloaded server.
_BATCHED = frozenset(
    [
        "PreFilter",
        "Filter",
        "EndCycle",
        "SubmitPlan",
        "Schedule",
        "Enqueue",
        "Cancel",
        "GetWorkload",
        "GetAllocation",
    ]
)
_MAX_REQUEST_BYTES = 2**16
_CALLS_PER_MESSAGE = 32
"""Few enough that the server starts on some while the client prepares the next."""
_IDLE_SECONDS = 2.0
_SECONDS_AFTER_REFUSAL = 30.0
_CODES = {code.value[0]: code for code in grpc.StatusCode}


def batched_request(call: Call) -> bytes | None:
    """The call's request, serialized, if it is one to put in a batch."""
    if call.rpc.name.rpartition("/")[2] not in _BATCHED:
        return None
    data = call.requests[0].SerializeToString()
    return data if len(data) <= _MAX_REQUEST_BYTES else None


class _BatchedCallError(grpc.RpcError):
    """The failure of a batched call, in the form of that of a call made alone."""

    def __init__(self, code: grpc.StatusCode, message: str, status: bytes = b"") -> None:
        self._code, self._message, self._status = code, message, status

    def code(self) -> grpc.StatusCode:
        return self._code

    def details(self) -> str:
        return self._message

    def trailing_metadata(self) -> Any:
        return [("grpc-status-details-bin", self._status)]


def _expired() -> grpc.RpcError:
    return _BatchedCallError(grpc.StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded")


def _expire(future: asyncio.Future[bytes]) -> None:
    if not future.done():
        future.set_exception(_expired())


class BaseBatchStream:
    """The books of one stream: the calls that are to be sent, and those that wait for a reply."""

    def __init__(self) -> None:
        self.is_open = False
        self._replace_after = math.inf
        self._ids = itertools.count(1)
        self._unsent: list[pb.BatchedCall] = []
        self._cancelled: list[int] = []
        self._waiting: dict[int, Any] = {}
        """A future for each call."""

    @property
    def is_spent(self) -> bool:
        """Whether it has ended, and another may be tried."""
        return time.monotonic() >= self._replace_after

    def _add(
        self, call: Call, data: bytes, timeout: float, trace: Sequence[tuple[str, str]], future: Any
    ) -> int:
        identifier, timeout_ms = next(self._ids), max(math.ceil(timeout * 1000), 1)
        entry = pb.BatchedCall(
            id=identifier, method=call.rpc.name, request=data, timeout_ms=timeout_ms
        )
        for key, value in trace:
            if key != "authorization":
                entry.metadata[key] = value
        self._waiting[identifier] = future
        self._unsent.append(entry)
        return identifier

    def _give_up(self, identifier: int) -> bool:
        """Says whether the server has yet to be told."""
        if self._waiting.pop(identifier, None) is None:
            return False
        self._cancelled.append(identifier)
        return True

    def _next_message(self) -> pb.BatchCallsRequest | None:
        if calls := self._unsent[:_CALLS_PER_MESSAGE]:
            del self._unsent[:_CALLS_PER_MESSAGE]
            return pb.BatchCallsRequest(calls=[each for each in calls if each.id in self._waiting])
        if cancelled := self._cancelled[:_CALLS_PER_MESSAGE]:
            del self._cancelled[:_CALLS_PER_MESSAGE]
            return pb.BatchCallsRequest(cancelled_ids=cancelled)
        return None

    def _receive(self, message: pb.BatchCallsResponse) -> None:
        self.is_open = self._replace_after == math.inf
        for reply in message.replies:
            future = self._waiting.pop(reply.id, None)
            if future is None or future.done():
                continue
            if reply.code:
                code = _CODES.get(reply.code, grpc.StatusCode.UNKNOWN)
                future.set_exception(_BatchedCallError(code, reply.message, reply.details))
            else:
                future.set_result(reply.response)

    def _end(self, failure: grpc.RpcError | None = None) -> None:
        """Calls that it leaves unanswered fail as if their server had gone, and so are retried."""
        if self._replace_after == math.inf:
            was_refused = not self.is_open and not (
                failure and failure.code() is grpc.StatusCode.UNAVAILABLE
            )
            self._replace_after = time.monotonic() + (_SECONDS_AFTER_REFUSAL if was_refused else 0)
        self.is_open = False
        why = (failure and failure.details()) or "the stream of calls ended"
        waiting, self._waiting = self._waiting, {}
        for future in waiting.values():
            if not future.done():
                future.set_exception(_BatchedCallError(grpc.StatusCode.UNAVAILABLE, why))


class AsyncBatchStream(BaseBatchStream):
    """Calls that are made in one turn of the event loop go in one batch."""

    def __init__(self, invoke: Any, metadata: object) -> None:
        super().__init__()
        self._has_news = asyncio.Event()
        self.task = asyncio.create_task(self._run(invoke, metadata))

    async def call(
        self, call: Call, data: bytes, timeout: float, trace: Sequence[tuple[str, str]]
    ) -> Any:
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        identifier = self._add(call, data, timeout, trace, future)
        self._has_news.set()
        timer = loop.call_later(timeout, _expire, future)
        try:
            return call.rpc.reply_type.FromString(await future)
        finally:
            timer.cancel()
            if self._give_up(identifier):
                self._has_news.set()

    async def _run(self, invoke: Any, metadata: object) -> None:
        try:
            async for message in invoke(self._messages(), metadata=metadata):
                self._receive(message)
        except grpc.RpcError as failure:
            self._end(failure)
        finally:
            self._end()
            self._has_news.set()

    async def _messages(self) -> AsyncIterator[pb.BatchCallsRequest]:
        while self._replace_after == math.inf:
            while message := self._next_message():
                yield message
            self._has_news.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_IDLE_SECONDS):
                    await self._has_news.wait()
            if not (self._has_news.is_set() or self._waiting):
                self._end()


class BatchStream(BaseBatchStream):
    """Calls that threads make while a batch is being sent go in the next."""

    def __init__(self, invoke: Any, metadata: object) -> None:
        super().__init__()
        self._news = threading.Condition()
        replies = invoke(self._messages(), metadata=metadata)
        threading.Thread(target=self._read, args=(replies,), daemon=True).start()

    def call(
        self, call: Call, data: bytes, timeout: float, trace: Sequence[tuple[str, str]]
    ) -> Any:
        future: Future[bytes] = Future()
        with self._news:
            identifier = self._add(call, data, timeout, trace, future)
            if not self.is_open:  # It has ended since the caller looked.
                self._end()
            self._news.notify()
        try:
            return call.rpc.reply_type.FromString(future.result(timeout))
        except TimeoutError:
            raise _expired() from None
        finally:
            with self._news:
                if self._give_up(identifier):
                    self._news.notify()

    def _read(self, replies: Iterator[pb.BatchCallsResponse]) -> None:
        failure = None
        try:
            for message in replies:
                with self._news:
                    self._receive(message)
        except grpc.RpcError as error:
            failure = error
        with self._news:
            self._end(failure)
            self._news.notify()

    def _messages(self) -> Iterator[pb.BatchCallsRequest]:
        while message := self._wait_for_message():
            yield message

    def _wait_for_message(self) -> pb.BatchCallsRequest | None:
        with self._news:
            while self._replace_after == math.inf:
                if message := self._next_message():
                    return message
                if not (self._news.wait(_IDLE_SECONDS) or self._waiting):
                    self._end()
        return None
