"""What the two clients share below their methods: settings, channels, identity and tracing."""

import secrets
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from schedsvc.v1.common_pb2 import Caller
from schedsvc_client.batching import BATCH_CALLS, batched_request
from schedsvc_client.calls import Call, M, Rpc, Steps, send
from schedsvc_client.channels import DEFAULT_ADDRESS, Tls, channel_options, parse_addresses
from schedsvc_client.errors import SchedsvcError
from schedsvc_client.routing import Attempts, Router

Metadata = tuple[tuple[str, str], ...]

_tracer = trace.get_tracer("schedsvc_client")
_propagator = TraceContextTextMapPropagator()


def _check_seconds(name: str, seconds: object) -> None:
    if not (isinstance(seconds, int | float) and seconds > 0):
        raise ValueError(f"{name} is a number of seconds above 0, or math.inf for no limit")


class BaseClient:
    _grpc: Any
    """The module that makes this client's channels: `grpc` or `grpc.aio`."""
    _batch_stream_type: Any

    def __init__(
        self,
        address: str | Iterable[str] = DEFAULT_ADDRESS,
        *,
        manager: str = "",
        generation: int | None = None,
        epoch: str = "",
        token: str | None = None,
        tls: Tls | None = None,
        timeout: float = 60.0,
        attempt_timeout: float | None = None,
        connect_timeout: float = 10.0,
        batch_calls: bool = True,
    ) -> None:
        """Connects at the first call.

        Args:
            address: HOST:PORT or unix:///PATH. Give several, as a list or with commas, to follow
                the leader among replicas.
            manager: Who owns what this client writes. Empty means "default".
            generation: Fences this manager's older processes.
            epoch: If set, writes fail once the store has been replaced or restored.
            token: A bearer token.
            tls: Turns TLS on.
            timeout: Seconds for a call with all its retries. `math.inf` never gives up.
            attempt_timeout: Seconds for one attempt. By default all of `timeout` with one address,
                and half of it with several.
            connect_timeout: Replaces `timeout` for retries until some server has answered.
            batch_calls: Whether small calls that overlap in time share one stream.
        """
        addresses = parse_addresses(address)
        if token is not None and not (token and token.isascii() and token.isprintable()):
            raise ValueError("a token is one line of printable ASCII")
        _check_seconds("timeout", timeout)
        if attempt_timeout is not None:
            _check_seconds("attempt_timeout", attempt_timeout)
        if tls and not isinstance(tls, Tls):
            raise TypeError("tls is a Tls: Tls() trusts the public authorities")
        self.caller = Caller(manager=manager, generation=generation, epoch=epoch)
        self.timeout = timeout
        self._attempt_timeout = attempt_timeout
        self._connect_timeout = connect_timeout
        self._router = Router(addresses, follow_unlisted=token is None or bool(tls))
        self._tls = tls
        self._credentials = tls.credentials() if tls else None
        self._authorization: Metadata = (("authorization", f"Bearer {token}"),) if token else ()
        self._channels: dict[str, Any] = {}
        self._callables: dict[tuple[str, Rpc], Any] = {}
        self._batches_calls = batch_calls
        self._batch_streams: dict[str, Any] = {}
        self._batch_streams_lock = threading.Lock()
        self._in_flight: set[Attempts] = set()
        self._closed = False

    @property
    def address(self) -> str:
        """The server that the next call goes to."""
        return self._router.current

    def _write(self, request: Any, request_id: str, reply_type: type[M]) -> Steps[M]:
        return send(self._stamp(request, request_id), reply_type)

    def _stamp(self, request: Any, request_id: str) -> Any:
        """Names the caller and fixes the request id, which every retry then repeats."""
        request.request_id = request_id or secrets.token_hex(16)
        request.caller.CopyFrom(self.caller)
        return request

    def _attempts(self) -> Attempts:
        share = self.timeout / min(len(self._router.addresses), 2)
        return Attempts(
            self._router, self.timeout, self._attempt_timeout or share, self._connect_timeout
        )

    def _batch_for(self, call: Call, address: str) -> tuple[Any, bytes] | None:
        """The open stream that is to carry a call, and its request. A lone call goes by itself."""
        if len(self._in_flight) < 2 or not self._batches_calls:
            return None
        if (data := batched_request(call)) is None:
            return None
        with self._batch_streams_lock:
            stream = self._batch_streams.get(address)
            if stream is None or stream.is_spent:
                invoke = self._callable(address, BATCH_CALLS)
                stream = self._batch_stream_type(invoke, self._authorization)
                self._batch_streams[address] = stream
        return (stream, data) if stream.is_open else None

    def _callable(self, address: str, rpc: Rpc) -> Any:
        if self._closed:
            raise SchedsvcError("the client is closed")
        if (address, rpc) not in self._callables:
            self._callables[address, rpc] = getattr(self._channel(address), rpc.shape)(
                f"/{rpc.name}",
                request_serializer=lambda request: request.SerializeToString(),
                response_deserializer=rpc.reply_type.FromString,
                _registered_method=True,
            )
        return self._callables[address, rpc]

    def _channel(self, address: str) -> Any:
        if address not in self._channels:
            options = channel_options(address, self._tls)
            # With its scheme stated, a host called "unix" or "xds" is still a host.
            target = address if address.startswith("unix:///") else f"dns:///{address}"
            self._channels.setdefault(
                address,
                self._grpc.secure_channel(target, self._credentials, options)
                if self._credentials
                else self._grpc.insecure_channel(target, options),
            )
        return self._channels[address]

    def _take_channels(self) -> list[Any]:
        self._closed = True
        channels, self._channels = self._channels, {}
        return list(channels.values())

    @contextmanager
    def _span(self, rpc: Rpc) -> Iterator[Metadata]:
        """A client span for a call and its retries, and the metadata that continues it."""
        service, _, name = rpc.name.partition("/")
        attributes = {"rpc.system": "grpc", "rpc.service": service, "rpc.method": name}
        span = _tracer.start_span(rpc.name, kind=trace.SpanKind.CLIENT, attributes=attributes)
        carrier: dict[str, str] = {}
        if span.get_span_context().is_valid:
            _propagator.inject(carrier, trace.set_span_in_context(span))
        try:
            yield (*self._authorization, *carrier.items())
        except SchedsvcError as error:
            span.set_status(trace.StatusCode.ERROR, error.code.name)
            raise
        finally:
            span.end()
