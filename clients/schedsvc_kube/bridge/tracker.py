"""Brings each pod and the service's records of it into agreement.

Events from either side only mark a pod's name as stale. `_reconcile` then looks at the pod and the
records as they are, so no order of events, and no lost one, can lead it astray.
"""

import asyncio
import time
from collections.abc import Awaitable, Iterable, Sequence

import structlog

from schedsvc.v1.allocation_pb2 import (
    ALLOCATION_STATE_ASSIGNED,
    ALLOCATION_STATE_RUNNING,
    ALLOCATION_STATE_STOPPING,
    ALLOCATION_STATE_WAITING,
    Allocation,
    AllocationReport,
)
from schedsvc.v1.queue_pb2 import WorkloadStatus
from schedsvc_client import AsyncClient
from schedsvc_kube.batches import taking_turns
from schedsvc_kube.bridge import facts, metrics
from schedsvc_kube.bridge.actions import Actions, NotBound
from schedsvc_kube.bridge.cluster import Cluster
from schedsvc_kube.bridge.evictions import Evictions, Victim
from schedsvc_kube.bridge.gangs import Gangs
from schedsvc_kube.bridge.mirror import Mirror, key_of
from schedsvc_kube.bridge.records import Entry, Placed, Queued
from schedsvc_kube.bridge.reporter import Reporter
from schedsvc_kube.bridge.waiting import Waiting
from schedsvc_kube.objects import Pod
from schedsvc_kube.translate import pods

_SECONDS_BETWEEN_STOPS = 10
_log = structlog.get_logger()


