"""A SQLite store's file: its tables, its lock, and how it is opened. All of it blocks."""

import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from schedsvc.store import history
from schedsvc.store.base import FORMAT, check_format, new_epoch
from schedsvc.store.errors import StoreDamagedError, StoreError, StoreRefusedError
from schedsvc.store.history import HistoryRows

_APPLICATION_ID = int.from_bytes(b"SCHD")

# The trigger lets one statement check, append and move the head. Every further statement would
# have to win the GIL back from a busy event loop.
_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT};
CREATE TABLE head (
    epoch TEXT NOT NULL,
    revision INTEGER NOT NULL DEFAULT 0,
    snapshot INTEGER NOT NULL DEFAULT 0,
    snapshot_revision INTEGER NOT NULL DEFAULT 0,
    snapshot_chunks INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE log (
    last INTEGER PRIMARY KEY,
    first INTEGER NOT NULL CHECK (first <= last),
    checksum INTEGER NOT NULL,
    data BLOB NOT NULL
);
CREATE TABLE chunks (
    snapshot INTEGER NOT NULL,
    number INTEGER NOT NULL,
    checksum INTEGER NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (snapshot, number)
);
CREATE TRIGGER advance AFTER INSERT ON log BEGIN
    SELECT RAISE(ABORT, 'the record does not follow the last one')
    FROM head WHERE revision != NEW.first - 1;
    UPDATE head SET revision = NEW.last;
END;
"""

# What format 2 adds to the tables above. Each statement must be harmless when it is run again.
_ADDITIONS = """
CREATE TABLE IF NOT EXISTS log_parts (
    last INTEGER NOT NULL,
    number INTEGER NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (last, number)
);
""" + history.create_tables("INTEGER PRIMARY KEY")

_WRITER_SETTINGS = """
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;
PRAGMA secure_delete = OFF;
PRAGMA journal_size_limit = 16777216;
"""


@contextmanager
def translated_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_NOTADB:
            raise StoreRefusedError(f"{path} is not a schedsvc store, or is damaged") from error
        # Our statements are fixed, so a plain SQL error means that a table or column is gone.
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_ERROR):
            raise StoreDamagedError(str(path), str(error)) from error
        raise StoreError(f"the store {path} failed: {error}") from error
    except UnicodeDecodeError as error:
        raise StoreDamagedError(str(path), "its schema is unreadable") from error
    except OSError as error:
        raise StoreError(f"the store {path} failed: {error.strerror}") from error


def connect_reader(path: Path) -> sqlite3.Connection:
    """A connection that cannot change the file, not even by a checkpoint when it closes."""
    uri = f"{path.as_uri()}?mode=ro"
    return sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)


def connect_writer(path: Path) -> sqlite3.Connection:
    """Connects to a store that `check` has passed, or creates one. The caller holds the lock."""
    if is_blank(path):
        _create(path)
    connection = sqlite3.connect(path, isolation_level=None)
    try:
        connection.executescript(_WRITER_SETTINGS + "PRAGMA journal_mode = WAL;")
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def add_tables(connection: sqlite3.Connection) -> None:
    """Older releases overlook them, so this leaves the format as it is."""
    connection.executescript(_ADDITIONS)


def add_history(connection: sqlite3.Connection, rows: HistoryRows) -> None:
    """One statement for each table, however many rows there are."""
    values = rows.as_json()
    for table, columns, ending in (
        ("events", history.EVENT_COLUMNS, ""),
        ("usage", history.USAGE_COLUMNS, history.ADD_TO_SUMS),
    ):
        if getattr(rows, table):
            cells = (f"json_extract(value, '$[{n}]')" for n in range(columns.count(",") + 1))
            connection.execute(
                f"INSERT INTO schedsvc_{table} (cell, {columns})"
                f" SELECT '', {', '.join(cells)} FROM json_each(?) WHERE true {ending}",
                (values[table],),
            )


def mark_format(connection: sqlite3.Connection, number: int) -> None:
    # Setting it costs a write even if it is the same, and the disk may be full.
    if connection.execute("PRAGMA user_version").fetchone()[0] != number:
        connection.execute(f"PRAGMA user_version = {number:d}")


def is_blank(path: Path) -> bool:
    return not path.exists() or (path.is_file() and path.stat().st_size == 0)


def check(path: Path) -> None:
    """Refuses a file that is not a store, is too new, or has broken pages."""
    if not path.is_file():
        raise StoreRefusedError(f"the store {path} is not a file")
    with closing(connect_reader(path)) as connection:
        if connection.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise StoreRefusedError(f"{path} is not a schedsvc store: another program made it")
        check_format(str(path), connection.execute("PRAGMA user_version").fetchone()[0])
        verdict = connection.execute("PRAGMA quick_check(1)").fetchone()[0]
        if verdict != "ok":
            raise StoreDamagedError(str(path), verdict.splitlines()[-1])


def lock(path: Path) -> int:
    """Takes the store's lock file. Closing the descriptor, or dying, frees it."""
    descriptor = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.ftruncate(descriptor, 0)
        os.write(descriptor, b"%d\n" % os.getpid())
    except BlockingIOError:
        holder = os.read(descriptor, 20).strip()
        os.close(descriptor)
        process = f" (process {int(holder)})" if holder.isdigit() else ""
        raise StoreRefusedError(
            f"the store {path} is in use by another schedsvc{process}; "
            "a SQLite store has one server, and replicas need PostgreSQL"
        ) from None
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def make_standalone(path: Path) -> None:
    """Folds the journal into a closed store, which can then be read from read-only media."""
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.executescript(_WRITER_SETTINGS + "PRAGMA journal_mode = DELETE;")


def sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _create(path: Path) -> None:
    journal = Path(f"{path}-wal")
    if path.exists() and journal.exists() and journal.stat().st_size:
        raise StoreDamagedError(str(path), "it is empty, though it has a journal")
    # What a deleted store left behind must not be replayed into the new one.
    journal.unlink(missing_ok=True)
    Path(f"{path}-shm").unlink(missing_ok=True)
    # Built aside and renamed, so that a crash leaves a whole store or none.
    draft = Path(f"{path}.new")
    draft.unlink(missing_ok=True)
    draft.touch(mode=0o600, exist_ok=False)
    with closing(sqlite3.connect(draft, isolation_level=None)) as connection:
        connection.executescript(f"{_WRITER_SETTINGS} PRAGMA journal_mode = OFF; BEGIN; {_SCHEMA}")
        connection.execute("INSERT INTO head (epoch) VALUES (?)", (new_epoch(),))
        connection.execute("COMMIT")
        add_tables(connection)
    draft.replace(path)
    sync_directory(path.parent)
