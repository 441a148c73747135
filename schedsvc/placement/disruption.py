"""What disruption budgets allow. Whatever evicts, moves or drains work asks `refusal` first.

Stopping a task lowers its budgets' counts at once, so victims may be asked about as one set, or
one at a time on a draft in which the earlier ones have been stopped.
"""

import enum
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from schedsvc.model.allocation import Allocation, State
from schedsvc.model.change import Change
from schedsvc.model.disruption import DisruptionBudget, UnavailablePolicy
from schedsvc.model.rejection import APPLIER, Rejection, Remedy
from schedsvc.model.workload import PendingTask
from schedsvc.state.cluster import Cluster
from schedsvc.state.coverage import budgets_covering

BUDGET_EXHAUSTED = "disruption_budget_exhausted"
BUDGETS_OVERLAP = "disruption_budgets_overlap"


class Allowance(NamedTuple):
    """A budget's counts in one state."""

    expected: int
    available: int
    required: int

    @property
    def allowed(self) -> int:
        """How many more available tasks may go."""
        return max(self.available - self.required, 0) if self.expected else 0


class Exposure(enum.Enum):
    """What a budget makes of one task."""

    AVAILABLE = enum.auto()
    """Taking it uses up one of the allowance."""
    UNAVAILABLE = enum.auto()
    """The budget's `unavailable_policy` decides."""
    NONE = enum.auto()
    """It has not started, or is already stopping."""


def allowance(cluster: Cluster, budget: DisruptionBudget) -> Allowance:
    counts, elsewhere = cluster.coverage[budget.key], budget.available_elsewhere
    available = counts.healthy + (0 if budget.require_healthy else counts.unchecked) + elsewhere
    expected = counts.tasks + elsewhere if budget.expected_count is None else budget.expected_count
    return Allowance(expected, available, budget.required(expected))


def budgets_of(cluster: Cluster, allocation: Allocation) -> list[DisruptionBudget]:
    """The budgets that have a say in whether it may be taken."""
    if not cluster.disruption_budgets:
        return []
    covering = budgets_covering(cluster, allocation.task.shape)
    return [each for each in covering if exposure(each, allocation) is not Exposure.NONE]


def exposure(budget: DisruptionBudget, allocation: Allocation) -> Exposure:
    if allocation.state not in (State.ASSIGNED, State.RUNNING):
        return Exposure.NONE
    if budget.require_healthy and allocation.healthy is None:
        return Exposure.NONE
    is_up = allocation.state is State.RUNNING and allocation.healthy is not False
    return Exposure.AVAILABLE if is_up else Exposure.UNAVAILABLE


def refusal(cluster: Cluster, victims: Iterable[Allocation]) -> Rejection | None:
    """Why these may not all be taken, naming the budget. No larger set may be taken then either."""
    if not cluster.disruption_budgets:
        return None
    taken: dict[str, Counter[Exposure]] = {}
    for victim in victims:
        covering = budgets_covering(cluster, victim.task.shape)
        for budget in covering:
            if (exposed := exposure(budget, victim)) is not Exposure.NONE:
                if budget.exclusive and len(covering) > 1:
                    return _overlap(budget, covering, victim)
                taken.setdefault(budget.key, Counter())[exposed] += 1
    refusals = (_objection(cluster, cluster.disruption_budgets[k], taken[k]) for k in sorted(taken))
    return next(filter(None, refusals), None)


def _objection(
    cluster: Cluster, budget: DisruptionBudget, taken: Counter[Exposure]
) -> Rejection | None:
    counts, going = allowance(cluster, budget), taken[Exposure.AVAILABLE]
    required = counts.required
    if taken[Exposure.UNAVAILABLE] and budget.unavailable_policy is not UnavailablePolicy.ALWAYS:
        required = max(required, budget.unavailable_policy is UnavailablePolicy.IF_ANY_AVAILABLE)
    elif not going:
        return None
    if going <= counts.allowed and counts.available - going >= required:
        return None
    detail = f"{counts.available} of {counts.expected} tasks are available, {required:d} must stay"
    phrase = f"disruption budget {budget.key} allows no more evictions"
    rejection = Rejection(APPLIER, BUDGET_EXHAUSTED, phrase, budget.key, Remedy.TIME)
    return rejection.because(f"{detail}, and {taken.total()} would go")


def _overlap(
    budget: DisruptionBudget, covering: Iterable[DisruptionBudget], victim: Allocation
) -> Rejection:
    other = next(each.key for each in covering if each is not budget)
    phrase = f"disruption budgets {budget.key} and {other} cover the same task"
    return Rejection(
        APPLIER, BUDGETS_OVERLAP, phrase, budget.key, Remedy.TIME, detail=victim.task.key
    )


def may_allow_more(cluster: Cluster, change: Change) -> bool:
    """Whether a change could have turned a refusal into consent, in the state that follows it."""
    old, new = change
    if isinstance(old, DisruptionBudget):
        return True
    if not cluster.disruption_budgets:
        return False
    if isinstance(old, PendingTask) and new is None:
        return bool(budgets_covering(cluster, old.task.shape))
    if not isinstance(new, Allocation):
        return False
    shapes = {new.task.shape}
    if isinstance(old, Allocation):
        shapes.add(old.task.shape)
        same = (old.state, old.healthy) == (new.state, new.healthy)
        if same and len(shapes) == 1:
            return False
    return any(budgets_covering(cluster, shape) for shape in shapes)
