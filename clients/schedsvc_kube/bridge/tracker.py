"""Brings each pod and the service's records of it into agreement.

Events from either side only mark a pod's name as stale. `_reconcile` then looks at the pod and the
records as they are, so no order of events, and no lost one, can lead it astray.
"""

import asyncio
import collections
import functools
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence

import structlog

from schedsvc.v1.allocation_pb2 import (
    ALLOCATION_STATE_ASSIGNED,
    ALLOCATION_STATE_RUNNING,
    ALLOCATION_STATE_WAITING,
    Allocation,
    AllocationReport,
)
from schedsvc.v1.cluster_service_pb2 import Event
from schedsvc.v1.device_pb2 import Claim
from schedsvc.v1.queue_pb2 import WorkloadStatus
from schedsvc_client import AsyncClient
from schedsvc_kube.batches import taking_turns
from schedsvc_kube.bridge import facts, metrics
from schedsvc_kube.bridge.actions import Actions, NotBound
from schedsvc_kube.bridge.cluster import Cluster
from schedsvc_kube.bridge.evictions import Evictions, Victim
from schedsvc_kube.bridge.feed import Feed
from schedsvc_kube.bridge.gangs import Gangs
from schedsvc_kube.bridge.outbox import Outbox, Receipt
from schedsvc_kube.bridge.records import Entry, Placed, Queued
from schedsvc_kube.bridge.reporter import Reporter
from schedsvc_kube.dialects.reading import source_name
from schedsvc_kube.dialects.registry import GANG_PREFIXES
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.objects import Object, Pod
from schedsvc_kube.translate import pods
from schedsvc_kube.translate.storage import mounts

_log = structlog.get_logger()


