"""Runs a server as the whole of a process, until it is told to stop."""

import asyncio
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack

import structlog
import uvloop

from schedsvc.model.memo import cache_budget
from schedsvc.server.errors import StartupError
from schedsvc.server.log_sink import LogSink
from schedsvc.server.logs import configure_logs
from schedsvc.server.server import Server
from schedsvc.server.settings import Settings
from schedsvc.server.tracing import configure_tracing
from schedsvc.store import StoreError

log = structlog.get_logger()

# The store's thread and gRPC's wait this long for the interpreter while the loop is busy.
_SWITCH_INTERVAL_SECONDS = 0.0005
_FLUSH_SECONDS = 3.0
_STANDARD_ERROR = 2


def run(settings: Settings) -> None:
    """Serves until SIGTERM or SIGINT. Raises StartupError if it cannot."""
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    cache_budget.max_bytes = settings.max_cache_bytes
    with ExitStack() as cleanup:
        sink = LogSink(_STANDARD_ERROR)
        cleanup.callback(sink.finish)
        configure_logs(settings.log_level, settings.log_format, stream=sink)
        if tracing := configure_tracing():
            cleanup.callback(_wait_briefly_for, tracing.shutdown)
        uvloop.run(_serve(settings))


def _wait_briefly_for(flush: Callable[[], object]) -> None:
    """A collector that is down must not hold up the exit."""
    thread = threading.Thread(target=flush, daemon=True)
    thread.start()
    thread.join(_FLUSH_SECONDS)


async def _serve(settings: Settings) -> None:
    server = Server(settings, owns_process=True)
    running = asyncio.create_task(_start_and_run(server))
    loop = asyncio.get_running_loop()

    def stop(_number: int, _frame: object) -> None:
        # Supervisors often send SIGTERM twice: to the process, and to its group. A second Ctrl-C
        # ends the process at once, which loses no acknowledged write.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if not running.done():
            loop.call_soon_threadsafe(running.cancel)

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    await asyncio.wait([running])
    if running.cancelled():
        log.info("stopping")
    await server.stop()
    if not running.cancelled():
        running.result()
    log.info("stopped")


async def _start_and_run(server: Server) -> None:
    await server.start()
    try:
        await server.engine.wait_failed()
    except StoreError as error:
        raise StartupError(str(error)) from None
    except Exception:
        log.exception("the engine failed")
        raise StartupError("the engine failed; a restart recovers from the store") from None
