"""Quantities and semantic versions.

The runtime cannot carry Python objects, so each is tagged bytes in a canonical form. Equal values
then have equal bytes, and CEL's own `==` and `in` work on them.
"""

import math
import re
from fractions import Fraction

_NANO = 10**9
_MAX_LENGTH = 256
_SCALES = {f"{letter}i": Fraction(1024**power) for power, letter in enumerate("KMGTPE", 1)} | {
    suffix: Fraction(1000) ** power for power, suffix in enumerate([*"num", "", *"kMGTPE"], -3)
}
_QUANTITY = re.compile(
    rf"([+-]?(?:\d+\.?\d*|\.\d+))(?:[eE]([+-]?\d{{1,3}})|({'|'.join(_SCALES)}))", re.ASCII
)
_NUMBER = r"(?:0|[1-9]\d*)"
_PRERELEASE = rf"(?:{_NUMBER}|\d*[A-Za-z-][\dA-Za-z-]*)"
_VERSION = re.compile(
    rf"({_NUMBER}\.{_NUMBER}\.{_NUMBER}(?:-{_PRERELEASE}(?:\.{_PRERELEASE})*)?)"
    r"(?:\+[\dA-Za-z-]+(?:\.[\dA-Za-z-]+)*)?",
    re.ASCII,
)
_LOOSE_VERSION = re.compile(r"v?(\d+)(?:\.(\d+))?(?:\.(\d+)([-+].*)?)?", re.ASCII)


def is_quantity(text: str) -> bool:
    return len(text) <= _MAX_LENGTH and _QUANTITY.fullmatch(text) is not None


def quantity(text: str) -> bytes:
    match = _QUANTITY.fullmatch(text) if len(text) <= _MAX_LENGTH else None
    if match is None:
        raise ValueError(f"{text[:64]!r} is not a quantity")
    scale = Fraction(10) ** int(match[2]) if match[2] else _SCALES[match[3]]
    value = Fraction(match[1]) * scale * _NANO
    return b"q%d" % (math.ceil(value) if value > 0 else math.floor(value))


def whole_quantity(units: int) -> bytes:
    return b"q%d" % (units * _NANO)


def _nanos(value: bytes | int) -> int:
    if isinstance(value, int):
        return value * _NANO
    if value[:1] != b"q":
        raise ValueError("a quantity is needed")
    return int(value[1:])


def add(one: bytes, other: bytes | int) -> bytes:
    return b"q%d" % (_nanos(one) + _nanos(other))


def subtract(one: bytes, other: bytes | int) -> bytes:
    return b"q%d" % (_nanos(one) - _nanos(other))


def sign(value: bytes) -> int:
    return (_nanos(value) > 0) - (_nanos(value) < 0)


def is_integer(value: bytes) -> bool:
    units, rest = divmod(_nanos(value), _NANO)
    return not rest and -(2**63) <= units < 2**63


def as_integer(value: bytes) -> int:
    if not is_integer(value):
        raise ValueError("the quantity is not a 64-bit integer")
    return _nanos(value) // _NANO


def as_float(value: bytes) -> float:
    return _nanos(value) / _NANO


def _match_version(text: str, normalize: bool) -> re.Match[str] | None:
    if len(text) > _MAX_LENGTH:
        return None
    if normalize and (loose := _LOOSE_VERSION.fullmatch(text)):
        text = ".".join(str(int(part or 0)) for part in loose.groups()[:3]) + (loose[4] or "")
    return _VERSION.fullmatch(text)


def is_semver(text: str, normalize: bool = False) -> bool:
    return _match_version(text, normalize) is not None


def semver(text: str, normalize: bool = False) -> bytes:
    """Build metadata is dropped: it has no part in comparisons."""
    if match := _match_version(text, normalize):
        return b"v" + match[1].encode()
    raise ValueError(f"{text[:64]!r} is not a semantic version")


def version_attribute(text: str) -> bytes:
    """A malformed version fails only the selectors that use it."""
    return semver(text) if is_semver(text) else b"?"


def _precedence(value: bytes) -> tuple[list[int], bool, list[tuple[bool, int, bytes]]]:
    if value[:1] != b"v":
        raise ValueError("a semantic version is needed")
    release, _, prerelease = bytes(value[1:]).partition(b"-")
    parts = [(False, int(p), b"") if p.isdigit() else (True, 0, p) for p in prerelease.split(b".")]
    return [int(part) for part in release.split(b".")], not prerelease, parts


def version_part(position: int, value: bytes) -> int:
    return _precedence(value)[0][position]


def compare(one: bytes, other: bytes) -> int:
    if one[:1] == b"q":
        return sign(subtract(one, other))
    left, right = _precedence(one), _precedence(other)
    return (left > right) - (left < right)
