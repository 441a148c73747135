"""NVIDIA's KAI Scheduler."""

import math
from typing import Any

from msgspec import field
from msgspec.structs import replace

from schedsvc.v1.queue_pb2 import Queue
from schedsvc_kube.dialects import values
from schedsvc_kube.dialects.base import Dialect, Group, Kind, Progress, QueueRules, QueueSource
from schedsvc_kube.dialects.known import Known
from schedsvc_kube.dialects.layout import Layout, Locality, Section, locality
from schedsvc_kube.dialects.priority import use_priority_class
from schedsvc_kube.dialects.reading import GANG, Reading
from schedsvc_kube.durations import duration_ms
from schedsvc_kube.errors import ManifestError, shown
from schedsvc_kube.objects import Object, Pod
from schedsvc_kube.objects.base import Int32, Part
from schedsvc_kube.objects.pod import Container
from schedsvc_kube.translate.gpu_nodes import GPU, MAX_GPUS
from schedsvc_kube.translate.gpu_pods import MEMORY, MEMORY_PERCENT

_QUEUE = "kai.scheduler/queue"
_OLD_QUEUE = "runai/queue"
_GROUP = "pod-group-name"
_MIN_MEMBER = "kai.scheduler/batch-min-member"
_NODE_POOL = "kai.scheduler/node-pool"
_SUBGROUP = "kai.scheduler/subgroup-name"
_PREEMPTIBILITY = "kai.scheduler/preemptibility"
_TOPOLOGY = "kai.scheduler/topology"
_REQUIRED = "kai.scheduler/topology-required-placement"
_PREFERRED = "kai.scheduler/topology-preferred-placement"
_SEGMENT_REQUIRED = "kai.scheduler/segment-topology-required-placement"
_TOP_OWNER = "kai.scheduler/top-owner-metadata"
_FRACTION, _MEMORY, _CARDS = "gpu-fraction", "gpu-memory", "gpu-fraction-num-devices"
_CONTAINER = "gpu-fraction-container-name"
# KAI's pod grouper makes gangs of their pods, and no dialect here does.
_GROUPED_OWNERS = {"MPIJob", "TFJob", "XGBoostJob", "JAXJob", "PaddleJob", "PodClique"}
_DEFAULT_QUEUE = "default-queue"
_PROTECTED_FROM_PRIORITY = 100
_USUAL_QUEUE_PRIORITY = 100
_UNLIMITED = -1
# Our key for each of KAI's resources, and how many of our units make one of its.
_UNITS = {"gpu": (GPU, 1000), "cpu": ("cpu", 1), "memory": ("memory", 10**6)}


class Level(Part):
    """A level of a Topology."""

    node_label: str


class TopologySpec(Part):
    """The widest level comes first."""

    levels: tuple[Level, ...] = ()


class KaiTopology(Object):
    """The node labels that divide a cluster."""

    spec: TopologySpec = field(default_factory=TopologySpec)


class TopologyConstraint(Part):
    """Levels of a Topology, each named by its node label."""

    topology: str = ""
    required_topology_level: str = ""
    preferred_topology_level: str = ""

    def locality(self, known: Known) -> Locality | None:
        found = known.of(KaiTopology).get(self.topology)
        levels = [level.node_label for level in found.spec.levels] if found else []
        return locality(self.required_topology_level, self.preferred_topology_level, levels)


class SubGroup(Part):
    """A part of a PodGroup."""

    name: str
    parent: str = ""
    min_member: Int32 | None = None
    min_sub_group: Int32 | None = None
    topology_constraint: TopologyConstraint = field(default_factory=TopologyConstraint)


class KaiGroupSpec(Part):
    """A gang, with its terms."""

    irrelevant = "markUnschedulable schedulingBackoff parallelism completions backoffLimit"
    min_member: Int32 = 0
    min_sub_group: Int32 | None = None
    queue: str = ""
    priority_class_name: str = ""
    preemptibility: str = ""
    topology_constraint: TopologyConstraint = field(default_factory=TopologyConstraint)
    sub_groups: tuple[SubGroup, ...] = ()


