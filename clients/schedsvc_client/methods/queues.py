"""QueueService."""

from collections.abc import Iterable

from schedsvc.v1 import queue_service_pb2 as pb
from schedsvc.v1.common_pb2 import NamespacedName
from schedsvc.v1.queue_pb2 import Queue, QueueStatus, WorkloadStatus
from schedsvc_client.base import BaseClient
from schedsvc_client.calls import Steps, many, method, pages, send
from schedsvc_client.methods.scheduler import Work, as_workloads


class QueueMethods(BaseClient):
    @method
    def put_queues(
        self, queues: Queue | Iterable[Queue], *, request_id: str = ""
    ) -> Steps[pb.PutQueuesResponse]:
        """Adds or replaces queues."""
        request = pb.PutQueuesRequest(queues=many(queues))
        return self._write(request, request_id, pb.PutQueuesResponse)

    @method
    def remove_queues(
        self, names: Iterable[str], *, request_id: str = ""
    ) -> Steps[pb.RemoveQueuesResponse]:
        """Removes queues that have no work and no queues below them."""
        request = pb.RemoveQueuesRequest(names=many(names))
        return self._write(request, request_id, pb.RemoveQueuesResponse)

    @method
    def list_queues(self) -> Steps[list[QueueStatus]]:
        """Queues by name."""
        return pages(pb.ListQueuesRequest(), pb.ListQueuesResponse, lambda page: page.queues)

    @method
    def enqueue(self, work: Work, *, request_id: str = "") -> Steps[pb.EnqueueResponse]:
        """Keeps tasks or workloads until they are placed or cancelled. `watch` tells where."""
        request = pb.EnqueueRequest(workloads=as_workloads(work))
        return self._write(request, request_id, pb.EnqueueResponse)

    @method
    def cancel(
        self,
        workloads: Iterable[str] = (),
        *,
        tasks: NamespacedName | Iterable[NamespacedName] = (),
        never_launched: bool = False,
        request_id: str = "",
    ) -> Steps[pb.CancelResponse]:
        """Drops pending tasks, and tells placed ones to stop."""
        request = pb.CancelRequest(
            workloads=many(workloads), tasks=many(tasks), never_launched=never_launched
        )
        return self._write(request, request_id, pb.CancelResponse)

    @method
    def reprioritize(
        self, workloads: Iterable[str], priority: int, *, request_id: str = ""
    ) -> Steps[pb.ReprioritizeResponse]:
        """Changes the priority of workloads and of their allocations."""
        request = pb.ReprioritizeRequest(workloads=many(workloads), priority=priority)
        return self._write(request, request_id, pb.ReprioritizeResponse)

    @method
    def get_workload(self, name: str, *, forecast: bool = False) -> Steps[WorkloadStatus]:
        """One enqueued workload, or `NotFoundError`. `forecast` asks when it will start."""
        request = pb.GetWorkloadRequest(name=name, forecast=forecast)
        return (yield from send(request, pb.GetWorkloadResponse)).workload

    @method
    def list_workloads(
        self,
        *,
        manager: str = "",
        queue: str = "",
        pending_only: bool = False,
        forecast: bool = False,
    ) -> Steps[list[WorkloadStatus]]:
        """Enqueued workloads by name. `forecast` asks when the pending ones will start."""
        request = pb.ListWorkloadsRequest(
            manager=manager, queue=queue, pending_only=pending_only, forecast=forecast
        )
        return pages(request, pb.ListWorkloadsResponse, lambda page: page.workloads)
