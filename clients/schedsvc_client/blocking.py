"""The client for ordinary, blocking code."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import grpc
from tenacity import Retrying

from schedsvc.v1 import scheduler_service_pb2 as pb
from schedsvc.v1.cluster_service_pb2 import Event, Kind, WatchResponse
from schedsvc.v1.task_pb2 import Task, Terms
from schedsvc_client.base import Metadata
from schedsvc_client.batching import BatchStream
from schedsvc_client.calls import Blocks, Call, Steps, T
from schedsvc_client.cycle import STREAM_FILTER, BaseCycle
from schedsvc_client.errors import SchedsvcError, UnavailableError, from_rpc_error
from schedsvc_client.methods import Methods
from schedsvc_client.methods.scheduler import filter_request
from schedsvc_client.routing import Attempts, is_transient
from schedsvc_client.watch import WATCH, WatchPosition


class Client(Methods, Blocks):
    """A connection to schedsvc. Threads may share it."""

    _grpc = grpc
    _batch_stream_type = BatchStream

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for channel in self._take_channels():
            channel.close()

    @contextmanager
    def cycle(
        self,
        task: Task,
        *,
        phase: pb.Phase.ValueType = pb.PHASE_ALLOCATE,
        workload: str = "",
        terms: Terms | None = None,
        supposed: pb.Definitions | None = None,
        filter: pb.FilterRequest | None = None,
    ) -> Iterator["Cycle"]:
        """Opens a cycle for the length of a `with` block."""
        opened = self.pre_filter(
            task, phase=phase, workload=workload, terms=terms, supposed=supposed, filter=filter
        )
        cycle = Cycle(self, opened)
        try:
            yield cycle
        finally:
            # One try is enough: a cycle that is not ended lapses.
            if call := cycle._closing_call():
                with suppress(SchedsvcError), self._span(call.rpc) as metadata:
                    self._attempt(call, self._attempts(), metadata)

    def stream_filter(self, requests: Iterable[pb.FilterRequest]) -> Iterator[pb.FilterResponse]:
        """One reply for each request, in order. It is not retried: cycles end with their server."""
        messages = (pb.StreamFilterRequest(request=request) for request in requests)
        attempts = self._attempts()
        with self._span(STREAM_FILTER) as metadata, attempts:
            stream = self._callable(attempts.address, STREAM_FILTER)(messages, metadata=metadata)
            try:
                for message in stream:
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
    ) -> "Watch":
        """Follows changes after `cursor`, or from now, across restarts and failovers.

        With a `timeout`, reading raises `TimeoutError` once that many seconds have passed in all.
        """
        return Watch(self, WatchPosition(cursor, initial_state, kinds, manager, timeout))

    def _run(self, steps: Steps[T]) -> T:
        reply = None
        while True:
            try:
                call = steps.send(reply)
            except StopIteration as end:
                result: T = end.value
                return result
            reply = self._send(call)

    def _send(self, call: Call) -> Any:
        attempts = self._attempts()
        with self._span(call.rpc) as metadata:
            with suppress(SchedsvcError):
                return self._attempt(call, attempts, metadata)
            return Retrying(**attempts.policy())(self._attempt, call, attempts, metadata)

    def _attempt(self, call: Call, attempts: Attempts, metadata: Metadata) -> Any:
        with attempts as timeout:
            self._in_flight.add(attempts)
            try:
                if batch := self._batch_for(call, attempts.address):
                    stream, data = batch
                    return stream.call(call, data, timeout, metadata)
                invoke = self._callable(attempts.address, call.rpc)
                return invoke(call.payload(), timeout=timeout, metadata=metadata)
            finally:
                self._in_flight.discard(attempts)


class Cycle(BaseCycle, Blocks):
    def __init__(self, client: Client, opened: pb.PreFilterResponse) -> None:
        super().__init__(client, opened)
        self._client = client

    def stream_filter(
        self, batches: Iterable[Iterable[str]], *, max_fits: int = 0, max_rejections: int = 0
    ) -> Iterator[pb.FilterResponse]:
        """A reply for each node name, or each list of names, over one stream."""
        return self._client.stream_filter(
            filter_request(self.id, nodes, max_fits, max_rejections) for nodes in batches
        )

    def _run(self, steps: Steps[T]) -> T:
        return self._client._run(steps)


class Watch:
    """An iterator of `WatchResponse` with no gap and no repeat. Any thread may close it."""

    def __init__(self, client: Client, position: WatchPosition) -> None:
        self._client = client
        self._position = position
        self._stream: Any = None
        self._closed = False
        self._open()

    @property
    def cursor(self) -> str:
        """Resumes after the last message that was returned."""
        return self._position.cursor

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed = True
        self._stream.cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> WatchResponse:
        while not self._closed:
            if self._position.ready:
                return self._position.deliver()
            if not self._read():
                self._open()
        raise StopIteration

    def events(self) -> Iterator[Event]:
        """The events of every message, one by one."""
        for message in self:
            yield from message.events

    def _read(self) -> bool:
        """Reads a message. False means that the stream has ended, and another may follow it."""
        try:
            message = next(self._stream, None)
        except grpc.RpcError as failure:
            if not is_transient(error := from_rpc_error(failure)):
                raise error from None
            return False
        if message is not None:
            self._position.receive(message)
        return message is not None

    def _open(self) -> None:
        attempts = self._client._attempts()
        with self._client._span(WATCH) as metadata:
            Retrying(**attempts.policy())(self._connect, attempts, metadata)

    def _connect(self, attempts: Attempts, metadata: object) -> None:
        if self._closed:
            return
        with attempts:
            timeout = self._position.restart()
            invoke = self._client._callable(attempts.address, WATCH)
            self._stream = invoke(self._position.request, timeout=timeout, metadata=metadata)
            if (first := next(self._stream, None)) is None:
                raise UnavailableError("the server ended the watch")
            self._position.receive(first)
        if self._closed:
            self._stream.cancel()
