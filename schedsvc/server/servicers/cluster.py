"""ClusterService."""

import resource
import sys
from collections.abc import AsyncIterator
from importlib.metadata import version
from pathlib import Path

from schedsvc.codec import fields
from schedsvc.codec.nodes import read_namespace
from schedsvc.codec.notes import read_note, write_note
from schedsvc.core.facts import notes
from schedsvc.engine.pacing import drive
from schedsvc.model.node import Namespace
from schedsvc.server.servicers.base import BaseServicer, read_names, read_records, stamped
from schedsvc.server.servicers.syncing import receive_sync
from schedsvc.server.servicers.watching import Watcher
from schedsvc.state.audit import audit
from schedsvc.state.cluster import Cluster
from schedsvc.v1 import cluster_service_pb2 as pb

_VERSION = version("schedsvc")


class ClusterServicer(BaseServicer):
    service = pb.DESCRIPTOR.services_by_name["ClusterService"]

    async def sync(self, requests: AsyncIterator[pb.SyncRequest]) -> bytes:
        return await receive_sync(self, requests)

    def watch(self, request: pb.WatchRequest) -> AsyncIterator[pb.WatchResponse]:
        return Watcher(self.engine, request).messages()

    async def audit(self, _: pb.AuditRequest) -> pb.AuditResponse:
        cluster = self.engine.read()
        findings = await drive(audit(cluster))
        reply = stamped(pb.AuditResponse, cluster)
        reply.drift.extend(findings.drift)
        reply.flags.extend(findings.flags)
        reply.node_count = len(cluster.nodes)
        reply.allocation_count = len(cluster.allocations)
        return reply

    async def get_status(self, _: pb.GetStatusRequest) -> pb.GetStatusResponse:
        cluster = self.engine.read()
        reply = stamped(pb.GetStatusResponse, cluster)
        reply.version = _VERSION
        reply.node_count = len(cluster.nodes)
        reply.allocation_count = len(cluster.allocations)
        reply.pending_task_count = len(cluster.pending)
        reply.resident_memory_bytes = _resident_bytes()
        reply.node_policies.extend(sorted(self.engine.rules.policies))
        return reply

    async def put_namespaces(self, request: pb.PutNamespacesRequest) -> bytes:
        namespaces = await read_records(request.namespaces, "namespaces", read_namespace)
        return await self.put_definitions(request, namespaces, pb.PutNamespacesResponse)

    async def remove_namespaces(self, request: pb.RemoveNamespacesRequest) -> bytes:
        names = await read_names(request.names, "names")
        return await self.remove_definitions(request, Namespace, names, pb.RemoveNamespacesResponse)

    async def put_notes(self, request: pb.PutNotesRequest) -> bytes:
        given = await drive(fields.batch(request.notes, "notes", read_note))
        fields.unique([note.name for note in given], "notes")
        return await self.write(
            request,
            given,
            lambda draft, manager: notes.put_all(draft, given, manager),
            pb.PutNotesResponse,
        )

    async def remove_notes(self, request: pb.RemoveNotesRequest) -> bytes:
        names = await read_names(request.names, "names")
        return await self.write(
            request,
            names,
            lambda draft, manager: notes.remove_all(draft, names, manager),
            pb.RemoveNotesResponse,
        )

    async def list_notes(self, request: pb.ListNotesRequest) -> pb.ListNotesResponse:
        prefix, manager = request.prefix, request.manager

        def wanted(cluster: Cluster, key: str) -> bool:
            note = cluster.notes[key]
            return note.name.startswith(prefix) and manager in ("", note.manager)

        page = await self.pager.page(
            request, self.engine.read(), lambda cluster: cluster.notes, wanted
        )
        reply = stamped(pb.ListNotesResponse, page.cluster)
        reply.next_page_token = await page.fill(
            reply.notes, lambda out, key: write_note(out, page.cluster.notes[key])
        )
        return reply


def _resident_bytes() -> int:
    """Where there is no /proc, the peak has to do."""
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    except OSError:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * 1024
