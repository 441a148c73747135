"""The durable state: recovery, group commit and snapshots."""

import asyncio
import gc
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from itertools import islice
from typing import NamedTuple

import structlog

from schedsvc.codec import stored
from schedsvc.core.options import EngineOptions
from schedsvc.engine.feed import Feed
from schedsvc.engine.pacing import drive
from schedsvc.model.base import Steps
from schedsvc.model.change import Change, edit_of
from schedsvc.state.cluster import Cluster
from schedsvc.store import Chunk, Position, Record, Store, StoreError, StoreRefusedError

log = structlog.get_logger()

_EDITS_PER_PART = 500
_CHUNK_BYTES = 2**20


class Commit(NamedTuple):
    cluster: Cluster
    changes: Sequence[Change]
    parts: list[tuple[int, bytes]]


def encode_commit(cluster: Cluster, changes: Sequence[Change]) -> Steps[Commit]:
    parts = []
    for start in range(0, len(changes), _EDITS_PER_PART):
        edits = [edit_of(change) for change in changes[start : start + _EDITS_PER_PART]]
        parts.append((cluster.revision, stored.encode_edits(edits)))
        yield
    return Commit(cluster, changes, parts)


def _replay(cluster: Cluster, data: bytes) -> Steps[dict[int, list[Change]]]:
    """Applies stored edits, and returns the changes by revision."""
    commits: dict[int, list[Change]] = {}
    for revision, edits in stored.unpack(data):
        commits.setdefault(revision, []).extend(map(cluster.apply, edits))
        yield
    return commits


@contextmanager
def _long_lived_objects() -> Iterator[None]:
    """Spares the collector from walking a large state, while it is loaded and afterwards."""
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()


class Journal:
    def __init__(self, store: Store, options: EngineOptions) -> None:
        self._store, self._options = store, options
        self.durable = Cluster()
        self.feed = Feed(options.max_watch_events)
        self.on_commit: list[Callable[[float], None]] = []
        """Each is told the seconds that a group commit took."""
        self._waiting: list[Commit] = []
        self._callbacks: deque[tuple[int, Callable[[], None]]] = deque()
        self._work = asyncio.Event()
        self._log_bytes = self._snapshot_bytes = 0

    async def recover(self) -> None:
        """Make memory match the store, reading only what is new if the log reaches back that far.

        What was waiting to be committed is forgotten. If this fails midway, `durable` and the feed
        still agree, and the next call goes on from there.
        """
        self._waiting.clear()
        self._callbacks.clear()
        try:
            if self.durable.epoch:
                await self._load(Position(self.durable.epoch, self.durable.revision))
            else:
                with _long_lived_objects():
                    await self._load(None)
        except stored.UnreadableError as error:
            # Its checksum was right, so damage is the less likely cause.
            raise StoreRefusedError(
                f"the store {self._store.name} was written by a newer release, or is damaged: "
                f"{error}"
            ) from None

    async def _load(self, after: Position | None) -> None:
        cluster = self.durable
        async with aclosing(self._store.load(after)) as items:
            async for item in items:
                match item:
                    case Position():
                        self._forget(item.revision)
                        cluster = Cluster(item.epoch, item.revision)
                    case Chunk():
                        await drive(_replay(cluster, item.data))
                        self._snapshot_bytes += len(item.data)
                    case Record():
                        cluster = cluster.fork()
                        commits = await drive(_replay(cluster, item.data))
                        cluster.revision = item.last
                        self._advance(cluster, commits.items(), len(item.data))
        self.durable = cluster

    def _forget(self, revision: int) -> None:
        self.durable = Cluster()
        self.feed.restart(revision)
        self._log_bytes = self._snapshot_bytes = 0
        gc.unfreeze()  # Or the state that was loaded first could never be collected.

    def _advance(
        self, cluster: Cluster, commits: Iterable[tuple[int, Sequence[Change]]], size: int
    ) -> None:
        self.durable = cluster
        self._log_bytes += size
        for revision, changes in commits:
            self.feed.add(revision, changes)

    def append(self, commit: Commit) -> None:
        self._waiting.append(commit)
        self._work.set()

    def when_durable(self, revision: int, callback: Callable[[], None]) -> None:
        """Revisions must be asked for in order."""
        if revision <= self.durable.revision:
            callback()
        else:
            self._callbacks.append((revision, callback))

    async def run(self) -> None:
        """Commit until the store fails. All that arrives during one commit goes into the next."""
        snapshot: asyncio.Task[None] | None = None
        async with asyncio.TaskGroup() as tasks:
            while True:
                await self._work.wait()
                self._work.clear()
                if self._waiting:
                    await self._commit()
                due = max(self._options.snapshot_min_log_bytes, self._snapshot_bytes)
                if self._log_bytes > due and (snapshot is None or snapshot.done()):
                    self._log_bytes = 0
                    snapshot = tasks.create_task(self._snapshot(self.durable))

    async def _commit(self) -> None:
        commits, self._waiting = self._waiting, []
        data = stored.pack(part for commit in commits for part in commit.parts)
        last = commits[-1].cluster
        start = time.perf_counter()
        await self._store.append(Record(commits[0].cluster.revision, last.revision, data))
        for listener in self.on_commit:
            listener(time.perf_counter() - start)
        self._advance(last, ((each.cluster.revision, each.changes) for each in commits), len(data))
        self.feed.wake()
        while self._callbacks and self._callbacks[0][0] <= last.revision:
            self._callbacks.popleft()[1]()

    async def _snapshot(self, cluster: Cluster) -> None:
        self._snapshot_bytes = 0
        try:
            await self._store.write_snapshot(cluster.revision, self._chunks(cluster))
        except StoreError as error:
            # Memory still matches the store, so serving goes on. More log brings another try.
            log.error("snapshot failed", why=str(error))
        else:
            log.info("snapshot written", revision=cluster.revision, bytes=self._snapshot_bytes)

    async def _chunks(self, cluster: Cluster) -> AsyncIterator[bytes]:
        records = cluster.records()
        parts: list[tuple[int, bytes]] = []
        while run := list(islice(records, _EDITS_PER_PART)):
            parts.append((cluster.revision, stored.encode_edits(run)))
            self._snapshot_bytes += len(parts[-1][1])
            if sum(len(data) for _, data in parts) >= _CHUNK_BYTES:
                yield stored.pack(parts)
                parts = []
            await asyncio.sleep(0)
        if parts:
            yield stored.pack(parts)
