"""Builds typed objects from plain documents, and names the field that is wrong.

msgspec can do the building, but it cannot say which key of a map is wrong, take null as absent or
tell a misspelt constraint from a field that does not matter.
"""

import difflib
import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import inspect

from schedsvc_kube.errors import ManifestError, shown
from schedsvc_kube.objects.base import Part

P = TypeVar("P", bound=Part)
# Takes a value, its path, and the list that gathers the paths of unknown fields.
_Reader = Callable[[Any, str, list[str]], Any]

_INTEGER = re.compile(r"[-+]?[0-9]{1,19}(\.0*)?")
_BOOLEANS = dict.fromkeys(("true", "yes", "y", "on"), True) | dict.fromkeys(
    ("false", "no", "n", "off"), False
)
# They come with text that was copied from a page or a word processor.
_STRAY_CHARACTERS = re.compile("[\xa0\u200b\ufeff\u2018\u2019\u201c\u201d\ud800-\udfff]")
_FREE_TEXT = (".annotations.", ".message", ".expression")


def conform(document: Any, kind: type[P]) -> tuple[P, list[str]]:
    """The object, and the paths of the fields that Kubernetes 1.37 does not have."""
    unknown: list[str] = []
    return _reader_of(kind)(document, "", unknown), unknown


@functools.cache
def _reader_of(kind: type[Part]) -> _Reader:
    return _reader(inspect.type_info(kind))


def _wrong(path: str, expected: str, value: object) -> ManifestError:
    return ManifestError(f"{path.lstrip('.')}: expected {expected}, not {shown(value)}")


def _reader(info: inspect.Type) -> _Reader:
    match info:
        case inspect.StructType():
            return _PartReader(info)
        case inspect.UnionType():  # Always "X | None", and nulls never get this far.
            return _reader(info.types[0])
        case inspect.VarTupleType():
            return functools.partial(_read_list, _reader(info.item_type))
        case inspect.DictType():
            return functools.partial(_read_map, _reader(info.value_type))
        case inspect.IntType():
            return functools.partial(_read_integer, info)
        case inspect.BoolType():
            return _read_boolean
        case inspect.StrType():
            return _read_text
        case _:
            return lambda value, path, unknown: value


def _read_text(value: Any, path: str, _: list[str]) -> str:
    if isinstance(value, str):
        if value.isascii():
            return value
        if any(part in path for part in _FREE_TEXT):
            return value.encode(errors="replace").decode()
        if _STRAY_CHARACTERS.search(value):
            raise _wrong(path, "text without curly quotes or invisible characters", value)
        return value
    if value is None:
        return ""
    if isinstance(value, int | float):
        return str(value).lower()
    raise _wrong(path, "text", value)


def _read_integer(info: inspect.IntType, value: Any, path: str, _: list[str]) -> int:
    if not isinstance(value, str | int) or not _INTEGER.fullmatch(str(value)):
        raise _wrong(path, "a whole number", value)
    number = int(str(value).partition(".")[0])
    if info.ge is not None and info.le is not None and not info.ge <= number <= info.le:
        raise _wrong(path, f"a number from {info.ge} to {info.le}", value)
    return number


def _read_boolean(value: Any, path: str, _: list[str]) -> bool:
    if not isinstance(value, str | bool) or str(value).lower() not in _BOOLEANS:
        raise _wrong(path, "true or false", value)
    return _BOOLEANS[str(value).lower()]


def _read_list(read: _Reader, value: Any, path: str, unknown: list[str]) -> tuple[Any, ...]:
    if not isinstance(value, list):
        raise _wrong(path, "a list", value)
    return tuple(read(item, f"{path}[{index}]", unknown) for index, item in enumerate(value))


def _read_map(read: _Reader, value: Any, path: str, unknown: list[str]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _wrong(path, "a mapping", value)
    return {
        _read_text(key, path, unknown): read(item, f"{path}.{key}", unknown)
        for key, item in value.items()
    }


class _PartReader:
    def __init__(self, info: inspect.StructType) -> None:
        assert issubclass(info.cls, Part)
        self._kind = info.cls
        self._fields = {each.encode_name: (each.name, _reader(each.type)) for each in info.fields}
        self._required = [each.encode_name for each in info.fields if each.required]
        self._closed = info.cls.irrelevant is not None
        self._irrelevant = frozenset((info.cls.irrelevant or "").split())
        self._by_plain_spelling = {_plain_spelling(name): name for name in self._fields}

    def __call__(self, value: Any, path: str, unknown: list[str]) -> Part:
        if not isinstance(value, dict):
            raise _wrong(path, "a mapping", value)
        arguments = {}
        for key, item in value.items():
            if key not in self._fields:
                if key not in self._irrelevant:
                    self._check_other_field(key, f"{path}.{key}".lstrip("."), unknown)
            elif item is not None:
                name, read = self._fields[key]
                arguments[name] = read(item, f"{path}.{key}", unknown)
        for key in self._required:
            if value.get(key) is None:
                raise ManifestError(f"{path}.{key}: is required".lstrip("."))
        return self._kind(**arguments)

    def _check_other_field(self, key: str, path: str, unknown: list[str]) -> None:
        """Refuses a misspelling. Any other field may be of a later Kubernetes, and is noted."""
        meant = self._by_plain_spelling.get(_plain_spelling(key))
        if meant is None and self._closed:
            meant = _nearest(key[:100], (*self._fields, *self._irrelevant))
        if meant in self._fields:
            raise ManifestError(f"{shown(path)} is not a field; did you mean {meant}?")
        if self._closed:
            unknown.append(path)


def _plain_spelling(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


@functools.lru_cache(maxsize=1024)
def _nearest(key: str, names: tuple[str, ...]) -> str | None:
    return next(iter(difflib.get_close_matches(key, names, n=1, cutoff=0.82)), None)
