"""What goes into the store, and the digests of requests.

Records are MessagePack maps under their class and field names, without fields that have their
default. So a record written before a field was added reads back with that field's default.
"""

import functools
import hashlib
import operator
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import force_setattr

from schedsvc.model.allocation import Allocation
from schedsvc.model.change import Edit, Removal
from schedsvc.model.job import Job, JobVersion
from schedsvc.model.node import Node
from schedsvc.model.task import intern_shape
from schedsvc.model.workload import PendingTask
from schedsvc.state.cluster import LEDGERS

_VERSION = b"\x01"

_encoder = msgspec.msgpack.Encoder()
_edit_type: Any = functools.reduce(operator.or_, LEDGERS, Removal)
_edits = msgspec.msgpack.Decoder(list[_edit_type])
_parts = msgspec.msgpack.Decoder(list[tuple[int, msgspec.Raw]])


class UnreadableError(Exception):
    """Stored bytes are not what this release writes."""


def digest(values: object) -> bytes:
    """Equal for equal model values, however their protobuf messages were serialized."""
    return hashlib.sha256(_encoder.encode(values)).digest()[:16]


def encode_edits(edits: Sequence[Edit]) -> bytes:
    return _encoder.encode(edits)


def pack(parts: Iterable[tuple[int, bytes]]) -> bytes:
    """A log record or snapshot chunk: runs of encoded edits, each with its revision."""
    return _VERSION + _encoder.encode([(number, msgspec.Raw(edits)) for number, edits in parts])


def unpack(data: bytes) -> Iterator[tuple[int, list[Edit]]]:
    if data[:1] != _VERSION:
        raise UnreadableError(f"a record has the unknown version {data[:1].hex()}")
    try:
        for revision, raw in _parts.decode(memoryview(data)[1:]):
            edits = _edits.decode(raw)
            for edit in edits:
                _share_parts(edit)
            yield revision, edits
    except msgspec.DecodeError as error:
        raise UnreadableError(f"a record does not decode: {error}") from None


@functools.lru_cache(maxsize=4096)
def _shared(value: object) -> object:
    return value


_shared_shape = functools.lru_cache(maxsize=256)(intern_shape)


def _share_parts(edit: Edit) -> None:
    """Equal parts become one object, as they were before they were stored. Nobody else has seen
    the record yet, so this is still its construction."""
    if isinstance(edit, (Allocation, PendingTask)):
        force_setattr(edit.task, "shape", _shared_shape(edit.task.shape))
        if replica := edit.task.replica:
            force_setattr(replica, "payload", _shared(replica.payload))
    elif isinstance(edit, (Job, JobVersion)):
        for group in edit.spec.groups:
            force_setattr(group.template, "shape", intern_shape(group.template.shape))
    if isinstance(edit, Allocation):
        force_setattr(edit, "node", sys.intern(edit.node))
        force_setattr(edit, "terms", _shared(edit.terms))
        force_setattr(edit, "devices", _shared(edit.devices))
    elif isinstance(edit, Node):
        force_setattr(edit, "resources", _shared(edit.resources))
        force_setattr(edit, "labels", tuple(map(_shared, edit.labels)))
        force_setattr(edit, "device_lists", _shared(edit.device_lists))
