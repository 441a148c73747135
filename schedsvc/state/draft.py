"""A fork that remembers its changes. To roll back is to drop it."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, TypeVar

from msgspec.structs import replace

from schedsvc.model.base import Record
from schedsvc.model.bookkeeping import Tombstone
from schedsvc.model.change import Change, Removal
from schedsvc.state.allocations import AllocationChange
from schedsvc.state.cluster import Cluster

R = TypeVar("R", bound=Record)


class Draft:
    """The next revision of a cluster, in the making."""

    __slots__ = ("_earlier", "_inherited", "changes", "cluster", "now_ms")

    def __init__(self, base: Cluster, now_ms: int) -> None:
        self.cluster = base.fork()
        """`adopt` replaces this object, so read it afresh after a trial."""
        self.cluster.revision += 1
        self.now_ms = now_ms
        self.changes: list[Change] = []
        self._inherited = 0
        self._earlier: tuple[int, ...] = ()
        """Where in `changes` each revision before its present one ends."""

    @property
    def revision(self) -> int:
        return self.cluster.revision

    def next_revision(self) -> None:
        """Further changes make a revision of their own, although they are in the same commit."""
        self._earlier += (len(self.changes),)
        self._inherited = -len(self.changes)
        self.cluster.revision += 1

    def drop_empty_revision(self) -> None:
        """Takes back a `next_revision` after which nothing has changed."""
        if self._earlier and self._earlier[-1] == len(self.changes):
            self._earlier = self._earlier[:-1]
            self._inherited = -self._earlier[-1] if self._earlier else 0
            self.cluster.revision -= 1

    def by_revision(self) -> list[tuple[int, Sequence[Change]]]:
        if not self._earlier:
            return [(self.revision, self.changes)]
        spans = pairwise((0, *self._earlier, len(self.changes)))
        parts = [self.changes[start:end] for start, end in spans]
        return list(enumerate(parts, self.revision - len(self._earlier)))

    def trial(self) -> "Draft":
        """A draft of the same revision, which leaves no trace unless it is adopted."""
        trial = Draft(self.cluster, self.now_ms)
        trial.cluster.revision = self.cluster.revision
        trial._inherited = self._inherited + len(self.changes)
        return trial

    def adopt(self, trial: "Draft") -> None:
        if trial._inherited != self._inherited + len(self.changes):
            raise ValueError("the draft has changed since the trial began")
        self.cluster = trial.cluster.fork()
        self.changes += trial.changes

    def retract(self, is_superseded: Callable[[Record | None], bool]) -> None:
        """Leaves the changes to these records out of its commit. The cluster is not changed."""
        kept = [change for change in self.changes if not is_superseded(change[1] or change[0])]
        self._inherited += len(self.changes) - len(kept)  # Their ids stay used.
        self.changes = kept

    def next_id(self) -> str:
        """An id that no other commit, and no earlier change of this one, has used."""
        cluster = self.cluster
        return f"{cluster.epoch}-{cluster.revision}-{self._inherited + len(self.changes)}"

    def put(self, record: R, **fields: Any) -> R:
        """Store a record with these fields replaced, stamped with this revision."""
        cluster = self.cluster
        if fields or record.revision != cluster.revision:
            record = replace(record, revision=cluster.revision, **fields)
        self.changes.append(cluster.apply(record))
        return record

    def apply_all(self, changes: Sequence[AllocationChange]) -> None:
        """`put` or `remove` in bulk: see `Cluster.apply_all`. New records bear this revision."""
        self.cluster.apply_all(changes)
        self.changes += changes

    def put_if_changed(self, record: Record) -> bool:
        old = self.cluster.ledger(type(record)).get(record.key)
        if old is not None and replace(record, revision=old.revision) == old:
            return False
        self.put(record)
        return True

    def remove(self, record: Record) -> None:
        change = self.cluster.apply(Removal(type(record).__name__, record.key))
        if change[0] is not None:
            self.changes.append(change)

    def bury(self, kind: type[Record], key: str, reported: bool = False) -> None:
        """Remember that a record is gone, so that an older report cannot bring it back."""
        self.put(Tombstone(kind.__name__, key, reported, revision=self.revision))
