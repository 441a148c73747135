"""Queues as people write them: in whole units, and as a tree in YAML or JSON."""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from msgspec import field, structs

from schedsvc.v1.queue_pb2 import Queue, QueueOrder
from schedsvc_client import GPU, queue
from schedsvc_kube.errors import ManifestError, shown
from schedsvc_kube.manifests.conform import conform
from schedsvc_kube.manifests.documents import parse_documents
from schedsvc_kube.objects.base import Int32, Part
from schedsvc_tools.errors import ToolError
from schedsvc_tools.words import parse_duration

MAX_FILE_BYTES = 4 * 2**20
_AMOUNTS = ("quota", "limit", "user_limit")
_DURATIONS = ("min_runtime", "max_runtime", "suspend_after", "usage_half_life")


class QueueSettings(Part, rename=None):
    """What is said of one queue. None, and an absent key, mean that nothing is."""

    name: str = ""
    parent: str | None = None
    quota: dict[str, str] = field(default_factory=dict)
    limit: dict[str, str] = field(default_factory=dict)
    user_limit: dict[str, str] = field(default_factory=dict)
    weight: Int32 | None = None
    priority: Int32 | None = None
    max_priority: Int32 | None = None
    order: str | None = None
    movable: bool | None = None
    skip_user_turns: bool | None = None
    enforce_max_runtime: bool | None = None
    min_runtime: str | None = None
    max_runtime: str | None = None
    suspend_after: str | None = None
    usage_half_life: str | None = None


def changed(old: Queue, settings: QueueSettings, drivers: Collection[str]) -> Queue:
    """A copy with these settings. The value "none" takes one away. Raises ValueError."""
    new = Queue()
    new.CopyFrom(old)
    for name, value in structs.asdict(settings).items():
        try:
            if name in _AMOUNTS:
                _set_amounts(new, name, value, drivers)
            elif value is not None:
                _set(new, name, value)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return new


def _set_amounts(new: Queue, name: str, given: Mapping[str, str], drivers: Collection[str]) -> None:
    amounts = getattr(new, name)
    for key, value in given.items():
        amounts.pop(key, None)
        if value != "none":
            amounts.update(queue("", quota={key: value}, drivers={GPU, *drivers}).quota)


def _set(new: Queue, name: str, value: object) -> None:
    if name in _DURATIONS:
        new.ClearField(f"{name}_ms")  # type: ignore[arg-type]
        if value != "none":
            setattr(new, f"{name}_ms", parse_duration(str(value)))
    elif name == "order":
        if str(value).lower() not in ("arrival", "shortest"):
            raise ValueError(f"expected arrival or shortest, not {shown(value)}")
        new.order = QueueOrder.Value(f"QUEUE_ORDER_{str(value).upper()}")
    else:
        setattr(new, name, value)


def read_queue_file(path: str, drivers: Collection[str]) -> list[Queue]:
    """The queues in a file, or with "-" in standard input, parents first."""
    with sys.stdin.buffer if path == "-" else Path(path).open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    try:
        if len(data) > MAX_FILE_BYTES:
            raise ManifestError(f"the file is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        documents = [each for each in parse_documents(data) if each is not None]
        if (
            len(documents) != 1
            or not isinstance(documents[0], dict)
            or [*documents[0]] != ["queues"]
        ):
            raise ManifestError("expected one mapping, whose only key is queues")
        return _distinct(_tree(documents[0]["queues"], "queues", "", drivers))
    except ManifestError as error:
        raise ToolError(f"{path}: {error}") from None


def _distinct(found: Iterable[tuple[str, Queue]]) -> list[Queue]:
    queues, paths = [], dict[str, str]()
    for path, each in found:
        if paths.setdefault(each.name, path) != path:
            raise ManifestError(f"{path}: {shown(each.name)} is also at {paths[each.name]}")
        queues.append(each)
    return queues


def _tree(
    entries: object, path: str, parent: str, drivers: Collection[str]
) -> Iterator[tuple[str, Queue]]:
    """Each queue with its place in the file."""
    if entries is None:
        return
    if not isinstance(entries, list):
        raise ManifestError(f"{path}: expected a list, not {shown(entries)}")
    for index, entry in enumerate(entries):
        here = f"{path}[{index}]"
        if not isinstance(entry, dict) or not entry.get("name"):
            raise ManifestError(f"{here}: expected a mapping with a name, not {shown(entry)}")
        try:
            own = {key: value for key, value in entry.items() if key != "queues"}
            settings, unknown = conform(own, QueueSettings)
            if unknown:
                raise ManifestError(f"{shown(unknown[0])} is not a field")
            if parent and settings.parent not in (None, parent):
                raise ManifestError(f"parent: it is listed under {shown(parent)}")
            yield here, changed(Queue(parent=parent), settings, drivers)
        except (ManifestError, ValueError) as error:
            raise ManifestError(f"{here}: {error}") from None
        yield from _tree(entry.get("queues"), f"{here}.queues", settings.name, drivers)
