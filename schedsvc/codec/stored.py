"""What goes into the store, and the digests of requests.

A log record or a snapshot chunk is one byte, its format, and then MessagePack. It holds runs of
edits. An edit is a map under its class and field names, without the fields that have their
default. So one that was written before a field was added reads back with that field's default.

Format 2 stores once the values that many records share and that can be large: shapes, payloads
and reasons. In an edit such a value is left blank, and the run lists the keys of its blanks in
order. The value itself comes with the first record or chunk that needs it. Later ones rely on
that, up to one that is marked as `fresh`. Format 1 has every value in place, and is only read.
"""

import functools
import hashlib
import operator
import struct
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import msgspec
from msgspec.structs import force_setattr, replace

from schedsvc.model.allocation import Allocation
from schedsvc.model.base import Labels
from schedsvc.model.change import Edit, Removal
from schedsvc.model.job import Job, JobSpec, JobVersion, Template
from schedsvc.model.memo import memo
from schedsvc.model.node import Node
from schedsvc.model.rejection import Summary
from schedsvc.model.task import DEFAULT_TERMS, Shape, intern_shape
from schedsvc.model.workload import PendingTask, Workload
from schedsvc.state.cluster import LEDGERS

_FORMAT_1, _FORMAT_2 = b"\x01", b"\x02"
_EDITS_PER_RUN = 500
_BYTES_PER_RUN = 2**20
_ARRAY_HEADER, _ARRAY_16 = struct.Struct(">BH"), 0xDC
"""MessagePack's, which msgspec does not write for items that it is given one by one."""

_Key: TypeAlias = bytes
"""The digest of a shared value's bytes."""
_Swap: TypeAlias = Callable[[Any], Any]


