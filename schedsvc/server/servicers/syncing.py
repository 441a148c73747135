"""Gathers a Sync stream, and has it applied once it is complete."""

from collections.abc import AsyncIterator, Callable
from typing import Any

from schedsvc.codec import fields, stored
from schedsvc.codec.claims import read_claim, read_device_class
from schedsvc.codec.common import read_revision
from schedsvc.codec.disruption import read_budget
from schedsvc.codec.nodes import read_namespace, read_node
from schedsvc.codec.replies import serialized
from schedsvc.codec.sync import write_sync_result
from schedsvc.codec.volumes import read_storage_pool, read_volume
from schedsvc.core.facts.sync import SyncResult, Truth, sync
from schedsvc.core.write import check_caller
from schedsvc.engine.pacing import drive
from schedsvc.model import limits
from schedsvc.model.allocation import Report
from schedsvc.model.base import Record, Steps
from schedsvc.model.errors import InvalidArgumentError, TooLargeError
from schedsvc.model.plan import Revision
from schedsvc.server.servicers.base import BaseServicer, caller_of, stamped
from schedsvc.state.draft import Draft
from schedsvc.v1 import cluster_service_pb2 as pb


class _Gathered:
    def __init__(self, servicer: BaseServicer) -> None:
        self.truth = Truth()
        self.fingerprint = 0
        """The same for the same records, in any order and however they were split up."""
        self._count = self._bytes = 0
        self._readers: dict[str, Callable[[Any], Any]] = {
            "nodes": read_node,
            "allocations": servicer.tasks.fact,
            "claims": read_claim,
            "device_classes": read_device_class,
            "volumes": read_volume,
            "storage_pools": read_storage_pool,
            "namespaces": read_namespace,
            "disruption_budgets": read_budget,
        }

    def add(self, message: pb.SyncRequest) -> Steps[None]:
        self._bytes += message.ByteSize()
        if self._bytes > limits.MAX_SYNC_BYTES:
            raise TooLargeError("the sync", limits.MAX_SYNC_BYTES)
        for field, read in self._readers.items():
            known = getattr(self.truth, field)
            values = yield from fields.batch(getattr(message, field), field, read)
            self._count += len(values)
            if self._count > limits.MAX_SYNC_RECORDS:
                problem = f"a sync holds at most {limits.MAX_SYNC_RECORDS} records"
                raise InvalidArgumentError(field, problem)
            for index, value in enumerate(values):
                key = value.id if isinstance(value, Report) else value.key
                if key in known:
                    raise InvalidArgumentError(f"{field}[{index}]", f"repeats {key!r}")
                if isinstance(value, Record):
                    fields.inside(f"{field}[{index}]", fields.sized, value)
                known[key] = value
                self.fingerprint ^= int.from_bytes(stored.digest(value))
                yield


async def _gather(
    servicer: BaseServicer, requests: AsyncIterator[pb.SyncRequest]
) -> tuple[pb.SyncHeader, _Gathered]:
    gathered, header = _Gathered(servicer), None
    async for message in requests:
        if message.HasField("header") != (header is None):
            raise InvalidArgumentError("header", "must be in the first message, and in no other")
        header = message.header if header is None else header
        await drive(gathered.add(message))
        if message.complete:
            if await anext(requests, None) is not None:
                raise InvalidArgumentError("complete", "must be in the last message")
            return header, gathered
    raise InvalidArgumentError("complete", "the stream ended without it, and changed nothing")


async def receive_sync(servicer: BaseServicer, requests: AsyncIterator[pb.SyncRequest]) -> bytes:
    opened_at = Revision(servicer.engine.read().epoch, servicer.engine.read().revision)
    header, gathered = await _gather(servicer, requests)
    caller = fields.inside("header", caller_of, header)
    given = None
    if header.HasField("as_of"):
        given = fields.inside("header.as_of", read_revision, header.as_of)

    def act(draft: Draft, manager: str) -> Steps[SyncResult]:
        return sync(draft, gathered.truth, given or opened_at, manager)

    if not header.dry_run:
        body = (given, gathered.fingerprint.to_bytes(16))
        return await servicer.write(header, body, act, pb.SyncResponse, write_sync_result)
    async with servicer.engine.what_if() as draft:
        cluster = servicer.engine.read()
        check_caller(cluster, caller)
        result = await drive(act(draft, caller.manager))
    reply = stamped(pb.SyncResponse, cluster)
    write_sync_result(reply, result, cluster)
    return serialized(reply)
