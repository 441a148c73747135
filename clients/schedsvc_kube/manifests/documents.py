"""Turns the bytes of a YAML or JSON file into plain lists and mappings, within limits.

YAML scalars stay text. The field that they land in decides their type, so `07`, `no` and `1e3`
are never misread.
"""

import dataclasses
import json
import re
import sys
from pathlib import Path
from typing import Any

import yaml

from schedsvc.text import decode_text
from schedsvc_kube.errors import ManifestError, shown

MAX_JSON_BYTES = 512 * 2**20
MAX_YAML_BYTES = 64 * 2**20
MAX_DEPTH = 100
MAX_ALIASED_VALUES = 2_000_000

_NULLS = ("", "~", "null", "Null", "NULL")
_MERGE = "<<"
_HINTS = {
    r"(?m)^ *\t": "a line is indented with a tab; YAML needs spaces",
    "\xa0": "there is a no-break space here or just above",
    r"(?m)^```": "remove the Markdown fences",
    r"(?m)^ *//": "a comment starts with #, and JSON has none",
}
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read_documents(path: str) -> list[Any]:
    """The documents of a file, or with "-" of standard input."""
    try:
        if path == "-":
            data = sys.stdin.buffer.read(MAX_JSON_BYTES + 1)
        else:
            _check_size(Path(path).stat().st_size)
            with Path(path).open("rb") as file:
                data = file.read(MAX_JSON_BYTES + 1)
    except OSError as error:
        raise ManifestError(error.strerror or str(error)) from None
    _check_size(len(data))
    return parse_documents(data)


def parse_documents(data: bytes) -> list[Any]:
    # Files that were joined end to end have a byte order mark where each began.
    text = decode_text(data).lstrip("\ufeff").replace("\n\ufeff", "\n")
    if not text.lstrip().startswith(("{", "[")):
        return _parse_yaml(text)
    try:
        return _parse_json(text)
    except json.JSONDecodeError as error:
        try:
            return _parse_yaml(text)  # Its flow style starts the same way.
        except _YamlSyntaxError:
            raise ManifestError(f"line {error.lineno}: not valid JSON: {error.msg}") from None


def _check_size(size: int) -> None:
    if size > MAX_JSON_BYTES:
        raise ManifestError(f"the file is larger than the limit of {MAX_JSON_BYTES >> 20} MiB")


def _parse_json(text: str) -> list[Any]:
    """Reads one value, or several in a row, as `jq` prints them."""
    decoder = json.JSONDecoder(object_pairs_hook=_json_mapping, parse_float=str, parse_int=str)
    documents: list[Any] = []
    position = 0
    while True:
        while text[position : position + 1].isspace():
            position += 1
        if position == len(text):
            return documents
        try:
            document, position = decoder.raw_decode(text, position)
        except RecursionError:
            raise ManifestError(f"nested deeper than the limit of {MAX_DEPTH} levels") from None
        documents.append(document)


def _json_mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise ManifestError(f"the key {shown(key)} is given twice in one mapping")
            seen.add(key)
    return mapping


class _YamlSyntaxError(ManifestError):
    pass


def _parse_yaml(text: str) -> list[Any]:
    if len(text) > MAX_YAML_BYTES:
        raise _YamlSyntaxError(
            f"the file is larger than the limit of {MAX_YAML_BYTES >> 20} MiB for YAML; "
            "dump a cluster of this size with `kubectl get -o json`"
        )
    builder = _Builder()
    try:
        for event in yaml.parse(text, Loader=_Loader):
            try:
                builder.take(event)
            except ManifestError as error:
                line = event.start_mark.line + 1 if event.start_mark else 1
                raise ManifestError(f"line {line}: {error}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = _syntax_hint(text, line)
        raise _YamlSyntaxError(f"line {line}: not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise _YamlSyntaxError(f"not valid YAML: {str(error).splitlines()[0]}") from None
    return builder.documents


def _syntax_hint(text: str, line: int) -> str:
    """The parser often stumbles a line or two after the cause."""
    nearby = "\n".join(text.split("\n", line)[max(line - 3, 0) : line])
    return next((f" ({hint})" for sign, hint in _HINTS.items() if re.search(sign, nearby)), "")


@dataclasses.dataclass(slots=True)
class _Open:
    """A list or mapping whose end has not come yet. A mapping's keys and values alternate."""

    is_mapping: bool
    anchor: str | None
    items: list[Any] = dataclasses.field(default_factory=list)
    size: int = 1


class _Builder:
    """Builds documents from parser events. PyYAML's own composer recurses without a limit."""

    def __init__(self) -> None:
        self.documents: list[Any] = []
        self._open: list[_Open] = []
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._aliased = 0

    def take(self, event: yaml.Event) -> None:
        if isinstance(event, yaml.ScalarEvent):
            is_null = event.value in _NULLS and event.implicit[0]
            self._add(None if is_null else event.value, 1, event.anchor)
        elif isinstance(event, yaml.CollectionStartEvent):
            if len(self._open) >= MAX_DEPTH:
                raise ManifestError(f"nested deeper than the limit of {MAX_DEPTH} levels")
            self._open.append(_Open(isinstance(event, yaml.MappingStartEvent), event.anchor))
        elif isinstance(event, yaml.CollectionEndEvent):
            ended = self._open.pop()
            value = _mapping(ended.items) if ended.is_mapping else ended.items
            self._add(value, ended.size, ended.anchor)
        elif isinstance(event, yaml.AliasEvent):
            self._add_alias(event.anchor or "")

    def _add_alias(self, anchor: str) -> None:
        if anchor not in self._anchors:
            raise ManifestError(f"the alias {shown(anchor)} names no finished anchor")
        value, size = self._anchors[anchor]
        self._aliased += size
        if self._aliased > MAX_ALIASED_VALUES:
            raise ManifestError(
                f"aliases expand to more than the limit of {MAX_ALIASED_VALUES:,} values"
            )
        self._add(value, size, None)

    def _add(self, value: Any, size: int, anchor: str | None) -> None:
        if isinstance(value, str):
            size += len(value) // 64  # Long text explodes through aliases too.
        if anchor:
            self._anchors[anchor] = (value, size)
        if self._open:
            parent = self._open[-1]
            parent.items.append(value)
            parent.size += size
        else:
            self.documents.append(value)


def _mapping(items: list[Any]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in zip(items[::2], items[1::2], strict=True):
        if not isinstance(key, str):
            raise ManifestError("a key is not text (is this a template that is not filled in?)")
        if key in mapping:
            hint = " (is a `---` missing?)" if key in ("apiVersion", "kind") else ""
            raise ManifestError(f"the mapping that ends here has the key {shown(key)} twice{hint}")
        mapping[key] = value
    merged = mapping.pop(_MERGE, [])
    for source in merged if isinstance(merged, list) else [merged]:
        if not isinstance(source, dict):
            raise ManifestError(f"`{_MERGE}` takes a mapping or a list of mappings")
        mapping = source | mapping
    return mapping
