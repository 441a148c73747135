"""Disruption budgets."""

from schedsvc.codec import fields
from schedsvc.codec.common import read_selector, requirement_messages
from schedsvc.model.disruption import DisruptionBudget, UnavailablePolicy
from schedsvc.model.errors import InvalidArgumentError
from schedsvc.placement.disruption import allowance
from schedsvc.state.cluster import Cluster
from schedsvc.v1 import disruption_pb2 as pb

_BOUNDS = {
    "min_available": (False, False),
    "max_unavailable": (True, False),
    "min_available_percent": (False, True),
    "max_unavailable_percent": (True, True),
}
"""For each field of the oneof: whether it counts unavailable tasks, and whether in percent."""
_BOUND_FIELDS = {meaning: field for field, meaning in _BOUNDS.items()}


def read_budget(message: pb.DisruptionBudget) -> DisruptionBudget:
    namespace, name = fields.namespace(message.namespace), fields.name(message.name, "name")
    bound = message.WhichOneof("bound")
    if bound is None:
        raise InvalidArgumentError("bound", f"one of {', '.join(_BOUNDS)} is required")
    counts_unavailable, in_percent = _BOUNDS[bound]
    expected = _count(message, "expected_count") if message.HasField("expected_count") else None
    return DisruptionBudget(
        namespace,
        name,
        fields.inside("selector", read_selector, message.selector),
        _count(message, bound, 100 if in_percent else fields.INT32_MAX),
        counts_unavailable,
        in_percent,
        expected,
        _count(message, "available_elsewhere"),
        message.require_healthy,
        fields.member(UnavailablePolicy, message.unavailable_policy, "unavailable_policy"),
        message.exclusive,
    )


def _count(message: pb.DisruptionBudget, field: str, most: int = fields.INT32_MAX) -> int:
    return fields.number(getattr(message, field), field, 0, most)


def write_budget(out: pb.DisruptionBudget, budget: DisruptionBudget) -> None:
    out.namespace, out.name, out.manager = budget.namespace, budget.name, budget.manager
    out.selector.requirements.extend(requirement_messages(budget.selector))
    setattr(out, _BOUND_FIELDS[budget.counts_unavailable, budget.in_percent], budget.amount)
    if budget.expected_count is not None:
        out.expected_count = budget.expected_count
    out.available_elsewhere = budget.available_elsewhere
    out.require_healthy, out.exclusive = budget.require_healthy, budget.exclusive
    policy = pb.DisruptionBudget.UnavailablePolicy.ValueType(budget.unavailable_policy)
    out.unavailable_policy = policy


def write_budget_status(out: pb.DisruptionBudgetStatus, key: str, cluster: Cluster) -> None:
    budget = cluster.disruption_budgets[key]
    write_budget(out.budget, budget)
    counts = allowance(cluster, budget)
    out.expected_count, out.available_count, out.required_count = counts
    out.allowed_count = counts.allowed
