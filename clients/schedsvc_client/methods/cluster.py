"""ClusterService, but for Watch, which each client streams in its own way."""

import secrets
from collections.abc import Iterable, Iterator
from copy import copy
from typing import Any

from google.protobuf.message import Message

from schedsvc.v1 import cluster_service_pb2 as pb
from schedsvc.v1.allocation_pb2 import AllocationReport
from schedsvc.v1.allocation_service_pb2 import ListAllocationsRequest, ListAllocationsResponse
from schedsvc.v1.common_pb2 import Revision
from schedsvc.v1.device_pb2 import Claim, DeviceClass
from schedsvc.v1.disruption_pb2 import DisruptionBudget
from schedsvc.v1.node_pb2 import Node
from schedsvc.v1.volume_pb2 import StoragePool, Volume
from schedsvc_client.base import BaseClient
from schedsvc_client.calls import M, Steps, many, method, pages, send

_CHUNK_RECORDS = 1000
_CHUNK_BYTES = 2**20


class ClusterMethods(BaseClient):
    @method
    def sync(
        self,
        *,
        nodes: Node | Iterable[Node] = (),
        allocations: AllocationReport | Iterable[AllocationReport] = (),
        claims: Claim | Iterable[Claim] = (),
        device_classes: DeviceClass | Iterable[DeviceClass] = (),
        namespaces: pb.Namespace | Iterable[pb.Namespace] = (),
        disruption_budgets: DisruptionBudget | Iterable[DisruptionBudget] = (),
        volumes: Volume | Iterable[Volume] = (),
        storage_pools: StoragePool | Iterable[StoragePool] = (),
        as_of: Revision | None = None,
        dry_run: bool = False,
        request_id: str = "",
    ) -> Steps[pb.SyncResponse]:
        """Replaces all that this manager owns, atomically, and returns the difference.

        If anything else writes meanwhile, pass as `as_of` a revision from before the truth was
        gathered: records that changed since then are left alone.
        """
        header = self._stamp(pb.SyncHeader(as_of=as_of, dry_run=dry_run), request_id)
        messages = [
            pb.SyncRequest(header=header),
            *(pb.SyncRequest(nodes=chunk) for chunk in _chunks(nodes)),
            *(pb.SyncRequest(allocations=chunk) for chunk in _chunks(allocations)),
            *(pb.SyncRequest(claims=chunk) for chunk in _chunks(claims)),
            *(pb.SyncRequest(device_classes=chunk) for chunk in _chunks(device_classes)),
            *(pb.SyncRequest(namespaces=chunk) for chunk in _chunks(namespaces)),
            *(pb.SyncRequest(disruption_budgets=chunk) for chunk in _chunks(disruption_budgets)),
            *(pb.SyncRequest(volumes=chunk) for chunk in _chunks(volumes)),
            *(pb.SyncRequest(storage_pools=chunk) for chunk in _chunks(storage_pools)),
            pb.SyncRequest(complete=True),
        ]
        return _whole_sync(messages)

    @method
    def audit(self) -> Steps[pb.AuditResponse]:
        """Recounts every derived total from the ledger and compares."""
        return send(pb.AuditRequest(), pb.AuditResponse)

    @method
    def get_status(self) -> Steps[pb.GetStatusResponse]:
        """The revision and the size of the state."""
        return send(pb.GetStatusRequest(), pb.GetStatusResponse)

    @method
    def put_namespaces(
        self, namespaces: pb.Namespace | Iterable[pb.Namespace], *, request_id: str = ""
    ) -> Steps[pb.PutNamespacesResponse]:
        """Sets the labels of namespaces."""
        request = pb.PutNamespacesRequest(namespaces=many(namespaces))
        return self._write(request, request_id, pb.PutNamespacesResponse)

    @method
    def remove_namespaces(
        self, names: Iterable[str], *, request_id: str = ""
    ) -> Steps[pb.RemoveNamespacesResponse]:
        """Forgets the labels of namespaces."""
        request = pb.RemoveNamespacesRequest(names=many(names))
        return self._write(request, request_id, pb.RemoveNamespacesResponse)

    @method
    def put_notes(
        self, notes: pb.Note | Iterable[pb.Note], *, request_id: str = ""
    ) -> Steps[pb.PutNotesResponse]:
        """Keeps small values for this manager. The service never reads them."""
        return self._write(pb.PutNotesRequest(notes=many(notes)), request_id, pb.PutNotesResponse)

    @method
    def remove_notes(
        self, names: Iterable[str], *, request_id: str = ""
    ) -> Steps[pb.RemoveNotesResponse]:
        """Forgets notes of this manager."""
        request = pb.RemoveNotesRequest(names=many(names))
        return self._write(request, request_id, pb.RemoveNotesResponse)

    @method
    def list_notes(self, *, prefix: str = "", manager: str = "") -> Steps[list[pb.Note]]:
        """Notes by manager and name."""
        request = pb.ListNotesRequest(prefix=prefix, manager=manager)
        return pages(request, pb.ListNotesResponse, lambda page: page.notes)

    @method
    def call(self, request: Message, reply_type: type[M]) -> Steps[M]:
        """Sends any unary request, with this client's caller and a request id if it lacks them."""
        # With no id a retry could be applied twice, and with no caller it would not be fenced.
        lacks_id = getattr(request, "request_id", None) == ""
        lacks_caller = hasattr(request, "caller") and not request.HasField("caller")
        complete: Any = copy(request) if lacks_id or lacks_caller else request
        if lacks_id:
            complete.request_id = secrets.token_hex(16)
        if lacks_caller:
            complete.caller.CopyFrom(self.caller)
        return send(complete, reply_type)


def _whole_sync(messages: list[pb.SyncRequest]) -> Steps[pb.SyncResponse]:
    """Fetches the allocations that did not fit in the reply, unless they have ended since."""
    reply = yield from send(messages, pb.SyncResponse)
    lists = dict.fromkeys(reply.omitted_unacknowledged_ids, reply.unacknowledged)
    lists |= dict.fromkeys(reply.omitted_stopping_ids, reply.stopping)
    if lists:
        found = yield from pages(
            ListAllocationsRequest(),
            ListAllocationsResponse,
            lambda page: [each for each in page.allocations if each.id in lists],
        )
        for allocation in found:
            lists[allocation.id].append(allocation)
        del reply.omitted_unacknowledged_ids[:], reply.omitted_stopping_ids[:]
    return reply


def _chunks(records: M | Iterable[M]) -> Iterator[list[M]]:
    chunk: list[M] = []
    size = 0
    for record in many(records):
        chunk.append(record)
        size += record.ByteSize()
        if len(chunk) == _CHUNK_RECORDS or size >= _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
