"""A server's processor time, which other load on the machine hardly changes."""

import sys
import time
from collections.abc import Callable

from schedsvc_tools.bench.suite import CannotRunError
from schedsvc_tools.errors import ToolError
from schedsvc_tools.local_server import LocalServer

_QUIET_SECONDS = 0.3
_QUIET_SHARE = 0.02
_PATIENCE_SECONDS = 600


def processor_seconds(server: LocalServer) -> float:
    if sys.platform != "linux":
        raise CannotRunError("reading another process's processor time needs Linux")
    return time.clock_gettime(~server.pid << 3 | 2)  # The id that clock_getcpuclockid(3) gives.


def busy_share(server: LocalServer, seconds: float) -> float:
    """The part of one core that the server uses in the next seconds."""
    before = processor_seconds(server)
    time.sleep(seconds)
    return (processor_seconds(server) - before) / seconds


def wait_until_quiet(server: LocalServer) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while busy_share(server, _QUIET_SECONDS) > _QUIET_SHARE:
        if time.monotonic() > deadline:
            raise ToolError("the server does not come to rest")


def cost_of(server: LocalServer, action: Callable[[], object]) -> float:
    """The processor seconds of an action, and of the background work that it starts."""
    wait_until_quiet(server)
    before = processor_seconds(server)
    action()
    wait_until_quiet(server)
    return processor_seconds(server) - before
