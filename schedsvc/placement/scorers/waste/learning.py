"""Finds the tasks that have arrived among a draft's changes, and has each counted once.

Counting always runs to the end of the draft's changes, and writes an `ArrivalCount`. So all that
lies before the draft's last such change has been counted, whoever did it.
"""

from collections.abc import Sequence

from schedsvc.model.allocation import Allocation, State
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.model.forecast import ArrivalCount
from schedsvc.model.task import Shape, Task
from schedsvc.model.workload import PendingTask
from schedsvc.placement.scorers.waste.arrivals import note_arrivals, note_progress, pricing_interval
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft

_TASKS_PER_STEP = 500
_CHANGES_UNSEEN = 25


def learn(draft: Draft, news: Sequence[Change]) -> Steps[None]:
    """Bring the forecasts up to date with a commit, to which `news` has just been added."""
    if any(_device_task(change) for change in news):
        yield from _learn_since(draft, 0)


class Learner:
    """Keeps the forecasts fresh while a planner places many tasks on one draft."""

    def __init__(self, draft: Draft) -> None:
        self._draft, self._seen, self._interval = draft, len(draft.changes), 1

    def is_due(self) -> bool:
        return len(self._draft.changes) >= self._seen + self._interval

    def catch_up(self) -> Steps[None]:
        """Call it between workloads, with no trial under way."""
        draft, before = self._draft, len(self._draft.changes)
        yield from _learn_since(draft, self._seen)
        self._seen = len(draft.changes)
        # While little is known, each arrival tells much.
        known = sum([each.priced_at for each in draft.cluster.forecasts.values()])
        interval = known // 4 if self._seen > before else 2 * self._interval
        self._interval = min(max(interval, 1), _max_changes_unseen(draft.cluster))


def _max_changes_unseen(cluster: Cluster) -> int:
    """Counting far more often than scarcities are worked out would change nothing."""
    intervals = [pricing_interval(cluster.table(), driver) for driver in cluster.forecasts]
    return max(min(intervals, default=0) // 4, _CHANGES_UNSEEN)


def _learn_since(draft: Draft, start: int) -> Steps[None]:
    changes, end = draft.changes, len(draft.changes)
    counted = (at + 1 for at in reversed(range(start, end)) if type(changes[at][1]) is ArrivalCount)
    shapes = _arrivals(changes[next(counted, start) :])
    for first in range(0, len(shapes), _TASKS_PER_STEP):
        note_arrivals(draft, shapes[first : first + _TASKS_PER_STEP])
        yield
    note_progress(draft)


def _arrivals(changes: Sequence[Change]) -> list[Shape]:
    """Of tasks that were enqueued or placed. One that only moves from its queue to a node, or back,
    is not new, and neither is work that was reported as running."""
    shapes, moving = [], set()
    for change in changes:
        if task := _device_task(change):
            old, new = change
            is_reported = type(new) is Allocation and new.acknowledged
            if new is None or (type(new) is Allocation and new.state is State.ENDED):
                moving.add(task.key)
            elif old is None and task.key not in moving and not is_reported:
                shapes.append(task.shape)
    return shapes


def _device_task(change: Change) -> Task | None:
    record = change[1] or change[0]
    if (type(record) is Allocation or type(record) is PendingTask) and record.task.shape.devices:
        return record.task
    return None
