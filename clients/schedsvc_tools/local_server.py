"""A throwaway schedsvc server in another process, for commands, benchmarks and tests."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from schedsvc_client import AsyncClient, Client
from schedsvc_client.channels import channel_options
from schedsvc_tools.errors import ToolError

_STOP_SECONDS = 20

# Outlives its parent just long enough to clean up after it. The parent holds the other end of its
# standard input, and on it names the running server (0 for none), so the end of input means that
# the parent is done or gone, by SIGKILL too.
_JANITOR = """
import contextlib, os, shutil, signal, sys
pid = int(["0", *sys.stdin][-1])
if pid:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


class LocalServerError(ToolError):
    """The server did not come up. The message ends with what it logged."""


class LocalServer:
    """Runs `schedsvc serve` for the length of a `with` block, on a private socket and store.

    The user's SCHEDSVC_* settings do not reach it; `flags` and `env` do.
    """

    def __init__(
        self,
        flags: Iterable[str] = (),
        *,
        store: str | None = None,
        listen: str | None = None,
        env: Mapping[str, str] | None = None,
        start_timeout: float = 120.0,
    ) -> None:
        self.flags = list(flags)
        self.address = listen or ""
        self.store = store or ""
        self._env = dict(env or {})
        self._start_timeout = start_timeout
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, *_: object) -> None:
        self.close()

    def open(self, *, wait: bool = True) -> Self:
        """What `with` does. A standby, or a server behind TLS, needs `wait=False`."""
        self.directory = Path(tempfile.mkdtemp(prefix="schedsvc-", dir=_socket_parent()))
        self._janitor = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _JANITOR, self.directory],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        self.address = self.address or f"unix://{self.directory}/s.sock"
        self.store = self.store or f"sqlite:///{self.directory}/s.db"
        try:
            self.start(wait=wait)
        except BaseException:
            self.close()
            raise
        return self

    def close(self) -> None:
        """Ends the server and removes its files."""
        try:
            self.stop()
        finally:
            self._janitor.communicate()

    @property
    def pid(self) -> int:
        if self._process is None:
            raise LocalServerError("the server is not running")
        return self._process.pid

    def log(self) -> str:
        """All that the server has printed, over all its starts."""
        return (self.directory / "server.log").read_text(errors="replace")

    def client(self, **options: Any) -> Client:
        return Client(self.address, **options)

    def async_client(self, **options: Any) -> AsyncClient:
        return AsyncClient(self.address, **options)

    def start(self, *, wait: bool = True) -> None:
        """Starts the server, again if need be, on the same address and store."""
        if self._process is not None:
            raise LocalServerError("the server is already running")
        inherited = {k: v for k, v in os.environ.items() if not k.upper().startswith("SCHEDSVC_")}
        # -P keeps a folder called "schedsvc" in the working directory from being imported.
        command = [sys.executable, "-P", "-m", "schedsvc", "serve"]
        with (self.directory / "server.log").open("ab") as log:
            self._process = subprocess.Popen(
                [*command, "--listen", self.address, "--store", self.store, *self.flags],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=inherited | self._env,
                start_new_session=True,  # Ctrl-C is for the parent, which then stops the server
            )
        self._tell_janitor(self._process.pid)
        if wait:
            self.wait_until_serving()

    def wait_until_serving(self) -> None:
        self._wait_until(lambda: _is_serving(self.address))

    def wait_until_standing_by(self) -> None:
        """Until it has read the store for the first time, and found that another server leads."""
        self._wait_until(lambda: "standing by" in self.log())

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self._start_timeout
        while not is_ready():
            if self._process is None or self._process.poll() is not None:
                raise LocalServerError(f"the server exited: {self.log()[-2000:].strip()}")
            if time.monotonic() > deadline:
                raise LocalServerError(f"the server is not ready: {self.log()[-2000:].strip()}")
            time.sleep(0.05)

    def stop(self) -> int | None:
        """SIGTERM, then SIGKILL if it lingers. Returns the exit status, if it was running."""
        return self._end(signal.SIGTERM)

    def kill(self) -> None:
        """`kill -9`."""
        self._end(signal.SIGKILL)

    def restart(self) -> None:
        """`kill -9`, then a start on the same store."""
        self.kill()
        self.start()

    def _end(self, number: signal.Signals) -> int | None:
        if (process := self._process) is None:
            return None
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)  # a frozen server cannot act on SIGTERM
        try:
            process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
        self._process = None
        self._tell_janitor(0)
        return process.returncode

    def _tell_janitor(self, pid: int) -> None:
        assert self._janitor.stdin is not None
        self._janitor.stdin.write(b"%d\n" % pid)


def _socket_parent() -> str:
    """A socket's path may have only about 100 bytes, and must be safe in a URL."""
    usual = tempfile.gettempdir()
    return usual if len(os.fsencode(usual)) <= 64 and not set(usual) & set("%?#,") else "/tmp"


def _is_serving(address: str) -> bool:
    with grpc.insecure_channel(address, channel_options(address)) as channel:
        try:
            reply = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(), timeout=5
            )
        except grpc.RpcError:
            return False
    return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)
