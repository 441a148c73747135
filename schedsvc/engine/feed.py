"""The recent durable changes, for watchers."""

import asyncio
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from schedsvc.codec.events import WATCHED
from schedsvc.model.base import Record
from schedsvc.model.change import Change
from schedsvc.model.errors import OutOfRangeError


class Entry(NamedTuple):
    """One commit. Each change is the new record, or a 1-tuple of the record that was removed."""

    revision: int
    events: list[Record | tuple[Record]]


class Feed:
    def __init__(self, max_events: int) -> None:
        self._max_events = max_events
        self._news = asyncio.Event()
        self.restart(0)

    def restart(self, revision: int) -> None:
        """History now begins after this revision."""
        self._entries: list[Entry] = []
        self._size = 0
        self._complete_after = revision
        self.wake()

    def add(self, revision: int, changes: Sequence[Change]) -> None:
        events = [new or (old,) for old, new in changes if type(new or old) in WATCHED]
        if events:
            self._entries.append(Entry(revision, events))  # type: ignore[arg-type]
            self._size += len(events)
            if self._size > 1.25 * self._max_events:
                self._trim()

    def _trim(self) -> None:
        """The newest commit stays whatever its size, so that watchers can still follow it."""
        dropped = 0
        while self._size > self._max_events and dropped < len(self._entries) - 1:
            self._complete_after, events = self._entries[dropped]
            self._size -= len(events)
            dropped += 1
        del self._entries[:dropped]

    def wake(self) -> None:
        news, self._news = self._news, asyncio.Event()
        news.set()

    async def wait(self) -> None:
        await self._news.wait()

    def next_after(self, revision: int) -> Entry | None:
        if revision < self._complete_after:
            raise OutOfRangeError(
                f"the changes after revision {revision} are no longer kept: "
                "watch again with send_initial_state"
            )
        index = bisect_right(self._entries, revision, key=lambda entry: entry.revision)
        return self._entries[index] if index < len(self._entries) else None
