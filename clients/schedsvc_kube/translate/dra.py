"""Dynamic resource allocation: classes and claims. `device_pools` has the slices."""

from collections.abc import Iterator

from schedsvc.v1 import device_pb2 as pb
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.objects import DeviceClass, ResourceClaim
from schedsvc_kube.objects.resource import (
    DeviceToleration,
    ExactRequest,
    Request,
    Result,
)
from schedsvc_kube.translate.constraints import one_of
from schedsvc_kube.translate.device_pools import TAINT_EFFECTS, quantities
from schedsvc_kube.translate.gpu_nodes import GPU

# Those GPUs belong to a device plugin, and no claim can have them.
_ONLY_PUBLISHED_DEVICES = f'device.driver != "{GPU}"'

MAX_CLAIM_DEVICES, MAX_CLAIM_USERS = 32, 256
"""The API server refuses a longer allocation or `reservedFor`."""
_ANY_NODE = "*"


def device_class(given: DeviceClass) -> pb.DeviceClass:
    selectors = (selector.cel.expression for selector in given.spec.selectors)
    return pb.DeviceClass(name=given.key, selectors=[_ONLY_PUBLISHED_DEVICES, *selectors])


def class_notes(given: DeviceClass) -> Iterator[str]:
    if name := given.spec.extended_resource_name:
        yield (
            f"{given.title} has the extendedResourceName {name}: the bridge, and any command "
            "where a node advertises that resource, place its pods only on such nodes"
        )


def held_devices(given: ResourceClaim) -> list[Result]:
    """The devices that the claim keeps from others. Admin access keeps none."""
    allocation = given.status.allocation
    results = allocation.devices.results if allocation else ()
    return [result for result in results if not result.admin_access]


def device_id(result: Result) -> str:
    return f"{result.pool}/{result.device}"


def allocated_node(given: ResourceClaim) -> str:
    """The one node that an allocated claim is tied to, if there is one."""
    allocation = given.status.allocation
    selector = allocation.node_selector if allocation else None
    if selector is None or len(selector.node_selector_terms) != 1:
        return ""
    for field in selector.node_selector_terms[0].match_fields:
        if (field.key, field.operator, len(field.values)) == ("metadata.name", "In", 1):
            return field.values[0]
    return ""


def asks_for_nothing(given: ResourceClaim) -> bool:
    return not given.spec.devices.requests and not held_devices(given)


def unjudged_features(given: ResourceClaim) -> Iterator[str]:
    choices = [choice for request in given.spec.devices.requests for choice in request.choices]
    if any(choice.admin_access for choice in choices):
        yield "admin access"
    if not given.status.allocation and any(choice.derived_attributes for choice in choices):
        yield "derived attributes"


def is_known_to_service(given: ResourceClaim) -> bool:
    """Whether `claim` translates it. If not, its pods are judged without it."""
    if held_devices(given):
        return True
    return not asks_for_nothing(given) and not any(unjudged_features(given))


def claim(given: ResourceClaim) -> pb.Claim:
    devices = given.spec.devices
    others = sum(user.get("resource") != "pods" for user in given.status.reserved_for)
    return pb.Claim(
        namespace=given.metadata.namespace,
        name=given.metadata.name,
        requests=[
            _request(request, f"spec.devices.requests[{index}]")
            for index, request in enumerate(devices.requests)
        ],
        constraints=[
            pb.MatchConstraint(
                attribute=each.match_attribute or each.distinct_attribute,
                requests=each.requests,
                distinct=bool(each.distinct_attribute),
            )
            for each in devices.constraints
        ],
        node=allocated_node(given) or (_ANY_NODE if held_devices(given) else ""),
        devices=map(_grant, held_devices(given)),
        max_users=max(MAX_CLAIM_USERS - others, 1),
        max_devices=MAX_CLAIM_DEVICES,
    )


def _grant(given: Result) -> pb.DeviceGrant:
    return pb.DeviceGrant(
        driver=given.driver,
        device_id=device_id(given),
        request=given.request,
        exclusive=not given.share_id,
        capacities=quantities(given.consumed_capacity, "status.allocation: consumedCapacity"),
    )


def _toleration(given: DeviceToleration, path: str) -> pb.DeviceToleration:
    any_value = one_of(
        {"Equal": False, "Exists": True}, given.operator or "Equal", f"{path}.operator"
    )
    effects = TAINT_EFFECTS | {"": pb.DEVICE_TAINT_EFFECT_UNSPECIFIED}
    return pb.DeviceToleration(
        key=given.key,
        value="" if any_value else given.value,
        any_value=any_value,
        effect=one_of(effects, given.effect, f"{path}.effect"),
    )


def _request(given: Request, path: str) -> pb.DeviceRequest:
    if bool(given.exactly) == bool(given.first_available):
        raise ManifestError(f"{path}: expected either `exactly` or `firstAvailable`")
    if given.exactly:
        return _exact(given.name, given.exactly, f"{path}.exactly")
    alternatives = (
        _exact(each.name, each, f"{path}.firstAvailable[{index}]")
        for index, each in enumerate(given.first_available)
    )
    return pb.DeviceRequest(name=given.name, first_available=alternatives)


def _exact(name: str, given: ExactRequest, path: str) -> pb.DeviceRequest:
    request = pb.DeviceRequest(
        name=name,
        device_class=given.device_class_name,
        selectors=[selector.cel.expression for selector in given.selectors],
        capacities=quantities(given.capacity.requests, f"{path}.capacity.requests"),
        tolerations=[
            _toleration(each, f"{path}.tolerations[{index}]")
            for index, each in enumerate(given.tolerations)
            # Neither matches a taint that keeps pods away.
            if each.effect != "None" and (each.key or each.operator == "Exists")
        ],
    )
    if one_of({"ExactCount": False, "All": True}, given.allocation_mode, f"{path}.allocationMode"):
        request.all = True
    elif given.count < 0:
        raise ManifestError(f"{path}.count: must be at least 1")
    else:
        request.count = given.count or 1
    return request
