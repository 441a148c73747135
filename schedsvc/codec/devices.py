"""Devices, requests, grants, classes and claims."""

import re
from collections.abc import Callable, Mapping, Sequence

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer
from msgspec.structs import replace

from schedsvc.codec import fields
from schedsvc.model import limits
from schedsvc.model.base import Amounts
from schedsvc.model.cards import parts_of_cards, sharing_counters
from schedsvc.model.device import (
    WHOLE,
    Attribute,
    CapacityPolicy,
    Claim,
    CounterSets,
    Device,
    DeviceClass,
    DeviceGrant,
    DeviceList,
    DeviceRequest,
    MatchConstraint,
    Reach,
    Share,
)
from schedsvc.model.errors import InvalidArgumentError
from schedsvc.model.memo import memo
from schedsvc.model.taint import Taint, TaintEffect, Toleration
from schedsvc.placement.devices import selector_problem
from schedsvc.v1 import device_pb2 as pb

_VERSION = re.compile(r"\d+\.\d+\.\d+(-[0-9A-Za-z.-]+)?(\+[0-9A-Za-z.-]+)?", re.ASCII)
_MILLI = "thousandths of a device"
_MAX_COMPUTE_MILLI = 1000 * WHOLE


def _read_attribute(name: str, message: pb.Attribute) -> Attribute:
    kind = message.WhichOneof("value")
    if kind is None:
        raise InvalidArgumentError("", "needs a value")
    value = getattr(message, kind)
    if isinstance(value, str):
        fields.text(value, kind)
    if kind == "version_value" and not _VERSION.fullmatch(message.version_value):
        raise InvalidArgumentError(kind, 'must be a semantic version, such as "1.2.3"')
    return Attribute(name, value, kind == "version_value")


def _read_link(peer: str, score: int) -> tuple[str, int]:
    return peer, fields.number(score, "", 0, fields.INT32_MAX)


def _read_effect(number: int) -> TaintEffect:
    if number not in (pb.DEVICE_TAINT_EFFECT_NO_SCHEDULE, pb.DEVICE_TAINT_EFFECT_NO_EXECUTE):
        raise InvalidArgumentError("effect", "must be NO_SCHEDULE or NO_EXECUTE")
    return TaintEffect(number)


def _read_taint(message: pb.DeviceTaint) -> Taint:
    key, value = fields.name(message.key, "key"), fields.text(message.value, "value")
    return Taint(key, _read_effect(message.effect), value)


def _read_counter_sets(sets: Mapping[str, pb.Counters], field: str) -> CounterSets:
    def read(name: str, counters: pb.Counters) -> tuple[str, Amounts]:
        return name, fields.amounts(counters.amounts, "amounts")

    return tuple(fields.entries(sets, field, read, limits.MAX_DEVICES))


def _read_policy(name: str, message: pb.CapacityPolicy) -> tuple[str, CapacityPolicy]:
    def amount(value: int, field: str = "", least: int = 0) -> int:
        return fields.number(value, field, least, limits.MAX_QUANTITY)

    has, least = message.HasField, amount(message.min_amount, "min_amount")
    if message.valid_amounts and (least or has("max_amount") or message.step):
        raise InvalidArgumentError("valid_amounts", "cannot be set beside a range")
    valid = fields.each(message.valid_amounts, "valid_amounts", amount, limits.MAX_RULES)
    return name, CapacityPolicy(
        amount(message.default_amount, "default_amount") if has("default_amount") else None,
        tuple(sorted(valid)),
        least,
        amount(message.max_amount, "max_amount", least) if has("max_amount") else None,
        amount(message.step, "step") or 1,
    )


def _read_policies(message: pb.Device) -> tuple[tuple[str, CapacityPolicy], ...]:
    field, policies = "capacity_policies", message.capacity_policies
    if policies and not message.consumable:
        raise InvalidArgumentError(field, "are only for a consumable device")
    if unknown := sorted(set(policies) - set(message.capacities)):
        raise InvalidArgumentError(field, f"the device has no capacity {unknown[0]!r}")
    return tuple(fields.entries(policies, field, _read_policy, limits.MAX_RESOURCES))