class _Frame(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    """A log record or a snapshot chunk."""

    fresh: bool
    """Neither it nor any after it needs a value that came before it."""
    values: dict[_Key, bytes]
    runs: list[tuple[int, msgspec.Raw]]
    """Each with its revision."""


_encode = msgspec.msgpack.Encoder().encode
_append = msgspec.msgpack.Encoder().encode_into
_decode = msgspec.msgpack.decode
_edit_type: Any = functools.reduce(operator.or_, LEDGERS, Removal)
_frames = msgspec.msgpack.Decoder(_Frame)
_runs = msgspec.msgpack.Decoder(tuple[list[_Key], list[_edit_type]])
_edits_of_format_1 = msgspec.msgpack.Decoder(list[_edit_type])


class UnreadableError(Exception):
    """Stored bytes are not what this release writes."""


def digest(values: object) -> bytes:
    """Equal for equal model values, however their protobuf messages were serialized."""
    return _key_of(_encode(values))


def _key_of(data: bytes) -> _Key:
    return hashlib.sha256(data).digest()[:16]


def _swap_in_task(holder: Allocation | PendingTask, swap: _Swap) -> Edit:
    task = holder.task
    if (replica := task.replica) is not None:
        task = replace(task, replica=replace(replica, payload=swap(replica.payload)))
    return replace(holder, task=replace(task, shape=swap(task.shape)))


def _swap_in_template(template: Template, swap: _Swap) -> Template:
    return replace(template, shape=swap(template.shape), payload=swap(template.payload))


def _swap_in_spec(spec: JobSpec, swap: _Swap) -> JobSpec:
    groups = [
        replace(each, template=_swap_in_template(each.template, swap)) for each in spec.groups
    ]
    return replace(spec, groups=tuple(groups))


def _swap_in_job(job: Job, swap: _Swap) -> Edit:
    rollouts = []
    for rollout in job.rollouts:
        if old := rollout.fallback:
            old = replace(old, template=_swap_in_template(old.template, swap))
        rollouts.append(replace(rollout, fallback=old))
    return replace(job, spec=_swap_in_spec(job.spec, swap), rollouts=tuple(rollouts))


def _swap_in_version(version: JobVersion, swap: _Swap) -> Edit:
    return replace(version, spec=_swap_in_spec(version.spec, swap))


def _swap_in_workload(workload: Workload, swap: _Swap) -> Edit:
    return workload if workload.reason is None else replace(workload, reason=swap(workload.reason))


SHARING: dict[type, Callable[[Any, _Swap], Edit]] = {
    Allocation: _swap_in_task,
    PendingTask: _swap_in_task,
    Job: _swap_in_job,
    JobVersion: _swap_in_version,
    Workload: _swap_in_workload,
}
"""Each copies a record with `swap(value)` for every shared value, in an order that is stored."""

_BLANKS: dict[type, object] = {Shape: Shape(), tuple: (), Summary: Summary()}


class EncodedRun(msgspec.Struct, gc=False):
    """Some encoded edits, and the shared values that they need."""

    data: bytes
    values: dict[_Key, bytes]


def encode_runs(edits: Iterable[Edit]) -> Iterator[EncodedRun]:
    """Each run is quick to make, and passes a megabyte only by its last edit."""
    rest = iter(edits)
    while run := _RunBuilder().fill(rest):
        yield run


def _keyed(value: object) -> tuple[_Key, bytes]:
    data = _encode(value)
    return _key_of(data), data


_keyed_shape = memo(16)(_keyed)
"""Spares every commit that touches a shape from encoding it again."""


class _RunBuilder:
    """Gathers the edits of one run."""

    def __init__(self) -> None:
        self._blanks: list[_Key] = []
        self._values: dict[_Key, bytes] = {}
        self._met: dict[int, tuple[_Key, object]] = {}
        """By identity. It holds each value, so that no other can take its id."""
        self._shared_bytes = 0

    def fill(self, edits: Iterator[Edit]) -> EncodedRun | None:
        """Takes edits until the run is full. None if there were none."""
        array, take_out, count = bytearray(_ARRAY_HEADER.size), self._take_out, 0
        for edit in islice(edits, _EDITS_PER_RUN):
            swap_in = SHARING.get(type(edit))
            _append(swap_in(edit, take_out) if swap_in else edit, array, -1)
            count += 1
            if len(array) + self._shared_bytes >= _BYTES_PER_RUN:
                break
        _ARRAY_HEADER.pack_into(array, 0, _ARRAY_16, count)
        data = count and _encode((self._blanks, msgspec.Raw(array)))
        return EncodedRun(data, self._values) if data else None

    def _take_out(self, value: object) -> object:
        if (met := self._met.get(id(value))) is None:
            key, data = _keyed_shape(value) if type(value) is Shape else _keyed(value)
            met = self._met[id(value)] = key, value
            self._values[key] = data
            self._shared_bytes += len(data)
        self._blanks.append(met[0])
        return _BLANKS[type(value)]


class Packer:
    """Packs or unpacks the log's records, or a snapshot's chunks, one after the other.

    It holds the shared values since the last fresh one, so it is never larger than those bytes.
    """

    def __init__(self) -> None:
        self.met_format_1 = False
        self.start_afresh()

    def start_afresh(self) -> None:
        """Whoever reads the next one that is packed will need none before it."""
        self._values: dict[_Key, bytes] = {}
        self._shapes: WeakValueDictionary[_Key, Shape] = WeakValueDictionary()

    def unstored_bytes(self, run: EncodedRun) -> int:
        """The most that a run can add to the next one that is packed."""
        new = [data for key, data in run.values.items() if key not in self._values]
        return len(run.data) + sum(map(len, new))

    def pack(self, runs: Iterable[tuple[int, EncodedRun]]) -> bytes:
        """Each run comes with its revision."""
        frame = _Frame(not self._values, {}, [])
        for revision, run in runs:
            frame.runs.append((revision, msgspec.Raw(run.data)))
            for key, data in run.values.items():
                if key not in self._values:
                    self._values[key] = frame.values[key] = data
        return _FORMAT_2 + _encode(frame)

    def unpack(self, data: bytes) -> Iterator[tuple[int, list[Edit]]]:
        """The edits of each run, with their revision."""
        version, body = data[:1], memoryview(data)[1:]
        if version not in (_FORMAT_1, _FORMAT_2):
            raise UnreadableError(f"a record has the unknown version {version.hex()}")
        self.met_format_1 |= version == _FORMAT_1
        try:
            yield from self._unpack(body) if version == _FORMAT_2 else _unpack_format_1(body)
        except msgspec.DecodeError as error:
            raise UnreadableError(f"a record does not decode: {error}") from None

    def _unpack(self, body: memoryview) -> Iterator[tuple[int, list[Edit]]]:
        frame = _frames.decode(body)
        if frame.fresh:
            self.start_afresh()
        self._values |= frame.values
        for revision, raw in frame.runs:
            yield revision, self._filled(*_runs.decode(raw))

    def _filled(self, blanks: list[_Key], edits: list[Edit]) -> list[Edit]:
        keys = iter(blanks)
        met: dict[tuple[type, _Key], object] = {}

        def put_back(blank: object) -> object:
            wanted = type(blank), next(keys, b"")
            if (value := met.get(wanted)) is None:
                value = met[wanted] = self._value(*wanted)
            return value

        edits = _restored(edits, put_back)
        if next(keys, None):
            raise UnreadableError("a record shares a value that this release does not know")
        return edits

    def _value(self, kind: type, key: _Key) -> object:
        if (data := self._values.get(key)) is None:
            raise UnreadableError("a record needs a shared value that was never stored")
        if kind is Shape:
            shape = self._shapes.get(key) or intern_shape(_decode(data, type=Shape))
            return self._shapes.setdefault(key, shape)
        return _decode(data, type=Summary) if kind is Summary else _one(_decode(data, type=Labels))


def _unpack_format_1(body: memoryview) -> Iterator[tuple[int, list[Edit]]]:
    @functools.cache
    def one_object(value: object) -> object:
        return intern_shape(value) if isinstance(value, Shape) else _one(value)

    for revision, raw in _decode(body, type=list[tuple[int, msgspec.Raw]]):
        yield revision, _restored(_edits_of_format_1.decode(raw), one_object)


@memo(16)
def _one(value: object) -> object:
    """The first of some equal values."""
    return value


def _restored(edits: list[Edit], swap: _Swap) -> list[Edit]:
    """Swaps the shared values of edits that were just decoded, and makes equal parts one object, as
    they were before they were stored.

    Nobody else has seen these records yet, so the most numerous kinds are changed in place.
    """
    for index, edit in enumerate(edits):
        if type(edit) is Allocation:
            force_setattr(edit, "node", sys.intern(edit.node))
            if edit.terms is not DEFAULT_TERMS:
                force_setattr(edit, "terms", _one(edit.terms))
            if edit.devices:
                force_setattr(edit, "devices", _one(edit.devices))
            if (task := edit.task).replica is None:
                force_setattr(task, "shape", swap(task.shape))
            else:
                edits[index] = _swap_in_task(edit, swap)
        elif type(edit) is Node:
            force_setattr(edit, "resources", _one(edit.resources))
            force_setattr(edit, "labels", tuple(map(_one, edit.labels)))
            force_setattr(edit, "device_lists", _one(edit.device_lists))
        elif swap_in := SHARING.get(type(edit)):
            edits[index] = swap_in(edit, swap)
    return edits
