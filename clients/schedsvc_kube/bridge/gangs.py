"""Follows each gang's pods, so that the service hears of the members that are done."""

from collections.abc import Iterator

from schedsvc.v1.task_pb2 import Workload
from schedsvc_kube.bridge.cluster import Cluster
from schedsvc_kube.objects import Job, Pod
from schedsvc_kube.translate import gangs, pods

_ByGang = dict[str, dict[str, Pod]]


class Gangs:
    """The service counts the exits that it is told of, but a bridge may have been away for some."""

    def __init__(self, cluster: Cluster) -> None:
        self._around, self._jobs = cluster.around, cluster.jobs.objects
        self._live: _ByGang = {}
        self._succeeded: _ByGang = {}
        self._stale: set[str] = set()
        cluster.pods.listeners.append(lambda old, new: self._index(self._live, old, new))
        cluster.succeeded.listeners.append(lambda old, new: self._index(self._succeeded, old, new))
        cluster.jobs.listeners.append(self._job_changed)

    def add_done_members(self, workload: Workload) -> None:
        if live := self._live.get(workload.name):
            succeeded = self._succeeded.get(workload.name, {}).values()
            minimum = workload.terms.min_tasks
            done = gangs.done_members(live.values(), succeeded, self._jobs, minimum)
            workload.succeeded_tasks.extend(done)

    def touch_all(self) -> None:
        self._stale.update(self._live)

    def take_news(self) -> Iterator[Workload]:
        """Workloads without tasks, for the gangs with members that the service may have missed."""
        stale, self._stale = self._stale, set()
        for name in sorted(stale & self._live.keys()):
            terms = (pods.terms(pod, self._around) for pod in self._live[name].values())
            workload = Workload(name=name, terms=max(terms, key=lambda each: each.priority))
            self.add_done_members(workload)
            if workload.succeeded_tasks:
                yield workload

    def _index(self, index: _ByGang, old: Pod | None, new: Pod | None) -> None:
        if old and (name := self._gang_of(old)):
            del index[name][old.key]
            if not index[name]:
                del index[name]
        if new and (name := self._gang_of(new)):
            index.setdefault(name, {})[new.key] = new

    def _gang_of(self, pod: Pod) -> str:
        counts = pods.group_key(pod) and not pod.terminating and self._around.is_ours(pod)
        return pods.workload_name(pod) if counts else ""

    def _job_changed(self, old: Job | None, new: Job | None) -> None:
        if old and new and old.status != new.status:
            self._stale.update(
                name
                for name, members in self._live.items()
                if any(gangs.job_key(pod) == new.key for pod in members.values())
            )