def _read_device(message: pb.Device) -> Device:
    has = message.HasField
    compute = fields.or_default(message.compute_milli, WHOLE) if has("compute_milli") else WHOLE
    if message.profile and message.consumable:
        raise InvalidArgumentError("consumable", "cannot be set beside profile")
    return Device(
        fields.name(message.id, "id"),
        fields.optional_name(message.model, "model"),
        fields.byte_count(message.memory_bytes, "memory_bytes"),
        fields.number(compute, "compute_milli", 0, _MAX_COMPUTE_MILLI, _MILLI),
        fields.number(message.share_slots, "share_slots", 0, fields.INT32_MAX)
        if has("share_slots")
        else None,
        message.unhealthy,
        message.numa_node if has("numa_node") else None,
        tuple(fields.entries(message.link_scores, "link_scores", _read_link, limits.MAX_DEVICES)),
        tuple(
            fields.entries(message.attributes, "attributes", _read_attribute, limits.MAX_ATTRIBUTES)
        ),
        fields.amounts(message.capacities, "capacities"),
        fields.optional_name(message.profile, "profile"),
        _read_counter_sets(message.consumed_counters, "consumed_counters"),
        fields.number(message.card_milli, "card_milli", 1, WHOLE, _MILLI)
        if has("card_milli")
        else WHOLE,
        fields.each(message.taints, "taints", _read_taint, limits.MAX_RULES),
        message.consumable,
        _read_policies(message),
        fields.member(Reach, message.reach, "reach"),
    )


def _check_counters(devices: DeviceList) -> None:
    known = {name: dict(counters) for name, counters in devices.counter_sets}
    for index, device in enumerate(devices.devices):
        field = f"devices[{index}].consumed_counters"
        for name, counters in device.consumed_counters:
            if name not in known:
                raise InvalidArgumentError(field, f"the list has no counter set {name!r}")
            if unknown := [each for each, _ in counters if each not in known[name]]:
                raise InvalidArgumentError(field, f"set {name!r} has no counter {unknown[0]!r}")
    if any(len(card) > limits.MAX_PARTITIONS for card in sharing_counters(devices)):
        problem = f"more than {limits.MAX_PARTITIONS} devices share counters"
        raise InvalidArgumentError("counter_sets", problem)


def read_device_list(message: pb.DeviceList) -> DeviceList:
    return _parse_device_list(message.SerializeToString())


@memo(8)
def _parse_device_list(data: bytes) -> DeviceList:
    """Cached, so that a fleet of like machines shares one list."""
    message = pb.DeviceList.FromString(data)
    driver = fields.name(message.driver, "driver")
    devices = fields.each(message.devices, "devices", _read_device, limits.MAX_DEVICES)
    fields.unique([device.id for device in devices], "devices", "id")
    counter_sets = _read_counter_sets(message.counter_sets, "counter_sets")
    given = DeviceList(driver, devices, message.anonymous, counter_sets)
    _check_counters(given)
    parts = parts_of_cards(given)
    sized = (
        replace(device, card_milli=parts[device.id])
        if device.id in parts and not stated.HasField("card_milli")
        else device
        for device, stated in zip(devices, message.devices, strict=True)
    )
    return replace(given, devices=tuple(sorted(sized, key=lambda device: device.id)))


def _attribute_message(attribute: Attribute) -> pb.Attribute:
    match attribute.value:
        case bool(value):
            return pb.Attribute(bool_value=value)
        case int(value):
            return pb.Attribute(int_value=value)
        case value if attribute.is_version:
            return pb.Attribute(version_value=value)
        case value:
            return pb.Attribute(string_value=value)


def write_device_list(out: pb.DeviceList, devices: DeviceList) -> None:
    out.driver, out.anonymous = devices.driver, devices.anonymous
    _write_counter_sets(out.counter_sets, devices.counter_sets)
    for device in devices.devices:
        written = out.devices.add(
            id=device.id,
            model=device.model,
            memory_bytes=device.memory_bytes,
            compute_milli=device.compute_milli,
            share_slots=device.share_slots,
            unhealthy=device.unhealthy,
            numa_node=device.numa_node,
            link_scores=dict(device.link_scores),
            attributes={each.name: _attribute_message(each) for each in device.attributes},
            capacities=dict(device.capacities),
            profile=device.profile,
            consumable=device.consumable,
            reach=pb.DeviceReach.ValueType(device.reach),
        )
        if device.card_milli != WHOLE or device.consumed_counters:
            written.card_milli = device.card_milli
        _write_counter_sets(written.consumed_counters, device.consumed_counters)
        for taint in device.taints:
            written.taints.add(key=taint.key, value=taint.value, effect=taint.effect)
        for name, policy in device.capacity_policies:
            written.capacity_policies[name].CopyFrom(_policy_message(policy))


def _write_counter_sets(out: Mapping[str, pb.Counters], sets: CounterSets) -> None:
    for name, counters in sets:
        out[name].amounts.update(counters)


