"""Follows each gang's pods, so that the service hears of what holds for the gang as a whole."""

from collections.abc import Collection, Iterator, Sequence

from schedsvc.v1.task_pb2 import Workload
from schedsvc_kube.bridge.cluster import Cluster
from schedsvc_kube.dialects.layout import Locality
from schedsvc_kube.dialects.reader import gang_of, gang_of_workload
from schedsvc_kube.objects import Job, Pod
from schedsvc_kube.translate import gangs, pods

_ByGang = dict[str, dict[str, Pod]]


class Gangs:
    """The service counts the exits that it is told of, but a bridge may have been away for some."""

    def __init__(self, cluster: Cluster) -> None:
        self._around, self._jobs = cluster.around, cluster.jobs.objects
        self._reader = cluster.around.reader
        self._live: _ByGang = self._reader.known.members
        self._succeeded: _ByGang = {}
        self._stale: set[str] = set()
        # By gang and workload: the last topology that a member stated, and that member's name.
        self._localities: dict[str, dict[str, tuple[Locality, str]]] = {}
        cluster.pods.listeners.append(lambda old, new: self._index(self._live, old, new))
        cluster.succeeded.listeners.append(lambda old, new: self._index(self._succeeded, old, new))
        cluster.jobs.listeners.append(self._job_changed)

    def pods_of(self, gang: str) -> tuple[Collection[Pod], Collection[Pod]]:
        """Those of any scheduler that are live, and those that have succeeded."""
        return self._live.get(gang, {}).values(), self._succeeded.get(gang, {}).values()

    def workload(self, name: str, members: Sequence[pods.Member]) -> Workload:
        """For members that have just come, with what the earlier ones have said and done."""
        built, gang = pods.workload(name, members), gang_of_workload(name)
        if gang in self._live:
            near = self._locality(self._localities.setdefault(gang, {}), name, members)
            if near and not built.HasField("topology"):
                built.topology.CopyFrom(near.message())
            self._add_done_members(built)
        return built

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
                self._add_done_members(workload)
                if workload.succeeded_tasks:
                    yield workload

    def _add_done_members(self, workload: Workload) -> None:
        live, succeeded = self.pods_of(gang_of_workload(workload.name))
        gangs.add_done_members(workload, live, succeeded, self._jobs, self._reader)

    @staticmethod
    def _locality(
        kept: dict[str, tuple[Locality, str]], name: str, members: Sequence[pods.Member]
    ) -> Locality | None:
        """Perhaps only the leader states a topology. It holds until that pod takes it back."""
        for each in members:
            if each.locality:
                kept[name] = (each.locality, each.task.name)
            elif name in kept and kept[name][1] == each.task.name:
                del kept[name]
        return kept[name][0] if name in kept else None

    def _index(self, index: _ByGang, old: Pod | None, new: Pod | None) -> None:
        left, came = (gang_of(pod) if pod and not pod.terminating else "" for pod in (old, new))
        if new and came:
            index.setdefault(came, {})[new.key] = new
        if old and left and left != came:
            del index[left][old.key]
            if not index[left]:
                del index[left]
            if left not in self._live:
                self._localities.pop(left, None)
        if left or came:
            self._reader.changed(Pod)

    def _job_changed(self, old: Job | None, new: Job | None) -> None:
        if old and new and old.status != new.status:
            self._stale.update(
                name
                for name, members in self._live.items()
                if any(gangs.job_key(pod) == new.key for pod in members.values())
            )
