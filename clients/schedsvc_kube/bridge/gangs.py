"""Follows each gang's pods, so that the service hears of what holds for the gang as a whole."""

import functools
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from schedsvc.v1.task_pb2 import Workload
from schedsvc_kube.bridge.cluster import Cluster
from schedsvc_kube.dialects.reader import gang_of_workload, kin_of
from schedsvc_kube.objects import Job, Pod
from schedsvc_kube.translate import gangs, pods


class _Index(NamedTuple):
    pods: dict[str, dict[str, Pod]]
    """By gang and key."""
    gangs: dict[str, str]
    """By the pod's key."""


class Gangs:
    """The service counts the exits that it is told of, but a bridge may have been away for some."""

    def __init__(self, cluster: Cluster) -> None:
        self._around, self._jobs = cluster.around, cluster.jobs.objects
        self._reader = cluster.around.reader
        live, succeeded = _Index(self._reader.known.members, {}), _Index({}, {})
        self._live, self._succeeded = live.pods, succeeded.pods
        self._stale: set[str] = set()
        self.listeners: list[Callable[[str], None]] = []
        """Each is called with the name of a gang, when one of its pods has changed."""
        cluster.pods.listeners.append(functools.partial(self._index, live))
        cluster.succeeded.listeners.append(functools.partial(self._index, succeeded))
        cluster.jobs.listeners.append(self._job_changed)

    def pods_of(self, gang: str) -> tuple[Collection[Pod], Collection[Pod]]:
        """Those of any scheduler that are live, and those that have succeeded."""
        return self._live.get(gang, {}).values(), self._succeeded.get(gang, {}).values()

    def touch_all(self) -> None:
        self._stale.update(self._live)

    def take_news(self) -> Iterator[Workload]:
        """Workloads without tasks, for the gangs with members that the service may have missed."""
        stale, self._stale = self._stale, set()
        for gang in sorted(stale & self._live.keys()):
            ours = filter(self._around.is_ours, self._live[gang].values())
            readings = sorted(map(self._reader.read, ours), key=lambda each: each.priority)
            for name, best in {each.workload: each for each in readings if each.workload}.items():
                stated = (each.locality for each in readings if each.workload == name)
                near, terms = next(filter(None, stated), None), pods.terms(best.pod, self._around)
                workload = pods.without_tasks(name, terms, best.layout, near)
                self.add_done_members(workload)
                if workload.succeeded_tasks:
                    yield workload

    def add_done_members(self, workload: Workload) -> None:
        live, succeeded = self.pods_of(gang_of_workload(workload.name))
        if live:
            gangs.add_done_members(workload, live, succeeded, self._jobs, self._reader)

    def _index(self, index: _Index, old: Pod | None, new: Pod | None) -> None:
        left = index.gangs.pop(old.key, "") if old else ""
        came = kin_of(new) if new and not new.terminating else ""
        if new and came:
            index.gangs[new.key] = came
            index.pods.setdefault(came, {})[new.key] = new
        if old and left and left != came:
            del index.pods[left][old.key]
            if not index.pods[left]:
                del index.pods[left]
        for gang in filter(None, {left, came}):
            self._reader.changed(Pod)
            for listener in self.listeners:
                listener(gang)

    def _job_changed(self, old: Job | None, new: Job | None) -> None:
        if old and new and old.status != new.status:
            self._stale.update(
                name
                for name, members in self._live.items()
                if any(pod.job_key == new.key for pod in members.values())
            )
