"""The store in one SQLite file. Its lease is a lock file, held for as long as it is open."""

import asyncio
import os
import sqlite3
from collections.abc import AsyncGenerator, AsyncIterable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

from schedsvc.store import sqlite_file
from schedsvc.store.base import (
    FORMAT,
    PART_BYTES,
    Chunk,
    Head,
    Item,
    LogRecord,
    Position,
    Store,
    StoredRows,
    new_epoch,
    occupied,
)
from schedsvc.store.errors import LeaseLostError, StoreDamagedError, StoreError, StoreRefusedError
from schedsvc.store.history import HistoryRows, HistoryTables

_T = TypeVar("_T")
_Row = tuple[Any, ...]

_READ_BYTES = 4 << 20
# Deleting in slices lets appends in between.
_RECORDS_PER_DELETE = 500
_CHUNKS_PER_DELETE = 8


class _Session:
    """A connection and the thread that runs its statements in order, even abandoned ones."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="sqlite")
        self._connection: sqlite3.Connection | None = None

    async def run(self, work: Callable[[], _T]) -> _T:
        with sqlite_file.translated_errors(self.path):
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    async def connect(self, connect: Callable[[Path], sqlite3.Connection]) -> None:
        def work() -> None:
            self._connection = connect(self.path)

        await self.run(work)

    @property
    def connection(self) -> sqlite3.Connection:
        if self._connection is None:
            raise LeaseLostError(f"the store {self.path} is not open for writing")
        return self._connection

    async def call(self, work: Callable[..., _T], *arguments: object) -> _T:
        """Runs a function of the connection and these arguments."""
        connection = self.connection
        return await self.run(lambda: work(connection, *arguments))

    async def execute(self, statement: str, *values: object) -> int:
        connection = self.connection
        return await self.run(lambda: connection.execute(statement, values).rowcount)

    async def fetch(self, statement: str, *values: object) -> list[_Row]:
        connection = self.connection
        return await self.run(lambda: connection.execute(statement, values).fetchall())

    async def fetch_named(self, statement: str, **values: object) -> list[_Row]:
        connection = self.connection
        return await self.run(lambda: connection.execute(statement, values).fetchall())

    async def stream(self, statement: str, *values: object) -> AsyncGenerator[_Row]:
        """Yields rows of integers that end in a blob."""
        cursor = await self.run(lambda: self.connection.execute(statement, values))
        while rows := await self.run(lambda: self._next_rows(cursor)):
            for row in rows:
                yield row

    def _next_rows(self, cursor: sqlite3.Cursor) -> list[_Row]:
        rows, size = [], 0
        while size < _READ_BYTES and (row := cursor.fetchone()):
            if not isinstance(row[-1], bytes) or not all(isinstance(n, int) for n in row[:-1]):
                raise StoreDamagedError(str(self.path), "a row holds a value of the wrong type")
            rows.append(row)
            size += len(row[-1])
        return rows

    async def close(self) -> None:
        def work() -> None:
            if self._connection is not None:
                self._connection.close()
                self._connection = None

        closed = asyncio.wrap_future(self._thread.submit(work))
        self._thread.shutdown(wait=False)
        await asyncio.shield(closed)


class _SqliteView:
    """The rows that one read transaction sees."""

    def __init__(self, session: _Session, head: Head) -> None:
        self._session = session
        self.head, self.history = head, HistoryTables(session.fetch_named)

    async def chunks(self) -> AsyncGenerator[tuple[Chunk, int]]:
        async for checksum, data in self._session.stream(
            "SELECT checksum, data FROM chunks"
            " WHERE snapshot = (SELECT snapshot FROM head) ORDER BY number"
        ):
            yield Chunk(data), checksum

    async def records(self, after: int) -> AsyncGenerator[tuple[LogRecord, int]]:
        async for first, last, checksum, data in self._session.stream(
            "SELECT first, last, checksum, data FROM log WHERE last > ? ORDER BY last", after
        ):
            yield LogRecord(first, last, data), checksum

    async def parts(self, last: int) -> list[bytes]:
        statement = "SELECT data FROM log_parts WHERE last = ? ORDER BY number"
        return [data async for (data,) in self._session.stream(statement, last)]


def _insert_record(connection: sqlite3.Connection, record: LogRecord, store_format: int) -> None:
    """A record of more than PART_BYTES needs a transaction around this."""
    data, parts = record.split(store_format)
    connection.execute(
        "INSERT INTO log (first, last, checksum, data) VALUES (?, ?, ?, ?)",
        (record.first, record.last, record.checksum(), data),
    )
    for number, part in enumerate(parts):
        connection.execute("INSERT INTO log_parts VALUES (?, ?, ?)", (record.last, number, part))


def _append(connection: sqlite3.Connection, record: LogRecord) -> None:
    with connection:
        if len(record.data) > PART_BYTES or record.history.events:
            connection.execute("BEGIN IMMEDIATE")
            sqlite_file.add_history(connection, record.history)
        _insert_record(connection, record, FORMAT)


class SqliteStore(Store):
    """A store that one process writes."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path
        self._writer = _Session(path)
        self._lock: int | None = None
        self._address: str | None = None
        self._closed = False

    @classmethod
    async def open(cls, path: Path, *, read_only: bool = False) -> Self:
        # Resolved, so that every spelling of the path shares one lock.
        store = cls(Path(os.path.realpath(path)))
        try:
            await store._open(read_only)
        except BaseException:
            await store.close()
            raise
        return store

    async def _open(self, read_only: bool) -> None:
        if not await self._writer.run(lambda: sqlite_file.is_blank(self._path)):
            # All is checked by readers before a writer connects, so a refusal changes nothing.
            await self._writer.run(lambda: sqlite_file.check(self._path))
            async for _ in self.load():
                pass
        elif read_only:
            raise StoreRefusedError(f"there is no store at {self._path}")
        if not read_only:
            with sqlite_file.translated_errors(self._path):
                self._lock = sqlite_file.lock(self._path)
            await self._writer.connect(sqlite_file.connect_writer)

    async def acquire(self, address: str) -> bool:
        # Queues behind any append whose caller gave up, and so settles it.
        await self._writer.call(sqlite_file.add_tables)
        await self._writer.call(sqlite_file.mark_format, FORMAT)
        self._address = address
        return True

    async def release(self) -> None:
        self._address = None

    @property
    def leading(self) -> bool:
        return self._address is not None

    async def leader(self) -> str:
        return self._address or ""

    def _require_lease(self) -> None:
        if not self.leading:
            raise LeaseLostError(f"this process does not hold the lease on {self.name}")

    async def append(self, record: LogRecord) -> None:
        self._require_lease()
        await self._writer.call(_append, record)

    async def _insert_chunk(self, snapshot: int, revision: int, number: int, chunk: Chunk) -> None:
        await self._writer.execute(
            "INSERT INTO chunks (snapshot, number, checksum, data) VALUES (?, ?, ?, ?)",
            *(snapshot, number, chunk.checksum(revision, number), chunk.data),
        )

    async def write_snapshot(self, revision: int, chunks: AsyncIterable[bytes]) -> None:
        self._require_lease()
        await self._compact()  # An attempt that was cut short may have left chunks.
        try:
            await self._save_snapshot(revision, chunks)
        except StoreError:
            with suppress(StoreError):  # On a disk that is nearly full, the log needs their room.
                await self._compact()
            raise
        await self._compact()

    async def _save_snapshot(self, revision: int, chunks: AsyncIterable[bytes]) -> None:
        [(snapshot,)] = await self._writer.fetch("SELECT snapshot + 1 FROM head")
        count = 0
        async for data in chunks:
            self._require_lease()
            await self._insert_chunk(snapshot, revision, count, Chunk(data))
            count += 1
        self._require_lease()
        if not await self._writer.execute(
            "UPDATE head SET snapshot = ?, snapshot_chunks = ?, snapshot_revision = ?"
            " WHERE ? = snapshot_revision OR ? IN (SELECT last FROM log)",
            *(snapshot, count, revision, revision, revision),
        ):
            raise StoreError(f"no record after the last snapshot ends at revision {revision}")

    async def _compact(self) -> None:
        for table, obsolete, limit in (
            ("chunks", "snapshot != (SELECT snapshot FROM head)", _CHUNKS_PER_DELETE),
            ("log", "last <= (SELECT snapshot_revision FROM head)", _RECORDS_PER_DELETE),
            ("log_parts", "last <= (SELECT snapshot_revision FROM head)", _CHUNKS_PER_DELETE),
        ):
            rows = f"SELECT rowid FROM {table} WHERE {obsolete} LIMIT {limit}"
            while await self._writer.execute(f"DELETE FROM {table} WHERE rowid IN ({rows})"):
                pass

    async def replace(self, items: AsyncIterable[Item], *, overwrite: bool = False) -> Position:
        if self.leading:
            raise StoreRefusedError(f"the store {self.name} is being served")
        [(revision,)] = await self._writer.fetch("SELECT revision FROM head")
        if revision and not overwrite:
            raise occupied(self.name, revision)
        await self._writer.call(sqlite_file.add_tables)
        try:
            await self._writer.execute("BEGIN IMMEDIATE")
            await self._fill(items)
            await self._writer.execute("COMMIT")
        finally:
            await self._writer.run(self._writer.connection.rollback)
        [(epoch, revision)] = await self._writer.fetch("SELECT epoch, revision FROM head")
        return Position(epoch, revision)

    async def _fill(self, items: AsyncIterable[Item]) -> None:
        for table in ("log", "log_parts", "chunks", "schedsvc_events", "schedsvc_usage"):
            await self._writer.execute(f"DELETE FROM {table}")
        revision = count = store_format = 0
        async for item in items:
            match item:
                case Position(revision=revision, format=store_format):
                    await self._writer.call(sqlite_file.mark_format, store_format)
                    await self._writer.execute(
                        "UPDATE head SET epoch = ?, revision = ?, snapshot_revision = ?",
                        *(new_epoch(), revision, revision),
                    )
                case Chunk():
                    await self._insert_chunk(0, revision, count, item)
                    count += 1
                case LogRecord():
                    await self._writer.call(_insert_record, item, store_format)
                case HistoryRows():
                    await self._writer.call(sqlite_file.add_history, item)
        await self._writer.execute("UPDATE head SET snapshot = 0, snapshot_chunks = ?", count)

    @asynccontextmanager
    async def history(self) -> AsyncGenerator[tuple[HistoryTables, int]]:
        async with self._view() as view:
            yield view.history, view.head.revision

    async def drop_history(self, before_ms: int) -> None:
        await HistoryTables(self._writer.fetch_named).drop_before(before_ms)

    @asynccontextmanager
    async def _view(self) -> AsyncGenerator[StoredRows]:
        session = _Session(self._path)
        try:
            await session.connect(sqlite_file.connect_reader)
            await session.execute("BEGIN")
            rows = await session.fetch(
                "SELECT user_version, epoch, revision, snapshot_revision, snapshot_chunks"
                " FROM pragma_user_version, head"
            )
            match rows:
                case [(int(version), str(epoch), int(revision), int(start), int(chunks))]:
                    head = Head(version, epoch, revision, start, chunks, log_start=start)
                case _:
                    raise StoreDamagedError(self.name, "its head is unreadable")
            yield _SqliteView(session, head)
        finally:
            await session.close()

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._address = None
        await self._writer.close()
        if self._lock is not None:
            os.close(self._lock)
