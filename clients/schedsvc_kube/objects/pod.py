"""Pods."""

from typing import Any

from msgspec import field

from schedsvc_kube.objects.base import (
    Int32,
    Int64,
    LabelSelector,
    NodeSelector,
    NodeSelectorTerm,
    Object,
    Part,
)

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


class Resources(Part):
    irrelevant = "claims"
    requests: dict[str, str] = {}
    limits: dict[str, str] = {}


class Port(Part):
    irrelevant = "name"
    container_port: Int32 = 0
    host_port: Int32 = 0
    host_ip: str = field(default="", name="hostIP")
    protocol: str = ""


class RestartRule(Part):
    irrelevant = "exitCodes"
    action: str = ""


class Container(Part):
    irrelevant = (
        "image command args workingDir envFrom env resizePolicy volumeMounts "
        "volumeDevices livenessProbe readinessProbe startupProbe lifecycle terminationMessagePath "
        "terminationMessagePolicy imagePullPolicy securityContext stdin stdinOnce tty"
    )
    name: str = ""
    resources: Resources = field(default_factory=Resources)
    ports: tuple[Port, ...] = ()
    restart_policy: str = ""
    restart_policy_rules: tuple[RestartRule, ...] = ()

    @property
    def is_sidecar(self) -> bool:
        """Of an init container: whether it keeps running."""
        return self.restart_policy == "Always"


class Toleration(Part):
    irrelevant = "tolerationSeconds"
    key: str = ""
    operator: str = ""
    value: str = ""
    effect: str = ""


class PreferredNodeTerm(Part):
    weight: Int32
    preference: NodeSelectorTerm = field(default_factory=NodeSelectorTerm)


class NodeAffinity(Part):
    required: NodeSelector | None = field(default=None, name=REQUIRED)
    preferred: tuple[PreferredNodeTerm, ...] = field(default=(), name=PREFERRED)


class PodTerm(Part):
    topology_key: str
    label_selector: LabelSelector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    mismatch_label_keys: tuple[str, ...] = ()


class PreferredPodTerm(Part):
    weight: Int32
    pod_affinity_term: PodTerm


class PodAffinity(Part):
    required: tuple[PodTerm, ...] = field(default=(), name=REQUIRED)
    preferred: tuple[PreferredPodTerm, ...] = field(default=(), name=PREFERRED)


class Affinity(Part):
    node_affinity: NodeAffinity = field(default_factory=NodeAffinity)
    pod_affinity: PodAffinity = field(default_factory=PodAffinity)
    pod_anti_affinity: PodAffinity = field(default_factory=PodAffinity)


class Spread(Part):
    max_skew: Int32
    topology_key: str
    when_unsatisfiable: str = "DoNotSchedule"
    label_selector: LabelSelector | None = None
    min_domains: Int32 = 0
    node_affinity_policy: str = "Honor"
    node_taints_policy: str = "Ignore"
    match_label_keys: tuple[str, ...] = ()


class ClaimReference(Part):
    name: str
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class ExtendedResourceMapping(Part):
    irrelevant = None
    resource_name: str = ""


class ExtendedResourceClaim(Part):
    """The claim that a scheduler has made for extended resources that a DeviceClass backs."""

    resource_claim_name: str = ""
    request_mappings: tuple[ExtendedResourceMapping, ...] = ()


class Gate(Part):
    name: str


class PodSpec(Part):
    irrelevant = (
        "ephemeralContainers restartPolicy activeDeadlineSeconds "
        "dnsPolicy serviceAccountName serviceAccount automountServiceAccountToken hostPID hostIPC "
        "shareProcessNamespace securityContext imagePullSecrets hostname subdomain hostAliases "
        "dnsConfig readinessGates enableServiceLinks setHostnameAsFQDN os "
        "hostnameOverride evictionResponders"
    )
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    resources: Resources | None = None
    overhead: dict[str, str] = {}
    node_name: str = ""
    node_selector: dict[str, str] = {}
    affinity: Affinity | None = None
    tolerations: tuple[Toleration, ...] = ()
    topology_spread_constraints: tuple[Spread, ...] = ()
    host_network: bool = False
    host_users: bool = True
    priority: Int32 | None = None
    priority_class_name: str = ""
    preemption_policy: str = ""
    runtime_class_name: str = ""
    scheduler_name: str = ""
    termination_grace_period_seconds: Int64 = 30
    scheduling_gates: tuple[Gate, ...] = ()
    scheduling_group: dict[str, str] = {}
    workload_ref: dict[str, str] = {}
    """What `schedulingGroup` was in 1.35."""
    resource_claims: tuple[ClaimReference, ...] = ()
    volumes: tuple[dict[str, Any], ...] = ()


class Condition(Part):
    irrelevant = None
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: str | None = None


class ContainerStatus(Part):
    irrelevant = None
    name: str = ""
    resources: Resources | None = None
    allocated_resources: dict[str, str] = {}


class ClaimedResource(Part):
    """A node's cpu or memory that comes with a claim's devices."""

    name: str = ""
    quantity: str = "0"
    per_pod: str = "0"
    per_container: str = "0"


class ClaimedResources(Part):
    irrelevant = None
    containers: tuple[str, ...] = ()
    mapping: tuple[ClaimedResource, ...] = ()
    overhead: tuple[ClaimedResource, ...] = ()


class PodStatus(Part):
    irrelevant = None
    phase: str = ""
    start_time: str = ""
    nominated_node_name: str = ""
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    resource_claim_statuses: tuple[ClaimReference, ...] = ()
    extended_resource_claim_status: ExtendedResourceClaim | None = None
    node_allocatable_resource_claim_statuses: tuple[ClaimedResources, ...] = ()
    resources: Resources | None = None
    allocated_resources: dict[str, str] = {}


class Pod(Object):
    namespaced = True
    spec: PodSpec = field(default_factory=PodSpec)
    status: PodStatus = field(default_factory=PodStatus)

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def terminating(self) -> bool:
        return bool(self.metadata.deletion_timestamp)

    @property
    def ready(self) -> bool | None:
        """None until it has started. A hand-written pod that gives no status is taken as ready."""
        if not (self.status.phase or self.admitted):
            return True
        if self.status.phase in ("", "Pending"):
            return None
        found = self.condition("Ready")
        return found.status == "True" if found else not self.admitted

    @property
    def job_key(self) -> str:
        """Empty unless its owner is a Job of Kubernetes' own."""
        owner = self.owner
        is_job = owner and owner.kind == "Job" and owner.api_version in ("", "batch/v1")
        return f"{self.metadata.namespace}/{owner.name}" if owner and is_job else ""

    def condition(self, kind: str) -> Condition | None:
        return next((each for each in self.status.conditions if each.type == kind), None)