_NO_GROUP = KaiGroupSpec()


class KaiPodGroup(Group):
    """The PodGroup of scheduling.run.ai."""

    spec: KaiGroupSpec = field(default_factory=KaiGroupSpec)

    def wanted_status(self, progress: Progress) -> dict[str, Any]:
        """A gang is bound whole, so one bound pod tells that it has started."""
        return {"phase": "Running" if progress.bound or progress.succeeded else "Pending"}


class Allowance(Part):
    """A queue's numbers for one resource. They may have fractions."""

    quota: Any = None
    limit: Any = None
    over_quota_weight: Any = None


class KaiQueueSpec(Part):
    """The resources are "gpu", "cpu" and "memory"."""

    irrelevant = "displayName"
    parent_queue: str = ""
    priority: Int32 = _USUAL_QUEUE_PRIORITY
    preempt_min_runtime: str | None = None
    reclaim_min_runtime: str | None = None
    resources: dict[str, Allowance] = {}


class KaiQueue(QueueSource):
    """The Queue of scheduling.run.ai."""

    spec: KaiQueueSpec = field(default_factory=KaiQueueSpec)

    def rules(self) -> QueueRules:
        spec = self.spec
        priority = max(spec.priority - _USUAL_QUEUE_PRIORITY, -(2**31))
        queue = Queue(name=self.queue_name, parent=spec.parent_queue, priority=priority)
        rules = QueueRules(queue)
        for name in sorted(spec.resources.keys() - _UNITS.keys()):
            rules.warnings.append(f"spec.resources.{name} is not honoured")
        self._add_resources(rules)
        runtimes = {
            duration_ms(spec.preempt_min_runtime, "spec.preemptMinRuntime") or 0,
            duration_ms(spec.reclaim_min_runtime, "spec.reclaimMinRuntime") or 0,
        }
        queue.min_runtime_ms = max(runtimes)
        if len(runtimes) > 1:
            rules.warnings.append(
                "the longer minimum runtime holds for preemption and reclaim alike"
            )
        return rules

    def _add_resources(self, rules: QueueRules) -> None:
        queue, weights = rules.queue, []
        for name, (key, scale) in _UNITS.items():
            given, path = self.spec.resources.get(name, Allowance()), f"spec.resources.{name}"
            for out, part in ((queue.quota, "quota"), (queue.limit, "limit")):
                if (amount := _amount(getattr(given, part), scale, f"{path}.{part}")) is not None:
                    out[key] = amount
            weights.append(_amount(given.over_quota_weight, 1000, f"{path}.overQuotaWeight"))
        if GPU not in queue.quota and self.spec.resources.get("gpu", Allowance()).quota is not None:
            rules.warnings.append("a GPU quota of -1 guarantees nothing: its GPUs may be reclaimed")
        if stated := [each for each in weights if each is not None]:
            queue.weight = math.ceil(stated[0] / 1000)
            if any(each != queue.weight * 1000 for each in stated):
                note = f"a queue has one whole overQuotaWeight, which is taken as {queue.weight}"
                rules.warnings.append(note)


def _amount(value: Any, scale: int, path: str) -> int | None:
    if value is None or (found := values.number(value, path)) == _UNLIMITED:
        return None
    if not 0 <= found * scale <= 2**62:
        raise ManifestError(f"{path}: expected an amount, or -1 for no bound, not {shown(value)}")
    return math.ceil(found * scale)


