"""The durable state: recovery, group commit and snapshots."""

import asyncio
import gc
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from typing import NamedTuple

import structlog

from schedsvc.codec import stored
from schedsvc.core.options import EngineOptions
from schedsvc.engine.feed import Feed
from schedsvc.engine.history import rows_of
from schedsvc.engine.pacing import drive
from schedsvc.engine.replay import BareLedger, apply_format_1
from schedsvc.model import limits
from schedsvc.model.base import Steps
from schedsvc.model.change import Change, Edit, edit_of
from schedsvc.model.errors import TooLargeError
from schedsvc.model.history import HistoryEvent
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.store import Chunk, Item, LogRecord, Position, Store, StoreError, StoreRefusedError

log = structlog.get_logger()

_CHUNK_BYTES = 2**20
_GROUP_SECONDS = 0.008
"""A trip to the store costs as much as several writes, so a busy writer fills a group first."""
_TRIM_HISTORY_MS = 600_000


class Commit(NamedTuple):
    """One revision or a few, encoded and ready to be stored."""

    cluster: Cluster
    changes: list[tuple[int, Sequence[Change]]]
    runs: list[tuple[int, stored.EncodedRun]]
    """Both are by revision."""
    events: Sequence[HistoryEvent] = ()


def encode_commit(draft: Draft, events: Sequence[HistoryEvent] = ()) -> Steps[Commit]:
    """Raises if the commit cannot be stored, so that it is refused before it takes effect."""
    commit, size = Commit(draft.cluster, draft.by_revision(), [], events), 0
    for revision, changes in commit.changes:
        for run in stored.encode_runs([each[1] or edit_of(each) for each in changes]):
            commit.runs.append((revision, run))
            size += len(run.data)
            if size > limits.MAX_COMMIT_BYTES:
                raise TooLargeError("the records that this write changes", limits.MAX_COMMIT_BYTES)
            yield
    return commit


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
    """Keeps `durable` equal to what the store holds, on a leader and on a standby."""

    def __init__(self, store: Store, options: EngineOptions) -> None:
        self._store, self._options = store, options
        self.durable = Cluster()
        self.feed = Feed(options.max_watch_events)
        self.on_commit: list[Callable[[float], None]] = []
        """Each is told the seconds that a group commit took."""
        self._packer = stored.Packer()
        self._waiting: list[Commit] = []
        self._callbacks: deque[tuple[int, Callable[[], None]]] = deque()
        self._work = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._log_bytes = self._snapshot_bytes = self._newest_event_ms = 0

    async def recover(self) -> None:
        """Make memory match the store, reading only what is new if the log reaches back that far.

        What was waiting to be committed is forgotten. If this fails midway, the next call goes on
        from `durable`.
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
        async with aclosing(self._store.load(after)) as items:
            async for item in items:
                match item:
                    case Position():
                        await self._load_anew(item, items)
                    case LogRecord():
                        cluster = self.durable.fork()
                        commits = await drive(self._replay(item.data, self._applier(cluster)))
                        cluster.revision = item.last
                        self.durable = cluster
                        self._logged(commits.items(), item.data)

    async def _load_anew(self, start: Position, items: AsyncIterator[Item]) -> None:
        self._forget(start.revision)
        ledger, cluster = BareLedger(), Cluster(start.epoch, start.revision)
        async for item in items:
            match item:
                case Chunk():
                    await drive(self._read_chunk(item.data, ledger))
                    self._snapshot_bytes += len(item.data)
                case LogRecord():
                    commits = await drive(self._replay(item.data, ledger.apply))
                    cluster.revision = item.last
                    self._logged(commits.items(), item.data)
        await drive(ledger.fill(cluster, self._packer.met_format_1))
        self.durable = cluster

    def _read_chunk(self, data: bytes, ledger: BareLedger) -> Steps[None]:
        for _, records in self._packer.unpack(data):
            ledger.add(records)
            yield

    def _replay(
        self, data: bytes, apply: Callable[[Edit], Change]
    ) -> Steps[dict[int, list[Change]]]:
        """Applies stored edits, and returns the changes by revision."""
        commits: dict[int, list[Change]] = {}
        for revision, edits in self._packer.unpack(data):
            commits.setdefault(revision, []).extend(map(apply, edits))
            yield
        return commits

    def _applier(self, cluster: Cluster) -> Callable[[Edit], Change]:
        packer = self._packer
        return lambda e: apply_format_1(cluster, e) if packer.met_format_1 else cluster.apply(e)

    def _forget(self, revision: int) -> None:
        self.durable = Cluster()
        self.feed.restart(revision)
        self._packer = stored.Packer()
        self._log_bytes = self._snapshot_bytes = 0
        gc.unfreeze()  # Or the state that was loaded first could never be collected.

    def _logged(self, commits: Iterable[tuple[int, Sequence[Change]]], data: bytes) -> None:
        self._log_bytes += len(data)
        for revision, changes in commits:
            self.feed.add(revision, changes)

    def append(self, commit: Commit) -> None:
        """It is stored at the next `flush`, or after a few milliseconds."""
        self._waiting.append(commit)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_GROUP_SECONDS, self.flush)

    def flush(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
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
        trimmed_ms, trim_every_ms = 0, min(_TRIM_HISTORY_MS, self._options.history_ms // 10)
        # The last leader's final act may have been a snapshot, where a later load will begin.
        self._packer.start_afresh()
        async with asyncio.TaskGroup() as tasks:
            while True:
                if self._is_snapshot_due() and (snapshot is None or snapshot.done()):
                    self._log_bytes, self._packer = 0, stored.Packer()
                    snapshot = tasks.create_task(self._snapshot(self.durable))
                if self._newest_event_ms > trimmed_ms + trim_every_ms:
                    trimmed_ms = self._newest_event_ms
                    tasks.create_task(self._trim_history(trimmed_ms - self._options.history_ms))
                await self._work.wait()
                self._work.clear()
                if self._waiting:
                    await self._commit()

    def _is_snapshot_due(self) -> bool:
        """A snapshot is also what rewrites a store of format 1."""
        most = max(self._options.snapshot_min_log_bytes, self._snapshot_bytes)
        return self._log_bytes > most or self._packer.met_format_1

    async def _commit(self) -> None:
        commits, self._waiting = self._waiting, []
        data = self._packer.pack([run for each in commits for run in each.runs])
        last, events = commits[-1].cluster, [event for each in commits for event in each.events]
        history = await drive(rows_of(events))
        start = time.perf_counter()
        await self._store.append(LogRecord(self.durable.revision + 1, last.revision, data, history))
        self._newest_event_ms = events[-1].time_ms if events else self._newest_event_ms
        for listener in self.on_commit:
            listener(time.perf_counter() - start)
        self.durable = last
        self._logged([changes for each in commits for changes in each.changes], data)
        self.feed.wake()
        while self._callbacks and self._callbacks[0][0] <= last.revision:
            self._callbacks.popleft()[1]()

    async def _trim_history(self, before_ms: int) -> None:
        try:
            await self._store.drop_history(before_ms)
        except StoreError as error:  # Later events bring another try.
            log.error("old history was not dropped", why=str(error))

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
        runs: list[tuple[int, stored.EncodedRun]] = []
        packer, size = stored.Packer(), 0
        for run in stored.encode_runs(cluster.records()):
            if size >= _CHUNK_BYTES:
                yield self._chunk(packer, runs)
                runs, size = [], 0
            runs.append((cluster.revision, run))
            size += packer.unstored_bytes(run)
            await asyncio.sleep(0)
        if runs:
            yield self._chunk(packer, runs)

    def _chunk(self, packer: stored.Packer, runs: list[tuple[int, stored.EncodedRun]]) -> bytes:
        data = packer.pack(runs)
        self._snapshot_bytes += len(data)
        return data
