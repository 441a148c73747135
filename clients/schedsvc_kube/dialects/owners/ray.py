"""RayCluster: the head and the least of each worker group are one gang."""

from collections.abc import Iterator

from msgspec import field

from schedsvc_kube.dialects import values
from schedsvc_kube.dialects.base import Dialect, Kind, Operated, Role
from schedsvc_kube.dialects.known import Known
from schedsvc_kube.dialects.layout import Layout
from schedsvc_kube.dialects.priority import use_priority_class
from schedsvc_kube.dialects.reading import Reading
from schedsvc_kube.objects import Pod
from schedsvc_kube.objects.base import Int32, Part
from schedsvc_kube.objects.cluster import PodTemplate

_CLUSTER, _GROUP, _NODE_TYPE = "ray.io/cluster", "ray.io/group", "ray.io/node-type"
_PRIORITY_CLASS = "ray.io/priority-class-name"
_HEAD = "headgroup"


class HeadGroup(Part):
    """The one pod that leads."""

    irrelevant = None
    template: PodTemplate = field(default_factory=PodTemplate)


class WorkerGroup(Part):
    """Each of its replicas is `numOfHosts` pods."""

    irrelevant = None
    group_name: str
    replicas: Int32 = 0
    min_replicas: Int32 = 0
    max_replicas: Int32 = 2**31 - 1
    num_of_hosts: Int32 = 1
    suspend: bool = False
    template: PodTemplate = field(default_factory=PodTemplate)

    def pod_count(self, replicas: int) -> int:
        bounded = min(max(replicas, self.min_replicas), self.max_replicas)
        return 0 if self.suspend else bounded * self.num_of_hosts


class RayClusterSpec(Part):
    """A head, and groups of workers."""

    irrelevant = None
    enable_in_tree_autoscaling: bool = False
    head_group_spec: HeadGroup = field(default_factory=HeadGroup)
    worker_group_specs: tuple[WorkerGroup, ...] = ()


class RayCluster(Operated):
    """The RayCluster of ray.io, which a RayJob or a RayService makes too."""

    spec: RayClusterSpec = field(default_factory=RayClusterSpec)

    def roles(self) -> Iterator[Role]:
        name = self.metadata.name
        labels = {_CLUSTER: name, _GROUP: _HEAD, _NODE_TYPE: "head"}
        yield Role(f"{name}-head", self.spec.head_group_spec.template, 1, labels)
        for group in self.spec.worker_group_specs:
            labels = {_CLUSTER: name, _GROUP: group.group_name, _NODE_TYPE: "worker"}
            size = group.pod_count(group.replicas)
            yield Role(f"{name}-{group.group_name}-worker", group.template, size, labels)


def _layout(cluster: RayCluster, _: Known) -> Layout:
    """What an autoscaler has added is extra."""
    scales = cluster.spec.enable_in_tree_autoscaling
    workers = {
        group.group_name: group.pod_count(0 if scales else group.replicas)
        for group in cluster.spec.worker_group_specs
    }
    return Layout.of_roles({_HEAD: 1} | workers)


class RayClusters(Dialect):
    """Pods are owned by their RayCluster."""

    gang_prefix = "raycluster"
    kinds = (Kind(RayCluster, "ray.io/v1", "RayCluster"),)

    def gang_name(self, pod: Pod) -> str:
        owner = pod.owner
        return owner.name if owner and owner.kind == "RayCluster" else ""

    def read_gang(self, reading: Reading, name: str) -> None:
        reading.subgroup = reading.pod.metadata.labels.get(_GROUP, "")
        if cluster := reading.find_owner(RayCluster, name):
            reading.layout = reading.known.derived(cluster, _layout)

    def read(self, reading: Reading) -> None:
        """This holds too if the pods name a PodGroup."""
        if self.gang_name(reading.pod):
            reading.gang_grace_ms = values.FOR_EVER_MS  # Ray goes on working with fewer workers.
            if reading.group is None:
                use_priority_class(reading, reading.label(_PRIORITY_CLASS) or "")
