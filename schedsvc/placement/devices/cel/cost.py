"""An upper bound on the work and memory that a selector can take.

The runtime limits only iterations, and a few nested `cel.bind`s can build gigabytes without any.
It gives a checked expression only in protobuf's wire format, whose few fields are read here.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import TypeAlias

MAX_COST = 5_000_000
"""In characters and elements touched."""
USUAL_SIZE = 64
"""Kubernetes' bound on a device's texts. A device with larger ones is estimated on its own."""

Size: TypeAlias = tuple[int, ...]
"""The most elements that a value has, then the most that each of those has, and so on."""
_Fields: TypeAlias = Mapping[int, list[bytes]]

# Field numbers of cel.expr.Expr.
_CONSTANT, _IDENTIFIER, _SELECT, _CALL, _LIST, _MAP, _LOOP = range(3, 10)
_OPERATION = 10
_MAX_FORMATTED = 1400
_LOOKUPS = {"_[_]", "_[?_]", "_?._"}
_CHOICES = {
    "_?_:_",
    "or",
    "orValue",
    "value",
    "dyn",
    "of",
    "optional.of",
    "optional.ofNonZeroValue",
}
_SEARCHES = {"matches", "contains", "indexOF", "lastIndexOF"}
_SET_TESTS = {"sets.contains", "sets.equivalent", "sets.intersects"}
_REARRANGEMENTS = {"slice", "sort", "@sortByAssociatedKeys", "distinct", "reverse"}
_PICKS = {"first", "last", "min", "max"}
_SECOND_VARIABLE = 8
_SCALARS = {"_&&_", "_||_", "!_", "_==_", "_!=_", "_<_", "_<=_", "_>_", "_>=_", "@in", "size"}


def _fields(data: bytes) -> _Fields:
    """A message's length-delimited fields, by number."""
    fields, at = defaultdict(list), 0

    def varint() -> int:
        nonlocal at
        value = 0
        for shift in itertools.count(0, 7):
            value, at = value | (data[at] & 0x7F) << shift, at + 1
            if data[at - 1] < 0x80:
                break
        return value

    while at < len(data):
        number, wire_type = divmod(varint(), 8)
        length = varint() if wire_type in (0, 2) else {1: 8, 5: 4}[wire_type]
        if wire_type == 2:
            fields[number].append(data[at : at + length])
        at += length if wire_type else 0
    return fields


def _widest(*sizes: Size) -> Size:
    return tuple(max(level) for level in itertools.zip_longest(*sizes, fillvalue=1))


def _element(size: Size) -> Size:
    return size[1:] or (1,)


class Estimator:
    def __init__(self, serialized: bytes) -> None:
        checked_expression = _fields(serialized)[2][0]  # It comes wrapped in an Any.
        self._root = _fields(checked_expression)[4][0]

    def cost(self, device_size: int) -> int:
        """`device_size` bounds a device's texts, and the number of its attributes."""
        facts = (device_size,) * 3
        maps = itertools.product(("device", "lookup"), ("attributes", "capacity"))
        scope: dict[str, Size] = {".".join(name): facts for name in maps}
        scope |= {"device.driver": facts[:1], "entire": (4, *facts)}
        return _estimate(self._root, scope)[1]


def _estimate(expression: bytes, scope: Mapping[str, Size]) -> tuple[Size, int]:
    """The size of an expression's value, and the cost of getting it."""
    kind, (body,) = next(iter(_fields(expression).items()))
    if kind == _CONSTANT:
        return (max(len(body), 1),), 1
    fields = _fields(body)
    if kind == _IDENTIFIER:
        return scope.get(fields[1][0].decode().lstrip("."), (1,)), 1
    if kind == _LOOP:
        return _estimate_loop(fields, scope)
    if kind == _MAP:
        operands = [part for entry in fields[2] for n in (3, 4) for part in _fields(entry)[n]]
    else:
        operands = fields[1] + (fields[3] if kind == _CALL else [])
    parts = [_estimate(operand, scope) for operand in operands]
    sizes, cost = [size for size, _ in parts], _OPERATION + sum(cost for _, cost in parts)
    if kind == _SELECT:
        return _element(sizes[0]), cost
    if kind != _CALL:
        return (max(len(sizes), 1), *_widest(*sizes)), cost
    if fields[2][0] == b"lists.range":
        length = _integer(operands[-1])
        return (length, 1), cost + length
    size, work = _estimate_call(fields[2][0].decode(), sizes)
    # Beyond the limit only the verdict matters, and the numbers stay small.
    return tuple(min(level, MAX_COST + 1) for level in size), cost + work


