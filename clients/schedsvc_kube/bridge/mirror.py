"""The bridge's copy of what the service holds for each pod, and the writes that will change it."""

import collections
from collections.abc import Callable, Iterable

from schedsvc.v1.allocation_pb2 import (
    ALLOCATION_STATE_RUNNING,
    ALLOCATION_STATE_UNSPECIFIED,
    Allocation,
    AllocationReport,
)
from schedsvc_kube.bridge.outbox import Outbox
from schedsvc_kube.bridge.records import Entry, Placed

_MAX_MESSAGE_LENGTH = 1000


def key_of(allocation: Allocation) -> str:
    return f"{allocation.task.spec.namespace}/{allocation.task.name}"


class Mirror:
    """An entry for each pod's name, and the names that must be looked at again."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.entries: dict[str, Entry] = collections.defaultdict(Entry)
        self.outbox = Outbox()
        self._wake = wake
        self._stale: dict[str, None] = {}
        # What the bridge has ended, by id or by name and revision, though late events may show it.
        self._released: set[str] = set()
        self._cancelled: collections.OrderedDict[str, int] = collections.OrderedDict()

    def touch(self, keys: Iterable[str], *, urgent: bool = True) -> None:
        """Marks names as stale. Those that are not urgent wait for a larger batch."""
        self._stale.update(dict.fromkeys(keys))
        if urgent:
            self._wake()

    def take_stale(self) -> Iterable[str]:
        stale, self._stale = self._stale, {}
        return stale

    def take_outbox(self) -> Outbox:
        outbox, self.outbox = self.outbox, Outbox()
        return outbox

    # What the service says.

    def record(self, key: str, allocation: Allocation) -> Placed:
        known = self.entries[key].placed
        if (placed := known.get(allocation.id)) is None:
            uid, state = allocation.task.reference, ALLOCATION_STATE_UNSPECIFIED
            placed = known[allocation.id] = Placed(allocation.id, uid, allocation.node, state)
        placed.update(allocation)
        placed.in_gang = allocation.workload != key
        return placed

    def hear(self, allocation: Allocation, ended: bool) -> None:
        key, cancelled = key_of(allocation), self._cancelled
        while cancelled and next(iter(cancelled.values())) < allocation.update_revision:
            cancelled.popitem(last=False)
        if ended:
            self._released.discard(allocation.id)
            if key in self.entries:
                self.entries[key].placed.pop(allocation.id, None)
            self.enqueue_again([key])
        elif allocation.id not in self._released:
            running = allocation.state == ALLOCATION_STATE_RUNNING
            is_current = allocation.update_revision > cancelled.get(key, 0)
            placed = self.record(key, allocation) if is_current else None
            if not (running and placed and placed.reported):  # That only echoes our report.
                self.touch([key], urgent=not running)

    def note_cancels(self, keys: Iterable[str], revision: int) -> None:
        """The service dropped these names' tasks, and their places, at this revision."""
        for key in keys:
            self._cancelled[key] = revision
            self._cancelled.move_to_end(key)
            if entry := self.entries.get(key):
                for placed in list(entry.placed.values()):
                    if placed.revision <= revision and not placed.reported:
                        del entry.placed[placed.id]

    # What the service is to be told.

    def enqueue_again(self, keys: Iterable[str]) -> None:
        """Harmless if the service still has them."""
        for key in keys:
            if (entry := self.entries.get(key)) and entry.queued:
                entry.queued.message = None
            self.touch([key])

    def cancel(self, key: str, entry: Entry) -> None:
        entry.queued = None
        self.outbox.cancels.append(key)

    def release(
        self, entry: Entry, placed: Placed, event: AllocationReport.Event.ValueType, why: str = ""
    ) -> None:
        if entry.placed.pop(placed.id, None):
            self._released.add(placed.id)
            self.outbox.reports[placed.id] = _report(placed, event, why)
            self._wake()

    def refuse_eviction(self, placed: Placed, why: str) -> None:
        placed.eviction = None
        refusal = _report(placed, AllocationReport.EVENT_EVICTION_REFUSED, why)
        self.outbox.refused_evictions[placed.id] = refusal
        self._wake()


def _report(placed: Placed, event: AllocationReport.Event.ValueType, why: str) -> AllocationReport:
    return AllocationReport(id=placed.id, event=event, message=why[:_MAX_MESSAGE_LENGTH])
