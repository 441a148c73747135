"""Carries the writes that overtook a large plan over to its draft, so that it is not made again.

The result is the state that there would be had those writes waited for the plan's commit. They can
be carried over only if that is sure: they share no record with the plan, take no room where it
places work, and change no definition. The one exception is a victim that has left by itself.
"""

from collections.abc import Collection, Sequence

from schedsvc.model.allocation import Allocation, State
from schedsvc.model.base import Record, Steps
from schedsvc.model.bookkeeping import Manager, Receipt, Tombstone, Watermark
from schedsvc.model.change import Change, edit_of
from schedsvc.model.forecast import ArrivalCount, Forecast
from schedsvc.model.gang import ScheduledGang, SucceededTask
from schedsvc.model.job import Exit
from schedsvc.model.node import Node
from schedsvc.model.nomination import Nomination
from schedsvc.model.note import Note
from schedsvc.model.past_use import PastUse
from schedsvc.model.runtimes import RunHistory
from schedsvc.model.workload import PendingTask, Workload
from schedsvc.state.draft import Draft

_BOOKKEEPING = {ArrivalCount, Exit, Forecast, Manager, Nomination, Note, PastUse, Receipt}
_BOOKKEEPING |= {RunHistory, Tombstone, Watermark}
"""Records that no placement's validity depends on."""
_CHANGES_PER_STEP = 500


class PlanExtent:
    """All that a draft has touched. It is worked out before the draft comes back to the writer."""

    def __init__(self, workloads: Collection[str]) -> None:
        """`workloads` are those that the plan was made for."""
        self._workloads = set(workloads) - {""}
        self._records: set[tuple[type[Record], str]] = set()
        self._victims: set[str] = set()
        """The ids of those that it tells to stop."""
        self._tasks: set[str] = set()
        self._nodes: set[str] = set()

    def add(self, changes: Sequence[Change]) -> Steps[None]:
        for count, (old, new) in enumerate(changes):
            record = new or old
            assert record is not None
            self._records.add((type(record), record.key))
            if type(new) is Allocation and old is None:
                self._tasks.add(new.task.key)
                self._nodes.add(new.node)
                self._workloads.update(filter(None, [new.workload]))
            elif type(new) is Allocation and new.state is State.STOPPING:
                self._victims.add(new.id)
            if not count % _CHANGES_PER_STEP:
                yield

    def is_independent_of(self, change: Change) -> bool:
        old, new = change
        record = new or old
        assert record is not None
        if (type(record), record.key) in self._records and not self.is_exit_of_victim(change):
            return False
        match record:
            case Allocation():
                is_own = record.task.key in self._tasks or record.workload in self._workloads
                is_in_the_way = record.node in self._nodes and _takes_more(old, record)
                return not (is_own or is_in_the_way or record.task.shape.claims)
            case Node():
                return record.name not in self._nodes
            case Workload() | ScheduledGang():
                return record.name not in self._workloads
            case SucceededTask():
                return record.workload not in self._workloads
            case PendingTask():
                return record.workload not in self._workloads and record.task.key not in self._tasks
        return type(record) in _BOOKKEEPING

    def is_exit_of_victim(self, change: Change) -> bool:
        new = change[1]
        return type(new) is Allocation and new.state is State.ENDED and new.id in self._victims


def _takes_more(old: Record | None, new: Allocation) -> bool:
    if new.state is State.ENDED:
        return False
    if type(old) is not Allocation or new.presence & ~old.presence:
        return True
    return (old.node, old.task, old.devices) != (new.node, new.task, new.devices)


def carry_over(draft: Draft, extent: PlanExtent, overtaking: Sequence[Change]) -> Steps[bool]:
    """Makes it a draft of the state after these changes. If it cannot, it is left as it was."""
    if not all(map(extent.is_independent_of, overtaking)):
        return False
    gone = {edit_of(each).key for each in overtaking if extent.is_exit_of_victim(each)}
    if gone:
        draft.retract(lambda record: type(record) is Allocation and record.id in gone)
    for change in overtaking:
        draft.cluster.apply(edit_of(change))
        yield
    return True
