"""DisruptionService."""

from schedsvc.codec import fields
from schedsvc.codec.common import read_key
from schedsvc.codec.disruption import read_budget, write_budget_status
from schedsvc.engine.pacing import drive
from schedsvc.model.disruption import DisruptionBudget
from schedsvc.server.servicers.base import BaseServicer, read_records, stamped
from schedsvc.state.cluster import Cluster
from schedsvc.v1 import disruption_service_pb2 as pb


class DisruptionServicer(BaseServicer):
    """Budgets are definitions, as claims are: each belongs to the manager that put it."""

    service = pb.DESCRIPTOR.services_by_name["DisruptionService"]

    async def put_disruption_budgets(self, request: pb.PutDisruptionBudgetsRequest) -> bytes:
        budgets = await read_records(request.disruption_budgets, "disruption_budgets", read_budget)
        return await self.put_definitions(request, budgets, pb.PutDisruptionBudgetsResponse)

    async def remove_disruption_budgets(self, request: pb.RemoveDisruptionBudgetsRequest) -> bytes:
        keys = await drive(fields.batch(request.disruption_budgets, "disruption_budgets", read_key))
        reply_type = pb.RemoveDisruptionBudgetsResponse
        return await self.remove_definitions(request, DisruptionBudget, keys, reply_type)

    async def list_disruption_budgets(
        self, request: pb.ListDisruptionBudgetsRequest
    ) -> pb.ListDisruptionBudgetsResponse:
        def wanted(cluster: Cluster, key: str) -> bool:
            return request.namespace in ("", cluster.disruption_budgets[key].namespace)

        page = await self.pager.page(
            request, self.engine.read(), lambda cluster: cluster.disruption_budgets, wanted
        )
        reply = stamped(pb.ListDisruptionBudgetsResponse, page.cluster)
        reply.next_page_token = await page.fill(
            reply.disruption_budgets, lambda out, key: write_budget_status(out, key, page.cluster)
        )
        return reply
