"""Plans, and what came of them."""

import msgspec

from schedsvc.model.allocation import Allocation, Assignment
from schedsvc.model.base import Value
from schedsvc.model.rejection import Rejection, Summary
from schedsvc.model.task import Task
from schedsvc.model.workload import WorkloadSpec


class Revision(Value, frozen=True):
    """A point in the history of one store."""

    epoch: str
    number: int


class Stop(Value, frozen=True, tag=True):
    """A plan's request that an allocation stop, or be evicted."""

    allocation_id: str
    evict: bool = False
    message: str = ""


class Group(Value, frozen=True):
    """Operations that commit whole or not at all."""

    operations: tuple[Assignment | Stop, ...]
    may_wait: bool = False
    reserve_ms: int | None = None
    gangs: tuple[WorkloadSpec, ...] = ()
    """Those that its placements begin, without their tasks."""


class Plan(Value, frozen=True):
    """Groups of operations that a caller asks the applier to commit."""

    groups: tuple[Group, ...]
    all_at_once: bool = False
    priority: int = 0
    based_on: Revision | None = None


class Refusal(Value, frozen=True):
    """Why a group was not committed."""

    operation_index: int
    rejection: Rejection


class Unplaced(Value, frozen=True):
    """A task that got no node, and why."""

    task: Task
    reason: Summary
    preemption: Rejection | None = None


class Outcome(msgspec.Struct):
    """What a planner did to its draft, gathered as it goes."""

    placed: list[Allocation] = msgspec.field(default_factory=list)
    unplaced: list[Unplaced] = msgspec.field(default_factory=list)
    evicted: list[Allocation] = msgspec.field(default_factory=list)

    def add(self, step: "Outcome") -> None:
        self.placed += step.placed
        self.unplaced += step.unplaced
        self.evicted += step.evicted
