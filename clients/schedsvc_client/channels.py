"""Addresses, credentials and the settings of a gRPC channel."""

import codecs
import ipaddress
import os
import re
import ssl
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import grpc

DEFAULT_ADDRESS = "127.0.0.1:50051"
MAX_MESSAGE_BYTES = 64 * 2**20
# gRPC takes a deadline that is centuries away for one that has passed.
MAX_DEADLINE_SECONDS = 365 * 86400.0
_MAX_SOCKET_PATH_BYTES = 107

_HOST_PORT = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]+):(\d{1,5})", re.ASCII)
_OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # A frozen server keeps its connections open. Unanswered pings give it away.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 3000),
    ("grpc.http2.ping_timeout_ms", 3000),
    ("grpc.http2.max_pings_without_data", 0),
    # Despite its name, this is how long one attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", 3000),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # A new client must not inherit another's connection, nor its back-off.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.service_config_disable_resolution", 1),
]


@dataclass(frozen=True)
class Tls:
    """PEM files. Without `ca`, the usual public authorities are trusted."""

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    """The client's certificate, for mutual TLS."""
    key: str | os.PathLike[str] | None = None
    server_name: str = ""
    """The name to expect in the server's certificate, if it is not the address's host."""

    def credentials(self) -> grpc.ChannelCredentials:
        if (self.cert is None) != (self.key is None):
            raise ValueError("mutual TLS needs both a certificate and its key")
        ca, cert, key = _certificates(self.ca), _certificates(self.cert), _pem(self.key)
        if self.cert is not None and self.key is not None:
            _check_pair(self.cert, self.key)
        return grpc.ssl_channel_credentials(ca, key, cert)


def _pem(path: str | os.PathLike[str] | None) -> bytes | None:
    if path is None:
        return None
    content = Path(path).read_bytes().removeprefix(codecs.BOM_UTF8)
    if b"-----BEGIN " not in content:
        raise ValueError(f"{path} is not a PEM file")
    return content


# Of unusable files gRPC would only say, at each call, that it cannot connect.
def _certificates(path: str | os.PathLike[str] | None) -> bytes | None:
    content = _pem(path)
    if content is not None and b"CERTIFICATE-----" not in content:
        raise ValueError(f"{path} holds no PEM certificate")
    return content


def _check_pair(cert: str | os.PathLike[str], key: str | os.PathLike[str]) -> None:
    if os.path.isfile(cert) and os.path.isfile(key):  # A pipe cannot be read a second time.
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(cert, key, password=b"")
        except ssl.SSLError:
            raise ValueError(f"{key} is not the unencrypted PEM key of {cert}") from None


def is_address(text: str) -> bool:
    if text.startswith("unix:///"):
        return len(text) > len("unix:///") and text.isprintable()
    match = _HOST_PORT.fullmatch(text)
    return match is not None and 0 < int(match[2]) < 2**16


def parse_addresses(addresses: str | Iterable[str]) -> list[str]:
    """Checks a list of addresses, which may be one comma-separated text."""
    parts = addresses.split(",") if isinstance(addresses, str) else addresses
    parsed = list(dict.fromkeys(part.strip() for part in parts if part.strip()))
    for address in parsed or [""]:
        if not is_address(address):
            # A store's URL that was given here by mistake may hold a password.
            shown = "that URL" if "://" in address else repr(address)
            raise ValueError(f"{shown} is not an address: use HOST:PORT or unix:///PATH")
        if len(os.fsencode(address.partition("unix://")[2])) > _MAX_SOCKET_PATH_BYTES:
            raise ValueError(f"a socket's path has at most {_MAX_SOCKET_PATH_BYTES} bytes")
    return parsed


def is_local(address: str) -> bool:
    if address.startswith("unix:///"):
        return True
    host = address.rpartition(":")[0].strip("[]").lower()
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.rstrip(".") == "localhost"


def channel_options(address: str, tls: Tls | None = None) -> list[tuple[str, int | str]]:
    """The options that the clients use, for those who open a channel of their own."""
    options = list(_OPTIONS)
    if is_local(address):
        options.append(("grpc.enable_http_proxy", 0))
    if tls and tls.server_name:
        options.append(("grpc.ssl_target_name_override", tls.server_name))
    return options
