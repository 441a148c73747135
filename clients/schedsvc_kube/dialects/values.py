"""Numbers, switches and amounts that are written as text."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from schedsvc_client.quantity import format_bytes, format_milli, parse_quantity, to_milli, to_units
from schedsvc_kube.errors import ManifestError, shown
from schedsvc_kube.translate.gpu_nodes import GPU

FOR_EVER_MS = 100 * 365 * 86_400_000
"""The longest time that the service takes."""
_SWITCHES = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


def switch(text: str, field: str) -> bool:
    found = _SWITCHES.get(text.strip().lower())
    if found is None:
        raise ManifestError(f"{field}: expected true or false, not {shown(text)}")
    return found


def number(value: Any, field: str) -> Fraction:
    try:
        return parse_quantity(str(value))
    except ValueError:
        raise ManifestError(f"{field}: expected a number, not {shown(value)}") from None


def count(text: str, field: str, most: int) -> int:
    found = number(text, field)
    if found.denominator != 1 or not 1 <= found <= most:
        raise ManifestError(f"{field}: expected a whole number from 1 to {most}, not {shown(text)}")
    return int(found)


def queue_amounts(given: Mapping[str, Any], field: str) -> dict[str, int]:
    """Quantities in the units of a queue."""
    found = {}
    for key, value in given.items():
        try:
            found[key] = (to_milli if _is_in_thousandths(key) else to_units)(str(value))
        except ValueError as error:
            raise ManifestError(f"{field}.{key}: {error}") from None
    return found


def shown_amounts(amounts: Mapping[str, int]) -> dict[str, str]:
    """A queue's amounts as quantities for people."""

    def text(key: str, amount: int) -> str:
        if _is_in_thousandths(key):
            return format_milli(amount)
        is_bytes = key in ("memory", "ephemeral-storage") or key.startswith("hugepages-")
        return format_bytes(amount) if is_bytes and amount >= 1024 else str(amount)

    return {key: text(key, amount) for key, amount in sorted(amounts.items())}


def _is_in_thousandths(key: str) -> bool:
    """CPU and devices are. A DRA driver is a domain name, where a resource has a slash too."""
    return key in ("cpu", GPU) or ":" in key or "+" in key or ("." in key and "/" not in key)