def _policy_message(policy: CapacityPolicy) -> pb.CapacityPolicy:
    return pb.CapacityPolicy(
        default_amount=policy.default,
        valid_amounts=policy.valid,
        min_amount=policy.least,
        max_amount=policy.most,
        step=policy.step if policy.step > 1 else 0,
    )


def _read_toleration(message: pb.DeviceToleration) -> Toleration:
    if not message.key and not message.any_value:
        raise InvalidArgumentError("key", "is required unless any_value is set")
    if message.value and message.any_value:
        raise InvalidArgumentError("value", "cannot be set beside any_value")
    return Toleration(
        fields.optional_name(message.key, "key"),
        fields.text(message.value, "value"),
        message.any_value,
        _read_effect(message.effect) if message.effect else None,
    )


def _read_share(message: pb.DeviceShare) -> Share:
    return Share(
        fields.byte_count(message.memory_bytes, "memory_bytes"),
        fields.number(message.memory_milli, "memory_milli", 0, WHOLE, _MILLI),
        fields.number(message.compute_milli, "compute_milli", 0, WHOLE, _MILLI),
        message.needs_unused_device,
    )


def _read_cel(expression: str) -> str:
    fields.text(expression, "", limits.MAX_SELECTOR_LENGTH)
    if problem := selector_problem(expression):
        raise InvalidArgumentError("", f"does not compile: {problem}")
    return expression


def _read_selectors(expressions: Sequence[str]) -> tuple[str, ...]:
    return fields.each(expressions, "selectors", _read_cel, limits.MAX_RULES)


def _read_count(message: pb.DeviceRequest) -> int | None:
    if message.HasField("count"):
        return fields.number(message.count, "count", 1, limits.MAX_DEVICES, "devices")
    return None if message.all else 1


def _read_request(message: pb.DeviceRequest) -> DeviceRequest:
    if "/" in message.name:
        raise InvalidArgumentError("name", 'must not contain "/"')
    if message.first_available:
        for field, _ in message.ListFields():
            if field.name not in ("name", "first_available"):
                raise InvalidArgumentError(field.name, "cannot be set beside first_available")
    has_share = message.HasField("share")
    return DeviceRequest(
        name=fields.optional_name(message.name, "name"),
        driver=fields.optional_name(message.driver, "driver"),
        count=_read_count(message),
        share=fields.inside("share", _read_share, message.share) if has_share else None,
        models=fields.names(message.models, "models"),
        excluded_models=fields.names(message.excluded_models, "excluded_models"),
        match_model_substrings=message.match_model_substrings,
        device_ids=fields.names(message.device_ids, "device_ids"),
        excluded_device_ids=fields.names(message.excluded_device_ids, "excluded_device_ids"),
        same_numa_node=message.same_numa_node,
        device_class=fields.optional_name(message.device_class, "device_class"),
        selectors=_read_selectors(message.selectors),
        first_available=_named(message.first_available, "first_available", _read_alternative),
        startup_step=fields.number(message.startup_step, "startup_step", 0, limits.MAX_RULES),
        keeps_running=message.keeps_running,
        profiles=fields.names(message.profiles, "profiles"),
        tolerations=fields.each(
            message.tolerations, "tolerations", _read_toleration, limits.MAX_RULES
        ),
        capacities=fields.amounts(message.capacities, "capacities"),
    )


def _read_alternative(message: pb.DeviceRequest) -> DeviceRequest:
    if message.first_available:
        raise InvalidArgumentError("first_available", "alternatives do not nest")
    return _read_claim_request(message)


def _read_claim_request(message: pb.DeviceRequest) -> DeviceRequest:
    if message.startup_step or message.keeps_running:
        field = "startup_step" if message.startup_step else "keeps_running"
        raise InvalidArgumentError(field, "is only for a task's own plain requests")
    return _read_request(message)


def _named(
    messages: Sequence[pb.DeviceRequest],
    field: str,
    read: Callable[[pb.DeviceRequest], DeviceRequest],
) -> tuple[DeviceRequest, ...]:
    requests = fields.each(messages, field, read, limits.MAX_DEVICE_REQUESTS)
    named = tuple(replace(each, name=each.name or str(i)) for i, each in enumerate(requests))
    fields.unique([each.name for each in named], field)
    return named


def read_requests(messages: Sequence[pb.DeviceRequest]) -> tuple[DeviceRequest, ...]:
    return _named(messages, "devices", _read_request)


