"""What a node offers and what a pod is charged.

The API server rounds each quantity up to a thousandth. Sums are made in thousandths, and only the
total is rounded up to the contract's unit.
"""

import functools
import math
from collections.abc import Mapping

from schedsvc_client.quantity import INT64_MAX, parse_quantity
from schedsvc_kube.errors import ManifestError, shown
from schedsvc_kube.objects import Node, Pod
from schedsvc_kube.objects.pod import Container, ContainerStatus, PodStatus, Resources

PODS = "pods"
_STANDARD = ("cpu", "memory", "ephemeral-storage")
_HUGE_PAGES = "hugepages-"

_Milli = dict[str, int]


def whole_amount(text: str, field: str) -> int:
    """A quantity in whole units, rounded up."""
    return -(-thousandths(text, field) // 1000)


def node_resources(node: Node) -> dict[str, int]:
    field = "status.allocatable" if node.status.allocatable else "status.capacity"
    listed = node.status.allocatable or node.status.capacity
    return _in_contract_units(
        {name: thousandths(text, f"{field}.{name}") for name, text in listed.items()}, field
    )


def pod_resources(pod: Pod) -> dict[str, int]:
    """The pod's peak, with its overhead and its one place in the node's count of pods."""
    total = _containers_peak(pod)
    if pod.spec.resources:
        requests = _pod_level_requests(pod.spec.resources, total)
        held = _while_resizing(pod, requests, pod.status)
        total |= {name: held.get(name, amount) for name, amount in requests.items()}
    _add_claimed(total, pod)
    _add(total, _read(pod.spec.overhead, "spec.overhead"))
    amounts = _in_contract_units(total, "the sum of its requests")
    return {name: amount for name, amount in amounts.items() if amount} | {PODS: 1}


def _containers_peak(pod: Pod) -> _Milli:
    """Init containers run in turn, each beside the sidecars that were declared before it."""
    running: _Milli = {}
    peak: _Milli = {}
    for index, container in enumerate(pod.spec.init_containers):
        requests = _requests(container, f"spec.initContainers[{index}]")
        if container.is_sidecar:
            _add(running, _resized(pod, container, requests, pod.status.init_container_statuses))
        else:
            _add(requests, running)
            _raise_to(peak, requests)
    for index, container in enumerate(pod.spec.containers):
        requests = _requests(container, f"spec.containers[{index}]")
        _add(running, _resized(pod, container, requests, pod.status.container_statuses))
    _raise_to(peak, running)
    return peak


def _requests(container: Container, path: str) -> _Milli:
    """A limit stands in for a missing request."""
    limits = _read(container.resources.limits, f"{path}.resources.limits")
    return limits | _read(container.resources.requests, f"{path}.resources.requests")


def _resized(
    pod: Pod, container: Container, requests: _Milli, statuses: tuple[ContainerStatus, ...]
) -> _Milli:
    status = next((each for each in statuses if each.name == container.name), None)
    return _while_resizing(pod, requests, status)


def _while_resizing(
    pod: Pod, requests: _Milli, status: ContainerStatus | PodStatus | None
) -> _Milli:
    """During a resize in place, a container or pod holds the larger of its old and new sizes."""
    if status is None or status.resources is None:
        return requests
    held = _read(status.resources.requests, "status: resources.requests")
    _raise_to(held, _read(status.allocated_resources, "status: allocatedResources"))
    pending = pod.condition("PodResizePending")
    if pending is None or pending.reason != "Infeasible":
        _raise_to(held, requests)
    return held


def _add_claimed(total: _Milli, pod: Pod) -> None:
    """Its scheduler has recorded what of the node's own resources its claims' devices take."""
    path = "status.nodeAllocatableResourceClaimStatuses"
    for claim in pod.status.node_allocatable_resource_claim_statuses:
        for each in (*claim.mapping, *claim.overhead):
            amount = thousandths(each.quantity, path) + thousandths(each.per_pod, path)
            amount += thousandths(each.per_container, path) * len(claim.containers)
            _add(total, {each.name: amount})


def _pod_level_requests(resources: Resources, of_containers: _Milli) -> _Milli:
    """A pod's limit stands in for its request, unless containers ask for that CPU or memory."""
    limits = {
        name: amount
        for name, amount in _read(resources.limits, "spec.resources.limits").items()
        if name.startswith(_HUGE_PAGES) or name not in of_containers
    }
    requests = limits | _read(resources.requests, "spec.resources.requests")
    return {
        name: amount
        for name, amount in requests.items()
        if name in ("cpu", "memory") or name.startswith(_HUGE_PAGES)
    }


def _read(quantities: Mapping[str, str], path: str) -> _Milli:
    amounts = {}
    for name, text in quantities.items():
        if name not in _STANDARD and "/" not in name and not name.startswith(_HUGE_PAGES):
            raise ManifestError(
                f"{path}: {shown(name)} is not a resource; expected cpu, memory, "
                "ephemeral-storage, hugepages-SIZE or DOMAIN/NAME"
            )
        amounts[name] = thousandths(text, f"{path}.{name}")
    return amounts


def thousandths(text: str, field: str) -> int:
    try:
        return _parse_milli(text)
    except ValueError as error:
        raise ManifestError(f"{field}: {error}") from None


@functools.lru_cache(maxsize=4096)
def _parse_milli(text: str) -> int:
    value = parse_quantity(text)
    if value < 0:
        raise ValueError(f"{text} is negative")
    return math.ceil(value * 1000)


def _add(total: _Milli, more: _Milli) -> None:
    for name, amount in more.items():
        total[name] = total.get(name, 0) + amount


def _raise_to(peak: _Milli, other: _Milli) -> None:
    for name, amount in other.items():
        peak[name] = max(peak.get(name, 0), amount)


def _in_contract_units(amounts: _Milli, field: str) -> dict[str, int]:
    whole = {name: milli if name == "cpu" else -(-milli // 1000) for name, milli in amounts.items()}
    for name, amount in whole.items():
        if amount > INT64_MAX:
            unit = {"cpu": "thousandths of a core", "memory": "bytes"}.get(name, "units")
            raise ManifestError(f"{field}: {name} is more than {INT64_MAX} {unit}")
    return whole
