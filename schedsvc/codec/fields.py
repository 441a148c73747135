"""Checks of single fields. Each error names its field, and enclosing messages add their path."""

import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Sized
from typing import TypeVar

from schedsvc.model import limits
from schedsvc.model.base import DEFAULT, Amounts, Labels, Steps, stored_bytes
from schedsvc.model.errors import InvalidArgumentError
from schedsvc.model.rejection import Unit

M = TypeVar("M")
T = TypeVar("T")

INT32_MAX = 2**31 - 1
INT64_MAX = 2**63 - 1
_UNIT_NAMES = {Unit.COUNT: "units", Unit.MILLI: "thousandths of a core", Unit.BYTES: "bytes"}


def name(value: str, field: str, limit: int = limits.MAX_NAME_LENGTH) -> str:
    if not value:
        raise InvalidArgumentError(field, "is required")
    if len(value) > limit:
        raise InvalidArgumentError(field, f"is longer than {limit} characters")
    if not value.isprintable():
        raise InvalidArgumentError(field, "has a character that cannot be printed")
    return value


def optional_name(value: str, field: str, default: str = "") -> str:
    """Interned, as these names recur in many records."""
    return sys.intern(name(value, field)) if value and value != default else default


def or_default(value: T, default: T) -> T:
    """A digest leaves out a field that is its default, and tells that by identity."""
    return default if value == default else value


def namespace(value: str, field: str = "namespace") -> str:
    if "/" in value:
        raise InvalidArgumentError(field, 'must not contain "/"')
    return optional_name(value, field, DEFAULT)


def text(value: str, field: str, limit: int = limits.MAX_TEXT_LENGTH) -> str:
    if len(value) > limit:
        raise InvalidArgumentError(field, f"is longer than {limit} characters")
    return value


def number(value: int, field: str, low: int, high: int, unit: str = "") -> int:
    if not low <= value <= high:
        span = f"from {low} to {high} {unit}".rstrip()
        raise InvalidArgumentError(field, f"must be {span}, not {value}")
    return value


def duration(value: int, field: str, low: int = 1) -> int:
    return number(value, field, low, limits.MAX_DURATION_MS, "milliseconds")


def byte_count(value: int, field: str) -> int:
    return number(value, field, 0, limits.MAX_QUANTITY, "bytes")


def member(kind: Callable[[int], T], value: int, field: str) -> T:
    try:
        return kind(value)
    except ValueError:
        problem = f"has the unknown value {value}" if value else "is required"
        raise InvalidArgumentError(field, problem) from None


def bounded(items: Sized, field: str, limit: int) -> None:
    if len(items) > limit:
        raise InvalidArgumentError(field, f"has {len(items)} entries; the limit is {limit}")


def sized(value: T) -> T:
    """For a value whose parts, each within its own limit, could add up to too much."""
    if (size := stored_bytes(value)) > limits.MAX_RECORD_BYTES:
        raise InvalidArgumentError(
            "", f"takes {size} bytes; the limit is {limits.MAX_RECORD_BYTES}"
        )
    return value


def inside(field: str, decode: Callable[[M], T], message: M) -> T:
    try:
        return decode(message)
    except InvalidArgumentError as error:
        raise error.within(field) from None


def each(messages: Sequence[M], field: str, decode: Callable[[M], T], limit: int) -> tuple[T, ...]:
    if not messages:
        return ()
    bounded(messages, field, limit)
    values: list[T] = []
    try:
        for message in messages[:]:  # Protobuf's containers are slow to iterate to their end.
            values.append(decode(message))
    except InvalidArgumentError as error:
        raise error.within(f"{field}[{len(values)}]") from None
    return tuple(values)


def batch(messages: Sequence[M], field: str, decode: Callable[[M], T]) -> Steps[list[T]]:
    """`each` for a request's main list, which can be long enough to need pauses."""
    bounded(messages, field, limits.MAX_BATCH)
    values: list[T] = []
    try:
        for message in messages:
            values.append(decode(message))
            yield
    except InvalidArgumentError as error:
        raise error.within(f"{field}[{len(values)}]") from None
    return values


def names(values: Sequence[str], field: str, limit: int = limits.MAX_VALUES) -> tuple[str, ...]:
    """A set of names, sorted."""
    return tuple(sorted(set(each(values, field, lambda value: name(value, ""), limit))))


def unique(keys: Iterable[Hashable], field: str, subfield: str = "name") -> None:
    seen = set()
    for index, key in enumerate(keys):
        if key in seen:
            raise InvalidArgumentError(f"{field}[{index}].{subfield}", f"repeats {key!r}")
        seen.add(key)


def entries(
    mapping: Mapping[str, M], field: str, decode: Callable[[str, M], T], limit: int
) -> list[T]:
    """Decodes a map's entries in the order of their keys."""
    bounded(mapping, field, limit)
    values: list[T] = []
    for key in sorted(mapping):
        try:
            if not key:
                raise InvalidArgumentError("", "a key must not be empty")
            values.append(decode(optional_name(key, ""), mapping[key]))
        except InvalidArgumentError as error:
            raise error.within(f"{field}[{key[:100]!r}]") from None
    return values


def labels(mapping: Mapping[str, str], field: str = "labels") -> Labels:
    def label(key: str, value: str) -> tuple[str, str]:
        return key, sys.intern(text(value, ""))

    return tuple(entries(mapping, field, label, limits.MAX_LABELS))


def amounts(mapping: Mapping[str, int], field: str, most: int = limits.MAX_QUANTITY) -> Amounts:
    def amount(key: str, value: int) -> tuple[str, int]:
        return key, number(value, "", 0, most, _UNIT_NAMES[Unit.of_resource(key)])

    return tuple(entries(mapping, field, amount, limits.MAX_RESOURCES))


def saturated(total: int) -> int:
    """Facts are never refused, so a sum of them can pass int64. It is then sent as the most."""
    return min(total, INT64_MAX)
