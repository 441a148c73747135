"""Starts a new epoch when a database has gone back in time.

Its revisions then repeat numbers that callers have seen. There are two ways to know:

- A running server remembers the newest record that it has seen, and looks for it at every load.
- Every leader notes the cell's origin: which database it is in, on which timeline. The next one
  finds another origin after a restore from a dump, a point-in-time recovery or a failover.
"""

import secrets
from typing import NamedTuple

import structlog

from schedsvc.store.base import new_epoch
from schedsvc.store.errors import StoreError
from schedsvc.store.postgres_lease import FENCE
from schedsvc.store.postgres_session import Session

log = structlog.get_logger()

# Some hosted databases withhold these functions. The rest of the origin then has to do.
_FIND_TIMELINE = """
DO $$ BEGIN
    PERFORM set_config('schedsvc.timeline', concat_ws('/',
        system_identifier, left(pg_walfile_name(pg_current_wal_lsn()), 8)
    ), false) FROM pg_control_system();
EXCEPTION WHEN insufficient_privilege OR feature_not_supported OR undefined_function
    OR object_not_in_prerequisite_state THEN NULL;
END $$
"""
_ORIGIN = """
SELECT concat_ws('/', current_setting('schedsvc.timeline', true), oid)
FROM pg_database WHERE datname = current_database()
"""

# A row that came back from a dump was written by another transaction than the one that it names.
_NOTE_ORIGIN = f"""
WITH doubtful AS (
    SELECT FROM schedsvc_origins
    WHERE cell = %(cell)s AND (origin != %(origin)s OR xmin::text::bigint != written_by)
    AND leader != %(leader)s AND NOT (synchronous AND %(saw_it_move)s)
), noted AS (
    INSERT INTO schedsvc_origins (cell, origin, leader, written_by, synchronous)
    SELECT %(cell)s, %(origin)s, %(leader)s, mod(txid_current(), 4294967296),
        current_setting('synchronous_standby_names') != ''
    WHERE {FENCE}
    ON CONFLICT (cell) DO UPDATE SET origin = excluded.origin, leader = excluded.leader,
        written_by = excluded.written_by, synchronous = excluded.synchronous
)
UPDATE schedsvc_cells SET epoch = %(new_epoch)s
WHERE cell = %(cell)s AND EXISTS (SELECT FROM doubtful) AND {FENCE} RETURNING epoch
"""

_LACKS_RECORD = """
SELECT epoch = %(epoch)s AND (
    revision < %(revision)s OR log_start < %(revision)s AND NOT EXISTS (
        SELECT FROM schedsvc_log WHERE cell = %(cell)s AND last = %(revision)s
        AND checksum = coalesce(%(checksum)s, checksum)
    )
) FROM schedsvc_cells WHERE cell = %(cell)s
"""

# The new term fences a leader that has not noticed. It leads again once it has loaded the epoch.
_END_EPOCH = """
WITH fenced AS (UPDATE schedsvc_leases SET term = term + 1 WHERE cell = %(cell)s RETURNING cell)
UPDATE schedsvc_cells SET epoch = %(new_epoch)s
WHERE cell IN (SELECT cell FROM fenced) AND epoch = %(epoch)s
"""


class Sighting(NamedTuple):
    """A revision that the store has held, with the checksum of its record if the log had that."""

    epoch: str
    revision: int
    checksum: int | None


class RewindGuard:
    """What one process knows of a cell's past."""

    def __init__(self, store: str, cell: str) -> None:
        self._store, self._cell = store, cell
        self._name = secrets.token_hex(8)
        self._first_origin = ""
        self.newest: Sighting | None = None

    async def start(self, session: Session) -> None:
        self._first_origin = await _origin(session)

    def saw(self, sighting: Sighting) -> None:
        newest = self.newest
        if not newest or newest.epoch != sighting.epoch or newest.revision < sighting.revision:
            self.newest = sighting

    async def check_log(self, session: Session, seen: Sighting) -> None:
        """If the open transaction lacks what was `seen` before it began, ends it and the epoch."""
        [(lacks,)] = await session.run(_LACKS_RECORD, cell=self._cell, **seen._asdict())
        if lacks:
            await session.run("COMMIT")
            await session.run(_END_EPOCH, cell=self._cell, epoch=seen.epoch, new_epoch=new_epoch())
            raise StoreError(
                f"the store {self._store} went back in time, and has lost revision "
                f"{seen.revision}; a new epoch begins, in which every manager must Sync"
            )

    async def check_origin(self, session: Session, fence: dict[str, object]) -> None:
        """Ends the epoch if the cell has moved, unless this process knows that nothing was lost.

        It knows that if it was the last leader, or if it ran through a failover between databases
        that replicate synchronously. In both cases `check_log` tells of a loss.
        """
        origin = await _origin(session)
        if rows := await session.run(
            _NOTE_ORIGIN,
            **fence,
            origin=origin,
            leader=self._name,
            saw_it_move=origin != self._first_origin,
            new_epoch=new_epoch(),
        ):
            why = "the database was restored or failed over, and may have lost writes"
            log.warning("new epoch", epoch=rows[0][0], why=why)


async def _origin(session: Session) -> str:
    await session.run(_FIND_TIMELINE)
    [(origin,)] = await session.run(_ORIGIN)
    return str(origin)