class Tracker:
    """Decides, for each pod, what to tell the service and what to do in the cluster."""

    def __init__(
        self,
        cluster: Cluster,
        gangs: Gangs,
        mirror: Mirror,
        waiting: Waiting,
        actions: Actions,
        evictions: Evictions,
        reporter: Reporter,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._pods, self._succeeded = cluster.pods.objects, cluster.succeeded.objects
        self._around, self._gangs, self._waiting = cluster.around, gangs, waiting
        self._mirror, self._entries = mirror, mirror.entries
        self._actions, self._evictions = actions, evictions
        self._reporter, self._tasks = reporter, tasks
        # The victims that this pass has found, by the decision that chose them.
        self._victims: dict[str, list[tuple[Entry, Placed, Victim]]] = {}
        cluster.pods.listeners.append(self._pod_changed)

    def inherit(
        self,
        allocations: Sequence[Allocation],
        workloads: Iterable[WorkloadStatus],
        synced: dict[str, Pod],
        changed_nodes: set[str],
    ) -> None:
        """Takes over after a sync. `synced` has the pods that it reported, by allocation id."""
        awaited = {each.nomination for each in allocations if self._still_waits(each)}
        for allocation in allocations:
            key = key_of(allocation)
            placed = self._mirror.record(key, allocation)
            if pod := synced.get(allocation.id):
                placed.described_by, placed.reported = pod, pods.running_event(pod)
                placed.ready = pod.ready
                placed.stand_in = not self._pods.get(key, pod).spec.node_name
                if (
                    allocation.evicted
                    and allocation.nomination not in awaited
                    and not pod.terminating
                ):
                    self._mirror.refuse_eviction(placed, "it was decided while the bridge was away")
            else:
                placed.doubtful = allocation.node in changed_nodes
                self._entries[key].queued = Queued(allocation.workload, placed.uid)
        for workload in workloads:
            self._waiting.hear(workload)
            for task in workload.pending_tasks:
                key = f"{task.namespace}/{task.name}"
                self._entries[key].queued = Queued(workload.name, task.reference)
        self._mirror.touch(self._entries)
        self._gangs.touch_all()

    def _still_waits(self, allocation: Allocation) -> bool:
        pod = self._pods.get(key_of(allocation))
        return (
            allocation.state == ALLOCATION_STATE_WAITING
            and pod is not None
            and pod.metadata.uid == allocation.task.reference
            and self._waiting.includes(pod)
        )

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if pod := new or old:
            key = pod.key
            entry = self._entries.get(key) if new else None
            places = [(each.uid, each.node) for each in entry.placed.values()] if entry else ()
            # The news that a bind of ours has landed can wait for a larger batch.
            expected = (pod.metadata.uid, pod.spec.node_name) in places
            self._mirror.touch([key], urgent=not expected)

    async def flush(self, client: AsyncClient) -> None:
        async for key in taking_turns(self._mirror.take_stale()):
            self._reconcile(key)
        while self._victims:
            self._tasks.create_task(self._evict(self._victims.popitem()[1]))
        outbox = self._mirror.take_outbox()
        outbox.workloads = self._waiting.take_workloads()
        receipt = await outbox.send(client)
        self._mirror.note_cancels(outbox.cancels, receipt.cancelled_at)
        self._waiting.note_answers(outbox.workloads, receipt.refused_workloads)
        for allocation_id, why in receipt.refused_reports.items():
            self._report_bare(outbox.reports[allocation_id], why)

    def _reconcile(self, key: str) -> None:
        entry, pod = self._entries[key], self._pods.get(key)
        if not (pod and self._waiting.includes(pod)):
            self._waiting.forget(key)
        if entry.busy:
            return
        stand_in = self._stand_in(entry, pod)
        pod, placed, is_requeued = stand_in or pod, None, False
        for each in list(entry.placed.values()):
            if placed is None and pod and _belongs_to(each, pod):
                placed = each
            else:
                is_requeued |= self._release(key, entry, each)
        is_outdated = entry.queued and not self._waiting.may_stay(entry.queued, pod)
        # A cancel goes by name, so it would also stop a placed pod.
        if (is_requeued or is_outdated) and not placed:
            self._mirror.cancel(key, entry)
        if pod and pod.spec.node_name:
            self._reconcile_bound(entry, pod, placed, stand_in is not None)
        elif pod and placed:
            self._reconcile_placed(entry, pod, placed)
        elif pod and self._waiting.includes(pod):
            self._waiting.reconcile(entry, pod)
        if entry.idle:
            del self._entries[key]

    def _release(self, key: str, entry: Entry, gone: Placed) -> bool:
        """Says whether the service will requeue it. Its pod will not come back: a new one will."""
        self._mirror.release(entry, gone, self._end_of(key, gone))
        if not self._has_succeeded(key, gone):
            return gone.requeues and bool(gone.reported)
        if entry.queued and entry.queued.uid == gone.uid:
            entry.queued = None  # A cancel would go first, and lose the success.
        return False

    def _stand_in(self, entry: Entry, pod: Pod | None) -> Pod | None:
        found = facts.stand_in(pod, self._around) if pod else None
        if found and entry.displaced == (found.metadata.uid, found.spec.node_name):
            return None
        entry.displaced = None
        return found

    def _end_of(self, key: str, placed: Placed) -> AllocationReport.Event.ValueType:
        """The service counts an exit towards a gang's minimum, so only a success is one."""
        if not placed.in_gang or self._has_succeeded(key, placed):
            return AllocationReport.EVENT_EXITED
        return AllocationReport.EVENT_FAILED

    def _has_succeeded(self, key: str, placed: Placed) -> bool:
        return key in self._succeeded and self._succeeded[key].metadata.uid == placed.uid

    def _reconcile_placed(self, entry: Entry, pod: Pod, placed: Placed) -> None:
        if placed.launched:
            return
        if placed.state == ALLOCATION_STATE_WAITING:
            self._reporter.pending(pod, f"it waits for pods to leave {placed.node}", placed.node)
            return

        def wanted() -> bool:
            current = self._pods.get(pod.key)
            assigned = placed.id in entry.placed and placed.state == ALLOCATION_STATE_ASSIGNED
            return assigned and current is not None and _belongs_to(placed, current)

        self._reporter.no_longer_pending(pod.key)
        queued = entry.queued
        placed.described_by = queued.pod if queued and queued.reclaimable else None
        if wanted() and not placed.doubtful and placed.size == entry.size_of(pod):
            work = self._actions.launch(pod, placed, wanted)
        else:
            work = self._actions.withdraw(pod, placed.node, placed.devices)
        entry.busy = True
        self._tasks.create_task(self._finish_launch(pod.key, entry, placed, work))

    async def _finish_launch(
        self, key: str, entry: Entry, placed: Placed, work: Awaitable[NotBound | None]
    ) -> None:
        began = time.monotonic()
        outcome = await work
        result = (
            "bound" if outcome is None else "declined" if outcome.node_to_blame else "withdrawn"
        )
        metrics.binds(result).observe(time.monotonic() - began)
        if outcome is None:
            placed.launched = True
        elif outcome.node_to_blame:
            self._mirror.release(entry, placed, AllocationReport.EVENT_DECLINED, outcome.why)
        else:
            self._mirror.release(entry, placed, self._end_of(key, placed), outcome.why)
        entry.busy = False
        self._mirror.touch([key], urgent=False)

    def _reconcile_bound(
        self, entry: Entry, pod: Pod, placed: Placed | None, stand_in: bool
    ) -> None:
        entry.queued = None
        if placed is None:
            allocation_id = facts.new_allocation_id(pod)
            placed = entry.placed[allocation_id] = Placed(
                allocation_id, pod.metadata.uid, pod.spec.node_name, ALLOCATION_STATE_RUNNING
            )
            placed.in_gang = pods.workload_name(pod, self._around) != pod.key
        if placed.stand_in != stand_in:
            placed.stand_in, placed.described_by = stand_in, None
        self._report_changes(pod, placed)
        if placed.eviction is None or pod.terminating:
            return
        why, placed.eviction = placed.eviction, None
        if stand_in:
            entry.displaced = (placed.uid, placed.node)
            self._mirror.release(entry, placed, self._end_of(pod.key, placed), why)
        elif pods.is_protected(pod) and not placed.evicted:
            _log.info("a pod that is never evicted stays", pod=pod.key, cause=why)
        else:
            entry.busy = True
            decision = placed.nomination or pods.workload_name(pod, self._around)
            self._victims.setdefault(decision, []).append((entry, placed, Victim(pod, why)))

    def _report_changes(self, pod: Pod, placed: Placed) -> None:
        event, ready = pods.running_event(pod), pod.ready
        if not (placed.described_by and facts.same_footprint(placed.described_by, pod)):
            if report := facts.fact(pod, self._around, placed.id):
                self._mirror.outbox.reports[placed.id] = facts.in_queue(report, placed.queue)
        elif (placed.reported, placed.ready) != (event, ready):
            report = AllocationReport(id=placed.id, event=event, healthy=ready)
            self._mirror.outbox.reports.setdefault(placed.id, report).MergeFrom(report)
        placed.described_by, placed.reported, placed.ready = pod, event, ready

    def _report_bare(self, refused: AllocationReport, why: str) -> None:
        task = refused.assignment.task
        key = f"{task.spec.namespace}/{task.name}"
        _log.error("the service refuses a report", pod=key, error=why)
        pod = self._pods.get(key)
        if pod and pod.metadata.uid == task.reference:
            bare = facts.bare_fact(pod, self._around, refused.id)
            kept = self._entries[key].placed.get(refused.id) if key in self._entries else None
            if bare and facts.in_queue(bare, kept.queue if kept else "") != refused:
                self._mirror.outbox.reports.setdefault(refused.id, bare)

    async def _evict(self, chosen: list[tuple[Entry, Placed, Victim]]) -> None:
        refusals = await self._evictions.evict_together([victim for _, _, victim in chosen])
        for entry, placed, victim in chosen:
            key = victim.pod.key
            if key in refusals and placed.evicted:
                self._mirror.refuse_eviction(placed, refusals[key])
            elif key in refusals and placed.state == ALLOCATION_STATE_STOPPING:
                self._tasks.create_task(self._evict_later(placed, victim))
            entry.busy = False
            self._mirror.touch([key], urgent=False)

    async def _evict_later(self, placed: Placed, victim: Victim) -> None:
        """The service takes no refusal of a stop, so a budget only delays it."""
        await asyncio.sleep(_SECONDS_BETWEEN_STOPS)
        placed.eviction = victim.why
        self._mirror.touch([victim.pod.key])


def _belongs_to(placed: Placed, pod: Pod) -> bool:
    if placed.uid != pod.metadata.uid:
        return False
    if pod.spec.node_name:
        return placed.node == pod.spec.node_name
    return not (pod.terminating or placed.stand_in)