def request_message(request: DeviceRequest) -> pb.DeviceRequest:
    if request.first_available:
        alternatives = map(request_message, request.first_available)
        return pb.DeviceRequest(name=request.name, first_available=alternatives)
    message = pb.DeviceRequest(
        name=request.name,
        driver=request.driver,
        models=request.models,
        excluded_models=request.excluded_models,
        match_model_substrings=request.match_model_substrings,
        device_ids=request.device_ids,
        excluded_device_ids=request.excluded_device_ids,
        same_numa_node=request.same_numa_node,
        device_class=request.device_class,
        selectors=request.selectors,
        startup_step=request.startup_step,
        keeps_running=request.keeps_running,
        profiles=request.profiles,
        capacities=dict(request.capacities),
    )
    for each in request.tolerations:
        message.tolerations.add(
            key=each.key, value=each.value, any_value=each.any_value, effect=each.effect or 0
        )
    if request.count is None:
        message.all = True
    else:
        message.count = request.count
    if share := request.share:
        message.share.SetInParent()
        message.share.compute_milli = share.compute_milli
        message.share.needs_unused_device = share.needs_unused_device
        if share.memory_bytes:
            message.share.memory_bytes = share.memory_bytes
        elif share.memory_milli:
            message.share.memory_milli = share.memory_milli
    return message


def _read_grant(message: pb.DeviceGrant) -> DeviceGrant:
    return DeviceGrant(
        fields.name(message.driver, "driver"),
        fields.name(message.device_id, "device_id"),
        fields.text(message.request, "request"),
        fields.optional_name(message.claim, "claim"),
        message.exclusive,
        fields.byte_count(message.memory_bytes, "memory_bytes"),
        fields.number(message.compute_milli, "compute_milli", 0, _MAX_COMPUTE_MILLI, _MILLI),
        capacities=fields.amounts(message.capacities, "capacities") if message.capacities else (),
    )


def read_grants(messages: Sequence[pb.DeviceGrant]) -> tuple[DeviceGrant, ...]:
    return fields.each(messages, "devices", _read_grant, limits.MAX_DEVICES)


def write_grants(
    out: "RepeatedCompositeFieldContainer[pb.DeviceGrant]", grants: Sequence[DeviceGrant]
) -> None:
    for grant in grants:
        written = out.add(
            driver=grant.driver,
            device_id=grant.device_id,
            request=grant.request,
            claim=grant.claim,
            exclusive=grant.exclusive,
            memory_bytes=grant.memory_bytes,
            compute_milli=grant.compute_milli,
        )
        if grant.capacities:
            written.capacities.update(grant.capacities)


def read_device_class(message: pb.DeviceClass) -> DeviceClass:
    return DeviceClass(fields.name(message.name, "name"), _read_selectors(message.selectors))


def write_device_class(out: pb.DeviceClass, device_class: DeviceClass) -> None:
    out.name = device_class.name
    out.selectors.extend(device_class.selectors)


def read_claim(message: pb.Claim) -> Claim:
    namespace, name = fields.namespace(message.namespace), fields.name(message.name, "name")
    requests = _named(message.requests, "requests", _read_claim_request)
    known = {each.name for each in requests}
    known |= {f"{each.name}/{other.name}" for each in requests for other in each.first_available}

    def read_constraint(constraint: pb.MatchConstraint) -> MatchConstraint:
        bound = fields.names(constraint.requests, "requests")
        if unknown := [each for each in bound if each not in known]:
            raise InvalidArgumentError("requests", f"the claim has no request {unknown[0]!r}")
        attribute = fields.name(constraint.attribute, "attribute")
        return MatchConstraint(attribute, bound, constraint.distinct)

    if message.devices and not message.node:
        raise InvalidArgumentError("node", "is required with devices")
    return Claim(
        namespace,
        name,
        requests,
        fields.each(message.constraints, "constraints", read_constraint, limits.MAX_RULES),
        fields.optional_name(message.node, "node"),
        tuple(replace(grant, claim=name) for grant in read_grants(message.devices)),
        max_users=fields.number(message.max_users, "max_users", 0, fields.INT32_MAX),
        max_devices=fields.number(message.max_devices, "max_devices", 0, fields.INT32_MAX),
    )


def write_claim(out: pb.Claim, claim: Claim) -> None:
    out.namespace = claim.namespace
    out.name = claim.name
    out.node, out.max_users, out.max_devices = claim.node, claim.max_users, claim.max_devices
    out.requests.extend(map(request_message, claim.requests))
    for each in claim.constraints:
        out.constraints.add(
            attribute=each.attribute, requests=each.requests, distinct=each.distinct
        )
    write_grants(out.devices, claim.devices)
