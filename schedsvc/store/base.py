"""The store's interface: a snapshot, the log that follows it, and a lease on writing them.

A store knows only opaque bytes. A new one holds an empty snapshot at revision 0.
"""

import secrets
import struct
import zlib
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, Iterator
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import dataclass, field
from typing import Protocol, Self

from schedsvc.store.errors import StoreDamagedError, StoreRefusedError
from schedsvc.store.history import HistoryRows, HistoryTables

# Covers the tables and what the codec puts in them. Raise it when an older release would misread.
FORMAT = 2

# No row of the log holds more. A row that is this full is continued in a table of further parts.
PART_BYTES = 4 << 20


@dataclass(frozen=True, slots=True)
class Position:
    """A point in history. The epoch is new whenever a store is created or restored."""

    epoch: str
    revision: int
    format: int = field(default=FORMAT, compare=False)
    """Of the store that it was loaded from. A copy keeps it, so the same release reads both."""


@dataclass(frozen=True, slots=True)
class Chunk:
    """A part of a snapshot."""

    data: bytes

    def checksum(self, revision: int, index: int) -> int:
        return _checksum(revision, index, self.data)


@dataclass(frozen=True, slots=True)
class LogRecord:
    """One group commit: the revisions from `first` to `last`, both included."""

    first: int
    last: int
    data: bytes
    history: HistoryRows = field(default=HistoryRows(), compare=False)
    """What `append` adds to the history tables, in the same transaction. `load` leaves it out."""

    def checksum(self) -> int:
        return _checksum(self.first, self.last, self.data)

    def split(self, store_format: int = FORMAT) -> tuple[bytes, Iterator[bytes]]:
        """The data of its row, and the further parts. Format 1 has no parts."""
        size = PART_BYTES if store_format > 1 else len(self.data) + 1
        starts = range(size, len(self.data), size)
        return self.data[:size], (self.data[start : start + size] for start in starts)


Item = Position | Chunk | LogRecord | HistoryRows


@dataclass(frozen=True, slots=True)
class Head:
    """What a store says that it holds."""

    format: int
    epoch: str
    revision: int
    snapshot_revision: int
    snapshot_chunks: int
    # The log holds every record after this revision.
    log_start: int


class StoredRows(Protocol):
    """The unchecked rows of a store at one instant, each with its stored checksum."""

    head: Head
    history: HistoryTables

    def chunks(self) -> AsyncGenerator[tuple[Chunk, int]]: ...

    def records(self, after: int) -> AsyncGenerator[tuple[LogRecord, int]]: ...

    async def parts(self, last: int) -> list[bytes]:
        """What follows the row of the record that ends at this revision."""


