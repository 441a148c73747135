"""A pod's selectors, affinity, tolerations, ports and spread."""

import re
from collections.abc import Iterator, Mapping
from typing import TypeVar

from schedsvc.v1.common_pb2 import Requirement, Selector
from schedsvc.v1.node_pb2 import (
    TAINT_EFFECT_NO_EXECUTE,
    TAINT_EFFECT_NO_SCHEDULE,
    TAINT_EFFECT_PREFER_NO_SCHEDULE,
    TAINT_EFFECT_UNSPECIFIED,
)
from schedsvc.v1.task_pb2 import (
    AffinityTerm,
    HostPort,
    NodeTerm,
    SpreadConstraint,
    TaskSpec,
    Toleration,
)
from schedsvc_kube.errors import ManifestError, shown
from schedsvc_kube.objects import Pod
from schedsvc_kube.objects import pod as parts
from schedsvc_kube.objects.base import Expression, LabelSelector, NodeSelectorTerm
from schedsvc_kube.translate import features

T = TypeVar("T")

TAINT_EFFECTS = {
    "NoSchedule": TAINT_EFFECT_NO_SCHEDULE,
    "PreferNoSchedule": TAINT_EFFECT_PREFER_NO_SCHEDULE,
    "NoExecute": TAINT_EFFECT_NO_EXECUTE,
}
_LABEL_OPERATORS = {
    "In": Requirement.OPERATOR_IN,
    "NotIn": Requirement.OPERATOR_NOT_IN,
    "Exists": Requirement.OPERATOR_EXISTS,
    "DoesNotExist": Requirement.OPERATOR_DOES_NOT_EXIST,
}
_COMPARISONS = {"Gt": Requirement.OPERATOR_GREATER_THAN, "Lt": Requirement.OPERATOR_LESS_THAN}
_PROTOCOLS = {
    "TCP": HostPort.PROTOCOL_TCP,
    "UDP": HostPort.PROTOCOL_UDP,
    "SCTP": HostPort.PROTOCOL_SCTP,
}
_HONORED = {"Honor": True, "Ignore": False}
_CORDON_TAINT = "node.kubernetes.io/unschedulable"
_SPREAD_OWNERS = ("ReplicaSet", "ReplicationController", "StatefulSet")
_SPREAD_WEIGHTS = {"kubernetes.io/hostname": 2, "topology.kubernetes.io/zone": 1}
_TEMPLATE_HASH = "pod-template-hash"
# The labels that differ among a StatefulSet's pods.
_OWN_LABELS = (
    "statefulset.kubernetes.io/pod-name",
    "apps.kubernetes.io/pod-index",
    "controller-revision-hash",
)
_DECIMAL = re.compile(r"[-+]?[0-9]{1,63}")


def one_of(choices: Mapping[str, T], name: str, field: str) -> T:
    if name not in choices:
        raise ManifestError(f"{field}: expected one of {', '.join(choices)}, not {shown(name)}")
    return choices[name]


def add_node_constraints(spec: TaskSpec, pod: Pod) -> None:
    """Adds what limits only where the pod itself may go."""
    spec.node_selector.update(pod.spec.node_selector)
    spec.node_selector.update(features.needed_labels(pod))
    for index, toleration in enumerate(pod.spec.tolerations):
        if toleration.operator not in _COMPARISONS:
            spec.tolerations.append(_toleration(toleration, f"spec.tolerations[{index}]"))
    spec.tolerates_cordon = any(map(_tolerates_cordon, spec.tolerations))
    for index, spread in enumerate(pod.spec.topology_spread_constraints):
        spec.spread.append(_spread(spread, pod, f"spec.topologySpreadConstraints[{index}]"))
    if pod.spec.affinity:
        _add_node_affinity(spec, pod.spec.affinity.node_affinity)


def add_default_spread(spec: TaskSpec, pod: Pod) -> None:
    """An owner's replicas prefer other nodes and zones than each other's, unless they say more.

    It is a preferred anti-affinity, because its pull is bounded: a preferred spread would outweigh
    the pod's own node preferences, and taints to avoid, after a few replicas.
    """
    owner, labels = pod.owner, pod.metadata.labels
    if not owner or owner.kind not in _SPREAD_OWNERS or spec.spread or spec.preferred_affinity:
        return
    shared = {key: value for key, value in labels.items() if key not in _OWN_LABELS}
    if _TEMPLATE_HASH in labels:
        shared = {_TEMPLATE_HASH: labels[_TEMPLATE_HASH]}
    for key, weight in _SPREAD_WEIGHTS.items() if shared else ():
        term = AffinityTerm(topology_key=key, selector=Selector(labels=shared))
        spec.preferred_affinity.add(weight=-weight, term=term)


