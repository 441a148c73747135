"""The lease on a cell. The database's clock says who holds it; ours says only when to stop."""

import asyncio
import secrets
import threading
import time
from contextlib import suppress

from schedsvc.store.errors import LeaseLostError, StoreError
from schedsvc.store.postgres_session import Database, Session

# The term alone would not do: a database that has gone back in time gives its numbers out again.
_OURS = "cell = %(cell)s AND term = %(term)s AND owner = %(owner)s"

# Part of every write. `term` is in a unique key, so this lock makes a takeover wait for the write
# and then see it, while renewals pass. It ends with the statement.
FENCE = f"""EXISTS (
    SELECT FROM schedsvc_leases
    WHERE {_OURS} AND expires > clock_timestamp() FOR KEY SHARE
)"""

_EXPIRY = "clock_timestamp() + make_interval(secs => %(seconds)s)"
# Our own lease is taken again in a new term too: that fences our writes of unknown outcome.
_ACQUIRE = f"""
UPDATE schedsvc_leases
SET term = term + 1, owner = %(owner)s, address = %(address)s, expires = {_EXPIRY}
WHERE cell = %(cell)s AND (expires <= clock_timestamp() OR owner = %(owner)s)
RETURNING term
"""
_RENEW = f"""
UPDATE schedsvc_leases SET expires = {_EXPIRY}
WHERE {_OURS} AND expires > clock_timestamp()
RETURNING term
"""
_RELEASE = f"""
UPDATE schedsvc_leases SET term = term + 1, expires = '-infinity'
WHERE {_OURS}
"""
_LEADER = "SELECT address FROM schedsvc_leases WHERE cell = %(cell)s AND expires > now()"

_RENEWALS_PER_LEASE = 5
# The rest of a lease is a margin for clocks that run at different rates.
_TRUSTED_SHARE = 0.9
# An event loop that has been stuck for this long has hung, and must let a standby take over.
_HUNG_SECONDS = 60.0


def _now() -> float:
    # Unlike the monotonic clock, Linux's boot clock runs on while the machine is suspended.
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class _Term:
    """One tenure. A thread renews it, so that a long step of the event loop does not end it."""

    def __init__(self, database: Database, seconds: float, fence: dict[str, object]) -> None:
        self.fence = fence
        self.ended = threading.Event()
        self._database = database
        self._seconds = seconds
        self._loop = asyncio.get_running_loop()
        self._loop_seen = _now()
        self._trusted_until = 0.0

    def start(self, asked_at: float) -> None:
        self._extend(asked_at)
        threading.Thread(target=lambda: asyncio.run(self._keep()), daemon=True).start()

    @property
    def valid(self) -> bool:
        return not self.ended.is_set() and _now() < self._trusted_until

    def _extend(self, asked_at: float) -> None:
        # Counted from before the request left, so it ends before the database's count does.
        self._trusted_until = asked_at + self._seconds * _TRUSTED_SHARE

    async def _keep(self) -> None:
        session = Session(self._database, timeout_seconds=self._seconds / 2)
        try:
            while not self.ended.wait(self._seconds / _RENEWALS_PER_LEASE) and self._loop_alive():
                asked_at = _now()
                with suppress(StoreError):  # `valid` runs out if this goes on.
                    if not await session.run(_RENEW, **self.fence, seconds=self._seconds):
                        break
                    self._extend(asked_at)
        finally:
            self.ended.set()
            await session.close()

    def _loop_alive(self) -> bool:
        try:
            self._loop.call_soon_threadsafe(self._see_loop)
        except RuntimeError:  # It is closed.
            return False
        return _now() - self._loop_seen < max(_HUNG_SECONDS, self._seconds)

    def _see_loop(self) -> None:
        self._loop_seen = _now()


class Lease:
    """One process's claim to lead a cell, over all its terms."""

    def __init__(self, database: Database, cell: str, seconds: float) -> None:
        self._database = database
        self._cell = cell
        self._seconds = seconds
        self._owner = secrets.token_hex(8)
        self._session = Session(database, timeout_seconds=seconds)
        self._term: _Term | None = None

    @property
    def held(self) -> bool:
        return self._term is not None and self._term.valid

    def fence(self) -> dict[str, object]:
        """The values of FENCE. The database alone judges whether they still hold."""
        if self._term is None:
            raise self.lost()
        return self._term.fence

    def lost(self) -> LeaseLostError:
        return LeaseLostError(f"this process does not hold the lease on {self._database.name}")

    async def acquire(self, address: str) -> bool:
        self._end_term()
        asked_at = _now()
        rows = await self._session.run(
            _ACQUIRE, cell=self._cell, owner=self._owner, address=address, seconds=self._seconds
        )
        if rows:
            fence = {"cell": self._cell, "term": rows[0][0], "owner": self._owner}
            self._term = _Term(self._database, self._seconds, fence)
            self._term.start(asked_at)
        return bool(rows)

    async def release(self) -> None:
        if self._term is not None:
            fence = self.fence()
            self._end_term()
            await self._session.run(_RELEASE, **fence)

    async def leader(self) -> str:
        rows = await self._session.run(_LEADER, cell=self._cell)
        return str(rows[0][0]) if rows else ""

    async def close(self) -> None:
        with suppress(StoreError):  # Then it runs out instead.
            await self.release()
        await self._session.close()

    def _end_term(self) -> None:
        if self._term is not None:
            self._term.ended.set()
            self._term = None
