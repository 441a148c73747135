"""The store as one named cell of a PostgreSQL database, which several replicas may share."""

import re
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Iterator
from contextlib import asynccontextmanager
from typing import Self

from schedsvc.store import postgres_sql as sql
from schedsvc.store.base import (
    FORMAT,
    Chunk,
    Head,
    Item,
    LogRecord,
    Position,
    Store,
    StoredRows,
    check_format,
    new_epoch,
    occupied,
)
from schedsvc.store.errors import StoreDamagedError, StoreError, StoreRefusedError
from schedsvc.store.history import HistoryRows, HistoryTables
from schedsvc.store.postgres_lease import Lease
from schedsvc.store.postgres_rewind import RewindGuard, Sighting
from schedsvc.store.postgres_session import Database, Row, Session


class _PostgresView:
    """The rows that one read transaction sees."""

    def __init__(self, session: Session, cell: str, head_row: Row) -> None:
        self._session = session
        self._cell = cell
        self._snapshot, checksum, *head = head_row
        self.head, self.history = Head(*head), _history_tables(session, cell)
        self.newest = Sighting(self.head.epoch, self.head.revision, checksum)

    async def chunks(self) -> AsyncGenerator[tuple[Chunk, int]]:
        number = -1
        while rows := await self._session.read(
            sql.CHUNK_AFTER, cell=self._cell, snapshot=self._snapshot, after=number
        ):
            [(number, checksum, data)] = rows
            yield Chunk(data), checksum

    async def records(self, after: int) -> AsyncGenerator[tuple[LogRecord, int]]:
        while rows := await self._session.read(sql.RECORDS_AFTER, cell=self._cell, after=after):
            for first, last, checksum, data in rows:
                yield LogRecord(first, last, data), checksum
                after = last

    async def parts(self, last: int) -> list[bytes]:
        parts: list[bytes] = []
        while rows := await self._session.read(
            sql.PART, cell=self._cell, last=last, number=len(parts)
        ):
            parts.append(rows[0][0])
        return parts


