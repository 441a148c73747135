"""What a planner has decided on its fork, in a form that the plan applier can verify again."""

from collections.abc import Sequence
from typing import NamedTuple

from schedsvc.model.allocation import Allocation
from schedsvc.model.budget import Budget
from schedsvc.model.plan import Unplaced
from schedsvc.planning.preemption.commit import Room
from schedsvc.planning.work import Failure, Work

SEARCH_UNITS = 40_000
"""What one workload may spend on searches, apart from its tasks' allowances."""
_SEARCH_UNITS_PER_TASK = 200
_WORKLOADS_THAT_MAY_SEARCH_IN_FULL = 3
_ROUTINE_UNITS = 200
_ROUTINE_UNITS_PER_TASK = 4


class Decision(NamedTuple):
    """One step for one workload. It is committed whole or not at all."""

    workload: str
    placed: Sequence[Allocation]
    evicted: Sequence[Allocation] = ()
    unplaced: Sequence[Unplaced] = ()
    work: Work | None = None
    """What its minimum was placed for."""
    rooms: Sequence[Room] = ()
    """The preemptions that some of its placements are part of."""


class Proposal:
    """The decisions of one request or pass, in order, and the budget that they share."""

    def __init__(self, search_units: int = SEARCH_UNITS) -> None:
        self.decisions: list[Decision] = []
        self.reasons: dict[str, Failure] = {}
        """What is to be recorded of enqueued workloads that go on waiting."""
        self.budget = Budget(_WORKLOADS_THAT_MAY_SEARCH_IN_FULL * search_units)
        self._search_units = search_units
        self._tasks = 0

    def expect(self, tasks: int) -> None:
        """Notes that so many more tasks are about to be placed."""
        self._tasks += tasks

    def add_routine(self, decision: Decision) -> None:
        """Of one task that was put on its best node."""
        self.decisions.append(decision)
        self._tasks += 1
        self.budget.spend(2)

    def budget_for(self, tasks: int) -> Budget:
        """A workload's part. Its tasks bring an allowance, so a hard one starves no other."""
        self.expect(tasks)
        allowance = min(_SEARCH_UNITS_PER_TASK, self._search_units) * tasks
        self.budget.units = max(self.budget.units, self.budget.spent) + allowance
        return self.budget.part(self._search_units + allowance)

    @property
    def is_searching(self) -> bool:
        """Whether it has cost more than placing each task on its best node would."""
        return self.budget.spent > _ROUTINE_UNITS + _ROUTINE_UNITS_PER_TASK * self._tasks
