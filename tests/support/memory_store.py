"""A store in memory that fails on demand.

No method waits for anything, and epochs are counted, so a seeded run repeats exactly.
"""

from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace

from schedsvc.store import (
    FORMAT,
    Chunk,
    LeaseLostError,
    LogRecord,
    Position,
    Store,
    StoreError,
    StoreRefusedError,
)
from schedsvc.store.base import Head, occupied


@dataclass
class MemoryCell:
    """What outlives a process. To crash one, drop its store and open another on the same cell."""

    head: Head = field(default_factory=lambda: Head(FORMAT, "e1", 0, 0, 0, 0))
    chunks: tuple = ()
    log: list = field(default_factory=list)
    holder: "MemoryStore | None" = None
    address: str = ""

    def expire_lease(self):
        """Lets another store acquire it, as after the holder was killed or cut off."""
        self.holder, self.address = None, ""

    def add(self, record):
        if not self.head.revision + 1 == record.first <= record.last:
            raise StoreError("the record does not follow the last one")
        self.log.append(record)
        self.head = replace(self.head, revision=record.last)

    def set_snapshot(self, revision, chunks):
        self.chunks = tuple(chunks)
        self.log = [record for record in self.log if record.last > revision]
        self.head = replace(
            self.head, snapshot_revision=revision, snapshot_chunks=len(chunks), log_start=revision
        )


class _MemoryView:
    """A cell at one instant."""

    def __init__(self, cell):
        self.head, self._chunks, self._log = cell.head, cell.chunks, list(cell.log)

    async def chunks(self):
        for number, chunk in enumerate(self._chunks):
            yield chunk, chunk.checksum(self.head.snapshot_revision, number)

    async def records(self, after):
        for record in self._log:
            if record.last > after:
                yield record, record.checksum()

    async def parts(self, last):
        return []


class MemoryStore(Store):
    """One process's hold on a cell."""

    name = "memory"

    def __init__(self, cell=None):
        self.cell = cell or MemoryCell()
        self.down = False
        """While it is set, whatever needs the cell raises StoreError."""
        self._append_is_kept = None

    def fail_next_append(self, *, committed):
        """The next append raises StoreError. Its record is lost, or else only its answer is."""
        self._append_is_kept = committed

    def _reach(self):
        if self.down:
            raise StoreError("the store memory failed: it is down")
        return self.cell

    def _require_lease(self):
        if self._reach().holder is not self:
            raise LeaseLostError("this process does not hold the lease on memory")

    async def acquire(self, address):
        if self._reach().holder in (None, self):
            self.cell.holder, self.cell.address = self, address
            self.cell.head = replace(self.cell.head, format=FORMAT)
        return self.leading

    async def release(self):
        if self._reach().holder is self:
            self.cell.expire_lease()

    @property
    def leading(self):
        return self.cell.holder is self

    async def leader(self):
        return self._reach().address

    async def append(self, record):
        self._require_lease()
        kept, self._append_is_kept = self._append_is_kept, None
        if kept is not False:
            self.cell.add(record)
        if kept is not None:
            raise StoreError("the store memory failed: an append got no answer")

    async def write_snapshot(self, revision, chunks):
        self._require_lease()
        written = [Chunk(data) async for data in chunks]
        self._require_lease()
        if revision not in (self.cell.head.snapshot_revision, *(r.last for r in self.cell.log)):
            raise StoreError(f"no record after the last snapshot ends at revision {revision}")
        self.cell.set_snapshot(revision, written)

    async def replace(self, items, *, overwrite=False):
        cell = self._reach()
        if cell.holder:
            raise StoreRefusedError("the store memory is in use")
        if cell.head.revision and not overwrite:
            raise occupied(self.name, cell.head.revision)
        start, *rest = [item async for item in items]
        epoch = f"e{int(cell.head.epoch[1:]) + 1}"
        new = MemoryCell(Head(start.format, epoch, start.revision, 0, 0, 0))
        new.set_snapshot(start.revision, [item for item in rest if isinstance(item, Chunk)])
        for item in rest:
            if isinstance(item, LogRecord):
                new.add(item)
        cell.head, cell.chunks, cell.log = new.head, new.chunks, new.log
        return Position(epoch, cell.head.revision)

    def history(self):
        raise StoreError("the store memory keeps no history")

    async def drop_history(self, before_ms):
        self._reach()

    async def close(self):
        if not self.down:
            await self.release()

    @asynccontextmanager
    async def _view(self):
        yield _MemoryView(self._reach())