def unjudged_tolerations(pod: Pod) -> Iterator[str]:
    for each in pod.spec.tolerations:
        if each.operator in _COMPARISONS:
            yield f"toleration of {each.key} (the operator {each.operator})"


def add_neighbour_constraints(spec: TaskSpec, pod: Pod) -> None:
    """Adds what also bears on the pods that come later."""
    for port, protocol, address in sorted(set(_host_ports(pod))):
        spec.host_ports.add(port=port, protocol=protocol, ip=address)
    if pod.spec.affinity is None:
        return
    for name, rules, required, sign in (
        ("podAffinity", pod.spec.affinity.pod_affinity, spec.affinity, 1),
        ("podAntiAffinity", pod.spec.affinity.pod_anti_affinity, spec.anti_affinity, -1),
    ):
        for index, term in enumerate(rules.required):
            required.append(_pod_term(term, pod, f"spec.affinity.{name}.{parts.REQUIRED}[{index}]"))
        for index, wish in enumerate(rules.preferred):
            path = f"spec.affinity.{name}.{parts.PREFERRED}[{index}]"
            spec.preferred_affinity.add(
                weight=sign * _weight(wish.weight, path),
                term=_pod_term(wish.pod_affinity_term, pod, f"{path}.podAffinityTerm"),
            )


def _weight(weight: int, path: str) -> int:
    if not 1 <= weight <= 100:
        raise ManifestError(f"{path}.weight: expected a number from 1 to 100, not {weight}")
    return weight


def _toleration(given: parts.Toleration, path: str) -> Toleration:
    any_value = one_of(
        {"Equal": False, "Exists": True}, given.operator or "Equal", f"{path}.operator"
    )
    if not given.key and not any_value:
        raise ManifestError(f"{path}: a toleration with no key needs the operator Exists")
    toleration = Toleration(
        key=given.key, value="" if any_value else given.value, any_value=any_value
    )
    if given.effect:
        toleration.effect = one_of(TAINT_EFFECTS, given.effect, f"{path}.effect")
    return toleration


def _tolerates_cordon(toleration: Toleration) -> bool:
    return (
        toleration.key in ("", _CORDON_TAINT)
        and toleration.effect in (TAINT_EFFECT_UNSPECIFIED, TAINT_EFFECT_NO_SCHEDULE)
        and not toleration.value
    )


def _host_ports(pod: Pod) -> Iterator[tuple[int, HostPort.Protocol.ValueType, str]]:
    sidecars = (each for each in pod.spec.init_containers if each.is_sidecar)
    for container in (*sidecars, *pod.spec.containers):
        for port in container.ports:
            number = port.host_port or (port.container_port if pod.spec.host_network else 0)
            if not number:
                continue
            path = f"container {container.name}: ports"
            if not 0 < number < 2**16:
                raise ManifestError(f"{path}.hostPort: expected 1 to 65535, not {number}")
            protocol = one_of(_PROTOCOLS, port.protocol or "TCP", f"{path}.protocol")
            yield number, protocol, port.host_ip


def _add_node_affinity(spec: TaskSpec, affinity: parts.NodeAffinity) -> None:
    path = "spec.affinity.nodeAffinity"
    if affinity.required is not None:
        terms = affinity.required.node_selector_terms or (NodeSelectorTerm(),)
        spec.node_affinity.extend(
            node_term(term, f"{path}.{parts.REQUIRED}.nodeSelectorTerms[{index}]")
            for index, term in enumerate(terms)
        )
    for index, wish in enumerate(affinity.preferred):
        place = f"{path}.{parts.PREFERRED}[{index}]"
        spec.preferred_node_affinity.add(
            weight=_weight(wish.weight, place),
            term=node_term(wish.preference, f"{place}.preference"),
        )


