"""The gRPC side of a server: its ports, credentials and handlers. It knows no engine."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress

import grpc
import structlog

from schedsvc.model.wall_time import NEVER_STEPPED, WallTime
from schedsvc.server.address import Address, listen
from schedsvc.server.admission import Admission
from schedsvc.server.auth import Authenticator
from schedsvc.server.batching import BatchServicer
from schedsvc.server.calls import Calls
from schedsvc.server.errors import StartupError
from schedsvc.server.methods import Servicer, methods_of
from schedsvc.server.settings import MAX_MESSAGE_BYTES, Settings
from schedsvc.server.standard import Health, Reflection
from schedsvc.server.tls import Tls
from schedsvc.server.tracing import installed_tracer
from schedsvc.server.wall_times import showing_wall_time

log = structlog.get_logger()

RELOAD_SECONDS = 2.0
MAX_CALLS_IN_LINE = 50_000
# How long the last replies get to leave. Only a peer that has stopped reading uses it all.
_LINGER_SECONDS = 1.0
# gRPC crashes if one stop's grace ends just as another stop frees the server, so none may end.
_ENDLESS_GRACE_SECONDS = 1e9
_OPTIONS = (
    # Otherwise two servers share a port, and each gets some of the calls.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Past these gRPC cancels waiting calls, which no client retries. We shed long before.
    ("grpc.server.max_pending_requests", MAX_CALLS_IN_LINE),
    ("grpc.server.max_pending_requests_hard_limit", MAX_CALLS_IN_LINE),
    ("grpc.server_max_unrequested_time_in_server", 3600),
    # Pings find peers that vanished, whose watches would hold their slots for ever.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_permit_without_calls", 1),
    # Clients ping often, to notice a frozen leader.
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),
)


class Transport:
    """Call `bind`, `start`, `calls.open` and at last `stop`, all on one event loop."""

    address: Address
    health_address: Address | None = None

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        has_rights = settings.auth_token_file or settings.auth_client_file
        self._authenticator = Authenticator(settings) if has_rights else None
        self._tls = None
        if settings.tls_cert_file and settings.tls_key_file:
            self._tls = Tls(
                settings.tls_cert_file, settings.tls_key_file, settings.tls_client_ca_file
            )
        self.health = Health()
        self.admission = Admission(settings)
        self.wall_time: Callable[[], WallTime] = lambda: NEVER_STEPPED
        """Set it before `start`."""
        self.calls = Calls(
            self.admission,
            self._authenticator,
            installed_tracer(),
            log_every_call=settings.log_level == "debug",
        )
        self._batches = BatchServicer()
        self.calls.on_end_streams.append(self._batches.end_streams)
        self._servers: list[grpc.aio.Server] = []
        self._held = ExitStack()
        self._reloader: asyncio.Task[None] | None = None
        self._started = False

    def bind(self) -> None:
        """Takes the addresses, or raises StartupError."""
        settings = self._settings
        self.address = self._bind(settings.listen, self._tls.credentials if self._tls else None)
        self.admission.shedder.bind(self._servers[0])
        if settings.health_listen:
            self.health_address = self._bind(settings.health_listen, None)
        if not self.address.is_local and not (settings.authenticates and self._tls):
            exposed = "tokens travel in clear" if settings.authenticates else "anyone may call"
            log.warning(f"listening beyond loopback, and {exposed}")

    async def start(self, servicers: Iterable[Servicer]) -> None:
        """Starts to answer. Only health checks and reflection pass until `calls.open`."""
        servicers = [*servicers, self._batches]
        names = [servicer.service.full_name for servicer in servicers]
        self.health.ready_names.update(names)
        for servicer in (*servicers, Reflection(names)):
            self._add(self._servers[0], servicer)
        for server in self._servers:
            self._add(server, self.health)
            await server.start()
        self._started = True
        await self.admission.shedder.connect()
        if self._authenticator or self._tls:
            self._reloader = asyncio.create_task(self._follow_credentials())

    async def stop(self) -> None:
        """Lets the calls in progress finish, within the grace period, and frees the addresses."""
        grace = self._settings.shutdown_grace_seconds
        if self._reloader:
            self._reloader.cancel()
        if not self._started:
            for server in self._servers:
                await server.start()  # gRPC never closes the port of a server that has not run.
        self.health.set_ready(False)
        await self.admission.shedder.close()
        await asyncio.sleep(0)  # Those who watch health hear of it before their streams end.
        self.calls.close("the server is shutting down")
        stopping = asyncio.gather(*(s.stop(_ENDLESS_GRACE_SECONDS) for s in self._servers))
        with suppress(TimeoutError):
            async with asyncio.timeout(grace):
                while self.calls.unfinished:
                    await asyncio.sleep(0.005)
        await asyncio.wait([stopping], timeout=_LINGER_SECONDS)
        await asyncio.gather(stopping, *(server.stop(None) for server in self._servers))
        self._held.close()

    def _bind(self, address: Address, credentials: grpc.ServerCredentials | None) -> Address:
        server = grpc.aio.server(options=_OPTIONS)
        bound = listen(server, address, credentials, self._settings.socket_mode, self._held)
        self._servers.append(server)
        return bound

    def _add(self, server: grpc.aio.Server, servicer: Servicer) -> None:
        service = servicer.service.full_name
        methods = [showing_wall_time(each, self.wall_time) for each in methods_of(servicer)]
        # gRPC keeps a line of waiting calls for each registered method, and one for all the others.
        # Each line costs every call a little, so only urgent methods get their own.
        urgent = {m.name: self.calls.handler(m) for m in methods if m.urgent}
        others = {m.name: self.calls.handler(m) for m in methods if not m.urgent}
        for method in methods:
            if not (method.public or method.streams_requests or method.streams_replies):
                self._batches.handlers[method.full_name] = self.calls.handle(method)
        server.add_registered_method_handlers(service, urgent)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, others)])

    async def _follow_credentials(self) -> None:
        problems: dict[object, str] = {}
        while True:
            await asyncio.sleep(RELOAD_SECONDS)
            for source in (self._authenticator, self._tls):
                try:
                    if source and source.reload():
                        log.info("a credential was withdrawn or changed")
                        self.calls.end_streams("the server's credentials changed; call again")
                    problems.pop(source, None)
                except StartupError as error:
                    if problems.get(source) != str(error):
                        log.error("keeping the credentials last read", why=str(error))
                    problems[source] = str(error)
