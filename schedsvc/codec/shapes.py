"""Task specs, which become shapes."""

from functools import partial

from schedsvc.codec import common, fields
from schedsvc.codec.device_requests import read_requests, request_message
from schedsvc.model import limits
from schedsvc.model.errors import InvalidArgumentError
from schedsvc.model.limits import MAX_RULES
from schedsvc.model.memo import memo
from schedsvc.model.node import TaintEffect
from schedsvc.model.selector import Selector
from schedsvc.model.task import (
    ANY_ADDRESS,
    AffinityTerm,
    HostPort,
    NodeTerm,
    Shape,
    Spread,
    Toleration,
    intern_shape,
)
from schedsvc.v1 import common_pb2, node_pb2
from schedsvc.v1 import task_pb2 as pb

_PROTOCOLS = {0: "TCP", 1: "TCP", 2: "UDP", 3: "SCTP"}
_DEVICE_POLICIES = ("", "binpack", "spread")


def read_node_term(message: pb.NodeTerm) -> NodeTerm:
    return NodeTerm(
        common.read_requirements(message.labels, "labels"),
        fields.names(message.names, "names"),
        fields.names(message.excluded_names, "excluded_names"),
    )


def _read_preferred_node_term(message: pb.PreferredNodeTerm) -> tuple[int, NodeTerm]:
    weight = fields.number(message.weight, "weight", 1, 100)
    return weight, fields.inside("term", read_node_term, message.term)


def _read_toleration(message: pb.Toleration) -> Toleration:
    if not message.key and not message.any_value:
        raise InvalidArgumentError("key", "is required unless any_value is set")
    if message.value and message.any_value:
        raise InvalidArgumentError("value", "cannot be set beside any_value")
    return Toleration(
        fields.optional_name(message.key, "key"),
        fields.text(message.value, "value"),
        message.any_value,
        fields.member(TaintEffect, message.effect, "effect") if message.effect else None,
    )


def _read_port(message: pb.HostPort) -> HostPort:
    if message.protocol not in _PROTOCOLS:
        raise InvalidArgumentError("protocol", f"has the unknown value {message.protocol}")
    return HostPort(
        fields.number(message.port, "port", 1, 65535),
        _PROTOCOLS[message.protocol],
        fields.optional_name(message.ip, "ip", ANY_ADDRESS),
    )


def _read_selector(present: bool, field: str, message: common_pb2.Selector) -> Selector | None:
    return fields.inside(field, common.read_selector, message) if present else None


def _read_term(own_namespace: str, message: pb.AffinityTerm) -> AffinityTerm:
    namespaces = fields.names(message.namespaces, "namespaces")
    by_labels = message.HasField("namespace_selector")
    return AffinityTerm(
        fields.name(message.topology_key, "topology_key"),
        _read_selector(message.HasField("selector"), "selector", message.selector),
        namespaces if namespaces or by_labels else (own_namespace,),
        _read_selector(by_labels, "namespace_selector", message.namespace_selector),
    )


def _read_preferred_term(
    own_namespace: str, message: pb.PreferredAffinityTerm
) -> tuple[int, AffinityTerm]:
    if not fields.number(message.weight, "weight", -100, 100):
        raise InvalidArgumentError("weight", "must not be 0")
    return message.weight, fields.inside("term", partial(_read_term, own_namespace), message.term)


def _read_spread(message: pb.SpreadConstraint) -> Spread:
    return Spread(
        fields.name(message.topology_key, "topology_key"),
        fields.number(message.max_skew, "max_skew", 1, fields.INT32_MAX),
        _read_selector(message.HasField("selector"), "selector", message.selector),
        fields.number(message.min_domains, "min_domains", 0, fields.INT32_MAX),
        message.preferred,
        message.ignore_node_affinity,
        message.honor_taints,
    )


