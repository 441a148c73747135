"""The client for asyncio."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any, Self

import grpc
from tenacity import AsyncRetrying

from schedsvc.v1 import scheduler_service_pb2 as pb
from schedsvc.v1.cluster_service_pb2 import Event, Kind, WatchResponse
from schedsvc.v1.task_pb2 import Task, Terms
from schedsvc_client.base import Metadata
from schedsvc_client.batching import AsyncBatchStream
from schedsvc_client.calls import Awaits, Call, Steps, T
from schedsvc_client.cycle import STREAM_FILTER, BaseCycle
from schedsvc_client.errors import SchedsvcError, UnavailableError, from_rpc_error
from schedsvc_client.methods import Methods
from schedsvc_client.methods.scheduler import filter_request
from schedsvc_client.routing import Attempts, is_transient
from schedsvc_client.watch import WATCH, WatchPosition


class AsyncClient(Methods, Awaits):
    """A connection to schedsvc, with the methods of `Client` as coroutines. For one event loop."""

    _grpc = grpc.aio
    _batch_stream_type = AsyncBatchStream

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        for channel in self._take_channels():
            await channel.close()
        await asyncio.gather(
            *(s.task for s in self._batch_streams.values()), return_exceptions=True
        )

    @asynccontextmanager
    async def cycle(
        self,
        task: Task,
        *,
        phase: pb.Phase.ValueType = pb.PHASE_ALLOCATE,
        workload: str = "",
        terms: Terms | None = None,
        supposed: pb.Definitions | None = None,
        filter: pb.FilterRequest | None = None,
    ) -> AsyncIterator["AsyncCycle"]:
        """Opens a cycle for the length of an `async with` block."""
        opened = await self.pre_filter(
            task, phase=phase, workload=workload, terms=terms, supposed=supposed, filter=filter
        )
        cycle = AsyncCycle(self, opened)
        try:
            yield cycle
        finally:
            # One try is enough: a cycle that is not ended lapses.
            if call := cycle._closing_call():
                with suppress(SchedsvcError), self._span(call.rpc) as metadata:
                    await self._attempt(call, self._attempts(), metadata)

    async def stream_filter(
        self, requests: Iterable[pb.FilterRequest] | AsyncIterable[pb.FilterRequest]
    ) -> AsyncIterator[pb.FilterResponse]:
        """One reply for each request, in order. It is not retried: cycles end with their server."""
        messages = (pb.StreamFilterRequest(request=request) async for request in _each(requests))
        attempts = self._attempts()
        with self._span(STREAM_FILTER) as metadata, attempts:
            stream = self._callable(attempts.address, STREAM_FILTER)(messages, metadata=metadata)
            try:
                async for message in stream:
                    yield message.response
            finally:
                stream.cancel()

    def watch(
        self,
        cursor: str = "",
        *,
        initial_state: bool = False,
        kinds: Iterable[Kind.ValueType] = (),
        manager: str = "",
        timeout: float | None = None,
    ) -> "AsyncWatch":
        """Follows changes after `cursor`, across restarts and failovers.

        With no cursor, it starts when `async with` enters it, or else at its first read. With a
        `timeout`, reading raises `TimeoutError` once that many seconds have passed in all.
        """
        return AsyncWatch(self, WatchPosition(cursor, initial_state, kinds, manager, timeout))

    async def _run(self, steps: Steps[T]) -> T:
        reply: Any = None
        while True:
            try:
                call = steps.send(reply)
            except StopIteration as end:
                result: T = end.value
                return result
            reply = await self._send(call)

    async def _send(self, call: Call) -> Any:
        attempts = self._attempts()
        with self._span(call.rpc) as metadata:
            with suppress(SchedsvcError):
                return await self._attempt(call, attempts, metadata)
            return await AsyncRetrying(**attempts.policy())(self._attempt, call, attempts, metadata)

    async def _attempt(self, call: Call, attempts: Attempts, metadata: Metadata) -> Any:
        with attempts as timeout:
            self._in_flight.add(attempts)
            try:
                if batch := self._batch_for(call, attempts.address):
                    stream, data = batch
                    return await stream.call(call, data, timeout, metadata)
                invoke = self._callable(attempts.address, call.rpc)
                return await invoke(call.payload(), timeout=timeout, metadata=metadata)
            finally:
                self._in_flight.discard(attempts)


class AsyncCycle(BaseCycle, Awaits):
    def __init__(self, client: AsyncClient, opened: pb.PreFilterResponse) -> None:
        super().__init__(client, opened)
        self._client = client

    def stream_filter(
        self,
        batches: Iterable[Iterable[str]] | AsyncIterable[Iterable[str]],
        *,
        max_fits: int = 0,
        max_rejections: int = 0,
    ) -> AsyncIterator[pb.FilterResponse]:
        """A reply for each node name, or each list of names, over one stream."""
        return self._client.stream_filter(
            filter_request(self.id, nodes, max_fits, max_rejections)
            async for nodes in _each(batches)
        )

    async def _run(self, steps: Steps[T]) -> T:
        return await self._client._run(steps)


class AsyncWatch:
    """An asynchronous iterator of `WatchResponse` with no gap and no repeat."""

    def __init__(self, client: AsyncClient, position: WatchPosition) -> None:
        self._client = client
        self._position = position
        self._stream: Any = None
        self._closed = False

    @property
    def cursor(self) -> str:
        """Resumes after the last message that was returned."""
        return self._position.cursor

    async def __aenter__(self) -> Self:
        await self._open()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed = True
        if self._stream is not None:
            self._stream.cancel()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> WatchResponse:
        while not self._closed:
            if self._position.ready:
                return self._position.deliver()
            if not await self._read():
                await self._open()
        raise StopAsyncIteration

    async def events(self) -> AsyncIterator[Event]:
        """The events of every message, one by one."""
        async for message in self:
            for event in message.events:
                yield event

    async def _read(self) -> bool:
        """Reads a message. False means that the stream has ended, and another may follow it."""
        # Cancelling a read, as `asyncio.wait_for` does, cancels its stream.
        if self._stream is None or self._stream.cancelled():
            return False
        try:
            message = await self._next_message()
        except grpc.RpcError as failure:
            if not is_transient(error := from_rpc_error(failure)):
                raise error from None
            return False
        if message is not None:
            self._position.receive(message)
        return message is not None

    async def _next_message(self) -> WatchResponse | None:
        try:
            message = await self._stream.read()
        except asyncio.CancelledError:
            # gRPC also raises this when the stream, and not the task, was cancelled.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            return None
        return message if isinstance(message, WatchResponse) else None

    async def _open(self) -> None:
        attempts = self._client._attempts()
        with self._client._span(WATCH) as metadata:
            await AsyncRetrying(**attempts.policy())(self._connect, attempts, metadata)

    async def _connect(self, attempts: Attempts, metadata: object) -> None:
        if self._closed:
            return
        with attempts:
            timeout = self._position.restart()
            invoke = self._client._callable(attempts.address, WATCH)
            self._stream = invoke(self._position.request, timeout=timeout, metadata=metadata)
            if (first := await self._next_message()) is None:
                raise UnavailableError("the server ended the watch")
            self._position.receive(first)


async def _each(items: Iterable[T] | AsyncIterable[T]) -> AsyncIterator[T]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item
