"""QueueService."""

from collections import Counter
from collections.abc import Callable, Sequence

from schedsvc.codec import fields
from schedsvc.codec.common import read_key
from schedsvc.codec.queues import read_queue, write_queue_status, write_workload_status
from schedsvc.codec.start_forecasts import write_forecast
from schedsvc.codec.tasks import workload_name
from schedsvc.engine.pacing import drive
from schedsvc.model.base import DEFAULT, Steps
from schedsvc.model.errors import NotFoundError
from schedsvc.model.hints import hints_for_work
from schedsvc.placement.rules import Rules
from schedsvc.planning import workloads
from schedsvc.planning.queue_warnings import warnings_about
from schedsvc.planning.queues import put_queues, remove_queues
from schedsvc.planning.shares import FairShares
from schedsvc.server.servicers.base import BaseServicer, read_names, read_records, stamped
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.v1 import queue_service_pb2 as pb
from schedsvc.v1.queue_pb2 import QueueStatus, WorkloadStatus


class QueueServicer(BaseServicer):
    service = pb.DESCRIPTOR.services_by_name["QueueService"]

    async def put_queues(self, request: pb.PutQueuesRequest) -> bytes:
        queues = await read_records(request.queues, "queues", read_queue)

        def act(draft: Draft, _manager: str) -> Steps[list[str]]:
            yield from put_queues(draft, queues)
            return (yield from warnings_about(draft.cluster, queues))

        return await self.write(
            request,
            queues,
            act,
            pb.PutQueuesResponse,
            lambda reply, warnings, _: reply.warnings.extend(warnings),
        )

    async def remove_queues(self, request: pb.RemoveQueuesRequest) -> bytes:
        names = await read_names(request.names, "names")
        return await self.write(
            request, names, lambda draft, _: remove_queues(draft, names), pb.RemoveQueuesResponse
        )

    async def list_queues(self, request: pb.ListQueuesRequest) -> pb.ListQueuesResponse:
        page = await self.pager.page(request, self.engine.read(), _queue_names)
        reply = stamped(pb.ListQueuesResponse, page.cluster)
        write = await drive(_queue_writer(page.cluster, self.engine.rules))
        reply.next_page_token = await page.fill(reply.queues, write)
        return reply

    async def enqueue(self, request: pb.EnqueueRequest) -> bytes:
        specs = await drive(fields.batch(request.workloads, "workloads", self.tasks.workload))
        fields.unique(map(workloads.name_of, specs), "workloads")
        return await self.write(
            request,
            specs,
            lambda draft, manager: workloads.enqueue(draft, specs, manager),
            pb.EnqueueResponse,
            lambda reply, _result, _cluster: reply.hints.extend(hints_for_work(specs)),
        )

    async def cancel(self, request: pb.CancelRequest) -> bytes:
        names, never_launched = await _read_workloads(request.workloads), request.never_launched
        keys = await drive(fields.batch(request.tasks, "tasks", read_key))
        return await self.write(
            request,
            (names, keys, never_launched),
            lambda draft, manager: workloads.cancel(draft, manager, names, keys, never_launched),
            pb.CancelResponse,
            lambda reply, stopping, _: reply.stopping_allocation_ids.extend(stopping),
        )

    async def reprioritize(self, request: pb.ReprioritizeRequest) -> bytes:
        names, priority = await _read_workloads(request.workloads), request.priority

        def act(draft: Draft, manager: str) -> Steps[None]:
            return workloads.reprioritize(draft, names, priority, manager)

        return await self.write(request, (names, priority), act, pb.ReprioritizeResponse)

    async def get_workload(self, request: pb.GetWorkloadRequest) -> pb.GetWorkloadResponse:
        name, cluster = workload_name(request.name, "name"), self.engine.read()
        if name not in cluster.workloads:
            raise NotFoundError(f"there is no enqueued workload {name}")
        reply = stamped(pb.GetWorkloadResponse, cluster)
        write = await self._status_writer(cluster, [name] if request.forecast else [])
        await drive(write(reply.workload, name))
        return reply

    async def list_workloads(self, request: pb.ListWorkloadsRequest) -> pb.ListWorkloadsResponse:
        manager, queue, pending_only = request.manager, request.queue, request.pending_only

        def wanted(cluster: Cluster, name: str) -> bool:
            workload = cluster.workloads[name]
            return manager in ("", workload.manager) and queue in ("", workload.terms.queue)

        page = await self.pager.page(
            request,
            self.engine.read(),
            lambda cluster: cluster.pending_by_workload if pending_only else cluster.workloads,
            wanted,
        )
        reply = stamped(pb.ListWorkloadsResponse, page.cluster)
        write = await self._status_writer(page.cluster, page.keys if request.forecast else [])
        reply.next_page_token = await page.fill(reply.workloads, write)
        return reply

    async def _status_writer(
        self, cluster: Cluster, to_forecast: Sequence[str]
    ) -> Callable[[WorkloadStatus, str], Steps[None]]:
        forecasts = await self.engine.start_forecasts.of(cluster, to_forecast)
        now_ms = self.engine.now_ms()

        def write(out: WorkloadStatus, name: str) -> Steps[None]:
            if name in forecasts:
                write_forecast(out.forecast, forecasts[name], now_ms)
            return write_workload_status(out, name, cluster)

        return write


async def _read_workloads(names: Sequence[str]) -> list[str]:
    return await drive(fields.batch(names, "workloads", lambda name: workload_name(name, "")))


def _queue_names(cluster: Cluster) -> set[str]:
    """The default queue is listed once it has been put, or has work or queues below it."""
    below = any(queue.parent == DEFAULT for queue in cluster.queues.values())
    in_use = below or DEFAULT in cluster.queue_use or DEFAULT in cluster.pending_shapes
    return {*cluster.queues, DEFAULT} if in_use else set(cluster.queues)


def _queue_writer(cluster: Cluster, rules: Rules) -> Steps[Callable[[QueueStatus, str], None]]:
    """Counts what the statuses of all queues need, and returns what writes one."""
    divisions = yield from FairShares(rules).of_fleet(cluster)
    waiting: Counter[str] = Counter()
    for name in cluster.pending_by_workload:
        waiting.update(cluster.lineage(cluster.workloads[name].terms.queue))
        yield

    def write(out: QueueStatus, name: str) -> None:
        out.pending_workload_count = waiting[name]
        write_queue_status(out, name, divisions, cluster)

    return write
