"""The durable state: recovery, group commit and snapshots."""

import asyncio
import gc
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing
from itertools import islice
from typing import NamedTuple

import structlog

from schedsvc.codec import stored
from schedsvc.engine.feed import Feed
from schedsvc.engine.options import EngineOptions
from schedsvc.engine.pacing import drive
from schedsvc.model.base import Steps
from schedsvc.model.change import Change, edit_of
from schedsvc.state.cluster import Cluster
from schedsvc.store import Chunk, Item, Position, Record, Store, StoreDamagedError

log = structlog.get_logger()

_EDITS_PER_PART = 1000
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


class Journal:
    def __init__(self, store: Store, options: EngineOptions) -> None:
        self._store, self._options = store, options
        self.durable = Cluster()
        self.feed = Feed(options.max_watch_events)
        self._waiting: list[Commit] = []
        self._callbacks: deque[tuple[int, Callable[[], None]]] = deque()
        self._work = asyncio.Event()
        self._log_bytes = self._snapshot_bytes = 0

    async def recover(self) -> None:
        """Make memory match the store. What was waiting to be committed is forgotten."""
        self._waiting.clear()
        self._callbacks.clear()
        cluster = Cluster()
        gc.disable()
        try:
            async with aclosing(self._store.load()) as items:
                async for item in items:
                    cluster = await drive(self._replay(cluster, item))
        except stored.UnreadableError as error:
            raise StoreDamagedError(self._store.name, str(error)) from None
        finally:
            gc.enable()
        self.durable = cluster

    def _replay(self, cluster: Cluster, item: Item) -> Steps[Cluster]:
        if isinstance(item, Position):
            self._log_bytes = self._snapshot_bytes = 0
            self.feed.restart(item.revision)
            return Cluster(item.epoch, item.revision)
        commits: dict[int, list[Change]] = {}
        for revision, edits in stored.unpack(item.data):
            commits.setdefault(revision, []).extend(map(cluster.apply, edits))
            yield
        if isinstance(item, Chunk):
            self._snapshot_bytes += len(item.data)
            return cluster
        self._log_bytes += len(item.data)
        cluster.revision = item.last
        for revision, changes in commits.items():
            self.feed.add(revision, changes)
        return cluster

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
        await self._store.append(Record(commits[0].cluster.revision, last.revision, data))
        self._log_bytes += len(data)
        self.durable = last
        for commit in commits:
            self.feed.add(commit.cluster.revision, commit.changes)
        self.feed.wake()
        while self._callbacks and self._callbacks[0][0] <= last.revision:
            self._callbacks.popleft()[1]()

    async def _snapshot(self, cluster: Cluster) -> None:
        self._snapshot_bytes = 0
        await self._store.write_snapshot(cluster.revision, self._chunks(cluster))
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
