"""What the ledger keeps of each disruption budget's tasks."""

from typing import NamedTuple

from schedsvc.model.allocation import Allocation, State
from schedsvc.model.workload import PendingTask


class Coverage(NamedTuple):
    """Counts of the tasks that a budget covers."""

    tasks: int = 0
    """Allocations in any state, and pending tasks. Canaries stand outside the count."""
    healthy: int = 0
    """RUNNING, and reported as healthy."""
    unchecked: int = 0
    """RUNNING, with no report of their health."""

    @staticmethod
    def of(record: Allocation | PendingTask) -> "Coverage":
        tasks = int(not record.task.canary)
        if isinstance(record, PendingTask) or record.state is not State.RUNNING:
            return Coverage(tasks)
        return Coverage(tasks, int(record.healthy is True), int(record.healthy is None))

    def plus(self, other: "Coverage", times: int = 1) -> "Coverage":
        return Coverage(*(own + times * more for own, more in zip(self, other, strict=True)))