def _integer(expression: bytes) -> int:
    """A literal's value. Anything else could be of any size."""
    literal = _fields(expression).get(_CONSTANT)
    if not literal:
        return MAX_COST + 1
    return max(sum((byte & 0x7F) << 7 * at for at, byte in enumerate(literal[0][1:])), 1)


def _estimate_call(function: str, sizes: list[Size]) -> tuple[Size, int]:
    totals = [math.prod(size) for size in sizes]
    if function in _LOOKUPS:
        return _element(sizes[0]), totals[1]
    if function in _CHOICES:
        return _widest(*sizes), 0
    if function == "@in":
        return (1,), sizes[1][0] * totals[0]
    if function in _SCALARS:
        return (1,), min(totals)
    if function in _SEARCHES:
        return (1,), math.prod(totals[:2])
    if estimate := _estimate_collection_call(function, sizes, totals):
        return estimate
    if function == "_+_":
        size = (sizes[0][0] + sizes[1][0], *_widest(sizes[0][1:], sizes[1][1:]))
        return size, math.prod(size)
    if function == "split":
        return (totals[0] + 1, totals[0]), totals[0] * totals[1]
    if function in ("replace", "join"):
        length = (totals[0] + 1) * (1 + max(totals[1:], default=0))
    elif function == "format":
        length = totals[0] + 8 * totals[1] + _MAX_FORMATTED * math.prod(sizes[1][:-1] or sizes[1])
    else:
        # Quoting can double a text, and a number can become one.
        length = sum(totals) * (2 if function.endswith("quote") else 1) + 32
    return (length,), length


def _estimate_collection_call(
    function: str, sizes: list[Size], totals: list[int]
) -> tuple[Size, int] | None:
    if function in _SET_TESTS:
        return (1,), 2 * sizes[-2][0] * totals[-1]
    if function in _PICKS:
        return _element(sizes[0]), totals[0]
    if function in _REARRANGEMENTS:
        return sizes[0], totals[0] * (sizes[0][0] if function == "distinct" else 16)
    if function == "flatten":
        return (totals[0], *(max(sizes[0][at:]) for at in range(1, len(sizes[0])))), totals[0]
    if function == "find":
        return sizes[0], totals[0] * totals[1]
    if function in ("findAll", "getQuery", "validate"):
        return (totals[0] + 1, totals[0] + 64, 1), totals[0] * sum(totals)
    if function == "cel.@mapInsert":
        entry = _widest(*(sizes[1:] if len(sizes) > 2 else [_element(sizes[1])]))
        return (1 if len(sizes) > 2 else sizes[1][0], *entry), USUAL_SIZE * sum(totals)
    return None


def _estimate_loop(fields: _Fields, scope: Mapping[str, Size]) -> tuple[Size, int]:
    """A macro such as `all` or `map`. `cel.bind` is a loop over nothing."""
    variable, items, accumulator, start, _, step, result = (fields[n][0] for n in range(1, 8))
    over, cost = _estimate(items, scope)
    size, start_cost = _estimate(start, scope)
    if variable != b"#unused":
        inner = {**scope, variable.decode(): _element(over), accumulator.decode(): size}
        inner |= {name.decode(): _element(over) for name in fields[_SECOND_VARIABLE]}
        size, step_cost = _estimate(step, inner)
        cost += over[0] * (step_cost + _OPERATION)
        if len(size) > 1:
            size = (over[0] * max(size[0] - 1, 1), *size[1:])
    size, result_cost = _estimate(result, {**scope, accumulator.decode(): size})
    return size, cost + start_cost + result_cost
