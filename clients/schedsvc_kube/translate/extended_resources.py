"""Extended resources that a DeviceClass backs.

On a node that does not advertise such a resource, a pod gets devices of the class instead, through
a claim that is made for it and named in its status.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping

from msgspec.structs import replace

from schedsvc_kube.objects import DeviceClass, Pod, ResourceClaim
from schedsvc_kube.objects.base import Metadata
from schedsvc_kube.objects.pod import (
    ClaimReference,
    Container,
    ExtendedResourceClaim,
    ExtendedResourceMapping,
)
from schedsvc_kube.objects.resource import ClaimSpec, DeviceClaim, ExactRequest, Request
from schedsvc_kube.translate.amounts import pod_resources

_IMPLICIT = "deviceclass.resource.kubernetes.io/"


def backing_classes(classes: Iterable[DeviceClass]) -> dict[str, str]:
    """Names of classes by resource. Of two classes that name one resource, the newer wins."""
    by_name = sorted(classes, key=lambda each: each.key, reverse=True)
    return {
        resource: each.key
        for each in sorted(by_name, key=lambda each: each.metadata.creation_timestamp)
        for resource in (_IMPLICIT + each.key, each.spec.extended_resource_name)
        if resource
    }


def claim_for(pod: Pod, backed: Mapping[str, str]) -> tuple[Pod, ResourceClaim] | None:
    """The claim for what a pod asks of these resources, and the pod with a status that names it."""
    asked = {name: n for name, n in sorted(pod_resources(pod).items()) if name in backed}
    if not asked:
        return None
    requests = tuple(
        Request(f"request-{index}", ExactRequest(backed[name], count=count))
        for index, (name, count) in enumerate(asked.items())
    )
    # No claim of a cluster has a colon in its name.
    metadata = Metadata(f"{pod.metadata.name}::extended", namespace=pod.metadata.namespace)
    made = ExtendedResourceClaim(metadata.name, tuple(map(ExtendedResourceMapping, asked)))
    status = replace(pod.status, extended_resource_claim_status=made)
    return replace(pod, status=status), ResourceClaim(metadata, ClaimSpec(DeviceClaim(requests)))


def as_claim_user(pod: Pod) -> Pod:
    """The pod as if it had asked for its claim, and not for the resources that the claim meets."""
    made = pod.status.extended_resource_claim_status
    if made is None:
        return pod
    met = {each.resource_name for each in made.request_mappings}
    spec = replace(
        pod.spec,
        containers=tuple(_without(met, pod.spec.containers)),
        init_containers=tuple(_without(met, pod.spec.init_containers)),
        resource_claims=(*pod.spec.resource_claims, ClaimReference(":", made.resource_claim_name)),
    )
    return replace(pod, spec=spec, status=replace(pod.status, extended_resource_claim_status=None))


def _without(names: Collection[str], containers: Iterable[Container]) -> Iterator[Container]:
    for container in containers:
        given = container.resources
        requests, limits = (
            {name: amount for name, amount in each.items() if name not in names}
            for each in (given.requests, given.limits)
        )
        yield replace(container, resources=replace(given, requests=requests, limits=limits))
