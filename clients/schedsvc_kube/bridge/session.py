"""One session: list the cluster, sync the service, then follow both until something breaks."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

import structlog

from schedsvc.v1 import cluster_service_pb2 as pb
from schedsvc.v1.allocation_pb2 import ALLOCATION_STATE_STOPPING, Allocation, AllocationReport
from schedsvc.v1.common_pb2 import Revision
from schedsvc_client import AsyncClient, SchedsvcError
from schedsvc_client.aio import AsyncWatch
from schedsvc_kube.batches import taking_turns
from schedsvc_kube.bridge import facts
from schedsvc_kube.bridge.actions import Actions
from schedsvc_kube.bridge.api import Api
from schedsvc_kube.bridge.cluster import Cluster
from schedsvc_kube.bridge.evictions import Evictions
from schedsvc_kube.bridge.gangs import Gangs
from schedsvc_kube.bridge.inventory import Inventory
from schedsvc_kube.bridge.mirror import Mirror, key_of
from schedsvc_kube.bridge.queues import Queues
from schedsvc_kube.bridge.reporter import Reporter
from schedsvc_kube.bridge.sending import is_refusal, send_each
from schedsvc_kube.bridge.statuses import Statuses
from schedsvc_kube.bridge.tracker import Tracker
from schedsvc_kube.bridge.waiting import Waiting
from schedsvc_kube.objects import Pod

# What is not urgent waits this long at most, and what is gathers for the shorter time.
_TICK_SECONDS = 0.25
_GATHER_SECONDS = 0.005
_RETRY_REFUSED_SECONDS = 5
_log = structlog.get_logger()


async def run_session(
    api: Api, client: AsyncClient, scheduler_name: str, on_synced: Callable[[Cluster], None]
) -> None:
    """Ends only by raising an `ExceptionGroup`."""
    async with asyncio.TaskGroup() as tasks:
        await _Session(api, client, scheduler_name, tasks).run(on_synced)


class _Session:
    """The parts of a session, and the order in which they start."""

    def __init__(
        self, api: Api, client: AsyncClient, scheduler_name: str, tasks: asyncio.TaskGroup
    ) -> None:
        self._client, self._tasks = client, tasks
        self._manager = client.caller.manager or "default"
        self._woken = asyncio.Event()
        self._cluster = cluster = Cluster(api, scheduler_name)
        self._inventory = Inventory(cluster, client, self._woken.set)
        self._reporter = Reporter(api, cluster, scheduler_name)
        actions = Actions(api, cluster, self._reporter)
        evictions = Evictions(api, cluster, self._reporter)
        claims, gangs = self._inventory.claims, Gangs(cluster)
        self._queues = Queues(cluster, client, self._woken.set)
        self._statuses = Statuses(api, cluster, client, gangs, self._queues)
        self._mirror = mirror = Mirror(self._woken.set)
        self._waiting = waiting = Waiting(cluster, gangs, claims, mirror, self._reporter)
        self._tracker = Tracker(
            cluster, gangs, mirror, waiting, actions, evictions, self._reporter, tasks
        )

    async def run(self, on_synced: Callable[[Cluster], None]) -> None:
        as_of = (await self._client.get_status()).revision
        # From here on, a store that is replaced or restored fails the session's writes.
        self._client.caller.epoch = as_of.epoch
        for informer in self._cluster.informers:
            self._tasks.create_task(informer.run())
        for informer in self._cluster.informers:
            await informer.listed.wait()
        await self._queues.recall(self._manager)
        await self._queues.flush()
        synced, changed_nodes = await self._sync(as_of)
        kinds = [pb.KIND_ALLOCATION, pb.KIND_WORKLOAD]
        async with self._client.watch(
            initial_state=True, kinds=kinds, manager=self._manager
        ) as watch:
            allocations = await _initial_allocations(watch)
            workloads = await self._client.list_workloads(manager=self._manager, pending_only=True)
            self._tracker.inherit(allocations, workloads, synced, changed_nodes)
            del allocations, workloads, synced
            _log.info(
                "synced",
                nodes=len(self._cluster.nodes.objects),
                pods=len(self._cluster.pods.objects),
            )
            on_synced(self._cluster)
            self._tasks.create_task(self._reporter.run())
            self._tasks.create_task(self._statuses.run())
            self._tasks.create_task(self._write_changes())
            await self._follow(watch)

    async def _follow(self, watch: AsyncWatch) -> None:
        """A commit is heard whole, so that its victims are evicted together."""
        events: list[pb.Event] = []
        async for message in watch:
            events += message.events
            if message.end_of_commit:
                for event in events:
                    self._hear(event)
                events.clear()

    def _hear(self, event: pb.Event) -> None:
        if not event.HasField("allocation"):
            self._waiting.hear(event.workload, event.removed)
            return
        self._mirror.hear(event.allocation, event.removed)
        if event.removed:  # The service has freed its claims' devices, but Kubernetes may not have.
            spec = event.allocation.task.spec
            claims = (f"{spec.namespace}/{name}" for name in spec.claims)
            self._inventory.claims.touch(claims, even_if_unchanged=True)

    async def _write_changes(self) -> None:
        """The session's one writer, so the service hears of things in the order decided."""
        retried = time.monotonic()
        while True:
            self._woken.clear()
            await self._inventory.flush()
            if await self._queues.flush():
                self._waiting.reconsider()
            await self._tracker.flush(self._client)
            with contextlib.suppress(TimeoutError):
                # Python 3.11's wait_for loses a cancellation that comes with the wake-up.
                async with asyncio.timeout(_TICK_SECONDS):
                    await self._woken.wait()
            await asyncio.sleep(_GATHER_SECONDS)
            if time.monotonic() - retried > _RETRY_REFUSED_SECONDS:
                retried = time.monotonic()
                self._queues.retry()
                self._waiting.retry_refused()

    async def _sync(self, as_of: Revision) -> tuple[dict[str, Pod], set[str]]:
        """Returns the pods reported, by allocation id, and the nodes that had changed unseen."""
        known = await self._client.list_allocations(manager=self._manager)
        kept = (each for each in known if not self._has_yet_to_stop(each))
        ids = {(each.task.reference, each.node): each.id for each in kept}
        synced = {
            ids.get((pod.metadata.uid, pod.spec.node_name)) or facts.new_allocation_id(pod): pod
            for each in self._cluster.pods.objects.values()
            if (pod := each if each.spec.node_name else facts.stand_in(each, self._cluster.around))
        }
        truth = {
            name: feed.take_changes()[0] for name, feed in self._inventory.by_sync_field.items()
        }
        truth["allocations"] = await self._facts(synced, facts.fact)
        queues = {(each.task.reference, each.node): each.terms.queue for each in known}
        for report in truth["allocations"].values():
            place = report.assignment.task.reference, report.assignment.node
            facts.in_queue(report, queues.get(place, ""))
        try:
            reply = await self._send(truth, as_of)
        except SchedsvcError as error:
            if not is_refusal(error):
                raise
            await self._weed_out(truth, synced)
            reply = await self._send(truth, as_of)
        changed_nodes = _changed_nodes(reply, synced, set(ids.values()))
        # What the service changed meanwhile has won. The cluster's facts must be told again.
        for difference in reply.differences:
            if difference.kind == pb.KIND_CLAIM:
                self._inventory.claims.touch(difference.superseded, even_if_unchanged=True)
            elif difference.kind == pb.KIND_ALLOCATION:
                for allocation_id in difference.superseded:
                    synced.pop(allocation_id, None)
        return synced, changed_nodes

    def _has_yet_to_stop(self, allocation: Allocation) -> bool:
        """Its cause may have gone since, and the service takes no refusal of a stop.

        So its pod is reported under a new id, which the service stops again if it still must.
        """
        if allocation.state != ALLOCATION_STATE_STOPPING or allocation.evicted:
            return False
        pod = self._cluster.pods.objects.get(key_of(allocation))
        return pod is not None and not pod.terminating

    async def _facts(
        self, pods: Mapping[str, Pod], describe: Callable[..., AllocationReport | None]
    ) -> dict[str, AllocationReport]:
        reports = {}
        async for key, pod in taking_turns(pods.items()):
            if report := describe(pod, self._cluster.around, key):
                reports[key] = report
        return reports

    async def _send(self, truth: Mapping[str, dict[str, Any]], as_of: Revision) -> pb.SyncResponse:
        records: dict[str, Any] = {name: part.values() for name, part in truth.items()}
        return await self._client.sync(**records, as_of=as_of)

    async def _weed_out(self, truth: dict[str, dict[str, Any]], synced: dict[str, Pod]) -> None:
        """A sync is all or nothing, so dry runs find the records that the service refuses."""

        async def try_out(name: str, messages: list[Any]) -> None:
            records: dict[str, Any] = {name: messages}
            await self._client.sync(**records, dry_run=True)

        for name, part in truth.items():
            feed = self._inventory.by_sync_field.get(name)
            mend = feed.mend if feed else None
            refused = await send_each(part, functools.partial(try_out, name), mend)
            if feed is None:
                part |= await self._facts({key: synced[key] for key in refused}, facts.bare_fact)
                again = {key: part[key] for key in refused}
                refused = await send_each(again, functools.partial(try_out, name))
                for key, why in refused.items():
                    _log.error("a pod is not counted", pod=synced[key].key, error=why)
            else:
                feed.drop(refused)
            for key in refused:
                del part[key]


async def _initial_allocations(watch: AsyncWatch) -> list[Allocation]:
    allocations: list[Allocation] = []
    async for message in watch:
        allocations += (each.allocation for each in message.events if each.HasField("allocation"))
        if message.cursor:
            break
    return allocations


def _changed_nodes(reply: pb.SyncResponse, synced: dict[str, Pod], known: set[str]) -> set[str]:
    changed = {pod.spec.node_name for key, pod in synced.items() if key not in known}
    for difference in reply.differences:
        if difference.kind == pb.KIND_NODE:
            changed.update(difference.updated)
    return changed
