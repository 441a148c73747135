"""Nodes, and the objects that set the terms for pods."""

from typing import Any

from msgspec import field

from schedsvc_kube.objects.base import Int32, Int64, LabelSelector, Metadata, Object, Part
from schedsvc_kube.objects.pod import Pod, PodSpec, Toleration
from schedsvc_kube.objects.storage import PersistentVolumeClaim


class Taint(Part):
    irrelevant = "timeAdded"
    key: str
    effect: str
    value: str = ""


class NodeSpec(Part):
    irrelevant = "podCIDR podCIDRs providerID configSource externalID podPreemptionPolicy"
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class NodeStatus(Part):
    irrelevant = (
        "phase conditions addresses daemonEndpoints nodeInfo images volumesInUse volumesAttached "
        "config runtimeHandlers features"
    )
    capacity: dict[str, str] = {}
    allocatable: dict[str, str] = {}
    declared_features: tuple[str, ...] = ()


class Node(Object):
    spec: NodeSpec = field(default_factory=NodeSpec)
    status: NodeStatus = field(default_factory=NodeStatus)


class Namespace(Object):
    pass


class PriorityClass(Object):
    irrelevant = "apiVersion kind description"
    value: Int32 = 0
    global_default: bool = False
    preemption_policy: str = ""


class RuntimeOverhead(Part):
    pod_fixed: dict[str, str] = {}


class RuntimeScheduling(Part):
    node_selector: dict[str, str] = {}
    tolerations: tuple[Toleration, ...] = ()


class RuntimeClass(Object):
    irrelevant = "apiVersion kind handler"
    overhead: RuntimeOverhead = field(default_factory=RuntimeOverhead)
    scheduling: RuntimeScheduling = field(default_factory=RuntimeScheduling)


class Limit(Part):
    irrelevant = "maxLimitRequestRatio"
    type: str = ""
    min: dict[str, str] = {}
    max: dict[str, str] = {}
    default: dict[str, str] = {}
    default_request: dict[str, str] = {}


class LimitRangeSpec(Part):
    limits: tuple[Limit, ...] = ()


class LimitRange(Object):
    namespaced = True
    spec: LimitRangeSpec = field(default_factory=LimitRangeSpec)


class BudgetSpec(Part):
    selector: LabelSelector | None = None
    min_available: Any = None
    """A number, or a percentage such as "25%". So is the next."""
    max_unavailable: Any = None
    unhealthy_pod_eviction_policy: str = "IfHealthyBudget"


class BudgetStatus(Part):
    irrelevant = "conditions currentHealthy desiredHealthy disruptedPods"
    observed_generation: Int64 = 0
    expected_pods: Int32 = 0
    disruptions_allowed: Int32 = 0


class PodDisruptionBudget(Object):
    namespaced = True
    spec: BudgetSpec = field(default_factory=BudgetSpec)
    status: BudgetStatus = field(default_factory=BudgetStatus)

    def covers(self, pod: Pod) -> bool:
        selector = self.spec.selector
        return (
            selector is not None
            and pod.metadata.namespace == self.metadata.namespace
            and selector.matches(pod.metadata.labels)
        )


class JobStatus(Part):
    irrelevant = None
    failed_indexes: str = ""
    """Such as "1,3-5"."""


class Job(Object):
    """A Job as the bridge follows it. In files it is a `Controller`."""

    namespaced = True
    status: JobStatus = field(default_factory=JobStatus)


class Deployment(Object):
    """The bridge follows it only for its labels and annotations. In files it is a `Controller`."""

    namespaced = True


class ReplicaSet(Object):
    """Followed as a `Deployment` is."""

    namespaced = True


class StatefulSet(Object):
    """Followed as a `Deployment` is."""

    namespaced = True


class LeaseSpec(Part):
    holder_identity: str = ""
    lease_duration_seconds: Int32 = 0
    lease_transitions: Int32 = 0


class Lease(Object):
    namespaced = True
    spec: LeaseSpec = field(default_factory=LeaseSpec)


class PodTemplate(Part):
    metadata: Metadata = field(default_factory=Metadata)
    spec: PodSpec = field(default_factory=PodSpec)


class ControllerSpec(Part):
    irrelevant = None
    replicas: Int32 | None = None
    parallelism: Int32 = 1
    completions: Int32 | None = None
    template: PodTemplate = field(default_factory=PodTemplate)
    volume_claim_templates: tuple[PersistentVolumeClaim, ...] = ()

    @property
    def pod_count(self) -> int:
        """How many run at once."""
        count = self.parallelism if self.replicas is None else self.replicas
        return count if self.completions is None else min(count, self.completions)


class Controller(Object):
    """A Deployment, ReplicaSet, StatefulSet or Job."""

    namespaced = True
    kind: str = ""
    spec: ControllerSpec = field(default_factory=ControllerSpec)

    @property
    def key(self) -> str:
        return f"{self.kind} {self.metadata.namespace}/{self.metadata.name}"

    @property
    def title(self) -> str:
        return self.key
