"""Pods as tasks, their terms, and bound pods as reports of what runs."""

import contextlib
import dataclasses
import datetime
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from schedsvc.v1.allocation_pb2 import AllocationReport, Assignment
from schedsvc.v1.task_pb2 import Task, TaskSpec, Terms, Workload
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.objects import Pod, PodGroup, ResourceClaim
from schedsvc_kube.translate import constraints, dra, gangs, gpu_pods
from schedsvc_kube.translate.amounts import pod_resources
from schedsvc_kube.translate.storage import mounts
from schedsvc_kube.translate.storage.catalog import Catalog

GROUP_LABEL = "scheduling.x-k8s.io/pod-group"
QUEUE_LABEL = "schedsvc.io/queue"
PREEMPTIBLE_LABEL = "schedsvc.io/preemptible"
SYSTEM_PRIORITY = 2_000_000_000
# After its grace period, a kubelet still has to kill a pod, unmount its volumes and say so.
_CLEAN_UP_SECONDS = 30
_MAX_GRACE_SECONDS = 10**9
# The Job controller may wait ten minutes before it replaces a pod that keeps failing.
_JOB_GANG_GRACE_MS = 15 * 60_000


@dataclasses.dataclass(frozen=True)
class Surroundings:
    """The objects that pods refer to, by "namespace/name"."""

    claims: Mapping[str, ResourceClaim]
    groups: Mapping[str, PodGroup]
    storage: Catalog
    scheduler_name: str = ""
    """Empty for files, whose pods are all judged as ours."""

    def is_ours(self, pod: Pod) -> bool:
        return self.scheduler_name in ("", pod.spec.scheduler_name)


def claim_names(pod: Pod) -> list[str]:
    """The names of its claims, as far as those from templates have been made."""
    if not pod.spec.resource_claims:
        return []
    made = {each.name: each.resource_claim_name for each in pod.status.resource_claim_statuses}
    names = (each.resource_claim_name or made.get(each.name) for each in pod.spec.resource_claims)
    return list(dict.fromkeys(name for name in names if name))


def claim_keys(pod: Pod) -> list[str]:
    return [f"{pod.metadata.namespace}/{name}" for name in claim_names(pod)]


def group_key(pod: Pod) -> str:
    name = pod.metadata.labels.get(GROUP_LABEL)
    return f"{pod.metadata.namespace}/{name}" if name else ""


def workload_name(pod: Pod) -> str:
    group = group_key(pod)
    return f"podgroup/{group}" if group else pod.key


def task(pod: Pod, around: Surroundings) -> Task:
    """The pod as work to be placed."""
    spec = _footprint(pod, around)
    constraints.add_node_constraints(spec, pod)
    spec.node_name = pod.spec.node_name
    if not (spec.devices or spec.claims or group_key(pod)):
        constraints.add_default_spread(spec, pod)
    return Task(name=pod.metadata.name, spec=spec, reference=pod.metadata.uid)


def terms(pod: Pod, around: Surroundings) -> Terms:
    group = around.groups.get(group_key(pod))
    priority, grace = pod.spec.priority or 0, pod.spec.termination_grace_period_seconds
    found = Terms(
        queue=pod.metadata.labels.get(QUEUE_LABEL, ""),
        priority=priority,
        min_tasks=max(group.spec.min_member, 1) if group else 1,
        non_preemptible=_is_protected(pod),
        never_preempts=pod.spec.preemption_policy == "Never",
        critical=priority >= SYSTEM_PRIORITY,
        never_reclaimed=not around.is_ours(pod),
    )
    if grace is not None:
        found.exit_deadline_ms = (min(max(grace, 0), _MAX_GRACE_SECONDS) + _CLEAN_UP_SECONDS) * 1000
    if group and gangs.job_key(pod):
        found.gang_grace_ms = _JOB_GANG_GRACE_MS
    return found


def workload(name: str, members: Sequence[tuple[Task, Terms]]) -> Workload:
    """A gang has one set of terms: those of its member with the highest priority."""
    if len(members) == 1:
        return Workload(name=name, tasks=[members[0][0]], terms=members[0][1])
    _, best = min(members, key=lambda member: (-member[1].priority, member[0].name))
    built = Workload(name=name, tasks=[task for task, _ in members], terms=best)
    if slowest := max(terms.exit_deadline_ms for _, terms in members):
        built.terms.exit_deadline_ms = slowest
    return built