class Store(ABC):
    """Every method raises StoreError when the store fails.

    A writer calls `acquire`, `load` to its end, then `append` and `write_snapshot`, one of each at
    a time. After a failed or cancelled append it starts again from `acquire`: that settles whether
    the record is there, and `load` tells.
    """

    # The URL without any secret, for messages.
    name: str

    @abstractmethod
    async def acquire(self, address: str) -> bool:
        """Takes the lease, advertising `address`, unless another process holds it.

        The store renews it from then on, and `leading` tells whether that still works. A store of
        an older format is marked as FORMAT here, in one step: from then on older releases refuse
        it, and what they wrote stays in it until the next snapshot.
        """

    @abstractmethod
    async def release(self) -> None:
        """Gives the lease up, if it is held."""

    @property
    @abstractmethod
    def leading(self) -> bool:
        """Whether it is certain that nobody else can have written. Does no I/O."""

    @abstractmethod
    async def leader(self) -> str:
        """The address that the holder of the lease advertises, or "" if nobody holds it."""

    @abstractmethod
    async def append(self, record: LogRecord) -> None:
        """Makes a record of any size durable, whole or not at all. It must follow the last one."""

    @abstractmethod
    async def write_snapshot(self, revision: int, chunks: AsyncIterable[bytes]) -> None:
        """Saves the state as of `revision`, the `last` of a durable record, and compacts the log.

        Appends go on between chunks, so keep each to about a megabyte. The snapshot is invisible
        until it is complete.
        """

    @abstractmethod
    async def replace(self, items: AsyncIterable[Item], *, overwrite: bool = False) -> Position:
        """Atomically takes what another store's `load` yields as its content, in a new epoch.

        Refuses a store that has a leader, and without `overwrite` one that was ever written to.
        """

    @abstractmethod
    async def close(self) -> None:
        """Releases the lease and everything else."""

    @abstractmethod
    def history(self) -> AbstractAsyncContextManager[tuple[HistoryTables, int]]:
        """The history at one instant, and the revision that it reaches. No write waits for it."""

    @abstractmethod
    async def drop_history(self, before_ms: int) -> None:
        """Forgets what is older. Appends go on meanwhile."""

    @abstractmethod
    def _view(self) -> AbstractAsyncContextManager[StoredRows]: ...

    async def load(
        self, after: Position | None = None, *, with_history: bool = False
    ) -> AsyncGenerator[Item]:
        """Streams one consistent state: the snapshot's Position, its Chunks, then the Records.

        If the log still reaches back to `after`, only the Records after it come. So a Position
        means "forget what you hold". Needs no lease. Use `contextlib.aclosing` to stop early.
        For a backup, the history follows the records.
        """
        async with self._view() as view:
            head = view.head
            if after and after.epoch == head.epoch and after.revision >= head.log_start:
                if after.revision > head.revision:
                    problem = f"it went back from revision {after.revision} to {head.revision}"
                    raise StoreDamagedError(self.name, problem)
                start = after.revision
            else:
                start = head.snapshot_revision
                yield Position(head.epoch, start, head.format)
                async with aclosing(self._checked_chunks(view)) as chunks:
                    async for chunk in chunks:
                        yield chunk
            async with aclosing(self._checked_records(view, start)) as records:
                async for record in records:
                    yield record
            if with_history and head.format > 1:
                async for rows in view.history.copy():
                    yield rows

    async def _checked_chunks(self, view: StoredRows) -> AsyncGenerator[Chunk]:
        count = 0
        async with aclosing(view.chunks()) as rows:
            async for chunk, checksum in rows:
                if chunk.checksum(view.head.snapshot_revision, count) != checksum:
                    raise StoreDamagedError(self.name, f"snapshot chunk {count} fails its checksum")
                count += 1
                yield chunk
        if count != view.head.snapshot_chunks:
            problem = f"the snapshot has {count} of {view.head.snapshot_chunks} chunks"
            raise StoreDamagedError(self.name, problem)

    async def _checked_records(self, view: StoredRows, revision: int) -> AsyncGenerator[LogRecord]:
        async with aclosing(view.records(revision)) as rows:
            async for record, checksum in rows:
                if record.first != revision + 1:
                    raise StoreDamagedError(self.name, f"the log lacks revision {revision + 1}")
                if len(record.data) == PART_BYTES and view.head.format > 1:
                    data = b"".join([record.data, *await view.parts(record.last)])
                    record = LogRecord(record.first, record.last, data)
                if record.checksum() != checksum:
                    problem = f"the record of revision {record.first} fails its checksum"
                    raise StoreDamagedError(self.name, problem)
                revision = record.last
                yield record
        if revision != view.head.revision:
            problem = f"the log ends at revision {revision}, not {view.head.revision}"
            raise StoreDamagedError(self.name, problem)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def new_epoch() -> str:
    return secrets.token_hex(6)


def check_format(store: str, found: int) -> None:
    if found > FORMAT:
        raise StoreRefusedError(
            f"the store {store} has format {found}, and this release reads only up to {FORMAT}: "
            "upgrade schedsvc"
        )
    if found < 1:
        raise StoreDamagedError(store, f"its format is {found}")


def occupied(store: str, revision: int) -> StoreRefusedError:
    return StoreRefusedError(
        f"the store {store} already holds a state (revision {revision}); --force overwrites it"
    )


def _checksum(first: int, second: int, data: bytes) -> int:
    # Covering the row's place as well catches a sound row in the wrong one.
    return zlib.crc32(data, zlib.crc32(struct.pack(">qq", first, second)))
