"""A throwaway PostgreSQL on loopback, for tests and benchmarks."""

import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, Self

import psycopg

_START_SECONDS = 120


def find_postgres() -> Path | None:
    """The folder of PostgreSQL's server programs: from PATH, or where Debian keeps them."""
    if initdb := shutil.which("initdb"):
        return Path(initdb).resolve().parent
    installed = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    newest = max(installed, key=lambda path: float(path.parts[-3]), default=None)
    return newest.parent if newest else None


class LocalPostgres:
    """A context manager that runs a server with default durability, then deletes its files."""

    def __init__(self) -> None:
        programs = find_postgres()
        if programs is None:
            raise FileNotFoundError("PostgreSQL is not installed: initdb is not on PATH")
        self._programs = programs
        self._process: subprocess.Popen[bytes] | None = None
        self._databases = 0
        self.password = secrets.token_hex(12)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port: int = probe.getsockname()[1]

    def __enter__(self) -> Self:
        self._folder = Path(tempfile.mkdtemp(prefix="schedsvc-postgres-"))
        try:
            self._initialise()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(crash=True)
        shutil.rmtree(self._folder, ignore_errors=True)

    def url(self, database: str = "postgres", port: int | None = None) -> str:
        return f"postgresql://schedsvc:{self.password}@127.0.0.1:{port or self.port}/{database}"

    def create_database(self) -> str:
        """Makes an empty database and returns its URL."""
        self._databases += 1
        name = f"db{self._databases}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self) -> None:
        """Starts the server, again on the same port and files after `stop`."""
        options = ["-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        process = self._process = self._spawn("postgres", *options)
        deadline = time.monotonic() + _START_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            try:
                psycopg.connect(self.url(), connect_timeout=5).close()
            except psycopg.OperationalError:
                time.sleep(0.05)
            else:
                return
        raise self._failure("did not start")

    def stop(self, *, crash: bool = False) -> None:
        """Stops the server. With `crash` it writes no checkpoint, and must recover."""
        if self._process is not None:
            self._process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            self._process.wait()
            self._process = None

    def _initialise(self) -> None:
        password_file = self._folder / "password"
        password_file.write_text(self.password)
        if account := _account():
            for path in (self._folder, password_file):
                os.chown(path, account["user"], account["group"])
        options = ["-U", "schedsvc", "-A", "scram-sha-256", f"--pwfile={password_file}"]
        if self._spawn("initdb", *options, "--no-sync", "--no-locale", "-E", "UTF8").wait():
            raise self._failure("could not create its files")

    def _spawn(self, program: str, *options: str) -> "subprocess.Popen[bytes]":
        command = [str(self._programs / program), "-D", str(self._folder / "data"), *options]
        with (self._folder / "log").open("ab") as log:
            return subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log, **_account())

    def _failure(self, problem: str) -> RuntimeError:
        log = (self._folder / "log").read_text(errors="replace")
        return RuntimeError(f"PostgreSQL {problem}:\n{log[-2000:]}")


def _account() -> dict[str, Any]:
    """PostgreSQL refuses to run as root, so root runs it as nobody."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
