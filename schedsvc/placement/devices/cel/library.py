"""The functions that Kubernetes adds to CEL, and those that the runtime lacks or gets wrong."""

import itertools
import operator
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any, TypeAlias

import re2
from cel_expr_python import cel

from schedsvc.placement.devices.cel import formats, network, values

_Signature: TypeAlias = tuple[str, cel.Type, list[cel.Type], Callable[..., Any]]
"""A name, the result, the parameters and the code. A method's name begins with a dot."""

_TEXT, _VALUE, _FLAG, _INT = cel.Type.STRING, cel.Type.BYTES, cel.Type.BOOL, cel.Type.INT
_ANY, _LIST, _TEXTS = cel.Type.DYN, cel.Type.List(cel.Type.DYN), cel.Type.List(cel.Type.STRING)

COMPARISONS = {"_<_": "less", "_<=_": "less_equals", "_>_": "greater", "_>=_": "greater_equals"}
_NUMBERS = {"int64": _INT, "uint64": cel.Type.UINT, "double": cel.Type.DOUBLE}
_ORDERED = {
    "bool": _FLAG,
    "string": _TEXT,
    "duration": cel.Type.DURATION,
    "timestamp": cel.Type.TIMESTAMP,
}
_MAP = cel.Type.Map(_ANY, _ANY)
_EVERY_TYPE = (*_NUMBERS.values(), *_ORDERED.values(), _VALUE, _LIST, _MAP)
"""The runtime matches no argument to a parameter of any type."""

_QUIET = re2.Options()
_QUIET.log_errors = False


def comparisons() -> list[cel.FunctionDecl]:
    """For the checker, which lacks those across number types although the runtime has them.

    Bytes are left out: they carry quantities and versions, whose order is not that of their bytes.
    """
    operands = {name: [each, each] for name, each in (_NUMBERS | _ORDERED).items()}
    for one, other in itertools.permutations(_NUMBERS, 2):
        operands[f"{one}_{other}"] = [_NUMBERS[one], _NUMBERS[other]]
    return [
        cel.FunctionDecl(
            sign, [cel.Overload(f"{verb}_{n}", _FLAG, each) for n, each in operands.items()]
        )
        for sign, verb in COMPARISONS.items()
    ]


def functions() -> list[cel.FunctionDecl]:
    signatures = itertools.chain(_quantities(), _versions(), _lists(), _texts(), _addresses())
    overloads: dict[str, list[cel.Overload]] = {}
    for at, (name, result, parameters, run) in enumerate(signatures):
        overload = cel.Overload(f"{name}_{at}", result, parameters, name.startswith("."), run)
        overloads.setdefault(name.removeprefix("."), []).append(overload)
    return [cel.FunctionDecl(name, each) for name, each in overloads.items()]


def map_insertion() -> cel.FunctionDecl:
    """For the runtime, which lacks what `transformMap` and `transformMapEntry` expand to."""
    entries = itertools.product((_TEXT, _INT, cel.Type.UINT, _FLAG), _EVERY_TYPE)
    overloads = [
        cel.Overload(f"insert_{at}", _MAP, [_MAP, *entry], False, lambda m, k, v: m | {k: v})
        for at, entry in enumerate(entries)
    ]
    merge = cel.Overload("merge", _MAP, [_MAP, _MAP], False, _merged)
    return cel.FunctionDecl("cel.@mapInsert", [*overloads, merge])


def _merged(one: dict[Any, Any], other: dict[Any, Any]) -> dict[Any, Any]:
    if not one.keys().isdisjoint(other):
        raise ValueError("a key comes twice")
    return one | other


def _quantities() -> Iterator[_Signature]:
    yield "quantity", _VALUE, [_TEXT], values.quantity
    yield "isQuantity", _FLAG, [_TEXT], values.is_quantity
    yield "sign", _INT, [_VALUE], values.sign
    yield ".sign", _INT, [_VALUE], values.sign
    yield ".compareTo", _INT, [_VALUE, _VALUE], values.compare
    yield ".isGreaterThan", _FLAG, [_VALUE, _VALUE], lambda a, b: values.compare(a, b) > 0
    yield ".isLessThan", _FLAG, [_VALUE, _VALUE], lambda a, b: values.compare(a, b) < 0
    for other in (_VALUE, _INT):
        yield ".add", _VALUE, [_VALUE, other], values.add
        yield ".sub", _VALUE, [_VALUE, other], values.subtract
    yield ".isInteger", _FLAG, [_VALUE], values.is_integer
    yield ".asInteger", _INT, [_VALUE], values.as_integer
    yield ".asApproximateFloat", cel.Type.DOUBLE, [_VALUE], values.as_float


