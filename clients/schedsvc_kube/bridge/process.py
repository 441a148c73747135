"""The bridge as a process: sessions one after another, a health endpoint, and signals."""

import asyncio
import contextlib
import signal
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import structlog
from aiohttp import web

from schedsvc_client import AsyncClient, SchedsvcError
from schedsvc_kube.bridge.api import Api, ApiError, connect
from schedsvc_kube.bridge.inventory import NodeReplacedError
from schedsvc_kube.bridge.session import run_session

_MAX_PAUSE_SECONDS = 10
_log = structlog.get_logger()


class Bridge:
    def __init__(self, new_client: Callable[[], AsyncClient], scheduler_name: str) -> None:
        self._new_client, self._scheduler_name = new_client, scheduler_name
        # Once this process has written, the service refuses any bridge that started before it.
        self._generation = time.time_ns() // 1000
        self._synced = False

    async def run(self, kubeconfig: Path | None, health: tuple[str, int] | None) -> None:
        """Returns at SIGTERM or SIGINT. Stopping at any moment is safe."""
        async with connect(kubeconfig) as api, self._serving_health(health):
            sessions = asyncio.create_task(self.run_sessions(api))
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, sessions.cancel)
            with contextlib.suppress(asyncio.CancelledError):
                await sessions

    async def run_sessions(self, api: Api) -> None:
        pause = 0.25
        while True:
            started = time.monotonic()
            try:
                async with self._new_client() as client:
                    client.caller.generation = self._generation
                    await run_session(api, client, self._scheduler_name, self._mark_synced)
            except* (SchedsvcError, ApiError, NodeReplacedError) as failures:
                _log.warning("starting again", error=str(failures.exceptions[0]))
            self._synced = False
            lasted = time.monotonic() - started > 6 * _MAX_PAUSE_SECONDS
            pause = 0.5 if lasted else min(2 * pause, _MAX_PAUSE_SECONDS)
            await asyncio.sleep(pause)

    def _mark_synced(self) -> None:
        self._synced = True

    @contextlib.asynccontextmanager
    async def _serving_health(self, address: tuple[str, int] | None) -> AsyncIterator[None]:
        async def answer(request: web.Request) -> web.Response:
            if request.path == "/readyz" and not self._synced:
                return web.Response(status=503, text="not synced\n")
            return web.Response(text="ok\n")

        app = web.Application()
        app.add_routes([web.get("/livez", answer), web.get("/readyz", answer)])
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        try:
            if address:
                await web.TCPSite(runner, *address).start()
            yield
        finally:
            await runner.cleanup()
