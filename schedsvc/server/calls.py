"""The one wrapper around every RPC: admit, authorize, parse, trace, call, and word any failure.

It runs for every call, so it does no work that nothing has asked for: no span without an exporter,
no timing without metrics, no look at the metadata without authentication.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

import grpc
import structlog
from google.protobuf.message import Message
from opentelemetry import context as otel_context
from opentelemetry import trace

from schedsvc.codec.replies import serialized
from schedsvc.model.errors import PermissionDeniedError, UnavailableError
from schedsvc.server import logs, wire
from schedsvc.server.admission import Admission
from schedsvc.server.auth import Authenticator, bind_to_manager
from schedsvc.server.errors import ExpiredError
from schedsvc.server.methods import Method
from schedsvc.server.status import Status, status_of
from schedsvc.server.tracing import configured_propagator

log = structlog.get_logger()

Handler = Callable[[Any, Any], Awaitable[bytes | None]]
CallObserver = Callable[[str, str, float | None], None]
"""Is told a call's method, its status code, and its seconds unless it was a stream of replies."""

_HANDLER_TYPES: dict[tuple[bool, bool], Any] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}
# These come in floods and are no fault of the request, so they are logged only at debug level.
_ROUTINE = frozenset({"NOT_FOUND", "RESOURCE_EXHAUSTED", "UNAVAILABLE", "DEADLINE_EXCEEDED"})
_SERVER_FAULTS = frozenset({"INTERNAL", "UNAVAILABLE", "DEADLINE_EXCEEDED"})


class Calls:
    """Makes the handlers of one server, and knows the calls that are in progress."""

    def __init__(
        self,
        admission: Admission,
        authenticator: Authenticator | None,
        tracer: trace.Tracer | None,
        log_every_call: bool,
    ) -> None:
        self._admission = admission
        self._authenticator = authenticator
        self._tracer = tracer
        self._propagator = configured_propagator()
        self.observer: CallObserver | None = None
        """Set it before any handler is made."""
        self.on_end_streams: list[Callable[[str], None]] = []
        """For streams of batched calls, which answer what they have taken before they end."""
        self._log_every_call = log_every_call
        self._open = False
        self._refusal = ""
        self._started = asyncio.Event()
        # Each task that streams replies, and why it was told to end, if it was.
        self._streams: dict[asyncio.Task[Any], str] = {}

    def open(self) -> None:
        """Lets calls through. Those that came while the state was loading have waited for this."""
        self._open = True
        self._started.set()

    def close(self, reason: str) -> None:
        """Refuses new calls, and ends the streams that would never end by themselves."""
        self._open, self._refusal = False, reason
        self._started.set()
        self.end_streams(reason)

    def end_streams(self, reason: str) -> None:
        """Ends every stream of replies with UNAVAILABLE, on which clients resume."""
        for listener in self.on_end_streams:
            listener(reason)
        for task, told in self._streams.items():
            if not told:
                self._streams[task] = reason
                task.cancel()

    @property
    def unfinished(self) -> int:
        """The calls in progress that will end by themselves."""
        every = (*self._admission.limited, self._admission.public_streams)
        return sum(slots.used for slots in every) - len(self._streams)

    def handler(self, method: Method) -> "grpc.RpcMethodHandler[Any, Any]":
        """The gRPC handler of a method."""
        wrap = _HANDLER_TYPES[method.streams_requests, method.streams_replies]
        return wrap(self.handle(method))  # type: ignore[no-any-return]

    def handle(self, method: Method) -> Handler:
        """The function that serves a call of a method. It takes and returns bytes."""
        handle = self._guarded(method)
        watched = self._tracer or self.observer or self._log_every_call
        return self._observed(method, handle) if watched and not method.public else handle

    def _guarded(self, method: Method) -> Handler:
        slots = self._admission.slots_for(method)
        authenticator = None if method.public else self._authenticator
        shedder = None if method.urgent else self._admission.shedder

        async def handle(data: Any, context: Any) -> bytes | None:
            logs.current_call.set(context)
            try:
                if shedder:
                    shedder.check()
                manager = authenticator.authorize(method, context) if authenticator else ""
                slots.take()
                try:
                    if not self._open and not method.public:
                        await self._wait_until_open()
                        self._authorize_again(method, context, manager)
                    remaining = context.time_remaining()
                    if remaining is not None and remaining <= 0:
                        raise ExpiredError("the deadline passed before the call's turn came")
                    result = method.function(
                        self._read_stream(method, data, context, manager)
                        if method.streams_requests
                        else _read(method, data, manager)
                    )
                    if method.streams_replies:
                        write = _write_all if method.carries_calls else self._write_stream
                        await write(result, context)
                        return None
                    reply = await result
                    return reply if isinstance(reply, bytes) else serialized(reply)
                finally:
                    slots.used -= 1
            except Exception as error:
                _fail(method, context, error)
                return b""

        return handle

    def _observed(self, method: Method, inner: Handler) -> Handler:
        tracer, observer, name = self._tracer, self.observer, method.full_name
        attributes = {"rpc.system.name": "grpc", "rpc.method": name}

        async def handle(data: Any, context: Any) -> bytes | None:
            start, code = time.perf_counter(), "CANCELLED"
            span = None
            if tracer:
                parent = self._propagator.extract(dict(context.invocation_metadata() or ()))
                span = _start_span(tracer, name, attributes, parent)
            try:
                reply = await inner(data, context)
                code = _code_name(context.code())
                return reply
            finally:
                seconds = time.perf_counter() - start
                if observer:
                    observer(name, code, None if method.streams_replies else seconds)
                if self._log_every_call:
                    log.debug("call", method=name, code=code, ms=round(seconds * 1000, 3))
                if span:
                    _end_span(span, code)

        return handle

    async def _wait_until_open(self) -> None:
        await self._started.wait()
        if not self._open:
            raise UnavailableError(self._refusal)

    def _authorize_again(self, method: Method, context: Any, manager: str) -> None:
        """A call that was held up must not outlive its credential."""
        authenticator = None if method.public else self._authenticator
        if authenticator and authenticator.authorize(method, context) != manager:
            raise PermissionDeniedError("the credential's manager changed during the call")

    async def _read_stream(
        self, method: Method, stream: AsyncIterator[bytes], context: Any, manager: str
    ) -> AsyncIterator[Message]:
        async for data in stream:
            yield _read(method, data, manager)
        # A Sync takes effect only now, and its caller chooses when that is.
        self._authorize_again(method, context, manager)

    async def _write_stream(self, replies: Any, context: Any) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._streams[task] = ""
        try:
            await _write_all(replies, context)
        except asyncio.CancelledError:
            if not self._streams[task] or task.uncancel():
                raise
            raise UnavailableError(self._streams[task]) from None
        finally:
            del self._streams[task]


