"""The writes that one pass over the pods has decided on."""

import dataclasses

from schedsvc.v1.allocation_pb2 import AllocationReport
from schedsvc.v1.task_pb2 import Workload
from schedsvc_client import AsyncClient
from schedsvc_kube.batches import batches
from schedsvc_kube.bridge.feed import namespaced_name
from schedsvc_kube.bridge.sending import send_each


@dataclasses.dataclass
class Receipt:
    """What the service answered."""

    cancelled_at: int = 0
    refused_reports: dict[str, str] = dataclasses.field(default_factory=dict)
    """Why, by allocation id."""
    refused_workloads: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Outbox:
    """Writes that wait to be sent."""

    cancels: list[str] = dataclasses.field(default_factory=list)
    refused_evictions: dict[str, AllocationReport] = dataclasses.field(default_factory=dict)
    """Apart from `reports`, where other news of the same allocation would replace them."""
    reports: dict[str, AllocationReport] = dataclasses.field(default_factory=dict)
    workloads: dict[str, Workload] = dataclasses.field(default_factory=dict)

    async def send(self, client: AsyncClient) -> Receipt:
        """Cancels go by name, so they come first: the name may be about to get a new holder."""
        receipt = Receipt()
        for keys in batches(self.cancels, len):
            reply = await client.cancel(tasks=map(namespaced_name, keys), never_launched=True)
            receipt.cancelled_at = reply.revision.number
        await send_each(self.refused_evictions, client.report_allocations)
        # Room that is taken goes before room that is freed, lest it be given away in between.
        reports = dict(sorted(self.reports.items(), key=lambda item: _frees_room(item[1])))
        receipt.refused_reports = await send_each(reports, client.report_allocations)
        receipt.refused_workloads = await send_each(self.workloads, client.enqueue)
        return receipt


def _frees_room(report: AllocationReport) -> bool:
    return report.event not in (AllocationReport.EVENT_RUNNING, AllocationReport.EVENT_STOPPING)
