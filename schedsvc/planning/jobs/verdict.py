"""What can be said of one seat: how it counts, and the step that it needs next."""

import enum
from typing import TypeAlias

from schedsvc.model.allocation import Allocation
from schedsvc.model.base import Value
from schedsvc.model.job import Exit
from schedsvc.model.task import Task, Terms
from schedsvc.model.workload import PendingTask


class Launch(Value, frozen=True):
    """Enqueues a task for an empty seat."""

    task: Task
    terms: Terms
    avoid: str = ""
    """The node on which it last failed."""


class Retire(Value, frozen=True):
    """Stops an allocation that is not wanted."""

    allocation: Allocation
    why: str


class Discard(Value, frozen=True):
    """Drops a pending task, or forgets an exit."""

    record: PendingTask | Exit


class Replace(Value, frozen=True):
    """Stops an allocation and places its successor, both or neither."""

    allocation: Allocation
    task: Task
    terms: Terms
    why: str
    drains: bool = False
    """It is for a drain, so disruption budgets have a say."""


class Refit(Value, frozen=True):
    """Changes an allocation as it runs."""

    allocation: Allocation
    task: Task
    terms: Terms


class Promote(Value, frozen=True):
    """Makes a canary the regular holder of its name, and stops the one that was."""

    canary: Allocation
    namesake: Allocation | None
    why: str = "its canary was promoted"
    drains: bool = False


Step: TypeAlias = Launch | Retire | Discard | Replace | Refit | Promote


class StepPriority(enum.IntEnum):
    """Where a step waits for its turn. Lower values are served first."""

    CLEAR = -1
    """It removes what is not wanted. That needs no search, and its room may spare a victim."""
    MEND = 0
    """It takes no working replica away, so it needs no budget."""
    MOVE_UNPROVEN = 1
    """Off a draining node: a replica that runs, and of whose health nothing was reported."""
    MOVE = 2
    SURGE_MOVE = 3
    """Launches the successor of a replica on a draining node."""
    UPDATE_UNHEALTHY = 4
    UPDATE = 5
    SURGE_UPDATE = 6


class ReplicaStatus(enum.IntEnum):
    """What is counted of seats."""

    PLACED = enum.auto()
    CURRENT = enum.auto()
    HEALTHY = enum.auto()
    ROLLED_OUT = enum.auto()
    PENDING = enum.auto()
    BACKING_OFF = enum.auto()
    FAILED = enum.auto()
    FINISHED = enum.auto()
    UNSETTLED = enum.auto()
    """New, or about to be, and not yet healthy: it takes up the budget of updates."""
    DOWN = enum.auto()
    """Not healthy, whatever its version: it takes up the budget of drains."""
    IDLE = enum.auto()
    """Not running: it takes up the budget of drains if no health is reported."""
    CANARY = enum.auto()
    HEALTHY_CANARY = enum.auto()
    SUCCESSOR = enum.auto()
    """A canary's seat that is in use for a successor: it takes up `max_surge`."""
    FAILED_SUCCESSOR = enum.auto()
    BEHIND_CANARY = enum.auto()
    """On a draining node, and its successor must wait until a rollout's canary has left."""


class Verdict(Value, frozen=True):
    """How one seat stands."""

    statuses: tuple[ReplicaStatus, ...] = ()
    step: Step | None = None
    priority: StepPriority = StepPriority.MEND
    wake_ms: int | None = None
    """When the verdict changes, even if nothing else does."""

    @property
    def served_at(self) -> StepPriority:
        return StepPriority.CLEAR if isinstance(self.step, Retire | Discard) else self.priority


NOTHING = Verdict()
