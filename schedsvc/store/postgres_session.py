"""A PostgreSQL connection that reconnects, never hangs, and keeps its password to itself."""

import asyncio
import os
import select
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from schedsvc.store.errors import StoreDamagedError, StoreError, StoreRefusedError

Row = tuple[Any, ...]

_DEFAULTS = {
    "application_name": "schedsvc",
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "client_encoding": "utf8",
}
_TIMEOUT_SECONDS = 30.0
_SLOWEST_BYTES_PER_SECOND = 2 << 20

# The database's own defaults must not weaken a commit, change what a statement sees, or cut short
# what we time ourselves. Not every version has every timeout.
_SETTINGS = """
SET default_transaction_isolation = 'read committed';
SET idle_in_transaction_session_timeout = '120s';
SELECT set_config(name, '0', false) FROM pg_settings
WHERE name IN ('idle_session_timeout', 'statement_timeout', 'lock_timeout', 'transaction_timeout');
SELECT set_config(name, CASE setting WHEN 'remote_apply' THEN setting ELSE 'on' END, false)
FROM pg_settings WHERE name = 'synchronous_commit'
"""


@dataclass(frozen=True)
class Database:
    """Where to connect, and what to call it in messages."""

    name: str
    conninfo: str = field(repr=False)

    @classmethod
    def parse(cls, url: str, cell: str, *, read_only: bool) -> Self:
        # libpq's complaints quote the URL, and an unescaped "@" or "/" moves a part of the
        # password into the host or database name. So neither may reach a message.
        malformed = StoreRefusedError(
            "the store's URL is not postgresql://USER:PASSWORD@HOST:PORT/DATABASE?OPTION=VALUE "
            "with libpq's options; percent-encode any @ / % or space within a part"
        )
        try:
            given = {key: str(value) for key, value in conninfo_to_dict(url).items()}
        except (psycopg.Error, UnicodeError):
            raise malformed from None
        host, port, dbname = (given.get(key, "") for key in ("host", "port", "dbname"))
        if "@" in host + dbname or port.strip("0123456789,"):
            raise malformed
        role = {} if read_only else {"target_session_attrs": "read-write"}
        name = f"postgresql://{host}{':' if port else ''}{port}/{dbname} (cell {cell})"
        return cls(name, make_conninfo("", **(_DEFAULTS | role | given)))


class Session:
    """Runs one statement at a time. After a failure, the next one gets a new connection."""

    def __init__(self, database: Database, timeout_seconds: float = _TIMEOUT_SECONDS) -> None:
        self._database = database
        self._timeout_seconds = timeout_seconds
        self._connection: psycopg.AsyncConnection[Row] | None = None
        self._turn = asyncio.Lock()

    async def run(self, statement: str, **values: object) -> list[Row]:
        """Sends a statement as a single message of the simple protocol.

        Outside BEGIN, the database then runs and commits it with no further word from us. With
        bound parameters the commit waits for a later message, and a process that froze before
        sending that would keep its locks.
        """
        return await self._in_turn(statement, values, binary=False)

    async def read(self, statement: str, **values: object) -> list[Row]:
        """Runs a query whose rows are large, in the binary format."""
        return await self._in_turn(statement, values, binary=True)

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            await connection.close()

    async def _in_turn(
        self, statement: str, values: Mapping[str, object], binary: bool
    ) -> list[Row]:
        size = sum(len(value) for value in values.values() if isinstance(value, bytes | str))
        seconds = self._timeout_seconds + size / _SLOWEST_BYTES_PER_SECOND
        async with self._turn:
            try:
                if self._connection is not None and _dropped_while_idle(self._connection):
                    await self.close()
                if self._connection is None:
                    self._connection = await psycopg.AsyncConnection.connect(
                        self._database.conninfo, autocommit=True, prepare_threshold=None
                    )
                    await _bounded(self._connection, _SETTINGS, {}, False, seconds)
                return await _bounded(self._connection, statement, values, binary, seconds)
            except BaseException as error:
                await self.close()
                if isinstance(error, psycopg.Error | OSError):
                    raise self._translate(error) from None
                raise

    def _translate(self, error: psycopg.Error | OSError) -> StoreError:
        # The primary message alone: the rest can quote a statement, and so a record.
        primary = error.diag.message_primary if isinstance(error, psycopg.Error) else None
        problem = primary or " ".join(str(error).split())
        if isinstance(error, psycopg.errors.UndefinedTable | psycopg.errors.UndefinedColumn):
            return StoreDamagedError(self._database.name, problem)
        return StoreError(f"the store {self._database.name} failed: {problem}")


def _dropped_while_idle(connection: psycopg.AsyncConnection[Row]) -> bool:
    """Whether a pooler or an administrator has hung up, with no transaction of ours open."""
    if connection.pgconn.transaction_status != psycopg.pq.TransactionStatus.IDLE:
        return False
    unread = select.poll()
    unread.register(connection.fileno(), select.POLLIN)
    return bool(unread.poll(0))


async def _bounded(
    connection: psycopg.AsyncConnection[Row],
    statement: str,
    values: Mapping[str, object],
    binary: bool,
    seconds: float,
) -> list[Row]:
    # When cancelled, psycopg waits for the server to confirm, which a dead one never does.
    # So the statement is never cancelled: its socket is shut, and it fails at once.
    work = asyncio.create_task(_execute(connection, statement, values, binary))
    try:
        done, _ = await asyncio.wait([work], timeout=seconds)
    finally:
        if not work.done():
            with suppress(OSError, psycopg.Error):
                _shut(connection)
            work.add_done_callback(lambda task: task.cancelled() or task.exception())
            await asyncio.wait([work])
    if not done:
        raise TimeoutError(f"no answer in {seconds:.3g} s")
    return work.result()


def _shut(connection: psycopg.AsyncConnection[Row]) -> None:
    with socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
        duplicate.shutdown(socket.SHUT_RDWR)


async def _execute(
    connection: psycopg.AsyncConnection[Row],
    statement: str,
    values: Mapping[str, object],
    binary: bool,
) -> list[Row]:
    cursor = connection.cursor(binary=True) if binary else psycopg.AsyncClientCursor(connection)
    async with cursor:
        await cursor.execute(statement, values or None)
        return await cursor.fetchall() if cursor.description is not None else []
