"""Requests for devices, of tasks and of claims."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from schedsvc.codec import fields
from schedsvc.codec.devices import MILLI, read_taint_effect
from schedsvc.model import limits
from schedsvc.model.device import (
    WHOLE,
    DeviceRequest,
    Share,
)
from schedsvc.model.errors import InvalidArgumentError
from schedsvc.model.taint import Toleration
from schedsvc.placement.devices import selector_problem
from schedsvc.v1 import device_pb2 as pb


def _read_toleration(message: pb.DeviceToleration) -> Toleration:
    if not message.key and not message.any_value:
        raise InvalidArgumentError("key", "is required unless any_value is set")
    if message.value and message.any_value:
        raise InvalidArgumentError("value", "cannot be set beside any_value")
    return Toleration(
        fields.optional_name(message.key, "key"),
        fields.text(message.value, "value"),
        message.any_value,
        read_taint_effect(message.effect) if message.effect else None,
    )


def _read_share(message: pb.DeviceShare) -> Share:
    return Share(
        fields.byte_count(message.memory_bytes, "memory_bytes"),
        fields.number(message.memory_milli, "memory_milli", 0, WHOLE, MILLI),
        fields.number(message.compute_milli, "compute_milli", 0, WHOLE, MILLI),
        message.needs_unused_device,
    )


def _read_cel(expression: str) -> str:
    fields.text(expression, "", limits.MAX_SELECTOR_LENGTH)
    if problem := selector_problem(expression):
        raise InvalidArgumentError("", f"does not compile: {problem}")
    return expression


def read_selectors(expressions: Sequence[str]) -> tuple[str, ...]:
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
        selectors=read_selectors(message.selectors),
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


def read_claim_requests(messages: Sequence[pb.DeviceRequest]) -> tuple[DeviceRequest, ...]:
    return _named(messages, "requests", _read_claim_request)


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
