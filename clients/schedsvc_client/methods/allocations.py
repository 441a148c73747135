"""AllocationService."""

from collections.abc import Iterable

from schedsvc.v1 import allocation_service_pb2 as pb
from schedsvc.v1.allocation_pb2 import Allocation, AllocationReport, AllocationState
from schedsvc_client.base import BaseClient
from schedsvc_client.calls import Steps, many, method, pages, send


class AllocationMethods(BaseClient):
    @method
    def report_allocations(
        self, reports: AllocationReport | Iterable[AllocationReport], *, request_id: str = ""
    ) -> Steps[pb.ReportAllocationsResponse]:
        """Records what happened to allocations, in order."""
        request = pb.ReportAllocationsRequest(reports=many(reports))
        return self._write(request, request_id, pb.ReportAllocationsResponse)

    @method
    def get_allocation(self, allocation_id: str) -> Steps[Allocation]:
        """One live allocation, or `NotFoundError`."""
        request = pb.GetAllocationRequest(id=allocation_id)
        return (yield from send(request, pb.GetAllocationResponse)).allocation

    @method
    def list_allocations(
        self,
        *,
        manager: str = "",
        node: str = "",
        workload: str = "",
        namespace: str = "",
        states: Iterable[AllocationState.ValueType] = (),
    ) -> Steps[list[Allocation]]:
        """Live allocations by id."""
        request = pb.ListAllocationsRequest(
            manager=manager, node=node, workload=workload, namespace=namespace, states=states
        )
        return pages(request, pb.ListAllocationsResponse, lambda page: page.allocations)
