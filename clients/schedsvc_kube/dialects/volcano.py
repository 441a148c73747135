"""Volcano."""

from collections.abc import Iterator
from typing import Any

from msgspec import field

from schedsvc.v1.queue_pb2 import Queue
from schedsvc_kube.dialects import values
from schedsvc_kube.dialects.base import (
    Dialect,
    Group,
    Kind,
    Operated,
    Progress,
    QueueRules,
    QueueSource,
    Role,
)
from schedsvc_kube.dialects.hypernodes import Fabric, HyperNode, NetworkTopology
from schedsvc_kube.dialects.known import Known
from schedsvc_kube.dialects.layout import Layout
from schedsvc_kube.dialects.priority import use_priority_class
from schedsvc_kube.dialects.reading import Reading, source_name
from schedsvc_kube.objects import Namespace, Node, Pod
from schedsvc_kube.objects.base import Int32, Metadata, Part
from schedsvc_kube.objects.cluster import PodTemplate

_VERSION = "scheduling.volcano.sh/v1beta1"
_GROUP = "scheduling.k8s.io/group-name"
_OTHER_GROUP = "scheduling.volcano.sh/group-name"
_QUEUE = "scheduling.volcano.sh/queue-name"
_MIN_MEMBER = "scheduling.volcano.sh/group-min-member"
_JOB_QUEUE = "volcano.sh/queue-name"
_JOB = "volcano.sh/job-name"
_TASK = "volcano.sh/task-spec"
_PREEMPTABLE = "volcano.sh/preemptable"
_NUMA_POLICY = "volcano.sh/numa-topology-policy"
_NETWORK_MODE = "volcano.sh/network-topology-mode"
_NETWORK_TIER = "volcano.sh/network-topology-highest-tier"
_BOOKKEEPING = (
    "job-namespace job-version task-index partition-id template-uid createdByJobTemplate "
    "createdByJobFlow job-retry-count job-type"
)
# Volcano's device plugin gives these only to pods that Volcano's scheduler has annotated.
_GPU_SHARES = ("volcano.sh/vgpu-", "volcano.sh/gpu-")
_ROOT = "root"


class VolcanoGroupSpec(Part):
    """A gang is placed whole at once, so it needs no estimate of its size."""

    irrelevant = "minResources"
    min_member: Int32 = 0
    min_task_member: dict[str, Int32] = {}
    queue: str = ""
    priority_class_name: str = ""
    network_topology: NetworkTopology | None = None
    sub_group_policy: tuple[Any, ...] = ()


class VolcanoPodGroup(Group):
    """The PodGroup of scheduling.volcano.sh."""

    usual_scheduler = "volcano"
    spec: VolcanoGroupSpec = field(default_factory=VolcanoGroupSpec)

    def wanted_status(self, progress: Progress) -> dict[str, Any]:
        """Volcano's controllers make no pods until the phase has left Pending."""
        minimum, done = max(self.spec.min_member, 1), progress.succeeded
        if not any(progress) and self.status.get("phase") == "Completed":
            return {}
        if done >= minimum and not (progress.bound or progress.waiting):
            phase = "Completed"
        else:
            phase = "Running" if progress.bound + done >= minimum else "Inqueue"
        return {"phase": phase, "running": progress.running, "succeeded": done}


class Guarantee(Part):
    """What a queue keeps even while it is idle."""

    resource: dict[str, Any] = {}


class VolcanoQueueSpec(Part):
    """Its amounts are Kubernetes' quantities."""

    irrelevant = "extendClusters type"
    parent: str = ""
    weight: Int32 = 1
    priority: Int32 = 0
    deserved: dict[str, Any] = {}
    guarantee: Guarantee = field(default_factory=Guarantee)
    capability: dict[str, Any] = {}
    reclaimable: bool = True
    affinity: dict[str, dict[str, Any]] = {}
    dequeue_strategy: str = ""


class VolcanoQueueStatus(Part):
    """Volcano's controller writes it."""

    irrelevant = None
    state: str = ""


