"""Device classes and claims."""

from msgspec.structs import replace

from schedsvc.codec import fields
from schedsvc.codec.device_requests import read_claim_requests, read_selectors, request_message
from schedsvc.codec.devices import read_grants, write_grants
from schedsvc.model import limits
from schedsvc.model.device import (
    Claim,
    DeviceClass,
    MatchConstraint,
)
from schedsvc.model.errors import InvalidArgumentError
from schedsvc.v1 import device_pb2 as pb


def read_device_class(message: pb.DeviceClass) -> DeviceClass:
    return DeviceClass(fields.name(message.name, "name"), read_selectors(message.selectors))


def write_device_class(out: pb.DeviceClass, device_class: DeviceClass) -> None:
    out.name = device_class.name
    out.selectors.extend(device_class.selectors)


def read_claim(message: pb.Claim) -> Claim:
    namespace, name = fields.namespace(message.namespace), fields.name(message.name, "name")
    requests = read_claim_requests(message.requests)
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
