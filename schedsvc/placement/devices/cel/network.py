"""URLs, IP addresses and CIDRs. Each is its text as bytes, so that `==` and `string` work."""

import ipaddress
import re
from collections.abc import Callable
from typing import TypeAlias
from urllib.parse import SplitResult, parse_qs, quote, urlsplit

_Address: TypeAlias = ipaddress.IPv4Address | ipaddress.IPv6Address
_Cidr: TypeAlias = ipaddress.IPv4Interface | ipaddress.IPv6Interface

_BAD_URL = re.compile(r"[\x00-\x1f\x7f]|^ |^[^?]*%(?![0-9A-Fa-f]{2})")
_PREFIX = re.compile(r"0|[1-9][0-9]{0,2}")


def accepts(parse: Callable[[str], bytes], text: str) -> bool:
    try:
        parse(text)
    except ValueError:
        return False
    return True


def url(text: str) -> bytes:
    """It must have a scheme, or be an absolute path."""
    parts = urlsplit(text)
    port = _host_and_port(parts)[1]
    if _BAD_URL.search(text) or " " in parts.netloc or (port and not port.isdecimal()):
        raise ValueError(f"{text[:64]!r} is not a URL")
    if not (parts.scheme or text.startswith("/")):
        raise ValueError(f"{text[:64]!r} is not an absolute URL or path")
    return text.encode()


def _host_and_port(parts: SplitResult) -> tuple[str, str]:
    host = parts.netloc.rpartition("@")[2]
    name, colon, port = host.rpartition(":")
    return (name, port) if colon and "]" not in port else (host, "")


def _split(value: bytes) -> SplitResult:
    return urlsplit(value.decode())


URL_PARTS: dict[str, Callable[[bytes], str]] = {
    "getScheme": lambda value: _split(value).scheme,
    "getHost": lambda value: _split(value).netloc.rpartition("@")[2],
    "getHostname": lambda value: _host_and_port(_split(value))[0].strip("[]"),
    "getPort": lambda value: _host_and_port(_split(value))[1],
    "getEscapedPath": lambda value: quote(_split(value).path, safe="/%:@!$&'()*+,;="),
}


def query(value: bytes) -> dict[str, list[str]]:
    return parse_qs(_split(value).query, keep_blank_values=True)


def _address(value: bytes | str) -> _Address:
    text = value if isinstance(value, str) else value.decode()
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address) and (address.scope_id or address.ipv4_mapped):
        raise ValueError(f"{text[:64]!r} has a zone, or is IPv4 in the form of IPv6")
    return address


def ip(text: str) -> bytes:
    return str(_address(text)).encode()


def family(value: bytes) -> int:
    return _address(value).version


def _is_link_local_multicast(address: _Address) -> bool:
    first, second, third = address.packed[:3]
    if address.version == 4:
        return (first, second, third) == (224, 0, 0)
    return first == 0xFF and second & 0x0F == 2


def _is_global_unicast(address: _Address) -> bool:
    """As in Go, private addresses count."""
    is_special = address.is_unspecified or address.is_loopback or address.is_link_local
    return not (is_special or address.is_multicast or address.packed == b"\xff" * 4)


ADDRESS_TESTS: dict[str, Callable[[bytes], bool]] = {
    "isUnspecified": lambda value: _address(value).is_unspecified,
    "isLoopback": lambda value: _address(value).is_loopback,
    "isLinkLocalUnicast": lambda value: _address(value).is_link_local,
    "isLinkLocalMulticast": lambda value: _is_link_local_multicast(_address(value)),
    "isGlobalUnicast": lambda value: _is_global_unicast(_address(value)),
}


def _cidr(value: bytes | str) -> _Cidr:
    text = value if isinstance(value, str) else value.decode()
    address, _, prefix = text.partition("/")
    if not _PREFIX.fullmatch(prefix):
        raise ValueError(f"{text[:64]!r} is not a CIDR")
    return ipaddress.ip_interface(f"{_address(address)}/{prefix}")


def cidr(text: str) -> bytes:
    return str(_cidr(text)).encode()


def address_of(value: bytes) -> bytes:
    return str(_cidr(value).ip).encode()


def masked(value: bytes) -> bytes:
    return str(_cidr(value).network).encode()


def prefix_length(value: bytes) -> int:
    return _cidr(value).network.prefixlen


def contains_ip(value: bytes, other: bytes | str) -> bool:
    return _address(other) in _cidr(value).network


def contains_cidr(value: bytes, other: bytes | str) -> bool:
    outer, inner = _cidr(value).network, _cidr(other).network
    return inner.network_address in outer and inner.prefixlen >= outer.prefixlen