class VolcanoQueue(QueueSource):
    """The Queue of scheduling.volcano.sh."""

    spec: VolcanoQueueSpec = field(default_factory=VolcanoQueueSpec)
    status: VolcanoQueueStatus = field(default_factory=VolcanoQueueStatus)

    @property
    def queue_name(self) -> str:
        return "" if self.metadata.name == _ROOT else self.metadata.name

    def rules(self) -> QueueRules:
        spec = self.spec
        kept = values.queue_amounts(spec.guarantee.resource, "spec.guarantee.resource")
        deserved = values.queue_amounts(spec.deserved, "spec.deserved")
        queue = Queue(
            name=self.queue_name,
            parent="" if spec.parent == _ROOT else spec.parent,
            quota=kept | {key: max(amount, kept.get(key, 0)) for key, amount in deserved.items()},
            limit=values.queue_amounts(spec.capability, "spec.capability"),
            weight=spec.weight,
            priority=spec.priority,
        )
        rules = QueueRules(queue, reclaimable=spec.reclaimable)
        if self.status.state in ("Closing", "Closed"):
            rules.obstacle = "is closed"
        if kept:
            rules.warnings.append("spec.guarantee is lent out while it is idle, and then reclaimed")
        if spec.dequeue_strategy == "fifo":
            rules.warnings.append("spec.dequeueStrategy is not honoured: later work may backfill")
        terms = [name for each in spec.affinity.values() for name in each if each[name]]
        if any(name.startswith("required") for name in terms):
            rules.unjudged.append("its affinity to node groups")
        elif terms:
            rules.warnings.append("spec.affinity is not honoured")
        return rules


class VolcanoTask(Part):
    """The pods of one template."""

    irrelevant = None
    name: str = ""
    replicas: Int32 = 0
    min_available: Int32 | None = None
    template: PodTemplate = field(default_factory=PodTemplate)
    partition_policy: Any = None
    topology_policy: str = ""


class VolcanoJobSpec(Part):
    """Most of it is copied to the Job's PodGroup."""

    irrelevant = None
    scheduler_name: str = ""
    min_available: Int32 = 0
    queue: str = ""
    priority_class_name: str = ""
    network_topology: NetworkTopology | None = None
    tasks: tuple[VolcanoTask, ...] = ()
    volumes: tuple[Any, ...] = ()


class VolcanoJob(Operated):
    """The Job of batch.volcano.sh."""

    spec: VolcanoJobSpec = field(default_factory=VolcanoJobSpec)

    def named_tasks(self) -> dict[str, VolcanoTask]:
        return {each.name or f"default{at}": each for at, each in enumerate(self.spec.tasks)}

    def roles(self) -> Iterator[Role]:
        job = self.metadata.name
        for name, task in self.named_tasks().items():
            marks = {_JOB: job, _TASK: name}
            annotations = marks | {_GROUP: job}
            if task.topology_policy not in ("", "none"):
                annotations[_NUMA_POLICY] = task.topology_policy
            yield Role(f"{job}-{name}", task.template, task.replicas, marks, annotations)

    def scheduler_names(self) -> set[str]:
        return {name or self.spec.scheduler_name for name in super().scheduler_names()}


def _group_of(job: VolcanoJob, _: Known) -> VolcanoPodGroup:
    """The PodGroup that its controller would make."""
    minimums = {
        name: task.replicas if task.min_available is None else task.min_available
        for name, task in job.named_tasks().items()
    }
    spec = VolcanoGroupSpec(
        job.spec.min_available or sum(minimums.values()),
        minimums,
        job.spec.queue,
        job.spec.priority_class_name,
        job.spec.network_topology,
        tuple(task.partition_policy for task in job.spec.tasks if task.partition_policy),
    )
    return VolcanoPodGroup(Metadata(job.metadata.name, namespace=job.metadata.namespace), {}, spec)


def _layout(group: VolcanoPodGroup, _: Known) -> Layout:
    """As in Volcano, the tasks' minimums count only if the group's own covers them."""
    spec = group.spec
    minimums = spec.min_task_member
    if sum(minimums.values()) > spec.min_member:
        minimums = dict.fromkeys(minimums, 0)  # A gang that runs cannot do away with its subgroups.
    return Layout.of_roles(minimums, spec.min_member) if minimums else Layout(spec.min_member)


