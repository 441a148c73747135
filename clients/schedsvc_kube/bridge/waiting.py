"""Enqueues the pods that have no place, and tells them why they wait."""

import functools
from collections.abc import Iterable, Iterator, Mapping

from schedsvc.v1.device_pb2 import Claim
from schedsvc.v1.queue_pb2 import WorkloadStatus
from schedsvc.v1.task_pb2 import Workload
from schedsvc_kube.bridge import metrics
from schedsvc_kube.bridge.cluster import Cluster
from schedsvc_kube.bridge.feed import Feed
from schedsvc_kube.bridge.gangs import Gangs
from schedsvc_kube.bridge.mirror import Mirror
from schedsvc_kube.bridge.records import Entry, Queued
from schedsvc_kube.bridge.reporter import Reporter
from schedsvc_kube.dialects.reading import source_name
from schedsvc_kube.dialects.registry import GANG_PREFIXES
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.objects import Object, Pod
from schedsvc_kube.translate import pods
from schedsvc_kube.translate.storage import mounts


class Waiting:
    """Knows what each such pod depends on, and marks it as stale when that changes."""

    def __init__(
        self,
        cluster: Cluster,
        gangs: Gangs,
        claims: Feed[Claim],
        mirror: Mirror,
        reporter: Reporter,
    ) -> None:
        self._pods, self._nodes = cluster.pods.objects, cluster.nodes.objects
        self._around, self._gangs, self._claims = cluster.around, gangs, claims
        self._mirror, self._reporter = mirror, reporter
        self._arrivals: dict[str, list[pods.Member]] = {}
        self._redescribed: set[str] = set()
        # By workload: why it is pending, and why the service would not take it.
        self._reasons: dict[str, str] = {}
        self._refusals: dict[str, str] = {}
        # Pods by the objects and workloads that they depend on, and the reverse.
        self._dependents: dict[str, set[str]] = {}
        self._dependencies: dict[str, set[str]] = {}
        cluster.claims.listeners.append(functools.partial(self._claim_changed, "claim/"))
        cluster.storage.claims.listeners.append(functools.partial(self._claim_changed, "volume/"))
        for view in cluster.views.values():
            view.listeners.append(self._source_changed)
        gangs.listeners.append(self._members_changed)

    def includes(self, pod: Pod) -> bool:
        """Whether the pod is ours to place."""
        spec = pod.spec
        return self._around.is_ours(pod) and not (
            spec.node_name or spec.scheduling_gates or pod.terminating
        )

    def may_stay(self, queued: Queued, pod: Pod | None) -> bool:
        return (
            pod is not None
            and self.includes(pod)
            and (queued.uid, queued.workload)
            == (pod.metadata.uid, pods.workload_name(pod, self._around))
        )

    def reconcile(self, entry: Entry, pod: Pod) -> None:
        key, reading = pod.key, self._around.reader.read(pod)
        workload, message = reading.workload or key, self._message(pod)
        self._depend(key, self._dependencies_of(pod))
        if isinstance(message, str):
            if entry.queued:
                self._mirror.cancel(key, entry)
            self._reporter.pending(pod, message)
            return
        if reading.warnings and entry.warned != (pod.metadata.uid, reading.warnings):
            entry.warned = (pod.metadata.uid, reading.warnings)
            self._reporter.event(pod, "NotHonoured", "; ".join(reading.warnings))
        if entry.queued is None or entry.queued.message != message:
            self._arrivals.setdefault(workload, []).append(message)
        reclaimable = not pods.is_never_reclaimed(pod, self._around)
        entry.queued = Queued(workload, pod.metadata.uid, pod, message, reclaimable)
        if reason := self._refusals.get(workload) or self._reasons.get(workload):
            self._reporter.pending(pod, reason)

    def forget(self, key: str) -> None:
        """Of a pod that is bound or gone."""
        if key in self._dependencies:
            self._depend(key, set())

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

    # What the service is to be told.

    def take_workloads(self) -> dict[str, Workload]:
        """Those with new or changed pods, and the gangs that have other news."""
        self._restate_gangs()
        arrivals, self._arrivals = self._arrivals, {}
        workloads = {each.name: each for each in self._gangs.take_news()}
        for name, members in arrivals.items():
            workloads[name] = pods.workload(name, members, self._enqueued_in(name))
            self._gangs.add_done_members(workloads[name])
        return workloads

    def _enqueued_in(self, workload: str) -> Iterator[pods.Member]:
        for key in self._dependents.get(workload, ()):
            entry = self._mirror.entries.get(key)
            if entry and entry.queued and entry.queued.message:
                yield entry.queued.message

    def _restate_gangs(self) -> None:
        """A running gang that is scaled down must not be evicted for lack of its old minimum.

        Enqueue needs a task, and leaves a placed one alone.
        """
        while self._redescribed:
            for pod in self._gangs.pods_of(self._redescribed.pop())[0]:
                workload = pods.workload_name(pod, self._around)
                if workload not in self._arrivals and self._runs_undisturbed(pod):
                    message = self._message(pod)
                    if not isinstance(message, str):
                        self._arrivals[workload] = [message]
                self._follow_subgroup(pod)

    def _follow_subgroup(self, pod: Pod) -> None:
        """A member that the new description puts in another subgroup is reported again."""
        entry = self._mirror.entries.get(pod.key)
        for placed in entry.placed.values() if entry else ():
            if placed.subgroup != self._around.reader.read(pod).subgroup:
                placed.described_by = None
                self._mirror.touch([pod.key])

    def _runs_undisturbed(self, pod: Pod) -> bool:
        entry = self._mirror.entries.get(pod.key)
        return (
            self._around.is_ours(pod)
            and pod.spec.node_name in self._nodes
            and any(
                each.described_by is pod and each.reported and not each.evicted
                for each in (entry.placed.values() if entry else ())
            )
        )

    # What the service says.

    def hear(self, workload: WorkloadStatus, removed: bool = False) -> None:
        if removed:
            self._reasons.pop(workload.name, None)
            self._mirror.enqueue_again(self._dependents.get(workload.name, ()))
            return
        reason, found = workload.reason.message, workload.preemption.message
        reason += f"; preemption: {found}" if reason and found else ""
        if self._reasons.get(workload.name, "") != reason:
            self._reasons[workload.name] = reason
            self._mirror.touch(self._dependents.get(workload.name, ()), urgent=False)

    def note_answers(self, sent: Iterable[str], refused: Mapping[str, str]) -> None:
        """Of workloads that were enqueued."""
        for workload in sent:
            self._refusals.pop(workload, None)
        for workload, why in refused.items():
            self._refusals[workload] = f"schedsvc refuses it: {why}"
            self._mirror.touch(self._dependents.get(workload, ()))

    def retry_refused(self) -> None:
        """A workload may have been refused for want of a queue that has been made since."""
        refusals, self._refusals = self._refusals, {}
        for workload in refusals:
            self._mirror.enqueue_again(self._dependents.get(workload, ()))

    # What the cluster says.

    def reconsider(self) -> None:
        """The queues have changed, which may bear on any pod that waits."""
        found = filter(None, map(self._pods.get, self._dependencies))
        oldest_first = sorted(found, key=lambda pod: pod.metadata.creation_timestamp)
        self._mirror.touch(pod.key for pod in oldest_first)
        self.retry_refused()

    def _source_changed(self, old: Object | None, new: Object | None) -> None:
        """An object that a dialect has looked for. It may move pods to another workload."""
        if (changed := new or old) and not (old and new and new.says_the_same_as(old)):
            names = (source_name(type(changed), changed.key), source_name(type(changed)))
            self._mirror.touch(key for name in names for key in self._dependents.get(name, ()))
            if old and new and type(new) in GANG_PREFIXES:
                self._redescribed.add(f"{GANG_PREFIXES[type(new)]}/{new.key}")

    def _members_changed(self, gang: str) -> None:
        """A dialect may have looked among them for the pod that describes the gang."""
        self._mirror.touch(self._dependents.get(source_name(Pod, gang), ()), urgent=False)

    def _claim_changed(self, prefix: str, old: Object | None, new: Object | None) -> None:
        if changed := new or old:
            self._mirror.touch(self._dependents.get(prefix + changed.key, ()))

    def _dependencies_of(self, pod: Pod) -> set[str]:
        reading = self._around.reader.read(pod)
        # A lone pod's workload is named "namespace/name", with one slash; these have two.
        return {
            reading.workload or pod.key,
            *(f"claim/{key}" for key in pods.claim_keys(pod)),
            *(f"volume/{each.key}" for each in mounts.ephemeral_mounts(pod)),
            *reading.sources,
        }

    def _depend(self, key: str, names: set[str]) -> None:
        before = self._dependencies.pop(key, set())
        if names:
            self._dependencies[key] = names
        for name in before - names:
            self._dependents[name].discard(key)
            if not self._dependents[name]:
                del self._dependents[name]
        for name in names - before:
            self._dependents.setdefault(name, set()).add(key)
        metrics.PENDING.set(len(self._dependencies))