class Tracker:
    """Decides, for each pod, what to tell the service and what to do in the cluster."""

    def __init__(
        self,
        cluster: Cluster,
        gangs: Gangs,
        claims: Feed[Claim],
        actions: Actions,
        evictions: Evictions,
        reporter: Reporter,
        tasks: asyncio.TaskGroup,
        wake: Callable[[], None],
    ) -> None:
        self._pods, self._around = cluster.pods.objects, cluster.around
        self._nodes = cluster.nodes.objects
        self._claims, self._actions, self._reporter = claims, actions, reporter
        self._evictions, self._tasks, self._wake = evictions, tasks, wake
        self._succeeded, self._gangs = cluster.succeeded.objects, gangs
        self._entries: dict[str, Entry] = collections.defaultdict(Entry)
        self._stale: dict[str, None] = {}
        self._redescribed: set[str] = set()
        self._outbox = Outbox()
        # The victims that this pass has found, by the decision that chose them.
        self._victims: dict[str, list[tuple[Entry, Placed, Victim]]] = {}
        # What the bridge has ended, by id or by name and revision, though late events may show it.
        self._released: set[str] = set()
        self._cancelled: collections.OrderedDict[str, int] = collections.OrderedDict()
        self._reasons: dict[str, str] = {}
        self._refusals: dict[str, str] = {}
        # Unbound pods of ours, by the objects and workloads that they depend on, and the reverse.
        self._dependents: dict[str, set[str]] = {}
        self._dependencies: dict[str, set[str]] = {}
        cluster.pods.listeners.append(self._pod_changed)
        cluster.claims.listeners.append(functools.partial(self._object_changed, "claim/"))
        cluster.storage.claims.listeners.append(functools.partial(self._object_changed, "volume/"))
        for view in cluster.views.values():
            view.listeners.append(self._source_changed)

    # What the service says.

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
            key = _key(allocation)
            placed = self._record(key, allocation)
            if pod := synced.get(allocation.id):
                placed.described_by, placed.reported = pod, pods.running_event(pod)
                placed.ready = pod.ready
                placed.stand_in = not self._pods.get(key, pod).spec.node_name
                if (
                    allocation.evicted
                    and allocation.nomination not in awaited
                    and not pod.terminating
                ):
                    self._refuse_eviction(placed, "it was decided while the bridge was away")
            else:
                placed.doubtful = allocation.node in changed_nodes
                self._entries[key].queued = Queued(allocation.workload, placed.uid)
        for workload in workloads:
            self._note_reason(workload)
            for task in workload.pending_tasks:
                key = f"{task.namespace}/{task.name}"
                self._entries[key].queued = Queued(workload.name, task.reference)
        self._touch(self._entries)
        self._gangs.touch_all()

    def _still_waits(self, allocation: Allocation) -> bool:
        pod = self._pods.get(_key(allocation))
        return (
            allocation.state == ALLOCATION_STATE_WAITING
            and pod is not None
            and pod.metadata.uid == allocation.task.reference
            and self._is_ours_to_place(pod)
        )

    def hear(self, event: Event) -> None:
        if event.HasField("allocation"):
            self._hear_of_allocation(event.allocation, event.removed)
        elif event.removed:
            self._reasons.pop(event.workload.name, None)
            self._enqueue_again(self._dependents.get(event.workload.name, ()))
        else:
            self._note_reason(event.workload)

    def _hear_of_allocation(self, allocation: Allocation, ended: bool) -> None:
        key, cancelled = _key(allocation), self._cancelled
        while cancelled and next(iter(cancelled.values())) < allocation.update_revision:
            cancelled.popitem(last=False)
        if ended:
            self._released.discard(allocation.id)
            if key in self._entries:
                self._entries[key].placed.pop(allocation.id, None)
            self._enqueue_again([key])
            # The service has freed their devices, but Kubernetes may not have.
            claims = (f"{allocation.task.spec.namespace}/{c}" for c in allocation.task.spec.claims)
            self._claims.touch(claims, even_if_unchanged=True)
        elif allocation.id not in self._released:
            running = allocation.state == ALLOCATION_STATE_RUNNING
            is_current = allocation.update_revision > cancelled.get(key, 0)
            placed = self._record(key, allocation) if is_current else None
            if not (running and placed and placed.reported):  # That only echoes our report.
                self._touch([key], urgent=not running)

    def _record(self, key: str, allocation: Allocation) -> Placed:
        known = self._entries[key].placed
        if (placed := known.get(allocation.id)) is None:
            uid = allocation.task.reference
            placed = known[allocation.id] = Placed(
                allocation.id, uid, allocation.node, allocation.state
            )
        placed.update(allocation)
        placed.in_gang = allocation.workload != key
        return placed

    def _note_reason(self, workload: WorkloadStatus) -> None:
        reason, found = workload.reason.message, workload.preemption.message
        reason += f"; preemption: {found}" if reason and found else ""
        if self._reasons.get(workload.name, "") != reason:
            self._reasons[workload.name] = reason
            self._touch(self._dependents.get(workload.name, ()), urgent=False)

    # What the cluster says.

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if pod := new or old:
            self._index(pod.key)
            entry = self._entries.get(pod.key)
            # The news that a bind of ours has landed can wait for a larger batch.
            expected = (
                new
                and entry
                and any(
                    (each.uid, each.node) == (pod.metadata.uid, pod.spec.node_name)
                    for each in entry.placed.values()
                )
            )
            self._touch([pod.key], urgent=not expected)

    def _index(self, key: str) -> None:
        left, came = self._dependencies.pop(key, set()), self._dependencies_of(self._pods.get(key))
        if came:
            self._dependencies[key] = came
        if bool(left) != bool(came):
            metrics.PENDING.inc(1 if came else -1)
        for name in left - came:
            self._dependents[name].discard(key)
            if not self._dependents[name]:
                del self._dependents[name]
        for name in came - left:
            self._dependents.setdefault(name, set()).add(key)

    def _dependencies_of(self, pod: Pod | None) -> set[str]:
        if pod is None or not self._is_ours_to_place(pod):
            return set()
        # A lone pod's workload is named "namespace/name", with one slash; these have two.
        return {
            pods.workload_name(pod, self._around),
            *(f"claim/{key}" for key in pods.claim_keys(pod)),
            *(f"volume/{each.key}" for each in mounts.ephemeral_mounts(pod)),
            *self._around.reader.read(pod).sources,
        }

    def _source_changed(self, old: Object | None, new: Object | None) -> None:
        """An object that a dialect has looked for. It may move pods to another workload."""
        if (changed := new or old) and not (old and new and new.says_the_same_as(old)):
            names = (source_name(type(changed), changed.key), source_name(type(changed)))
            keys = [key for name in names for key in self._dependents.get(name, ())]
            for key in keys:
                self._index(key)
            self._touch(keys)
            if old and new and type(new) in GANG_PREFIXES:
                self._redescribed.add(f"{GANG_PREFIXES[type(new)]}/{new.key}")

    def _object_changed(self, prefix: str, old: Object | None, new: Object | None) -> None:
        if changed := new or old:
            self._touch(self._dependents.get(prefix + changed.key, ()))

    # Deciding.

    async def flush(self, client: AsyncClient) -> None:
        stale, self._stale = self._stale, {}
        async for key in taking_turns(stale):
            self._reconcile(key)
        while self._redescribed:
            self._restate(self._redescribed.pop())
        while self._victims:
            self._tasks.create_task(self._evict(self._victims.popitem()[1]))
        outbox, self._outbox = self._outbox, Outbox()
        self._take_receipt(outbox, await outbox.send(client, self._gangs))

    def _restate(self, gang: str) -> None:
        """A running gang that is scaled down must not be evicted for lack of its old minimum.

        Enqueue needs a task, and leaves a placed one alone.
        """
        for pod in self._gangs.pods_of(gang)[0]:
            workload = pods.workload_name(pod, self._around)
            if workload not in self._outbox.workloads and self._runs_undisturbed(pod):
                message = self._message(pod)
                if not isinstance(message, str):
                    self._outbox.workloads[workload] = [message]

    def _runs_undisturbed(self, pod: Pod) -> bool:
        placed = self._entries[pod.key].placed.values() if pod.key in self._entries else ()
        return (
            self._around.is_ours(pod)
            and pod.spec.node_name in self._nodes
            and any(
                each.described_by is pod and each.reported and not each.evicted for each in placed
            )
        )

    def reconsider(self) -> None:
        """The queues have changed, which may bear on any pod that waits."""
        waiting = (self._pods[key] for key in self._dependencies)
        self._touch(pod.key for pod in sorted(waiting, key=lambda e: e.metadata.creation_timestamp))
        self.retry_refused()

    def retry_refused(self) -> None:
        """A workload may have been refused for want of a queue that has been made since."""
        refusals, self._refusals = self._refusals, {}
        for workload in refusals:
            self._enqueue_again(self._dependents.get(workload, ()))

    def _take_receipt(self, outbox: Outbox, receipt: Receipt) -> None:
        for key in outbox.cancels:
            self._cancelled[key] = receipt.cancelled_at
            self._cancelled.move_to_end(key)
            if entry := self._entries.get(key):
                for placed in list(entry.placed.values()):
                    if placed.revision <= receipt.cancelled_at and not placed.reported:
                        del entry.placed[placed.id]
        for workload in outbox.workloads:
            self._refusals.pop(workload, None)
        for workload, why in receipt.refused_workloads.items():
            self._refusals[workload] = f"schedsvc refuses it: {why}"
            self._touch(self._dependents.get(workload, ()))
        for allocation_id, why in receipt.refused_reports.items():
            self._report_bare(outbox.reports[allocation_id], why)

    def _report_bare(self, refused: AllocationReport, why: str) -> None:
        task = refused.assignment.task
        key = f"{task.spec.namespace}/{task.name}"
        _log.error("the service refuses a report", pod=key, error=why)
        pod = self._pods.get(key)
        if pod and pod.metadata.uid == task.reference:
            bare = facts.bare_fact(pod, self._around, refused.id)
            kept = self._entries[key].placed.get(refused.id) if key in self._entries else None
            if bare and facts.in_queue(bare, kept.queue if kept else "") != refused:
                self._outbox.reports.setdefault(refused.id, bare)

    def _reconcile(self, key: str) -> None:
        entry, pod = self._entries[key], self._pods.get(key)
        if entry.busy:
            return
        stand_in = self._stand_in(entry, pod)
        pod, placed = stand_in or pod, None
        for each in list(entry.placed.values()):
            if placed is None and pod and _belongs_to(each, pod):
                placed = each
            else:
                self._release(entry, each, self._end_of(key, each))
                if each.requeues and each.reported and not self._has_succeeded(key, each):
                    self._cancel(key, entry)  # Its pod will not come back: a new one will.
        if entry.queued and not (placed or self._may_stay_queued(entry.queued, pod)):
            self._cancel(key, entry)
        if pod and pod.spec.node_name:
            self._reconcile_bound(entry, pod, placed, stand_in is not None)
        elif pod and placed:
            self._reconcile_placed(entry, pod, placed)
        elif pod and self._is_ours_to_place(pod):
            self._reconcile_waiting(entry, pod)
        if entry.idle:
            del self._entries[key]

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

    def _reconcile_waiting(self, entry: Entry, pod: Pod) -> None:
        workload = pods.workload_name(pod, self._around)
        message = self._message(pod)
        if isinstance(message, str):
            if entry.queued:
                self._cancel(pod.key, entry)
            self._reporter.pending(pod, message)
            return
        self._warn(entry, pod)
        if entry.queued is None or entry.queued.message != message:
            self._outbox.workloads.setdefault(workload, []).append(message)
        entry.queued = Queued(workload, pod.metadata.uid, pod, message)
        if reason := self._refusals.get(workload) or self._reasons.get(workload):
            self._reporter.pending(pod, reason)

    def _warn(self, entry: Entry, pod: Pod) -> None:
        warnings = self._around.reader.read(pod).warnings
        if warnings and entry.warned != (pod.metadata.uid, warnings):
            entry.warned = (pod.metadata.uid, warnings)
            self._reporter.event(pod, "NotHonoured", "; ".join(warnings))

    def _message(self, pod: Pod) -> pods.Member | str:
        """The pod as the service takes it, or why it cannot be enqueued."""
        around = self._around
        if obstacle := pods.admission_obstacle(pod, around) or pods.claim_obstacle(pod, around):
            return obstacle
        if unjudged := ", ".join(pods.unjudged(pod, around)):
            return f"schedsvc cannot judge {unjudged}"
        for key in pods.claim_keys(pod):
            if key in self._claims.refused:
                return f"claim {key}: {self._claims.refused[key]}"
        try:
            return pods.member(pod, around)
        except ManifestError as error:
            return f"schedsvc cannot judge it: {error}"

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
        is_described = not pods.is_never_reclaimed(pod, self._around)
        placed.described_by = entry.queued.pod if entry.queued and is_described else None
        if wanted() and not placed.doubtful and placed.size == entry.size_of(pod):
            work = self._actions.launch(pod, placed, wanted)
        else:
            work = self._actions.withdraw(pod, placed.node, placed.devices)
        self._start(pod.key, entry, self._finish_launch(pod.key, entry, placed, work))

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
            self._release(entry, placed, AllocationReport.EVENT_DECLINED, outcome.why)
        else:
            self._release(entry, placed, self._end_of(key, placed), outcome.why)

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
            self._release(entry, placed, self._end_of(pod.key, placed), why)
        else:
            entry.busy = True
            decision = placed.nomination or pods.workload_name(pod, self._around)
            self._victims.setdefault(decision, []).append((entry, placed, Victim(pod, why)))

    def _report_changes(self, pod: Pod, placed: Placed) -> None:
        event, ready = pods.running_event(pod), pod.ready
        if not (placed.described_by and facts.same_footprint(placed.described_by, pod)):
            if report := facts.fact(pod, self._around, placed.id):
                self._outbox.reports[placed.id] = facts.in_queue(report, placed.queue)
        elif (placed.reported, placed.ready) != (event, ready):
            report = AllocationReport(id=placed.id, event=event, healthy=ready)
            self._outbox.reports.setdefault(placed.id, report).MergeFrom(report)
        placed.described_by, placed.reported, placed.ready = pod, event, ready

    async def _evict(self, chosen: list[tuple[Entry, Placed, Victim]]) -> None:
        refusals = await self._evictions.evict_together([victim for _, _, victim in chosen])
        for entry, placed, (pod, _) in chosen:
            if pod.key in refusals:
                self._refuse_eviction(placed, refusals[pod.key])
            entry.busy = False
            self._touch([pod.key], urgent=False)

    def _refuse_eviction(self, placed: Placed, why: str) -> None:
        placed.eviction = None
        self._outbox.refused_evictions[placed.id] = AllocationReport(
            id=placed.id, event=AllocationReport.EVENT_EVICTION_REFUSED, message=why[:1000]
        )
        self._wake()

    def _start(self, key: str, entry: Entry, work: Awaitable[None]) -> None:
        async def run() -> None:
            await work
            entry.busy = False
            self._touch([key], urgent=False)

        entry.busy = True
        self._tasks.create_task(run())

    def _release(
        self, entry: Entry, placed: Placed, event: AllocationReport.Event.ValueType, why: str = ""
    ) -> None:
        if entry.placed.pop(placed.id, None):
            self._released.add(placed.id)
            report = AllocationReport(id=placed.id, event=event, message=why[:1000])
            self._outbox.reports[placed.id] = report
            self._wake()

    def _cancel(self, key: str, entry: Entry) -> None:
        entry.queued = None
        self._outbox.cancels.append(key)

    def _is_ours_to_place(self, pod: Pod) -> bool:
        spec = pod.spec
        return self._around.is_ours(pod) and not (
            spec.node_name or spec.scheduling_gates or pod.terminating
        )

    def _may_stay_queued(self, queued: Queued, pod: Pod | None) -> bool:
        return (
            pod is not None
            and self._is_ours_to_place(pod)
            and (queued.uid, queued.workload)
            == (pod.metadata.uid, pods.workload_name(pod, self._around))
        )

    def _enqueue_again(self, keys: Iterable[str]) -> None:
        """Harmless if the service still has them."""
        for key in keys:
            if (entry := self._entries.get(key)) and entry.queued:
                entry.queued.message = None
            self._touch([key])

    def _touch(self, keys: Iterable[str], *, urgent: bool = True) -> None:
        self._stale.update(dict.fromkeys(keys))
        if urgent:
            self._wake()


def _key(allocation: Allocation) -> str:
    return f"{allocation.task.spec.namespace}/{allocation.task.name}"


def _belongs_to(placed: Placed, pod: Pod) -> bool:
    if placed.uid != pod.metadata.uid:
        return False
    if pod.spec.node_name:
        return placed.node == pod.spec.node_name
    return not (pod.terminating or placed.stand_in)
