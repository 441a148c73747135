"""The options of every command that calls a server.

Decorate a command with `@client_command` and give it a first parameter `connection: Connection`.
It gains the options below, and a failed call ends it with one line.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from schedsvc.cli.errors import CommandError
from schedsvc.text import decode_text

if TYPE_CHECKING:
    from schedsvc_client import AsyncClient, Client

_CONNECT_SECONDS = 1.5
_MAX_TOKEN_BYTES = 8192

Command = Callable[..., None]


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


Output = Annotated[
    Format, typer.Option("--output", "-o", case_sensitive=False, help="For people or for programs.")
]
"""Declare it as `output: Output = Format.TEXT`."""


def _option(help_text: str, envvar: str | None = None, **more: Any) -> Any:
    return typer.Option(help=help_text, envvar=envvar, rich_help_panel="Connection", **more)


_Server = Annotated[
    str | None,
    _option(
        "HOST:PORT or unix:///PATH; several with commas.",
        "SCHEDSVC_SERVER",
        metavar="ADDR",
        show_default="127.0.0.1:50051",
    ),
]
# No variable stands in for this one: made-up nodes must not reach a real server by accident.
_ServerOrOwn = Annotated[
    str | None,
    _option("HOST:PORT or unix:///PATH.", metavar="ADDR", show_default="a throwaway server"),
]


@dataclass(frozen=True)
class Connection:
    """Where the server is, and who calls it."""

    server: _Server = None
    manager: Annotated[str, _option("The manager to act as.", "SCHEDSVC_MANAGER")] = ""
    token_file: Annotated[Path | None, _option("A bearer token.", "SCHEDSVC_TOKEN_FILE")] = None
    tls: Annotated[bool, _option("Use TLS; the next three imply it.", "SCHEDSVC_USE_TLS")] = False
    ca_file: Annotated[Path | None, _option("The authority to trust.", "SCHEDSVC_CA_FILE")] = None
    cert_file: Annotated[Path | None, _option("For mutual TLS.", "SCHEDSVC_CERT_FILE")] = None
    key_file: Annotated[Path | None, _option("For mutual TLS.", "SCHEDSVC_KEY_FILE")] = None
    timeout: Annotated[float, _option("Seconds for each call.", min=0.1, max=86400)] = 60.0

    def client(self, **overrides: Any) -> "Client":
        from schedsvc_client import Client

        with _refusing_bad_values():
            return Client(**self.client_arguments() | overrides)

    def async_client(self, **overrides: Any) -> "AsyncClient":
        from schedsvc_client import AsyncClient

        with _refusing_bad_values():
            return AsyncClient(**self.client_arguments() | overrides)

    def client_arguments(self) -> dict[str, Any]:
        from schedsvc_client import DEFAULT_ADDRESS, Tls

        files = (self.ca_file, self.cert_file, self.key_file)
        return {
            "address": DEFAULT_ADDRESS if self.server is None else self.server,
            "manager": self.manager,
            "token": _read_token(self.token_file) if self.token_file else None,
            "tls": Tls(*files) if self.tls or any(files) else None,
            "timeout": self.timeout,
            "connect_timeout": _CONNECT_SECONDS,
        }

    @contextmanager
    def or_own_server(self) -> Iterator["Connection"]:
        """This connection if it names a server, or else one to a throwaway server."""
        if self.server is not None:
            yield self
            return
        from schedsvc_tools.local_server import LocalServer

        with LocalServer() as server:
            yield Connection(server.address, self.manager, timeout=self.timeout)


def client_command(command: Command) -> Command:
    """For a command that works on the user's server."""
    return _with_connection(command, _Server)


def own_server_command(command: Command) -> Command:
    """For a command that, without `--server`, uses `Connection.or_own_server`."""
    return _with_connection(command, _ServerOrOwn)


def _with_connection(command: Command, server_option: object) -> Command:
    shared = dict(inspect.signature(Connection).parameters)
    shared["server"] = shared["server"].replace(annotation=server_option)
    _, *own = inspect.signature(command, eval_str=True).parameters.values()

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        from schedsvc_client import SchedsvcError
        from schedsvc_tools.errors import ToolError

        try:
            command(Connection(**{name: arguments.pop(name) for name in shared}), **arguments)
        except (SchedsvcError, ToolError) as error:
            raise CommandError(str(error)) from None

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *shared.values())]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


@contextmanager
def _refusing_bad_values() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise CommandError(str(error)) from None


def _read_token(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(_MAX_TOKEN_BYTES + 1)
    token = decode_text(content).strip()
    if len(content) > _MAX_TOKEN_BYTES or not (token and token.isascii() and token.isprintable()):
        raise CommandError(f"{path} must hold one token: a line of ASCII, up to 8 KiB")
    return token