async def _write_all(replies: Any, context: Any) -> None:
    async with aclosing(replies):
        async for reply in replies:
            await context.write(reply if isinstance(reply, bytes) else serialized(reply))


def _read(method: Method, data: bytes, manager: str) -> Message:
    if method.public:
        return wire.parse(method.request_type, data)
    request = wire.parse_strictly(method.request_type, data)
    if manager and method.caller_path:
        bind_to_manager(request, method.caller_path, manager)
    return request


def _fail(method: Method, context: Any, error: Exception) -> None:
    """Sets the call's status. `context.abort` would keep the request alive in a reference cycle."""
    status = status_of(error)
    if status is not None:
        write = log.debug if status.code.name in _ROUTINE else log.info
        write("call refused", method=method.full_name, code=status.code.name, why=status.message)
    elif isinstance(error, grpc.aio.BaseError):
        status = Status(grpc.StatusCode.CANCELLED, "the connection to the caller was lost")
    else:
        log.error("call failed", method=method.full_name, exc_info=error)
        status = Status(
            grpc.StatusCode.INTERNAL,
            f"internal error; the server's log has it under trace_id {logs.trace_id()}",
        )
    context.set_code(status.code)
    context.set_details(status.message)
    context.set_trailing_metadata(status.trailers)


_CODE_NAMES: dict[object, str] = {code.value[0]: code.name for code in grpc.StatusCode}


def _code_name(code: object) -> str:
    return code.name if isinstance(code, grpc.StatusCode) else _CODE_NAMES.get(code, "OK")


def _start_span(
    tracer: trace.Tracer, name: str, attributes: dict[str, str], parent: otel_context.Context
) -> trace.Span:
    span = tracer.start_span(name, parent, trace.SpanKind.SERVER, attributes)
    # Each call has a task, and so a context, of its own: there is nothing to detach from.
    otel_context.attach(trace.set_span_in_context(span, parent))
    return span


def _end_span(span: trace.Span, code: str) -> None:
    span.set_attribute("rpc.response.status_code", code)
    if code in _SERVER_FAULTS:
        span.set_status(trace.StatusCode.ERROR)
    span.end()
