"""Puts a server together: the store, the engine, and the transport in front of them."""

import dataclasses
import socket
from contextlib import AsyncExitStack
from typing import Any

import structlog

from schedsvc.core.options import EngineOptions
from schedsvc.engine.engine import Engine
from schedsvc.model.errors import FailedPreconditionError
from schedsvc.server.address import TcpAddress
from schedsvc.server.errors import StartupError
from schedsvc.server.servicers import ServicerOptions, build_servicers
from schedsvc.server.servicers.cycles import Cycles
from schedsvc.server.servicers.scheduler import SchedulerServicer
from schedsvc.server.settings import Settings
from schedsvc.server.transport import Transport
from schedsvc.store import Store, StoreError, open_store

log = structlog.get_logger()


class Server:
    """Whatever becomes of `start`, call `stop` afterwards, on the same event loop."""

    engine: Engine
    metrics_address: TcpAddress | None = None

    def __init__(self, settings: Settings, owns_process: bool = False) -> None:
        self.settings, self._owns_process = settings, owns_process
        self.transport = Transport(settings)
        self._behind_transport = AsyncExitStack()

    async def start(self) -> None:
        """Returns once it serves or stands by. Raises StartupError if it can do neither."""
        # The address comes first, so that a server which cannot have it leaves the store alone.
        self.transport.bind()
        try:
            await self._start_on(await self._open_store())
        except (StoreError, FailedPreconditionError) as error:
            raise StartupError(str(error)) from None

    async def stop(self) -> None:
        async with self._behind_transport:
            await self.transport.stop()

    def options(self) -> tuple[EngineOptions, ServicerOptions]:
        """A setting is passed on as the option of the same name."""
        values = {name: value for name, value in self.settings if value is not None}
        values |= {"advertise": self._advertised(), "owns_process": self._owns_process}

        def of(kind: Any) -> Any:
            names = values.keys() & {field.name for field in dataclasses.fields(kind)}
            return kind(**{name: values[name] for name in names})

        return of(EngineOptions), of(ServicerOptions)

    async def _open_store(self) -> Store:
        settings = self.settings
        store = await open_store(
            settings.store.get_secret_value(),
            cell=settings.cell,
            lease_seconds=settings.lease_seconds,
        )
        return await self._behind_transport.enter_async_context(store)

    async def _start_on(self, store: Store) -> None:
        engine_options, servicer_options = self.options()
        self.engine = Engine(store, engine_options)
        self.engine.on_serving_change.append(self._serving_changed)
        self._behind_transport.push_async_callback(self.engine.stop)
        servicers = build_servicers(self.engine, servicer_options)
        if self.settings.metrics_listen:
            scheduler = next(each for each in servicers if isinstance(each, SchedulerServicer))
            self._start_metrics(self.settings.metrics_listen, scheduler.cycles)
        self.transport.wall_time = lambda: self.engine.durable.wall_time
        await self.transport.start(servicers)
        log.info("listening", address=str(self.transport.address), store=store.name)
        await self.engine.start()
        self.transport.calls.open()
        if not self.engine.serving:
            log.info("standing by")

    def _start_metrics(self, address: TcpAddress, cycles: Cycles) -> None:
        from schedsvc.server.metrics import Metrics

        metrics = Metrics(self.engine, self.transport.admission, cycles)
        self.metrics_address = metrics.listen(address)
        self._behind_transport.push_async_callback(metrics.close)
        self.transport.calls.observer = metrics.record_call
        log.info("serving metrics", url=f"http://{self.metrics_address}/metrics")

    def _serving_changed(self, serving: bool) -> None:
        self.transport.health.set_ready(serving)
        durable = self.engine.durable
        if serving:
            log.info("ready", revision=durable.revision, nodes=len(durable.nodes))
        else:
            log.info("not serving", revision=durable.revision)

    def _advertised(self) -> str:
        address = self.settings.advertise or self.transport.address
        if isinstance(address, TcpAddress) and address.host in ("0.0.0.0", "::"):
            address = TcpAddress(socket.gethostname(), address.port)
        return str(address)
