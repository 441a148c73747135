"""A node's devices, and grants of them."""

import re
from collections.abc import Mapping, Sequence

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
    CounterSets,
    Device,
    DeviceGrant,
    DeviceList,
    Reach,
)
from schedsvc.model.errors import InvalidArgumentError
from schedsvc.model.memo import memo
from schedsvc.model.taint import Taint, TaintEffect
from schedsvc.v1 import device_pb2 as pb

_VERSION = re.compile(r"\d+\.\d+\.\d+(-[0-9A-Za-z.-]+)?(\+[0-9A-Za-z.-]+)?", re.ASCII)
MILLI = "thousandths of a device"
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


def read_taint_effect(number: int) -> TaintEffect:
    if number not in (pb.DEVICE_TAINT_EFFECT_NO_SCHEDULE, pb.DEVICE_TAINT_EFFECT_NO_EXECUTE):
        raise InvalidArgumentError("effect", "must be NO_SCHEDULE or NO_EXECUTE")
    return TaintEffect(number)


def _read_taint(message: pb.DeviceTaint) -> Taint:
    key, value = fields.name(message.key, "key"), fields.text(message.value, "value")
    return Taint(key, read_taint_effect(message.effect), value)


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
        fields.number(compute, "compute_milli", 0, _MAX_COMPUTE_MILLI, MILLI),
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
        fields.number(message.card_milli, "card_milli", 1, WHOLE, MILLI)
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


def _read_grant(message: pb.DeviceGrant) -> DeviceGrant:
    return DeviceGrant(
        fields.name(message.driver, "driver"),
        fields.name(message.device_id, "device_id"),
        fields.text(message.request, "request"),
        fields.optional_name(message.claim, "claim"),
        message.exclusive,
        fields.byte_count(message.memory_bytes, "memory_bytes"),
        fields.number(message.compute_milli, "compute_milli", 0, _MAX_COMPUTE_MILLI, MILLI),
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
