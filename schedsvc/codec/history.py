"""History events, to and from the store's rows and the contract's messages."""

import base64
import hashlib
import json
from typing import NamedTuple

import msgspec

from schedsvc.model.history import FinishedAllocation, HistoryEvent
from schedsvc.model.memo import memo
from schedsvc.v1 import allocation_pb2
from schedsvc.v1 import history_service_pb2 as pb

_encoder, _decoder = msgspec.msgpack.Encoder(), msgspec.msgpack.Decoder(HistoryEvent)


class Account(NamedTuple):
    """What use is summed by."""

    queue: str
    user: str = ""
    model: str = ""
    queues_above: tuple[str, ...] = ()
    is_gpu: bool = True
    """Whether its devices are GPUs."""


def name_hash(name: str) -> int:
    """What the store searches by. Whoever searches must compare the names as well."""
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), signed=True)


def queue_tag(queue: str) -> str:
    return f"Q{name_hash(queue) % 2**32:x}."


def user_tag(user: str) -> str:
    return f"U{name_hash(user) % 2**32:x}."


@memo()
def tags_of(queue: str, queues_above: tuple[str, ...], user: str) -> str:
    """What finds an event by its user, or by its queue or any above it. These are hashes too."""
    return "".join(map(queue_tag, (queue, *queues_above))) + user_tag(user)


@memo()
def label_of(account: Account) -> str:
    return json.dumps(account)


def account_of(label: str) -> Account:
    return msgspec.convert(json.loads(label), Account)


def encode_event(event: HistoryEvent) -> str:
    """As ASCII, which a database of any encoding can hold."""
    return base64.b64encode(_encoder.encode(event)).decode()


def decode_event(data: str) -> HistoryEvent:
    return _decoder.decode(base64.b64decode(data))


def write_history_event(out: pb.HistoryEvent, event: HistoryEvent) -> None:
    out.kind, out.time_unix_ms = pb.HistoryEvent.Kind.ValueType(event.kind), event.time_ms
    out.workload, out.queue, out.user = event.workload, event.queue, event.user
    out.manager, out.message, out.task_count = event.manager, event.message, event.task_count
    out.nodes.extend(event.nodes)
    if event.wait_ms is not None:
        out.wait_ms = event.wait_ms
    if event.allocation:
        _write_run(out.allocation, event.allocation)


def _write_run(out: pb.FinishedAllocation, run: FinishedAllocation) -> None:
    out.id, out.namespace, out.name, out.node = run.id, run.namespace, run.name, run.node
    out.end_reason = allocation_pb2.EndReason.ValueType(run.end_reason)
    out.evicted, out.cpu_milli = run.evicted, run.cpu_milli
    out.served_ms, out.ran_to_end = run.served_ms, run.ran_to_end
    out.gpu_milli.update(run.gpu_milli)
    out.other_device_milli.update(run.other_device_milli)
    if run.start_ms is not None:
        out.start_time_unix_ms = run.start_ms
    if run.enqueue_ms is not None:
        out.enqueue_time_unix_ms = run.enqueue_ms
    if run.max_runtime_ms is not None:
        out.max_runtime_ms = run.max_runtime_ms
