"""Bound pods as facts for the service."""

import secrets
from collections.abc import Mapping

import structlog
from msgspec.structs import replace

from schedsvc.v1.allocation_pb2 import AllocationReport
from schedsvc_kube.dialects.native import CHARGED_QUEUE
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.objects import Pod
from schedsvc_kube.translate import pods
from schedsvc_kube.translate.amounts import pod_resources

Size = tuple[int, int]
"""CPU and memory, which are all that a resize can change."""

_WRITTEN_AT_BIND = (CHARGED_QUEUE, "hami.io/")
_log = structlog.get_logger()


def new_allocation_id(pod: Pod) -> str:
    """An id names one attempt, and a pod is reported anew if its node is lost and comes back."""
    return f"{pod.metadata.uid}.{secrets.token_hex(4)}"


def stand_in(pod: Pod, around: pods.Surroundings) -> Pod | None:
    """What keeps the room of a pod that another scheduler has nominated."""
    theirs = pod.status.nominated_node_name and not around.is_ours(pod)
    return pods.as_nominee(pod) if theirs else None


def fact(pod: Pod, around: pods.Surroundings, allocation_id: str) -> AllocationReport | None:
    """A fault in the pod's annotations or affinity must not hide the room that it takes."""
    try:
        return pods.report(pod, around, allocation_id)
    except ManifestError as error:
        _log.warning("only a pod's resources are counted", pod=pod.key, error=str(error))
        return bare_fact(pod, around, allocation_id)


def bare_fact(pod: Pod, around: pods.Surroundings, allocation_id: str) -> AllocationReport | None:
    metadata = replace(pod.metadata, labels={}, annotations={})
    spec = replace(
        pod.spec,
        affinity=None,
        node_selector={},
        tolerations=(),
        topology_spread_constraints=(),
        volumes=(),
    )
    try:
        return pods.report(replace(pod, metadata=metadata, spec=spec), around, allocation_id)
    except ManifestError as error:
        _log.error("a pod is not counted", pod=pod.key, error=str(error))
        return None


def in_queue(report: AllocationReport, queue: str) -> AllocationReport:
    """A running pod stays in the queue that the service has it in, if it has it."""
    if queue:
        report.assignment.terms.queue = queue
    return report


def size(pod: Pod) -> Size | None:
    try:
        return size_in(pod_resources(pod))
    except ManifestError:
        return None


def size_in(resources: Mapping[str, int]) -> Size:
    return resources.get("cpu", 0), resources.get("memory", 0)


def same_footprint(one: Pod, other: Pod) -> bool:
    """Whether two versions of a pod take the same room, on the same terms."""
    return one is other or _changeable_parts(one) == _changeable_parts(other)


def _changeable_parts(pod: Pod) -> tuple[object, ...]:
    statuses = pod.status.init_container_statuses + pod.status.container_statuses
    resize = pod.condition("PodResizePending")
    return (
        pod.metadata.labels,
        {k: v for k, v in pod.metadata.annotations.items() if not k.startswith(_WRITTEN_AT_BIND)},
        pod.spec.containers,
        pod.spec.init_containers,
        pod.spec.resources and (pod.spec.resources, pod.status.resources),
        pod.spec.resources and pod.status.allocated_resources,
        pod.status.resource_claim_statuses,
        [each for each in statuses if each.resources],
        resize and resize.reason,
    )