def node_term(term: NodeSelectorTerm, path: str) -> NodeTerm:
    """An empty result matches no node."""
    operators = _LABEL_OPERATORS | _COMPARISONS
    labels = [
        _requirement(expression, operators, f"{path}.matchExpressions[{index}]")
        for index, expression in enumerate(term.match_expressions)
    ]
    allowed: list[set[str]] = []
    excluded: set[str] = set()
    for index, expression in enumerate(term.match_fields):
        place = f"{path}.matchFields[{index}]"
        one_of({"metadata.name": None}, expression.key, f"{place}.key")
        if not expression.values:
            raise ManifestError(f"{place}.values: needs a node's name")
        if one_of({"In": True, "NotIn": False}, expression.operator, f"{place}.operator"):
            allowed.append(set(expression.values))
        else:
            excluded.update(expression.values)
    names = set.intersection(*allowed) if allowed else set()
    if (allowed and not names) or not all(map(_is_comparable, term.match_expressions)):
        return NodeTerm()
    return NodeTerm(labels=labels, names=sorted(names), excluded_names=sorted(excluded))


def _is_comparable(expression: Expression) -> bool:
    """The API server lets Gt and Lt have any text. The scheduler then passes over the term."""
    if expression.operator not in _COMPARISONS:
        return True
    (text,) = expression.values
    return bool(_DECIMAL.fullmatch(text)) and -(2**63) <= int(text) < 2**63


def _requirement(
    expression: Expression, operators: Mapping[str, Requirement.Operator.ValueType], path: str
) -> Requirement:
    name, count = expression.operator, len(expression.values)
    operator = one_of(operators, name, f"{path}.operator")
    if name in ("In", "NotIn") and not count:
        raise ManifestError(f"{path}.values: {name} needs at least one value")
    if name in ("Exists", "DoesNotExist") and count:
        raise ManifestError(f"{path}.values: {name} takes no values")
    if name in _COMPARISONS and count != 1:
        raise ManifestError(f"{path}.values: {name} takes exactly one value")
    return Requirement(key=expression.key, operator=operator, values=expression.values)


def label_selector(given: LabelSelector | None, path: str) -> Selector | None:
    if given is None:
        return None
    requirements = (
        _requirement(expression, _LABEL_OPERATORS, f"{path}.matchExpressions[{index}]")
        for index, expression in enumerate(given.match_expressions)
    )
    return Selector(labels=given.match_labels, requirements=requirements)


def _merge_label_keys(
    selector: Selector | None, keys: tuple[str, ...], operator_name: str, pod: Pod
) -> None:
    """Adds the pod's own values, unless the API server did: its labels may have changed since."""
    if selector is None:
        return
    operator = _LABEL_OPERATORS[operator_name]
    for key in keys:
        merged = pod.admitted and any(
            each.key == key and each.operator == operator and len(each.values) == 1
            for each in selector.requirements
        )
        if key in pod.metadata.labels and not merged:
            selector.requirements.add(key=key, operator=operator, values=[pod.metadata.labels[key]])


def _pod_term(term: parts.PodTerm, pod: Pod, path: str) -> AffinityTerm:
    selector = label_selector(term.label_selector, f"{path}.labelSelector")
    _merge_label_keys(selector, term.match_label_keys, "In", pod)
    _merge_label_keys(selector, term.mismatch_label_keys, "NotIn", pod)
    return AffinityTerm(
        topology_key=_topology_key(term.topology_key, path),
        selector=selector,
        namespaces=term.namespaces,
        namespace_selector=label_selector(term.namespace_selector, f"{path}.namespaceSelector"),
    )


def _topology_key(key: str, path: str) -> str:
    if not key:
        raise ManifestError(f"{path}.topologyKey: is required")
    return key


def _spread(given: parts.Spread, pod: Pod, path: str) -> SpreadConstraint:
    if given.max_skew < 1 or given.min_domains < 0:
        raise ManifestError(f"{path}: maxSkew and minDomains must be at least 1")
    selector = label_selector(given.label_selector, f"{path}.labelSelector")
    _merge_label_keys(selector, given.match_label_keys, "In", pod)
    modes = {"DoNotSchedule": False, "ScheduleAnyway": True}
    honor_affinity = one_of(_HONORED, given.node_affinity_policy, f"{path}.nodeAffinityPolicy")
    return SpreadConstraint(
        topology_key=_topology_key(given.topology_key, path),
        max_skew=given.max_skew,
        selector=selector,
        min_domains=given.min_domains,
        preferred=one_of(modes, given.when_unsatisfiable, f"{path}.whenUnsatisfiable"),
        ignore_node_affinity=not honor_affinity,
        honor_taints=one_of(_HONORED, given.node_taints_policy, f"{path}.nodeTaintsPolicy"),
    )