class Volcano(Dialect):
    """Pods name their PodGroup in an annotation."""

    gang_prefix = "volcano"
    kinds = (
        Kind(VolcanoPodGroup, _VERSION, "PodGroup"),
        Kind(VolcanoQueue, _VERSION, "Queue"),
        Kind(VolcanoJob, "batch.volcano.sh/v1alpha1", "Job"),
        Kind(HyperNode, "topology.volcano.sh/v1alpha1", "HyperNode"),
    )
    domains = ("volcano.sh",)
    understood = frozenset(
        {_QUEUE, _MIN_MEMBER, _JOB_QUEUE, _JOB, _TASK, _PREEMPTABLE, _NETWORK_MODE, _NETWORK_TIER}
        | {"scheduling.volcano.sh/group-min-resources"}
        | {f"volcano.sh/{name}" for name in _BOOKKEEPING.split()}
    )
    pod_annotations = frozenset({_GROUP, _OTHER_GROUP})
    namespace_annotations = frozenset({_QUEUE})
    node_sources = (HyperNode,)

    def node_labels(self, node: Node, known: Known) -> dict[str, str]:
        return known.overall(HyperNode, Fabric).labels_of(node)

    def gang_name(self, pod: Pod) -> str:
        annotations = pod.metadata.annotations
        return annotations.get(_GROUP) or annotations.get(_OTHER_GROUP, "")

    def read_gang(self, reading: Reading, name: str) -> None:
        metadata, known = reading.pod.metadata, reading.known
        reading.subgroup = metadata.annotations.get(_TASK) or metadata.labels.get(_TASK, "")
        job = None if reading.pod.admitted else reading.beside(VolcanoJob, name)
        if job:
            reading.join(known.derived(job, _group_of))
            if job.spec.volumes:
                reading.unjudged.append("the spec.volumes of its Job")
        else:
            reading.find_group(VolcanoPodGroup, name)
        if not isinstance(group := reading.group, VolcanoPodGroup):
            return
        reading.layout = known.derived(group, _layout)
        use_priority_class(reading, group.spec.priority_class_name)
        if group.spec.sub_group_policy:
            reading.unjudged.append("the subGroupPolicy of its PodGroup")

    def read(self, reading: Reading) -> None:
        group = reading.group if isinstance(reading.group, VolcanoPodGroup) else None
        reading.queue = (group and group.spec.queue) or _queue(reading) or reading.queue
        if text := reading.stated(_PREEMPTABLE):
            reading.preemptible = values.switch(text, _PREEMPTABLE)
        reading.gang_with_siblings(_MIN_MEMBER)
        if reading.annotation("sla-waiting-time"):
            reading.warnings.append("annotation sla-waiting-time is not honoured")
        if wish := (group and group.spec.network_topology) or _stated_network_topology(reading):
            _read_network_topology(reading, wish)
        for container in reading.pod.spec.containers:
            for name in container.resources.limits | container.resources.requests:
                if name.startswith(_GPU_SHARES):
                    reading.unjudged.append(f"resource {name} (use HAMi's nvidia.com/gpumem)")


def _queue(reading: Reading) -> str:
    if named := reading.stated(_QUEUE) or reading.stated(_JOB_QUEUE):
        return named
    namespace = reading.get(Namespace, reading.pod.metadata.namespace)
    return namespace.metadata.annotations.get(_QUEUE, "") if namespace and not reading.queue else ""


def _stated_network_topology(reading: Reading) -> NetworkTopology | None:
    mode, tier = reading.stated(_NETWORK_MODE), reading.stated(_NETWORK_TIER)
    if not (mode or tier):
        return None
    highest = values.count(tier, _NETWORK_TIER, 2**31 - 1) if tier else None
    return NetworkTopology((mode or "hard").lower(), highest)


def _read_network_topology(reading: Reading, wish: NetworkTopology) -> None:
    reading.sources.append(source_name(HyperNode))
    reading.locality = reading.known.overall(HyperNode, Fabric).locality(wish)
    if reading.locality is None:
        told = reading.obstacles if wish.mode == "hard" else reading.warnings
        told.append("no HyperNode is of a tier that its network topology allows")
