"""AllocationService."""

from collections.abc import Iterable
from functools import partial

from schedsvc.codec import fields
from schedsvc.codec.allocations import write_live_allocation
from schedsvc.codec.common import write_rejection
from schedsvc.core.facts.reports import apply_reports
from schedsvc.core.write import URGENT
from schedsvc.engine.pacing import drive
from schedsvc.model import limits
from schedsvc.model.allocation import State
from schedsvc.model.errors import NotFoundError
from schedsvc.model.rejection import Rejection
from schedsvc.server.servicers.base import BaseServicer, stamped
from schedsvc.state.cluster import Cluster
from schedsvc.v1 import allocation_service_pb2 as pb


class AllocationServicer(BaseServicer):
    service = pb.DESCRIPTOR.services_by_name["AllocationService"]

    async def report_allocations(self, request: pb.ReportAllocationsRequest) -> bytes:
        reports = await drive(fields.batch(request.reports, "reports", self.tasks.report))
        return await self.write(
            request,
            reports,
            lambda draft, manager: apply_reports(draft, reports, manager),
            pb.ReportAllocationsResponse,
            _write_ignored,
            URGENT,
        )

    async def get_allocation(self, request: pb.GetAllocationRequest) -> pb.GetAllocationResponse:
        identifier, cluster = fields.name(request.id, "id"), self.engine.read()
        if identifier not in cluster.allocations:
            raise NotFoundError(f"there is no live allocation {identifier}")
        reply = stamped(pb.GetAllocationResponse, cluster)
        write_live_allocation(reply.allocation, cluster.allocations[identifier], cluster)
        return reply

    async def list_allocations(
        self, request: pb.ListAllocationsRequest
    ) -> pb.ListAllocationsResponse:
        read_state = partial(fields.member, State, field="")
        states = fields.each(request.states, "states", read_state, limits.MAX_RULES)
        manager, node = request.manager, request.node
        workload, namespace = request.workload, request.namespace

        def candidates(cluster: Cluster) -> Iterable[str]:
            if node:
                state = cluster.node_state(node)
                return state.allocations if state else ()
            return cluster.members.get(workload, ()) if workload else cluster.allocations

        def wanted(cluster: Cluster, identifier: str) -> bool:
            allocation = cluster.allocations[identifier]
            return (
                manager in ("", allocation.manager)
                and workload in ("", allocation.workload)
                and namespace in ("", allocation.task.shape.namespace)
                and (not states or allocation.state in states)
            )

        page = await self.pager.page(request, self.engine.read(), candidates, wanted)
        reply = stamped(pb.ListAllocationsResponse, page.cluster)
        cluster = page.cluster
        reply.next_page_token = await page.fill(
            reply.allocations,
            lambda out, key: write_live_allocation(out, cluster.allocations[key], cluster),
        )
        return reply


def _write_ignored(
    reply: pb.ReportAllocationsResponse, ignored: list[tuple[str, Rejection]], _: Cluster
) -> None:
    for identifier, rejection in ignored:
        write_rejection(reply.ignored.add(id=identifier).rejection, rejection)
