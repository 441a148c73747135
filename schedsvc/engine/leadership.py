"""Follows the store, gains it, serves, and stops serving whenever memory may differ from it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

import structlog

from schedsvc.engine.journal import Journal
from schedsvc.model.errors import UnavailableError
from schedsvc.store import LeaseLostError, Store, StoreError, StoreRefusedError

log = structlog.get_logger()

_POLL_SECONDS = 0.2
# Longer than a poll, so that a standby gets its turn after a leader has failed.
_RETRY_SECONDS = 0.3


class Leadership:
    def __init__(self, store: Store, journal: Journal, advertise: str) -> None:
        self._store, self._journal, self._advertise = store, journal, advertise
        self.settled = asyncio.Event()
        """Set once this server has either started serving or found that another leads."""
        self.is_stopping = False
        """Set it before cancelling `run`: a store's error at that moment swallows the request."""
        self._leader = ""
        self._failure = ""

    @property
    def certain(self) -> bool:
        """Whether nobody else can have written. Every call asks: a process that was frozen may get
        to a call before it gets to notice that its lease has lapsed."""
        return self._store.leading

    def refusal(self) -> UnavailableError:
        """What callers are told while this server is not serving."""
        if self._leader:
            return UnavailableError(
                f"this is a standby; the leader is {self._leader}", self._leader
            )
        why = "its store has failed" if self._failure else "it does not lead at the moment"
        return UnavailableError(f"this server is not serving: {why}")

    async def run(self, serve: Callable[[], Awaitable[None]]) -> None:
        """Ends only when it is stopped, or by a store that can never be served."""
        while not self.is_stopping:
            try:
                await self._stand_by()
                await self._lead(serve)
            except* StoreRefusedError as group:
                raise _first(group) from None
            except* StoreError as group:
                # A server that has never got going is better off saying why and exiting.
                if not self.settled.is_set():
                    raise _first(group) from None
                self._note_failure(str(_first(group)))
            with suppress(StoreError):  # Then the lease runs out instead.
                await self._store.release()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _stand_by(self) -> None:
        """Keeps memory close behind the log, until the lease is ours."""
        while True:
            await self._journal.recover()
            if await self._store.acquire(self._advertise):
                self._leader = self._failure = ""
                return
            leader = await self._store.leader()
            # Our own address is that of the process before us, whose lease has yet to run out.
            leader = "" if leader == self._advertise else leader
            if leader and leader != self._leader:
                log.info("following", leader=leader, revision=self._journal.durable.revision)
            self._leader, self._failure = leader, ""
            self.settled.set()
            await asyncio.sleep(_POLL_SECONDS)

    async def _lead(self, serve: Callable[[], Awaitable[None]]) -> None:
        # Only now can the log no longer grow, by another leader or by a commit of ours that hung.
        await self._journal.recover()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch_lease())
            self.settled.set()
            await serve()

    async def _watch_lease(self) -> None:
        while self.certain:
            await asyncio.sleep(_POLL_SECONDS)
        raise LeaseLostError(f"the lease on {self._store.name} could not be renewed in time")

    def _note_failure(self, why: str) -> None:
        if why != self._failure:  # An outage is not logged anew at every retry.
            log.error("store failed", why=why)
        self._leader, self._failure = "", why


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
