"""Pods as tasks, their terms, and bound pods as reports of what runs."""

import contextlib
import dataclasses
import datetime
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from schedsvc.v1.allocation_pb2 import AllocationReport, Assignment
from schedsvc.v1.task_pb2 import Task, TaskSpec, Terms, Workload
from schedsvc_kube.dialects.layout import Layout, Locality
from schedsvc_kube.dialects.reader import Reader
from schedsvc_kube.dialects.reading import Reading
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.objects import Pod, ResourceClaim
from schedsvc_kube.translate import constraints, dra, gpu_pods
from schedsvc_kube.translate.amounts import pod_resources
from schedsvc_kube.translate.extended_resources import as_claim_user
from schedsvc_kube.translate.storage import mounts
from schedsvc_kube.translate.storage.catalog import Catalog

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
    reader: Reader
    storage: Catalog
    scheduler_name: str = ""
    """Empty for files, whose pods are all judged as ours."""

    def is_ours(self, pod: Pod) -> bool:
        return self.scheduler_name in ("", pod.spec.scheduler_name)


class Member(NamedTuple):
    """A pod as the service takes it, with what it says of its gang."""

    task: Task
    terms: Terms
    layout: Layout
    locality: Locality | None


def claim_names(pod: Pod) -> list[str]:
    """The names of its claims, as far as those from templates have been made."""
    if not pod.spec.resource_claims:
        return []
    made = {each.name: each.resource_claim_name for each in pod.status.resource_claim_statuses}
    names = (each.resource_claim_name or made.get(each.name) for each in pod.spec.resource_claims)
    return list(dict.fromkeys(name for name in names if name))


def claim_keys(pod: Pod) -> list[str]:
    return [f"{pod.metadata.namespace}/{name}" for name in claim_names(pod)]


def workload_name(pod: Pod, around: Surroundings) -> str:
    return around.reader.read(pod).workload or pod.key


def member(pod: Pod, around: Surroundings) -> Member:
    """The pod as work to be placed."""
    reading = around.reader.read(pod)
    if reading.faults:
        raise ManifestError(reading.faults[0])
    spec = _footprint(pod, around)
    constraints.add_node_constraints(spec, pod)
    spec.node_name = pod.spec.node_name
    if not (spec.devices or spec.claims or reading.workload):
        constraints.add_default_spread(spec, pod)
    return Member(_task(reading, spec), terms(pod, around), reading.layout, reading.locality)


def terms(pod: Pod, around: Surroundings) -> Terms:
    reading, grace = around.reader.read(pod), pod.spec.termination_grace_period_seconds
    return Terms(
        queue=reading.queue,
        user=reading.user,
        priority=reading.priority,
        min_tasks=reading.layout.min_tasks,
        non_preemptible=not reading.preemptible or is_protected(pod),
        never_preempts=reading.never_preempts,
        critical=(pod.spec.priority or 0) >= SYSTEM_PRIORITY,
        max_runtime_ms=reading.max_runtime_ms,
        resume_cost_ms=reading.resume_cost_ms,
        gang_grace_ms=_gang_grace_ms(reading) if around.is_ours(pod) else None,
        exit_deadline_ms=(min(max(grace, 0), _MAX_GRACE_SECONDS) + _CLEAN_UP_SECONDS) * 1000,
    )


def _gang_grace_ms(reading: Reading) -> int | None:
    """Only for our own pods: another scheduler may start a gang in part, and it is left alone."""
    is_of_a_job = reading.workload and reading.pod.job_key
    return reading.gang_grace_ms or (_JOB_GANG_GRACE_MS if is_of_a_job else None)


def is_never_reclaimed(pod: Pod, around: Surroundings) -> bool:
    """Only a report may say so, and so it holds from the time that the pod is bound."""
    return is_protected(pod) or not (around.is_ours(pod) and around.reader.read(pod).reclaimable)


def workload(name: str, members: Sequence[Member], enqueued: Iterable[Member] = ()) -> Workload:
    """Of new or changed members. Those that are `enqueued` have a say in its terms too."""
    everyone = {each.task.name: each for each in (*enqueued, *members)}
    ranked = sorted(everyone.values(), key=_precedence)
    near = next((each.locality for each in ranked if each.locality), None)
    newest = min(members, key=_precedence)
    built = without_tasks(name, ranked[0].terms, newest.layout, near)
    built.tasks.extend(each.task for each in members)
    if len(ranked) > 1:
        built.terms.min_tasks = newest.terms.min_tasks
        _add_terms_of_others(built.terms, [each.terms for each in ranked])
    return built


def _precedence(member: Member) -> tuple[int, str]:
    return -member.terms.priority, member.task.name


def _add_terms_of_others(terms: Terms, ranked: Sequence[Terms]) -> None:
    """A gang has one set of terms, though perhaps only its leader states them."""
    terms.queue = next((each.queue for each in ranked if each.queue), "")
    terms.user = next((each.user for each in ranked if each.user), "")
    terms.non_preemptible = any(each.non_preemptible for each in ranked)
    terms.never_preempts = any(each.never_preempts for each in ranked)
    for time in ("exit_deadline_ms", "max_runtime_ms"):
        if longest := max(getattr(each, time) for each in ranked):
            setattr(terms, time, longest)


def without_tasks(name: str, terms: Terms, layout: Layout, near: Locality | None) -> Workload:
    built = Workload(name=name, terms=terms, topology=near.message() if near else None)
    layout.write(built)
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
    grants, stated = gpu_pods.adopt_recorded_gpus(spec, pod), terms(pod, around)
    stated.never_reclaimed = is_never_reclaimed(pod, around)
    return AllocationReport(
        id=allocation_id,
        event=running_event(pod),
        healthy=pod.ready,
        assignment=Assignment(
            task=_task(around.reader.read(pod), spec),
            node=pod.spec.node_name,
            devices=grants,
            workload=workload_name(pod, around),
            terms=stated,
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
    yield from around.reader.read(pod).unjudged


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
    return "; ".join(around.reader.read(pod).obstacles) or gpu_pods.count_obstacle(pod)


def _task(reading: Reading, spec: TaskSpec) -> Task:
    metadata = reading.pod.metadata
    return Task(name=metadata.name, spec=spec, reference=metadata.uid, subgroup=reading.subgroup)


def _footprint(pod: Pod, around: Surroundings) -> TaskSpec:
    """What the pod takes from a node, and asks of its neighbours."""
    pod = as_claim_user(pod)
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
    gpu_pods.add_gpu_requests(spec, around.reader.read(pod).with_shares)
    constraints.add_neighbour_constraints(spec, pod)
    return spec


def is_protected(pod: Pod) -> bool:
    """The cluster needs its critical pods, and evicting a node's own pods frees nothing."""
    return (pod.spec.priority or 0) >= SYSTEM_PRIORITY or any(
        owner.kind in ("Node", "DaemonSet") for owner in pod.metadata.owner_references
    )


def _start_time(pod: Pod) -> int | None:
    try:
        start = datetime.datetime.fromisoformat(pod.status.start_time)
    except ValueError:
        return None
    return max(int(start.replace(tzinfo=start.tzinfo or datetime.UTC).timestamp()), 0) * 1000
