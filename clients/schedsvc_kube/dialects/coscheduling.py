"""The PodGroup and ElasticQuota of kubernetes-sigs/scheduler-plugins."""

from typing import Any

from msgspec import field

from schedsvc.v1.queue_pb2 import Queue
from schedsvc_kube.dialects import values
from schedsvc_kube.dialects.base import Dialect, Group, Kind, Progress, QueueRules, QueueSource
from schedsvc_kube.dialects.layout import Layout
from schedsvc_kube.dialects.reading import Reading
from schedsvc_kube.objects import Pod
from schedsvc_kube.objects.base import Int32, Part

_VERSION = "scheduling.x-k8s.io/v1alpha1"
_GROUP = "scheduling.x-k8s.io/pod-group"
_OLD_GROUP = "pod-group.scheduling.sigs.k8s.io"


class PodGroupSpec(Part):
    """A gang is placed whole at once, so it needs no estimate of its size and no timeout."""

    irrelevant = "minResources scheduleTimeoutSeconds"
    min_member: Int32 = 0


class PodGroup(Group):
    """A gang with one minimum."""

    spec: PodGroupSpec = field(default_factory=PodGroupSpec)

    def wanted_status(self, progress: Progress) -> dict[str, Any]:
        minimum, done = max(self.spec.min_member, 1), progress.succeeded
        if done >= minimum and not (progress.bound or progress.waiting):
            phase = "Finished"
        elif progress.running + done >= minimum:
            phase = "Running"
        else:
            phase = "Scheduling" if progress.bound + done >= minimum else "Pending"
        return {"phase": phase, "running": progress.running, "succeeded": done}


class ElasticQuotaSpec(Part):
    """What a namespace is guaranteed, and what it may never pass."""

    min: dict[str, Any] = {}
    max: dict[str, Any] = {}


class ElasticQuota(QueueSource):
    """A queue that is named for its namespace, and is that one's default."""

    namespaced = True
    spec: ElasticQuotaSpec = field(default_factory=ElasticQuotaSpec)

    @property
    def queue_name(self) -> str:
        return self.metadata.namespace

    def rules(self) -> QueueRules:
        quota = values.queue_amounts(self.spec.min, "spec.min")
        limit = values.queue_amounts(self.spec.max, "spec.max")
        queue = Queue(name=self.queue_name, quota=quota, limit=limit)
        return QueueRules(queue, namespaces=(), default_for=(self.queue_name,))


class Coscheduling(Dialect):
    """Pods name their PodGroup in a label."""

    gang_prefix = "podgroup"
    kinds = (Kind(PodGroup, _VERSION, "PodGroup"), Kind(ElasticQuota, _VERSION, "ElasticQuota"))
    pod_labels = frozenset({_GROUP})

    def gang_name(self, pod: Pod) -> str:
        return pod.metadata.labels.get(_GROUP, "")

    def read_gang(self, reading: Reading, name: str) -> None:
        if group := reading.find_group(PodGroup, name):
            reading.layout = Layout(group.spec.min_member)

    def read(self, reading: Reading) -> None:
        labels = reading.pod.metadata.labels
        if not reading.workload and (_OLD_GROUP in labels or f"{_OLD_GROUP}/name" in labels):
            reading.unjudged.append(f"label {_OLD_GROUP} (it is now {_GROUP})")
