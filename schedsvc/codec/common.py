"""Callers, revisions, selectors and rejections."""

from collections.abc import Mapping, Sequence

from schedsvc.codec import fields
from schedsvc.model import limits
from schedsvc.model.base import DEFAULT
from schedsvc.model.bookkeeping import Caller
from schedsvc.model.errors import InvalidArgumentError
from schedsvc.model.plan import Revision
from schedsvc.model.rejection import Rejection, Remedy, Summary
from schedsvc.model.selector import Operator, Requirement, Selector, parse_integer
from schedsvc.state.cluster import Cluster
from schedsvc.v1 import common_pb2 as pb


def read_caller(message: pb.Caller) -> Caller:
    generation = message.generation if message.HasField("generation") else None
    if generation is not None:
        fields.number(generation, "generation", 0, fields.INT64_MAX)
    manager = fields.optional_name(message.manager, "manager", DEFAULT)
    return Caller(manager, generation, fields.optional_name(message.epoch, "epoch"))


def read_revision(message: pb.Revision) -> Revision:
    epoch = fields.name(message.epoch, "epoch")
    return Revision(epoch, fields.number(message.number, "number", 0, fields.INT64_MAX))


def write_revision(out: pb.Revision, cluster: Cluster) -> None:
    out.epoch = cluster.epoch
    out.number = cluster.revision


def read_key(message: pb.NamespacedName) -> str:
    return f"{fields.namespace(message.namespace)}/{fields.name(message.name, 'name')}"


def _read_requirement(message: pb.Requirement) -> Requirement:
    key = fields.name(message.key, "key")
    operator = fields.member(Operator, message.operator, "operator")
    values = fields.each(message.values, "values", lambda v: fields.text(v, ""), limits.MAX_VALUES)
    if operator in (Operator.IN, Operator.NOT_IN):
        if not values:
            raise InvalidArgumentError("values", f"{operator.name} needs at least one")
    elif operator in (Operator.EXISTS, Operator.DOES_NOT_EXIST):
        if values:
            raise InvalidArgumentError("values", f"{operator.name} takes none")
    elif len(values) != 1 or parse_integer(values[0]) is None:
        raise InvalidArgumentError("values", f"{operator.name} needs one decimal integer")
    return Requirement(key, operator, tuple(sorted(set(values))))


def read_requirements(messages: Sequence[pb.Requirement], field: str) -> Selector:
    requirements = fields.each(messages, field, _read_requirement, limits.MAX_RULES)
    return Selector(tuple(sorted(set(requirements))))


def read_exact_labels(labels: Mapping[str, str], field: str) -> Selector:
    pairs = fields.labels(labels, field)
    return Selector(tuple(Requirement(key, Operator.IN, (value,)) for key, value in pairs))


def read_selector(message: pb.Selector) -> Selector:
    exact = read_exact_labels(message.labels, "labels").requirements
    others = read_requirements(message.requirements, "requirements").requirements
    return Selector(tuple(sorted({*exact, *others})))


def requirement_messages(selector: Selector) -> list[pb.Requirement]:
    operator = pb.Requirement.Operator.ValueType
    return [
        pb.Requirement(key=each.key, operator=operator(each.operator), values=each.values)
        for each in selector.requirements
    ]


def selector_message(selector: Selector | None) -> pb.Selector | None:
    return None if selector is None else pb.Selector(requirements=requirement_messages(selector))


def write_rejection(out: pb.Rejection, rejection: Rejection) -> None:
    out.plugin = rejection.plugin
    out.code = rejection.code
    out.subject = rejection.subject
    out.message = rejection.message
    out.eviction_could_help = rejection.remedy is Remedy.EVICTION
    if rejection.needed is not None:
        out.needed = fields.saturated(rejection.needed)
    if rejection.available is not None:
        out.available = fields.saturated(rejection.available)


def write_summary(out: pb.RejectionSummary, summary: Summary) -> None:
    out.message = summary.message
    out.node_count = summary.nodes
    out.feasible_count = summary.feasible
    for rejection, count in summary.counts:
        write_rejection(out.counts.add(node_count=count).rejection, rejection)
    if summary.cause:
        write_rejection(out.cause, summary.cause)