def _versions() -> Iterator[_Signature]:
    for parameters in ([_TEXT], [_TEXT, _FLAG]):
        yield "semver", _VALUE, parameters, values.semver
        yield "isSemver", _FLAG, parameters, values.is_semver
    for position, name in enumerate((".major", ".minor", ".patch")):
        yield name, _INT, [_VALUE], partial(values.version_part, position)


def _lists() -> Iterator[_Signature]:
    yield ".isSorted", _FLAG, [_LIST], lambda items: items == sorted(items)
    yield ".sum", _ANY, [_LIST], lambda items: reduce(operator.add, items or [0])
    yield ".min", _ANY, [_LIST], min
    yield ".max", _ANY, [_LIST], max
    for item in _EVERY_TYPE:
        yield ".indexOF", _INT, [_LIST, item], partial(_index, min)
        yield ".lastIndexOF", _INT, [_LIST, item], partial(_index, max)


def _index(choose: Callable[..., int], items: list[Any], wanted: object) -> int:
    return choose((at for at, each in enumerate(items) if each == wanted), default=-1)


def _texts() -> Iterator[_Signature]:
    yield ".find", _TEXT, [_TEXT, _TEXT], lambda text, rule: "".join(_find_all(text, rule, 1))
    yield ".findAll", _TEXTS, [_TEXT, _TEXT], _find_all
    yield ".findAll", _TEXTS, [_TEXT, _TEXT, _INT], _find_all
    yield ".subString", _TEXT, [_TEXT, _INT], _substring
    yield ".subString", _TEXT, [_TEXT, _INT, _INT], _substring
    for parameters in ([_TEXT, _TEXT], [_TEXT, _TEXT, _INT]):
        yield ".indexOF", _INT, parameters, _first_in_text
        yield ".lastIndexOF", _INT, parameters, _last_in_text
    yield "format.named", cel.Type.List(_VALUE), [_TEXT], formats.named
    yield ".validate", cel.Type.List(_TEXTS), [_VALUE, _TEXT], formats.validate
    for name in formats.FORMATS:
        yield f"format.{name}", _VALUE, [], name.encode


def _find_all(text: str, pattern: str, most: int = -1) -> list[str]:
    matches = itertools.islice(re2.finditer(pattern, text, _QUIET), most if most >= 0 else None)
    return [match[0] for match in matches]


def _substring(text: str, start: int, end: int | None = None) -> str:
    end = len(text) if end is None else end
    if not 0 <= start <= end <= len(text):
        raise ValueError(f"the substring from {start} to {end} is out of range")
    return text[start:end]


def _first_in_text(text: str, wanted: str, start: int = 0) -> int:
    found = _substring(text, start).find(wanted)
    return found if found < 0 else start + found


def _last_in_text(text: str, wanted: str, latest: int | None = None) -> int:
    return text.rfind(wanted, 0, len(_substring(text, 0, latest)) + len(wanted))


def _addresses() -> Iterator[_Signature]:
    for name, parse in (("URL", network.url), ("IP", network.ip), ("CIDR", network.cidr)):
        yield name.lower(), _VALUE, [_TEXT], parse
        yield f"is{name}", _FLAG, [_TEXT], partial(network.accepts, parse)
    for name, part in network.URL_PARTS.items():
        yield f".{name}", _TEXT, [_VALUE], part
    yield ".getQuery", cel.Type.Map(_TEXT, _TEXTS), [_VALUE], network.query
    yield "ip.isCanonical", _FLAG, [_TEXT], lambda text: network.ip(text) == text.encode()
    yield ".family", _INT, [_VALUE], network.family
    for name, test in network.ADDRESS_TESTS.items():
        yield f".{name}", _FLAG, [_VALUE], test
    for other in (_VALUE, _TEXT):
        yield ".containsIP", _FLAG, [_VALUE, other], network.contains_ip
        yield ".containsCIDR", _FLAG, [_VALUE, other], network.contains_cidr
    yield ".ip", _VALUE, [_VALUE], network.address_of
    yield ".masked", _VALUE, [_VALUE], network.masked
    yield ".prefixLength", _INT, [_VALUE], network.prefix_length
