"""Gains the store, serves, and stops serving whenever memory may differ from the store."""

import asyncio
from collections.abc import Awaitable, Callable

import structlog

from schedsvc.engine.journal import Journal
from schedsvc.store import Store, StoreError, StoreRefusedError

log = structlog.get_logger()

_RETRY_SECONDS = 0.5


class Leadership:
    def __init__(self, store: Store, journal: Journal, advertise: str) -> None:
        self._store, self._journal, self._advertise = store, journal, advertise
        self.settled = asyncio.Event()
        """Set once this server has either started serving or found that another leads."""
        self.leader = ""
        """Where callers should go while this server is not serving, if that is known."""

    async def run(self, serve: Callable[[], Awaitable[None]]) -> None:
        """Ends only by cancellation, or by a store that can never be served."""
        while True:
            try:
                if await self._store.acquire(self._advertise):
                    self.leader = ""
                    await self._journal.recover()
                    self.settled.set()
                    await serve()
                self.leader = await self._store.leader()
                self.settled.set()
            except* StoreRefusedError as group:
                raise _first(group) from None
            except* StoreError as group:
                if not self.settled.is_set():
                    raise _first(group) from None
                log.error("store failed", why=str(_first(group)))
            await asyncio.sleep(_RETRY_SECONDS)


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
