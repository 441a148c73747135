"""Addresses to listen on, and making sure that nobody else has them."""

import errno
import fcntl
import ipaddress
import os
import re
import socket
import stat
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import grpc

from schedsvc.server.errors import StartupError

MAX_SOCKET_PATH_BYTES = 103  # The least that a supported system allows.
_HOST_PORT = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([A-Za-z0-9_.-]+)):([0-9]{1,5})")


@dataclass(frozen=True, slots=True)
class TcpAddress:
    """A host and a port. Port 0 stands for any that is free."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_local(self) -> bool:
        """Whether only this machine can reach it. No name but "localhost" is trusted to be so."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"


@dataclass(frozen=True, slots=True)
class UnixAddress:
    """The path of a Unix socket."""

    path: Path
    is_local = True

    def __str__(self) -> str:
        return f"unix://{self.path}"


Address = TcpAddress | UnixAddress


def parse_address(text: str) -> Address:
    """Reads `HOST:PORT` or `unix:///PATH`. Raises ValueError."""
    if text.startswith("unix:") and (name := text.removeprefix("unix:").removeprefix("//")):
        path = Path(name).absolute()
        if len(bytes(path)) > MAX_SOCKET_PATH_BYTES:
            raise ValueError(f"a socket's path has at most {MAX_SOCKET_PATH_BYTES} bytes")
        if re.search(r"[%?#]", str(path)):
            raise ValueError("a socket's path cannot hold %, ? or #")
        return UnixAddress(path)
    match = _HOST_PORT.fullmatch(text)
    if not match or int(match[3]) > 65535:
        raise ValueError("expected HOST:PORT, such as 127.0.0.1:50051, or unix:///PATH")
    return TcpAddress(match[1] or match[2], int(match[3]))


def listen(
    server: grpc.aio.Server,
    address: Address,
    credentials: grpc.ServerCredentials | None,
    socket_mode: int,
    held: ExitStack,
) -> Address:
    """Binds the server, and returns the real address. `held` keeps other servers away from it."""

    def bind() -> int:
        if credentials is None:
            return server.add_insecure_port(str(address))
        return server.add_secure_port(str(address), credentials)

    try:
        if isinstance(address, TcpAddress):
            _check_port(address)
            return TcpAddress(address.host, bind())
        _claim_socket(address.path, held)
        umask = os.umask(0o177)  # The socket must not be open to others even for a moment.
        try:
            bind()
        finally:
            os.umask(umask)
        address.path.chmod(socket_mode)
    except OSError as error:
        raise cannot_listen(address, error) from None
    except RuntimeError:
        raise StartupError(f"cannot listen on {address}: it is in use, or not allowed") from None
    return address


def cannot_listen(address: Address, error: OSError) -> StartupError:
    """Words a failure to bind."""
    in_use = error.errno in (errno.EADDRINUSE, errno.EWOULDBLOCK)
    reason = "the address is already in use by another server" if in_use else error.strerror
    return StartupError(f"cannot listen on {address}: {reason}")


def _check_port(address: TcpAddress) -> None:
    """gRPC gives no reason when it fails, and is content with one of a name's addresses."""
    found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    failures = []
    for family, kind, _, _, target in found:
        try:
            with socket.socket(family, kind) as trial:
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                trial.bind(target)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise
            failures.append(error)
    if len(failures) == len(found):
        raise failures[0]


def _claim_socket(path: Path, held: ExitStack) -> None:
    """gRPC replaces any socket at the path, even a live one."""
    if path.exists() and not stat.S_ISSOCK(path.stat().st_mode):
        raise OSError(errno.EEXIST, "the path exists and is not a socket")
    lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    held.callback(os.close, lock)
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with socket.socket(socket.AF_UNIX) as trial:
        trial.setblocking(False)
        if trial.connect_ex(str(path)) in (0, errno.EAGAIN):
            raise OSError(errno.EADDRINUSE, "in use")