def as_nominee(pod: Pod) -> Pod | None:
    """A pod that waits for its victims to leave a node, as a stand-in that holds its room there.

    Its claims and volumes are left out: its scheduler has yet to choose them.
    """
    node = pod.status.nominated_node_name
    if not node or pod.spec.node_name or pod.terminating or pod.finished:
        return None
    return replace(
        pod,
        spec=replace(pod.spec, node_name=node, resource_claims=(), volumes=()),
        status=replace(pod.status, phase="Pending"),
    )


def report(pod: Pod, around: Surroundings, allocation_id: str) -> AllocationReport:
    """A bound pod as a fact."""
    spec = _footprint(pod, around)
    # These matter only if it is moved. A rule of a later Kubernetes must not hide what it uses.
    with contextlib.suppress(ManifestError):
        constraints.add_node_constraints(spec, pod)
    grants = gpu_pods.adopt_recorded_gpus(spec, pod)
    return AllocationReport(
        id=allocation_id,
        event=running_event(pod),
        healthy=pod.ready,
        assignment=Assignment(
            task=Task(name=pod.metadata.name, spec=spec, reference=pod.metadata.uid),
            node=pod.spec.node_name,
            devices=grants,
            workload=workload_name(pod),
            terms=terms(pod, around),
        ),
        start_time_unix_ms=_start_time(pod),
    )


def running_event(pod: Pod) -> AllocationReport.Event.ValueType:
    return AllocationReport.EVENT_STOPPING if pod.terminating else AllocationReport.EVENT_RUNNING


def unjudged(pod: Pod, around: Surroundings) -> Iterator[str]:
    """The constraints that `task` leaves out."""
    yield from mounts.unjudged(pod, around.storage)
    for key in claim_keys(pod):
        if claim := around.claims.get(key):
            yield from (f"claim {key} ({feature})" for feature in dra.unjudged_features(claim))
    yield from constraints.unjudged_tolerations(pod)
    if pod.spec.scheduling_group or pod.spec.workload_ref:
        yield "its scheduling group"
    if "mig" in pod.metadata.annotations.get("nvidia.com/vgpu-mode", ""):
        yield "annotation nvidia.com/vgpu-mode (MIG)"


def claim_obstacle(pod: Pod, around: Surroundings) -> str:
    """Why its claims keep the pod off every node, if they do."""
    made = {each.name for each in pod.status.resource_claim_statuses}
    for each in pod.spec.resource_claims:
        if each.resource_claim_template_name and each.name not in made:
            return f"no claim has been made from the template {each.resource_claim_template_name}"
    for key in claim_keys(pod):
        claim = around.claims.get(key)
        if claim and claim.metadata.deletion_timestamp:
            return f"claim {key} is being deleted"
    return mounts.obstacle(pod, around.storage)


def admission_obstacle(pod: Pod, around: Surroundings) -> str:
    """Why the pod is not to be placed yet, wherever it might fit."""
    if pod.spec.scheduling_gates:
        gates = ", ".join(gate.name for gate in pod.spec.scheduling_gates)
        return f"it waits for its scheduling gates: {gates}"
    group = group_key(pod)
    if group and group not in around.groups:
        return f"its PodGroup {group} was not found"
    return gpu_pods.count_obstacle(pod)


def _footprint(pod: Pod, around: Surroundings) -> TaskSpec:
    """What the pod takes from a node, and asks of its neighbours."""
    resources = pod_resources(pod)
    spec = TaskSpec(
        namespace=pod.metadata.namespace,
        labels=pod.metadata.labels,
        resources={
            name: amount
            for name, amount in resources.items()
            if name not in gpu_pods.RESOURCE_NAMES
        },
    )
    for name in claim_names(pod):
        claim = around.claims.get(f"{pod.metadata.namespace}/{name}")
        if claim is None or dra.is_known_to_service(claim):
            spec.claims.append(name)
    mounts.add_volumes(spec, pod, around.storage)
    gpu_pods.add_gpu_requests(spec, pod)
    constraints.add_neighbour_constraints(spec, pod)
    return spec


def _is_protected(pod: Pod) -> bool:
    """The cluster needs its critical pods, and evicting a node's own pods frees nothing."""
    return (
        pod.metadata.labels.get(PREEMPTIBLE_LABEL) == "false"
        or (pod.spec.priority or 0) >= SYSTEM_PRIORITY
        or any(owner.kind in ("Node", "DaemonSet") for owner in pod.metadata.owner_references)
    )


def _start_time(pod: Pod) -> int | None:
    try:
        start = datetime.datetime.fromisoformat(pod.status.start_time)
    except ValueError:
        return None
    return max(int(start.replace(tzinfo=start.tzinfo or datetime.UTC).timestamp()), 0) * 1000
