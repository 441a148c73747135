"""PodDisruptionBudgets, with the rules of the Eviction API."""

import re
from typing import Any

from schedsvc.v1.disruption_pb2 import DisruptionBudget
from schedsvc_kube.errors import ManifestError, shown
from schedsvc_kube.objects import PodDisruptionBudget
from schedsvc_kube.translate.constraints import label_selector, one_of

_POLICIES = {
    "IfHealthyBudget": DisruptionBudget.UNAVAILABLE_POLICY_IF_ANY_AVAILABLE,
    "AlwaysAllow": DisruptionBudget.UNAVAILABLE_POLICY_ALWAYS,
}
_BOUND = re.compile(r"([0-9]{1,9})|(100|[0-9]{1,2})%")


def has_effect(given: PodDisruptionBudget) -> bool:
    """No selector covers no pod, while an empty one covers the namespace."""
    return given.spec.selector is not None


def budget(given: PodDisruptionBudget) -> DisruptionBudget:
    spec = given.spec
    policy = spec.unhealthy_pod_eviction_policy
    return DisruptionBudget(
        namespace=given.metadata.namespace,
        name=given.metadata.name,
        selector=label_selector(spec.selector, "spec.selector"),
        expected_count=_expected_count(given),
        require_healthy=True,
        unavailable_policy=one_of(_POLICIES, policy, "spec.unhealthyPodEvictionPolicy"),
        exclusive=True,
        **_bound(given),
    )


def _bound(given: PodDisruptionBudget) -> dict[str, Any]:
    spec = given.spec
    if spec.max_unavailable is None:
        field, path, value = "min_available", "spec.minAvailable", spec.min_available or 0
    elif spec.min_available is None:
        field, path, value = "max_unavailable", "spec.maxUnavailable", spec.max_unavailable
    else:
        raise ManifestError("spec: expected minAvailable or maxUnavailable, not both")
    match = _BOUND.fullmatch(str(value))
    if match is None:
        raise ManifestError(f"{path}: expected a number, or 0% to 100%, not {shown(value)}")
    return {field: int(match[1])} if match[1] else {f"{field}_percent": int(match[2])}


def _expected_count(given: PodDisruptionBudget) -> int | None:
    """The controller counts the owners' replicas. With 0, no ready pod may be evicted."""
    if given.spec.min_available is None and given.spec.max_unavailable is None:
        return 0
    if not given.admitted:
        return None
    if given.status.observed_generation < given.metadata.generation:
        return 0
    return None if isinstance(given.spec.min_available, int) else given.status.expected_pods
