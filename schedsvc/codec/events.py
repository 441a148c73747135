"""Watch events and cursors."""

import base64
import binascii
from collections.abc import Callable
from typing import Any, NamedTuple

from schedsvc.codec import fields
from schedsvc.codec.allocations import write_allocation
from schedsvc.codec.claims import write_claim, write_device_class
from schedsvc.codec.disruption import write_budget
from schedsvc.codec.jobs import write_job
from schedsvc.codec.nodes import write_namespace, write_node
from schedsvc.codec.queues import write_queue, write_workload
from schedsvc.codec.volumes import write_storage_pool, write_volume
from schedsvc.codec.windows import write_window
from schedsvc.model.allocation import Allocation
from schedsvc.model.base import Record
from schedsvc.model.device import Claim, DeviceClass
from schedsvc.model.disruption import DisruptionBudget
from schedsvc.model.errors import InvalidArgumentError
from schedsvc.model.job import Job
from schedsvc.model.node import Namespace, Node
from schedsvc.model.volume import StoragePool, Volume
from schedsvc.model.window import Window
from schedsvc.model.workload import Queue, Workload
from schedsvc.v1 import cluster_service_pb2 as pb


class Watched(NamedTuple):
    kind: "pb.Kind.ValueType"
    field: str
    """Of `Event`."""
    write: Callable[[Any, Any], None]


WATCHED: dict[type[Record], Watched] = {
    Namespace: Watched(pb.KIND_NAMESPACE, "namespace", write_namespace),
    DeviceClass: Watched(pb.KIND_DEVICE_CLASS, "device_class", write_device_class),
    Node: Watched(pb.KIND_NODE, "node", write_node),
    Claim: Watched(pb.KIND_CLAIM, "claim", write_claim),
    DisruptionBudget: Watched(pb.KIND_DISRUPTION_BUDGET, "disruption_budget", write_budget),
    StoragePool: Watched(pb.KIND_STORAGE_POOL, "storage_pool", write_storage_pool),
    Volume: Watched(pb.KIND_VOLUME, "volume", write_volume),
    Queue: Watched(pb.KIND_QUEUE, "queue", write_queue),
    Window: Watched(pb.KIND_WINDOW, "window", write_window),
    Job: Watched(pb.KIND_JOB, "job", write_job),
    Workload: Watched(pb.KIND_WORKLOAD, "workload", write_workload),
    Allocation: Watched(pb.KIND_ALLOCATION, "allocation", write_allocation),
}
"""The records that callers see, in the order in which an initial state lists them."""


def read_kind(value: int) -> type[Record]:
    for record_type, watched in WATCHED.items():
        if watched.kind == value:
            return record_type
    raise InvalidArgumentError("", f"has the unknown value {value}")


def write_event(out: pb.Event, record: Record, removed: bool) -> None:
    watched = WATCHED[type(record)]
    out.removed = removed
    watched.write(getattr(out, watched.field), record)


class Cursor(NamedTuple):
    """Everything up to `revision` has been seen, and `offset` events of the commit after it."""

    epoch: str
    revision: int
    offset: int = 0


def cursor_text(cursor: Cursor) -> str:
    return opaque(f"{cursor.epoch} {cursor.revision} {cursor.offset}")


def read_cursor(text: str) -> Cursor:
    match read_opaque(text, "cursor").split(" "):
        case [epoch, revision, offset] if _is_natural(revision) and _is_natural(offset):
            return Cursor(epoch, int(revision), int(offset))
    raise InvalidArgumentError("cursor", "is not one that this service gave out")


def _is_natural(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 20


def opaque(text: str) -> str:
    """Keeps callers from relying on what a token holds."""
    return base64.urlsafe_b64encode(text.encode()).decode()


def read_opaque(token: str, field: str) -> str:
    try:
        return base64.b64decode(fields.text(token, field, 8192), b"-_", validate=True).decode()
    except (binascii.Error, ValueError):
        raise InvalidArgumentError(field, "is not one that this service gave out") from None
