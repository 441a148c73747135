"""The nodes that can reach a volume or a pool. Each result is a list of alternatives, in which no
term at all means every node, and an empty term none."""

import itertools
from collections.abc import Mapping, Sequence

from schedsvc.v1.common_pb2 import Requirement
from schedsvc.v1.task_pb2 import NodeTerm
from schedsvc_kube.objects.base import NodeSelectorTerm
from schedsvc_kube.objects.storage import CSIStorageCapacity, PersistentVolume, StorageClass
from schedsvc_kube.translate.constraints import label_selector, node_term
from schedsvc_kube.translate.storage.in_tree import disk_of

_SUCCESSORS = {
    "failure-domain.beta.kubernetes.io/zone": "topology.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/region": "topology.kubernetes.io/region",
}
_TOPOLOGY_LABELS = (*_SUCCESSORS, *_SUCCESSORS.values())


def of_volume(volume: PersistentVolume) -> list[NodeTerm]:
    return _both(_affinity(volume), _zones(volume.metadata.labels))


def of_class(storage_class: StorageClass) -> list[NodeTerm]:
    terms = [term.match_label_expressions for term in storage_class.allowed_topologies]
    return [NodeTerm(labels=[_among(each.key, each.values) for each in term]) for term in terms]


def of_capacity(capacity: CSIStorageCapacity, storage_class: StorageClass) -> list[NodeTerm]:
    selector = label_selector(capacity.node_topology, "nodeTopology")
    if selector is None:
        return [NodeTerm()]
    exact = (_among(key, [value]) for key, value in sorted(selector.labels.items()))
    labels = [*exact, *selector.requirements]
    return _both([NodeTerm(labels=labels)] if labels else [], of_class(storage_class))


def includes(terms: Sequence[NodeTerm], name: str, labels: Mapping[str, str]) -> bool:
    """Whether a node is among those that the terms describe."""
    return not terms or any(
        term != NodeTerm()
        and (not term.names or name in term.names)
        and name not in term.excluded_names
        and all(_accepts(each, labels.get(each.key)) for each in term.labels)
        for term in terms
    )


def _accepts(requirement: Requirement, value: str | None) -> bool:
    match requirement.operator:
        case Requirement.OPERATOR_IN:
            return value in requirement.values
        case Requirement.OPERATOR_NOT_IN:
            return value not in requirement.values
        case Requirement.OPERATOR_EXISTS:
            return value is not None
        case Requirement.OPERATOR_DOES_NOT_EXIST:
            return value is None
    if value is None or not value.isdecimal():
        return False
    difference = int(value) - int(requirement.values[0])
    greater = requirement.operator == Requirement.OPERATOR_GREATER_THAN
    return difference > 0 if greater else difference < 0


def _affinity(volume: PersistentVolume) -> list[NodeTerm]:
    affinity = volume.spec.node_affinity
    if affinity is None or affinity.required is None:
        return []
    path = "spec.nodeAffinity.required.nodeSelectorTerms"
    given = affinity.required.node_selector_terms or (NodeSelectorTerm(),)
    terms = [node_term(term, f"{path}[{index}]") for index, term in enumerate(given)]
    if volume.spec.csi is None and disk_of(volume.spec):
        # Old cloud disks name their zone by a label that nodes need no longer have.
        for requirement in (each for term in terms for each in term.labels):
            requirement.key = _SUCCESSORS.get(requirement.key, requirement.key)
    return terms


def _zones(labels: Mapping[str, str]) -> list[NodeTerm]:
    """A volume's zone and region labels bind only nodes that have some such label themselves."""
    terms: list[NodeTerm] = []
    for key in _TOPOLOGY_LABELS:
        values = [value.strip() for value in labels.get(key, "").split("__")]
        if all(values):
            ways = [NodeTerm(labels=[_among(key, values)])]
            if key in _SUCCESSORS:
                ways.append(NodeTerm(labels=[_absent(key), _among(_SUCCESSORS[key], values)]))
            terms = _both(terms, ways)
    return [*terms, NodeTerm(labels=map(_absent, _TOPOLOGY_LABELS))] if terms else []


def _both(first: list[NodeTerm], second: list[NodeTerm]) -> list[NodeTerm]:
    """The nodes that both describe. Only the first's terms may name nodes."""
    if not (first and second):
        return first or second
    terms = [
        NodeTerm(
            labels=[*one.labels, *other.labels], names=one.names, excluded_names=one.excluded_names
        )
        for one, other in itertools.product(first, second)
        if NodeTerm() not in (one, other)
    ]
    return terms or [NodeTerm()]


def _among(key: str, values: Sequence[str]) -> Requirement:
    return Requirement(key=key, operator=Requirement.OPERATOR_IN, values=values)


def _absent(key: str) -> Requirement:
    return Requirement(key=key, operator=Requirement.OPERATOR_DOES_NOT_EXIST)
