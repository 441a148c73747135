"""One Watch stream."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence

from schedsvc.codec import fields
from schedsvc.codec.events import WATCHED, Cursor, cursor_text, read_cursor, read_kind, write_event
from schedsvc.core.write import check_epoch
from schedsvc.engine.engine import Engine
from schedsvc.engine.feed import Entry
from schedsvc.model import limits
from schedsvc.model.allocation import Allocation, State
from schedsvc.model.base import Record
from schedsvc.model.errors import InvalidArgumentError, OutOfRangeError
from schedsvc.state.cluster import Cluster
from schedsvc.v1 import cluster_service_pb2 as pb

_EVENTS_PER_MESSAGE = 250
_BYTES_PER_MESSAGE = 2**20
_SKIPPED_EVENTS_PER_BOOKMARK = 1000
"""A watcher that wants none of what happens is still sent cursors, lest its own grow too old."""


class Watcher:
    def __init__(self, engine: Engine, request: pb.WatchRequest) -> None:
        if request.cursor and request.send_initial_state:
            raise InvalidArgumentError("send_initial_state", "cannot be set beside cursor")
        kinds = fields.each(request.kinds, "kinds", read_kind, limits.MAX_RULES)
        self._kinds = [kind for kind in WATCHED if kind in kinds or not kinds]
        self._engine, self._manager = engine, request.manager
        self._resume = read_cursor(request.cursor) if request.cursor else None
        self._initial = request.send_initial_state

    async def messages(self) -> AsyncIterator[pb.WatchResponse]:
        cluster, feed = self._engine.read(), self._engine.journal.feed
        cursor = self._resume or Cursor(cluster.epoch, cluster.revision)
        check_epoch(cluster, cursor.epoch)
        if cursor.revision > cluster.revision:
            raise OutOfRangeError("the cursor is later than the service's revision")
        feed.next_after(cursor.revision)  # Refuses a cursor that is too old before any reply.
        for message in self._state(cluster) if self._initial else [_bookmark(cursor)]:
            yield message
        del cluster  # A watch can last for days, and must not keep an old state alive.
        skipped = 0
        while True:
            check_epoch(self._engine.read(), cursor.epoch)
            entry = feed.next_after(cursor.revision)
            if entry is None:
                await feed.wait()
                continue
            skipped += len(entry.events)
            for message in self._commit(entry, cursor):
                skipped = 0
                yield message
            cursor = Cursor(cursor.epoch, entry.revision)
            if skipped >= _SKIPPED_EVENTS_PER_BOOKMARK:
                skipped = 0
                yield _bookmark(cursor)
                await asyncio.sleep(0)

    def _wants(self, record: Record) -> bool:
        return type(record) in self._kinds and (
            not self._manager or getattr(record, "manager", self._manager) == self._manager
        )

    def _state(self, cluster: Cluster) -> Iterator[pb.WatchResponse]:
        records = [record for kind in self._kinds for record in cluster.ledger(kind).values()]
        cursor = Cursor(cluster.epoch, cluster.revision)
        for message, _ in self._split(records, 0, cursor, even_if_empty=True):
            message.initial_state = True
            yield message

    def _commit(self, entry: Entry, seen: Cursor) -> Iterator[pb.WatchResponse]:
        done = Cursor(seen.epoch, entry.revision)
        for message, offset in self._split(entry.events, seen.offset, done, seen.offset > 0):
            if not message.end_of_commit:
                message.cursor = cursor_text(Cursor(seen.epoch, entry.revision - 1, offset))
            yield message

    def _split(
        self, events: Sequence[Record | tuple[Record]], start: int, end: Cursor, even_if_empty: bool
    ) -> Iterator[tuple[pb.WatchResponse, int]]:
        """Messages for the wanted events, each with the offset that follows it."""
        message, size = _message(end), 0
        for offset in range(start, len(events)):
            event = events[offset]
            record = event[0] if isinstance(event, tuple) else event
            if not self._wants(record):
                continue
            if len(message.events) >= _EVENTS_PER_MESSAGE or size >= _BYTES_PER_MESSAGE:
                yield message, offset
                message, size = _message(end), 0
            ended = isinstance(record, Allocation) and record.state is State.ENDED
            write_event(message.events.add(), record, ended or record is not event)
            size += message.events[-1].ByteSize()
        if message.events or even_if_empty:
            message.end_of_commit, message.cursor = True, cursor_text(end)
            yield message, len(events)


def _message(cursor: Cursor) -> pb.WatchResponse:
    message = pb.WatchResponse()
    message.revision.epoch, message.revision.number = cursor.epoch, cursor.revision
    return message


def _bookmark(cursor: Cursor) -> pb.WatchResponse:
    message = _message(cursor)
    message.end_of_commit, message.cursor = not cursor.offset, cursor_text(cursor)
    return message
