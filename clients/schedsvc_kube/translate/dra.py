"""Dynamic resource allocation: classes, slices and claims.

A device's id is "pool/name", since a node may have several pools of one driver.
"""

import collections
from collections.abc import Iterable, Iterator
from typing import Any

from schedsvc.v1 import device_pb2 as pb
from schedsvc_client.quantity import INT64_MAX
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.objects import DeviceClass, ResourceClaim, ResourceSlice
from schedsvc_kube.objects.resource import Attribute, Device, ExactRequest, Request, Result
from schedsvc_kube.translate.amounts import whole_amount
from schedsvc_kube.translate.constraints import one_of
from schedsvc_kube.translate.gpu_nodes import GPU

# Those GPUs belong to a device plugin, and no claim can have them.
_ONLY_PUBLISHED_DEVICES = f'device.driver != "{GPU}"'

# By node, then by driver.
DevicesByNode = dict[str, dict[str, list[pb.Device]]]


def device_class(given: DeviceClass) -> pb.DeviceClass:
    selectors = (selector.cel.expression for selector in given.spec.selectors)
    return pb.DeviceClass(name=given.key, selectors=[_ONLY_PUBLISHED_DEVICES, *selectors])


def pool_key(given: ResourceSlice) -> tuple[str, str]:
    return given.spec.driver, given.spec.pool.name


def pool_devices(slices: Iterable[ResourceSlice], notes: list[str]) -> dict[str, list[pb.Device]]:
    """The devices of one pool, by node. Only the slices of its latest generation count."""
    slices = sorted(slices, key=lambda each: (-each.spec.pool.generation, each.key))
    pool = slices[0].spec.pool
    current = [each for each in slices if each.spec.pool.generation == pool.generation]
    title = f"pool {pool.name} of {slices[0].spec.driver}"
    if len(current) < pool.resource_slice_count:
        notes.append(f"{title} has {len(current)} of its {pool.resource_slice_count} slices")
    names = [device.name for each in current for device in each.spec.devices]
    if len(set(names)) < len(names):
        notes.append(f"{title} is left out: it lists a device twice")
        return {}
    by_node = collections.defaultdict(list)
    for each in current:
        for device in each.spec.devices:
            node = each.spec.node_name or device.node_name
            cause = _unjudged_feature(device, each) if node else "are not local to one node"
            if cause:
                notes.append(f"{title}: devices that {cause} are not judged, and go to no new pod")
            if any(value.is_list for value in device.attributes.values()):
                notes.append(f"{title}: attributes that are lists match no selector or constraint")
            if node:
                by_node[node].append(_device(device, each, closed=bool(cause)))
    return by_node


def devices_by_node(slices: Iterable[ResourceSlice], notes: list[str]) -> DevicesByNode:
    pools = collections.defaultdict(list)
    for each in slices:
        pools[pool_key(each)].append(each)
    found: DevicesByNode = {}
    for (driver, _), members in sorted(pools.items()):
        for node, devices in pool_devices(members, notes).items():
            found.setdefault(node, {}).setdefault(driver, []).extend(devices)
    return found


def _unjudged_feature(device: Device, parent: ResourceSlice) -> str:
    if parent.spec.skip_node_operations:
        return "skip node operations"
    if device.node_allocatable_resources:
        return "take the node's own resources"
    if device.consumes_counters:
        return "are partitions of another"
    if device.allow_multiple_allocations:
        return "allow multiple allocations"
    return "have binding conditions" if device.binding_conditions else ""


def _device(device: Device, parent: ResourceSlice, closed: bool) -> pb.Device:
    path = f"{parent.title}: device {device.name}"
    tainted = any(taint.effect in ("NoSchedule", "NoExecute") for taint in device.taints)
    return pb.Device(
        id=f"{parent.spec.pool.name}/{device.name}",
        unhealthy=closed or tainted,
        attributes={
            name: _attribute(value, f"{path}: attributes.{name}")
            for name, value in device.attributes.items()
            if not value.is_list
        },
        capacities={
            name: min(whole_amount(amount.value, f"{path}: capacity.{name}"), INT64_MAX)
            for name, amount in device.capacity.items()
        },
    )


def _attribute(given: Attribute, path: str) -> pb.Attribute:
    values: dict[str, Any] = {
        "string_value": given.string,
        "int_value": given.integer,
        "bool_value": given.boolean,
        "version_value": given.version,
    }
    if sum(value is not None for value in values.values()) != 1:
        raise ManifestError(f"{path}: expected exactly one of string, int, bool and version")
    return pb.Attribute(**values)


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
    if given.status.allocation:
        if held_devices(given) and not allocated_node(given):
            yield "devices that are not local to one node"
        return
    if any(choice.tolerations for choice in choices):
        yield "device tolerations"
    if any(choice.capacity for choice in choices):
        yield "consumable capacity"
    if any(choice.derived_attributes for choice in choices):
        yield "derived attributes"
    if any(each.distinct_attribute for each in given.spec.devices.constraints):
        yield "distinctAttribute"


def is_known_to_service(given: ResourceClaim) -> bool:
    """Whether `claim` translates it. If not, its pods are judged without it."""
    if held_devices(given):
        return bool(allocated_node(given))
    return not asks_for_nothing(given) and not any(unjudged_features(given))


def claim(given: ResourceClaim) -> pb.Claim:
    devices = given.spec.devices
    return pb.Claim(
        namespace=given.metadata.namespace,
        name=given.metadata.name,
        requests=[
            _request(request, f"spec.devices.requests[{index}]")
            for index, request in enumerate(devices.requests)
        ],
        constraints=[
            pb.MatchConstraint(attribute=each.match_attribute, requests=each.requests)
            for each in devices.constraints
            if not each.distinct_attribute
        ],
        node=allocated_node(given),
        devices=[
            pb.DeviceGrant(
                driver=each.driver, device_id=device_id(each), request=each.request, exclusive=True
            )
            for each in held_devices(given)
        ],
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
    )
    if one_of({"ExactCount": False, "All": True}, given.allocation_mode, f"{path}.allocationMode"):
        request.all = True
    elif given.count < 0:
        raise ManifestError(f"{path}.count: must be at least 1")
    else:
        request.count = given.count or 1
    return request