class PostgresStore(Store):
    """One replica's connections to a cell."""

    def __init__(self, database: Database, cell: str, lease_seconds: float) -> None:
        self.name = database.name
        self._database = database
        self._cell = cell
        self._lease = Lease(database, cell, lease_seconds)
        self._guard = RewindGuard(self.name, cell)
        self._appends = Session(database)
        self._spare_sessions: list[Session] = []

    @classmethod
    async def open(cls, url: str, cell: str, lease_seconds: float, *, read_only: bool) -> Self:
        store = cls(Database.parse(url, cell, read_only=read_only), cell, lease_seconds)
        async with store._session() as session:
            await store._open(session, read_only)
        return store

    async def _open(self, session: Session, read_only: bool) -> None:
        [(has_tables,)] = await session.run(sql.HAS_TABLES)
        found = await session.run(sql.FORMAT_OF_CELL, cell=self._cell) if has_tables else []
        if found:
            check_format(self.name, found[0][0])
        elif read_only:
            raise StoreRefusedError(f"there is no store at {self.name}")
        if read_only:
            return
        if not has_tables:
            await session.run(sql.CREATE_TABLES)
        if await session.run(sql.HAS_ADDED_TABLES) != [(True,)]:
            await session.run(sql.ADD_TABLES)
        if not found:
            await session.run(sql.CREATE_CELL, cell=self._cell, format=FORMAT, epoch=new_epoch())
        await self._guard.start(session)

    async def acquire(self, address: str) -> bool:
        # Whatever ended the last term may have broken this connection unnoticed.
        await self._appends.close()
        if not await self._lease.acquire(address):
            return False
        # If the lease lapses before these take effect, no write of this term can either.
        await self._appends.run(sql.BEGIN_TERM, **self._lease.fence(), format=FORMAT)
        await self._guard.check_origin(self._appends, self._lease.fence())
        return True

    async def release(self) -> None:
        await self._lease.release()

    @property
    def leading(self) -> bool:
        return self._lease.held

    async def leader(self) -> str:
        return await self._lease.leader()

    async def append(self, record: LogRecord) -> None:
        fence, checksum = self._lease.fence(), record.checksum()
        add_row = sql.APPEND_WITH_HISTORY if record.history.events else sql.APPEND
        for statement, values in _writes_of(record, checksum, FORMAT, sql.ADD_PART, add_row):
            if not (rows := await self._appends.run(statement, **fence, **values)):
                raise await self._why_not(self._appends, "the record does not follow the last one")
        self._guard.saw(Sighting(rows[0][0], record.last, checksum))

    async def write_snapshot(self, revision: int, chunks: AsyncIterable[bytes]) -> None:
        fence = self._lease.fence()
        # A connection of its own: a spare one may have died in the long wait between snapshots.
        session = Session(self._database)

        async def write(statement: str, **values: object) -> list[Row]:
            if rows := await session.run(statement, **fence, **values):
                return rows
            problem = f"no record after the last snapshot ends at revision {revision}"
            raise await self._why_not(session, problem)

        async def compact() -> None:
            for statement in (sql.DROP_SOME_CHUNKS, sql.DROP_SOME_RECORDS, sql.DROP_SOME_PARTS):
                while await session.run(statement, **fence):
                    pass

        try:
            [(snapshot,)] = await write(sql.BEGIN_SNAPSHOT)
            await compact()  # An attempt that was cut short may have left chunks.
            count = 0
            async for data in chunks:
                await write(sql.ADD_CHUNK, **_chunk_values(snapshot, revision, count, Chunk(data)))
                count += 1
            await write(sql.COMPLETE_SNAPSHOT, snapshot=snapshot, chunks=count, revision=revision)
            await compact()
        finally:
            await session.close()

    async def _why_not(self, session: Session, otherwise: str) -> StoreError:
        [(held,)] = await session.run(sql.HOLDS_LEASE, **self._lease.fence())
        if held:
            return StoreError(f"the store {self.name} failed: {otherwise}")
        return self._lease.lost()

    async def replace(self, items: AsyncIterable[Item], *, overwrite: bool = False) -> Position:
        async with self._session() as session:
            await session.run("BEGIN")
            if not await session.run(sql.RESTORE_LOCK, cell=self._cell):
                raise StoreRefusedError(
                    f"the store {self.name} is in use by the server at {await self.leader()}; "
                    "stop every replica, and let the lease of a killed one run out"
                )
            revision = (await self._read_head(session)).head.revision
            if revision and not overwrite:
                raise occupied(self.name, revision)
            position = await self._fill(session, items)
            await session.run("COMMIT")
            return position

    async def _fill(self, session: Session, items: AsyncIterable[Item]) -> Position:
        cell = self._cell
        snapshot = revision = count = store_format = 0
        async for item in items:
            match item:
                case Position(revision=revision, format=store_format):
                    [(snapshot,)] = await session.run(
                        sql.RESTORE_BEGIN,
                        cell=cell,
                        format=store_format,
                        epoch=new_epoch(),
                        revision=revision,
                    )
                case Chunk():
                    values = _chunk_values(snapshot, revision, count, item)
                    await session.run(sql.RESTORE_CHUNK, cell=cell, **values)
                    count += 1
                case LogRecord():
                    for statement, values in _writes_of(
                        item, item.checksum(), store_format, sql.RESTORE_PART, sql.RESTORE_RECORD
                    ):
                        if not await session.run(statement, cell=cell, **values):
                            raise StoreError(f"revision {item.first} does not follow the last one")
                case HistoryRows():
                    await session.run(sql.RESTORE_HISTORY, cell=cell, **item.as_json())
        [(epoch, revision)] = await session.run(sql.RESTORE_END, cell=cell, chunks=count)
        return Position(epoch, revision)

    @asynccontextmanager
    async def history(self) -> AsyncGenerator[tuple[HistoryTables, int]]:
        async with self._session() as session:
            await session.run("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            view = await self._read_head(session)
            yield view.history, view.head.revision
            await session.run("COMMIT")

    async def drop_history(self, before_ms: int) -> None:
        async with self._session() as session:
            await _history_tables(session, self._cell).drop_before(before_ms)

    @asynccontextmanager
    async def _view(self) -> AsyncGenerator[StoredRows]:
        # Readers block no writer, so a process that freezes in here holds nobody up.
        async with self._session() as session:
            seen = self._guard.newest
            await session.run("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            view = await self._read_head(session)
            if seen and seen != view.newest:
                await self._guard.check_log(session, seen)
            self._guard.saw(view.newest)
            yield view
            await session.run("COMMIT")

    async def _read_head(self, session: Session) -> _PostgresView:
        rows = await session.run(sql.HEAD, cell=self._cell)
        if not rows:
            raise StoreDamagedError(self.name, "its row in schedsvc_cells is gone")
        view = _PostgresView(session, self._cell, rows[0])
        check_format(self.name, view.head.format)
        return view

    @asynccontextmanager
    async def _session(self) -> AsyncGenerator[Session]:
        """Lends a session. A failure closes it, which rolls its transaction back."""
        session = self._spare_sessions.pop() if self._spare_sessions else Session(self._database)
        try:
            yield session
        except BaseException:
            await session.close()
            raise
        self._spare_sessions.append(session)

    async def close(self) -> None:
        await self._lease.close()
        await self._appends.close()
        while self._spare_sessions:
            await self._spare_sessions.pop().close()


def _writes_of(
    record: LogRecord, checksum: int, store_format: int, add_part: str, add_row: str
) -> Iterator[tuple[str, dict[str, object]]]:
    """The statements that store a record, each with its values."""
    revisions: dict[str, object] = {"first": record.first, "last": record.last}
    data, parts = record.split(store_format)
    for number, part in enumerate(parts):
        yield add_part, revisions | {"number": number, "data": part}
    history = record.history.as_json() if record.history.events else {}
    yield add_row, {**revisions, **history, "checksum": checksum, "data": data}


def _history_tables(session: Session, cell: str) -> HistoryTables:
    def fetch(statement: str, **values: object) -> Awaitable[list[Row]]:
        return session.run(re.sub(r":(\w+)", r"%(\1)s", statement), **values)

    return HistoryTables(fetch, cell)


def _chunk_values(snapshot: int, revision: int, number: int, chunk: Chunk) -> dict[str, object]:
    return {
        "snapshot": snapshot,
        "number": number,
        "checksum": chunk.checksum(revision, number),
        "data": chunk.data,
    }