def read_shape(spec: pb.TaskSpec) -> Shape:
    if spec.device_policy not in _DEVICE_POLICIES:
        raise InvalidArgumentError("device_policy", 'must be "binpack" or "spread"')
    namespace = fields.namespace(spec.namespace)
    term, each = partial(_read_term, namespace), fields.each
    ports = each(spec.host_ports, "host_ports", _read_port, limits.MAX_HOST_PORTS)
    shape = Shape(
        namespace=namespace,
        labels=fields.labels(spec.labels),
        resources=tuple(pair for pair in fields.amounts(spec.resources, "resources") if pair[1]),
        devices=read_requests(spec.devices),
        claims=fields.names(spec.claims, "claims", limits.MAX_DEVICE_REQUESTS),
        volumes=fields.names(spec.volumes, "volumes", limits.MAX_VOLUMES),
        node_name=fields.optional_name(spec.node_name, "node_name"),
        node_selector=common.read_exact_labels(spec.node_selector, "node_selector"),
        node_affinity=each(spec.node_affinity, "node_affinity", read_node_term, MAX_RULES),
        preferred_node_affinity=each(
            spec.preferred_node_affinity,
            "preferred_node_affinity",
            _read_preferred_node_term,
            MAX_RULES,
        ),
        tolerations=each(spec.tolerations, "tolerations", _read_toleration, MAX_RULES),
        tolerates_cordon=spec.tolerates_cordon,
        host_ports=tuple(sorted(set(ports))),
        affinity=each(spec.affinity, "affinity", term, MAX_RULES),
        anti_affinity=each(spec.anti_affinity, "anti_affinity", term, MAX_RULES),
        preferred_affinity=each(
            spec.preferred_affinity,
            "preferred_affinity",
            partial(_read_preferred_term, namespace),
            MAX_RULES,
        ),
        spread=each(spec.spread, "spread", _read_spread, MAX_RULES),
        node_policy=fields.optional_name(spec.node_policy, "node_policy"),
        device_policy=spec.device_policy,
    )
    return intern_shape(shape)


def node_term_message(term: NodeTerm) -> pb.NodeTerm:
    labels = common.requirement_messages(term.selector)
    return pb.NodeTerm(labels=labels, names=term.names, excluded_names=term.excluded_names)


def _term_message(term: AffinityTerm) -> pb.AffinityTerm:
    return pb.AffinityTerm(
        topology_key=term.topology_key,
        selector=common.selector_message(term.selector),
        namespaces=term.namespaces,
        namespace_selector=common.selector_message(term.namespace_selector),
    )


def _spread_message(spread: Spread) -> pb.SpreadConstraint:
    return pb.SpreadConstraint(
        topology_key=spread.topology_key,
        max_skew=spread.max_skew,
        selector=common.selector_message(spread.selector),
        min_domains=spread.min_domains,
        preferred=spread.preferred,
        ignore_node_affinity=spread.ignore_node_affinity,
        honor_taints=spread.honor_taints,
    )


def _toleration_message(toleration: Toleration) -> pb.Toleration:
    return pb.Toleration(
        key=toleration.key,
        value=toleration.value,
        any_value=toleration.any_value,
        effect=node_pb2.TaintEffect.ValueType(toleration.effect or 0),
    )


@memo(16)
def shape_bytes(shape: Shape) -> bytes:
    """A serialized TaskSpec that reads back as this shape."""
    protocol = pb.HostPort.Protocol.Value
    return pb.TaskSpec(
        namespace=shape.namespace,
        labels=dict(shape.labels),
        resources=dict(shape.resources),
        devices=map(request_message, shape.devices),
        claims=shape.claims,
        volumes=shape.volumes,
        node_name=shape.node_name,
        node_selector={each.key: each.values[0] for each in shape.node_selector.requirements},
        node_affinity=map(node_term_message, shape.node_affinity),
        preferred_node_affinity=[
            pb.PreferredNodeTerm(weight=weight, term=node_term_message(term))
            for weight, term in shape.preferred_node_affinity
        ],
        tolerations=map(_toleration_message, shape.tolerations),
        tolerates_cordon=shape.tolerates_cordon,
        host_ports=[
            pb.HostPort(port=each.port, protocol=protocol(f"PROTOCOL_{each.protocol}"), ip=each.ip)
            for each in shape.host_ports
        ],
        affinity=map(_term_message, shape.affinity),
        anti_affinity=map(_term_message, shape.anti_affinity),
        preferred_affinity=[
            pb.PreferredAffinityTerm(weight=weight, term=_term_message(term))
            for weight, term in shape.preferred_affinity
        ],
        spread=map(_spread_message, shape.spread),
        node_policy=shape.node_policy,
        device_policy=shape.device_policy,
    ).SerializeToString()
