"""DisruptionService."""

from collections.abc import Iterable

from schedsvc.v1 import disruption_service_pb2 as pb
from schedsvc.v1.common_pb2 import NamespacedName
from schedsvc.v1.disruption_pb2 import DisruptionBudget, DisruptionBudgetStatus
from schedsvc_client.base import BaseClient
from schedsvc_client.calls import Steps, many, method, pages


class DisruptionMethods(BaseClient):
    """The calls of DisruptionService."""

    @method
    def put_disruption_budgets(
        self, budgets: DisruptionBudget | Iterable[DisruptionBudget], *, request_id: str = ""
    ) -> Steps[pb.PutDisruptionBudgetsResponse]:
        """Adds or replaces disruption budgets."""
        request = pb.PutDisruptionBudgetsRequest(disruption_budgets=many(budgets))
        return self._write(request, request_id, pb.PutDisruptionBudgetsResponse)

    @method
    def remove_disruption_budgets(
        self, budgets: NamespacedName | Iterable[NamespacedName], *, request_id: str = ""
    ) -> Steps[pb.RemoveDisruptionBudgetsResponse]:
        """Forgets disruption budgets."""
        request = pb.RemoveDisruptionBudgetsRequest(disruption_budgets=many(budgets))
        return self._write(request, request_id, pb.RemoveDisruptionBudgetsResponse)

    @method
    def list_disruption_budgets(
        self, *, namespace: str = ""
    ) -> Steps[list[DisruptionBudgetStatus]]:
        """Disruption budgets by namespace and name, with how many of their tasks may go."""
        request = pb.ListDisruptionBudgetsRequest(namespace=namespace)
        reply_type = pb.ListDisruptionBudgetsResponse
        return pages(request, reply_type, lambda page: page.disruption_budgets)
