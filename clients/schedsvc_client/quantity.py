"""Kubernetes quantities, such as "500m", "4Gi" and "43e-1", in exact arithmetic."""

import math
import re
from collections.abc import Collection
from fractions import Fraction

Quantity = str | int | float | Fraction

INT64_MAX = 2**63 - 1
_MAX_LENGTH = 100
_MAX_EXPONENT = 400
_NANO = 10**9
_BINARY = {f"{letter}i": 1024**power for power, letter in enumerate("KMGTPE", 1)}
_DECIMAL = {
    suffix: Fraction(1000) ** power
    for power, suffix in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)
}
_SCALES = _BINARY | _DECIMAL
_SYNTAX = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+))(?:[eE]([+-]?\d+)|([A-Za-z]*))", re.ASCII)


def parse_quantity(quantity: Quantity) -> Fraction:
    """The exact value. As in Kubernetes, what is finer than 10^-9 is rounded away from zero."""
    if isinstance(quantity, bool) or not isinstance(quantity, Quantity):
        raise ValueError(f"a quantity is a number or text, not {type(quantity).__name__}")
    # A float goes through its shortest text, so 0.1 is a tenth.
    value = _parse(str(quantity)) if isinstance(quantity, str | float) else Fraction(quantity)
    magnitude = Fraction(math.ceil(abs(value) * _NANO), _NANO)
    return magnitude if value >= 0 else -magnitude


def to_units(quantity: Quantity) -> int:
    """Whole units, such as bytes, rounded up."""
    return _amount(parse_quantity(quantity), quantity)


def to_milli(quantity: Quantity) -> int:
    """Thousandths, rounded up."""
    return _amount(parse_quantity(quantity) * 1000, quantity)


def resource_amount(name: str, quantity: Quantity) -> int:
    """The amount in the contract's unit: thousandths for "cpu", whole units for the rest."""
    try:
        return to_milli(quantity) if name == "cpu" else to_units(quantity)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def counts_devices(key: str, drivers: Collection[str]) -> bool:
    """Whether a key of a queue's amounts names one of these drivers, and so is in thousandths."""
    return any(f"+{driver}+" in f"+{key}+" or f"+{driver}:" in f"+{key}" for driver in drivers)


def format_milli(milli: int) -> str:
    """Thousandths as an exact decimal: 1500 is "1.5"."""
    whole, rest = divmod(abs(milli), 1000)
    return f"{'-' * (milli < 0)}{whole}.{rest:03}".rstrip("0").rstrip(".")


def format_bytes(count: int) -> str:
    """Bytes for people, to one decimal: "1.5Gi"."""
    for suffix, scale in reversed(_BINARY.items()):
        if abs(count) >= scale:
            return f"{count / scale:.1f}".removesuffix(".0") + suffix
    return str(count)


def _parse(text: str) -> Fraction:
    match = _SYNTAX.fullmatch(text.strip()) if len(text) <= _MAX_LENGTH else None
    if match is None or (match[3] or "") not in _SCALES:
        raise ValueError(f'{text[:_MAX_LENGTH]!r} is not a quantity such as "2", "500m" or "4Gi"')
    number, exponent, suffix = match.groups()
    if exponent is None:
        return Fraction(number) * _SCALES[suffix]
    if abs(int(exponent)) > _MAX_EXPONENT:
        raise ValueError(f"the exponent of {text!r} is beyond {_MAX_EXPONENT}")
    return Fraction(number) * Fraction(10) ** int(exponent)


def _amount(value: Fraction, source: Quantity) -> int:
    if value < 0:
        raise ValueError(f"{source} is negative")
    if value > INT64_MAX:
        raise ValueError(f"{source} is too large for a 64-bit amount")
    return math.ceil(value)
