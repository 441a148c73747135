"""Kubernetes' named formats of text. A format is its name as bytes."""

import base64
import re
from collections.abc import Callable
from functools import partial

from schedsvc.placement.devices.cel import network

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_NAME = r"[A-Za-z0-9]([-\w.]*[A-Za-z0-9])?"
_DATE = r"\d{4}-\d\d-\d\d"
_TIME = r"[Tt]([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?([Zz]|[-+]\d\d:\d\d)"


def _matching(pattern: str, longest: int) -> Callable[[str], bool]:
    return lambda text: len(text) <= longest and bool(re.fullmatch(pattern, text, re.ASCII))


_is_subdomain, _is_name = _matching(rf"{_LABEL}(\.{_LABEL})*", 253), _matching(_NAME, 63)


def _is_qualified_name(text: str) -> bool:
    prefix, slash, name = text.rpartition("/")
    return _is_name(name) and (not slash or _is_subdomain(prefix))


def _is_dated(pattern: str, text: str) -> bool:
    if not re.fullmatch(pattern, text, re.ASCII):
        return False
    year, month, day = map(int, text[:10].split("-"))
    is_leap = year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    days = (31, 28 + is_leap, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)
    return 1 <= month <= 12 and 1 <= day <= days[month - 1]


def _as_prefix(test: Callable[[str], bool]) -> Callable[[str], bool]:
    """More will follow, so it may end in a dash."""
    return lambda text: test(f"{text[:-1]}a" if len(text) > 1 and text.endswith("-") else text)


_NAMES = {
    "dns1123Label": _matching(_LABEL, 63),
    "dns1123Subdomain": _is_subdomain,
    "dns1035Label": _matching(rf"(?=[a-z]){_LABEL}", 63),
}
FORMATS: dict[str, Callable[[str], bool]] = {
    **_NAMES,
    **{f"{name}Prefix": _as_prefix(test) for name, test in _NAMES.items()},
    "qualifiedName": _is_qualified_name,
    "labelValue": lambda text: not text or _is_name(text),
    "uri": partial(network.accepts, network.url),
    "uuid": _matching(r"(?i)[\da-f]{8}(-?[\da-f]{4}){3}-?[\da-f]{12}", 36),
    "byte": partial(network.accepts, partial(base64.b64decode, validate=True)),
    "date": partial(_is_dated, _DATE),
    "datetime": partial(_is_dated, _DATE + _TIME),
}


def named(name: str) -> list[bytes]:
    """The format, if there is one."""
    return [name.encode()] if name in FORMATS else []


def validate(name: bytes, text: str) -> list[list[str]]:
    """The list of what is wrong, if anything is."""
    return [] if FORMATS[name.decode()](text) else [[f"it is not a valid {name.decode()}"]]
