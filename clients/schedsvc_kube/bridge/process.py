"""The bridge as a process: sessions one after another, its probes and metrics, and signals."""

import asyncio
import contextlib
import signal
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import structlog
from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from schedsvc_client import AsyncClient, SchedsvcError
from schedsvc_kube.bridge import metrics
from schedsvc_kube.bridge.api import Api, ApiError, connect
from schedsvc_kube.bridge.cluster import Cluster
from schedsvc_kube.bridge.inventory import NodeReplacedError
from schedsvc_kube.bridge.lease import Election, next_generation
from schedsvc_kube.bridge.session import run_session

_MAX_PAUSE_SECONDS = 10
_PROBE_SECONDS = 5
_log = structlog.get_logger()


class Bridge:
    """With a `lease`, given as "namespace/name", it schedules only while it holds that."""

    def __init__(
        self,
        new_client: Callable[[], AsyncClient],
        scheduler_name: str,
        lease: str | None = None,
        lease_seconds: int = 15,
    ) -> None:
        self._new_client, self._scheduler_name = new_client, scheduler_name
        self._lease, self._lease_seconds = lease, lease_seconds
        self._election: Election | None = None
        self._leading = False
        self._synced: Cluster | None = None
        metrics.LEADER.set_function(lambda: self._leading)
        metrics.SYNCED.set_function(lambda: self._synced is not None)

    async def run(
        self, kubeconfig: Path | None, health: tuple[str, int] | None, context: str = ""
    ) -> None:
        """Returns at SIGTERM or SIGINT. Stopping at any moment is safe."""
        async with connect(kubeconfig, context) as api, self._serving_http(api, health):
            sessions = asyncio.create_task(self.run_sessions(api))
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, sessions.cancel)
            with contextlib.suppress(asyncio.CancelledError):
                await sessions

    async def run_sessions(self, api: Api) -> None:
        if self._lease is None:
            await self._lead(api, next_generation())
        else:
            self._election = Election(api.unqueued(), self._lease, self._lease_seconds)
            await self._election.run(lambda generation: self._lead(api, generation))

    async def _lead(self, api: Api, generation: int) -> None:
        """Once it has written, the service refuses any bridge of an earlier generation."""
        self._leading, pause = True, 0.25
        try:
            while True:
                started = time.monotonic()
                # A session that fails while it is being cancelled raises only the failure. In a
                # task of its own, it cannot hide the end of the term that way.
                await asyncio.gather(self._run_session(api, generation))
                lasted = time.monotonic() - started > 6 * _MAX_PAUSE_SECONDS
                pause = 0.5 if lasted else min(2 * pause, _MAX_PAUSE_SECONDS)
                await asyncio.sleep(pause)
        finally:
            self._leading = False

    async def _run_session(self, api: Api, generation: int) -> None:
        try:
            async with self._new_client() as client:
                client.caller.generation = generation
                await run_session(api, client, self._scheduler_name, self._mark_synced)
        except* (SchedsvcError, ApiError, NodeReplacedError) as failures:
            _log.warning("starting again", error=str(failures.exceptions[0]))
            metrics.RESTARTS.inc()
        finally:
            self._synced = None
            metrics.OBJECTS.clear()
            metrics.PENDING.set(0)

    def _mark_synced(self, cluster: Cluster) -> None:
        self._synced = cluster

    async def _why_not_ready(self, api: Api) -> str:
        """A follower is ready if it could take over."""
        if self._election and not self._leading:
            return self._election.failure
        if self._synced is None:
            return "not synced"
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                await api.unqueued().get("/api")
        except (ApiError, TimeoutError) as error:
            return f"cannot reach the API server: {str(error) or 'timed out'}"
        return "; ".join(each.failure for each in self._synced.informers if each.failure)

    @contextlib.asynccontextmanager
    async def _serving_http(self, api: Api, address: tuple[str, int] | None) -> AsyncIterator[None]:
        async def probe(request: web.Request) -> web.Response:
            if request.path == "/readyz" and (why := await self._why_not_ready(api)):
                return web.Response(status=503, text=f"{why}\n")
            return web.Response(text="ok\n")

        app = web.Application()
        app.add_routes([web.get("/livez", probe), web.get("/readyz", probe)])
        app.add_routes([web.get("/metrics", make_aiohttp_handler())])
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        try:
            if address:
                await web.TCPSite(runner, *address).start()
            yield
        finally:
            await runner.cleanup()