class Kai(Dialect):
    """Its general words, such as the label "project", count only beside one that is KAI's alone."""

    gang_prefix = "kai"
    kinds = (
        Kind(KaiPodGroup, "scheduling.run.ai/v2alpha2", "PodGroup"),
        Kind(KaiQueue, "scheduling.run.ai/v2", "Queue"),
        Kind(KaiTopology, "kai.scheduler/v1alpha1", "Topology"),
    )
    domains = ("kai.scheduler",)
    understood = frozenset(
        {_QUEUE, _NODE_POOL, _MIN_MEMBER, _PREEMPTIBILITY, _TOP_OWNER}
        | {_TOPOLOGY, _REQUIRED, _PREFERRED, _SEGMENT_REQUIRED}
    )
    pod_labels = frozenset({_SUBGROUP})
    pod_annotations = frozenset({_GROUP, _FRACTION, _MEMORY, _CARDS, _CONTAINER})

    def gang_name(self, pod: Pod) -> str:
        return pod.metadata.annotations.get(_GROUP, "")

    def read_gang(self, reading: Reading, name: str) -> None:
        reading.subgroup = reading.pod.metadata.labels.get(_SUBGROUP, "")
        if group := reading.find_group(KaiPodGroup, name):
            for topology in reading.known.derived(group, _topologies):
                _look_for_topology(reading, topology)
            reading.layout = reading.known.derived(group, _layout)

    def read(self, reading: Reading) -> None:
        reading.gang_with_siblings(_MIN_MEMBER)
        _read_terms(reading)
        required, preferred = reading.stated(_REQUIRED), reading.stated(_PREFERRED)
        if (required or preferred) and reading.layout.locality is None:
            topology = reading.stated(_TOPOLOGY) or ""
            _look_for_topology(reading, topology)
            constraint = TopologyConstraint(topology, required or "", preferred or "")
            reading.locality = constraint.locality(reading.known)
        if reading.stated(_SEGMENT_REQUIRED) and not isinstance(reading.group, KaiPodGroup):
            reading.unjudged.append(
                f"annotation {_SEGMENT_REQUIRED} (write subGroups in a PodGroup)"
            )
        if pool := reading.stated(_NODE_POOL):
            reading.unjudged += _node_pool_unjudged(reading.pod, pool)
        _read_share(reading)


def _topologies(group: KaiPodGroup, _: Known) -> list[str]:
    parts: tuple[KaiGroupSpec | SubGroup, ...] = (group.spec, *group.spec.sub_groups)
    return sorted({each.topology_constraint.topology for each in parts} - {""})


def _look_for_topology(reading: Reading, name: str) -> None:
    if name and reading.get(KaiTopology, name) is None:
        reading.warnings.append(f"Topology {name} was not found, so each level stands alone")


def _layout(group: KaiPodGroup, known: Known) -> Layout:
    spec = group.spec
    parents = {each.parent for each in spec.sub_groups}
    sections = tuple(
        Section(
            each.name,
            1 if each.min_member is None and each.name not in parents else each.min_member,
            each.parent,
            each.min_sub_group,
            each.topology_constraint.locality(known),
        )
        for each in spec.sub_groups
    )
    near = spec.topology_constraint.locality(known)
    return Layout(spec.min_member, sections, spec.min_sub_group, near)


def _node_pool_unjudged(pod: Pod, pool: str) -> list[str]:
    if pod.spec.node_selector.get(_NODE_POOL) == pool:
        return []
    return [f"label {_NODE_POOL} (repeat it in the pod's nodeSelector)"]


def _read_terms(reading: Reading) -> None:
    group = reading.group if isinstance(reading.group, KaiPodGroup) else None
    spec = group.spec if group else _NO_GROUP
    queue = spec.queue or _queue_label(reading)
    preemptibility = spec.preemptibility or reading.stated(_PREEMPTIBILITY)
    if not (queue or group or preemptibility):
        return
    if not reading.workload:
        _hold_for_gang(reading)
    has_default = _DEFAULT_QUEUE in reading.known.of(KaiQueue)
    reading.queue = queue or reading.queue or (_DEFAULT_QUEUE if has_default else "")
    use_priority_class(
        reading, spec.priority_class_name or reading.label("priorityClassName") or ""
    )
    if not preemptibility:
        reading.preemptible = reading.priority < _PROTECTED_FROM_PRIORITY
    elif preemptibility in ("preemptible", "non-preemptible"):
        reading.preemptible = preemptibility == "preemptible"
    else:
        problem = f"expected preemptible or non-preemptible, not {shown(preemptibility)}"
        raise ManifestError(f"preemptibility: {problem}")


