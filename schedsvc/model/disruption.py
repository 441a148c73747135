"""Disruption budgets: how many of some tasks the service may take down."""

import enum

from schedsvc.model.base import DEFAULT, Record
from schedsvc.model.selector import Selector


class UnavailablePolicy(enum.IntEnum):
    """When a task that may have started, and is not available, may be taken."""

    IF_MET = 0
    ALWAYS = 1
    IF_ANY_AVAILABLE = 2
    """The budget must be met, too."""


class DisruptionBudget(Record, frozen=True):
    """It covers the tasks of its namespace whose labels its selector matches."""

    namespace: str
    name: str
    selector: Selector = Selector()
    amount: int = 0
    """How many tasks must stay available, unless the next two fields say otherwise."""
    counts_unavailable: bool = False
    """The amount is how many may be down."""
    in_percent: bool = False
    expected_count: int | None = None
    """None means the tasks that the service knows."""
    available_elsewhere: int = 0
    require_healthy: bool = False
    """A task whose health was never reported has not started."""
    unavailable_policy: UnavailablePolicy = UnavailablePolicy.IF_MET
    exclusive: bool = False
    """A started task that another budget covers too is never taken."""
    manager: str = DEFAULT

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    def required(self, expected: int) -> int:
        """How many must stay available. A percentage is rounded up, whichever it counts."""
        amount = -(-self.amount * expected // 100) if self.in_percent else self.amount
        return max(expected - amount, 0) if self.counts_unavailable else amount