def _hold_for_gang(reading: Reading) -> None:
    for owner in (holder.owner for holder in reading.holders):
        if owner and owner.kind in _GROUPED_OWNERS and reading.may_be_a_gang:
            reading.obstacles.append(
                f"KAI's pod grouper has not made a gang of its {owner.kind}: name a PodGroup, "
                f'or write {GANG}: "false"'
            )


def _queue_label(reading: Reading) -> str:
    """The top owner's label beats the pod's."""
    for holder in (*reversed(reading.owners), reading.pod):
        if queue := holder.metadata.labels.get(_QUEUE):
            return queue
    if queue := reading.stated(_QUEUE) or reading.stated(_OLD_QUEUE):
        return queue
    if project := reading.label("project"):
        name = "-".join(filter(None, (project, reading.stated(_NODE_POOL))))
        return name if name in reading.known.of(KaiQueue) else ""
    return ""


def _read_share(reading: Reading) -> None:
    """KAI's own binder gives such a pod its card. Without that, only HAMi's device plugin can, and
    the kubelet calls a device plugin only for a container that asks for its resource."""
    pod = reading.pod
    annotations = pod.metadata.annotations
    if _FRACTION not in annotations and _MEMORY not in annotations:
        return
    key = _FRACTION if _FRACTION in annotations else _MEMORY
    container = _sharing_container(pod)
    asked = (container.resources.requests | container.resources.limits).get(GPU)
    if asked is None and pod.spec.node_name:
        return  # KAI bound it, and its reservation pod holds the whole card.
    cards = values.count(annotations.get(_CARDS) or asked or "1", _CARDS, MAX_GPUS)
    if asked is None or values.number(asked, GPU) != cards:
        reading.obstacles.append(
            f"nothing would give it the share that {key} asks for: add `{GPU}: {cards}` to the "
            f"limits of container {container.name}, and it gets its share on a node with HAMi"
        )
    if annotations.get("mps", "").lower() == "true":
        reading.warnings.append("annotation mps is not honoured: HAMi shares a card without MPS")
    limits = container.resources.limits | {GPU: str(cards)} | _share_as_resource(annotations)
    sharing = replace(container, resources=replace(container.resources, limits=limits))
    spec = replace(
        pod.spec,
        containers=tuple(sharing if e is container else e for e in pod.spec.containers),
        init_containers=tuple(sharing if e is container else e for e in pod.spec.init_containers),
    )
    reading.with_shares = replace(pod, spec=spec)


def _sharing_container(pod: Pod) -> Container:
    name = pod.metadata.annotations.get(_CONTAINER)
    for container in pod.spec.containers + pod.spec.init_containers:
        if not name or container.name == name:
            return container
    raise ManifestError(f"{_CONTAINER}: there is no container {shown(name)}")


def _share_as_resource(annotations: dict[str, str]) -> dict[str, str]:
    if _FRACTION not in annotations:
        return {MEMORY: str(values.count(annotations[_MEMORY], _MEMORY, 2**31 - 1))}
    if _MEMORY in annotations:
        raise ManifestError(f"{_FRACTION} and {_MEMORY} exclude each other")
    text = annotations[_FRACTION]
    if not 0 < (fraction := values.number(text, _FRACTION)) <= 1:
        raise ManifestError(f"{_FRACTION}: expected more than 0 and at most 1, not {shown(text)}")
    return {MEMORY_PERCENT: str(math.ceil(fraction * 100))}
