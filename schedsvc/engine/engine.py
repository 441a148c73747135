"""Puts the engine together."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager

from schedsvc.core.controllers import standard_controllers
from schedsvc.core.controllers.heartbeats import Heartbeats
from schedsvc.core.options import EngineOptions
from schedsvc.core.searches import MAX_SEARCHES, TablePool
from schedsvc.core.write import Write
from schedsvc.engine.extensions import installed_rules
from schedsvc.engine.gc_tuning import Collector
from schedsvc.engine.journal import Journal
from schedsvc.engine.leadership import Leadership
from schedsvc.engine.start_forecasts import StartForecasts
from schedsvc.engine.writer import Writer
from schedsvc.model.node import Node
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.store import Store


class Engine:
    """What the servicers read from and write to, whether this server leads or stands by."""

    def __init__(self, store: Store, options: EngineOptions) -> None:
        self.store, self.options = store, options
        self.rules = installed_rules(options.default_node_policy)
        self.journal = Journal(store, options)
        self.on_serving_change: list[Callable[[bool], None]] = []
        self.rejections: Counter[tuple[str, str]] = Counter()
        """Rejected groups and unplaced tasks so far, by call and code."""
        self.writer: Writer | None = None
        self._leadership = Leadership(store, self.journal, options.advertise)
        self._task: asyncio.Task[None] | None = None
        self._read = Cluster(), Cluster()
        """A durable state, and its fork with the node table that all reads share."""
        self._what_if_tables, self._what_if_turns = TablePool(), asyncio.Semaphore(MAX_SEARCHES)
        self.start_forecasts = StartForecasts(self.rules, options, self.read, self.now_ms)

    async def start(self) -> None:
        """Returns once it serves, or stands by for another server."""
        self._task = asyncio.create_task(self._leadership.run(self._serve))
        settled = asyncio.create_task(self._leadership.settled.wait())
        try:
            await asyncio.wait([self._task, settled], return_when=asyncio.FIRST_COMPLETED)
        finally:
            settled.cancel()
        if self._task.done():
            self._task.result()

    async def wait_failed(self) -> None:
        """Raises what ended the engine for good."""
        assert self._task is not None
        await asyncio.shield(self._task)

    async def stop(self) -> None:
        if self._task is not None:
            self._leadership.is_stopping = True
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)

    async def _serve(self) -> None:
        controllers = standard_controllers(self.rules, self.options)
        self._heartbeats = next(each for each in controllers if isinstance(each, Heartbeats))
        if self.options.owns_process:
            controllers.append(Collector())
        writer = Writer(self.journal, controllers, self.options)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.journal.run())
            try:
                self._set_writer(writer)
                await writer.run()
            finally:
                # With no pause after the writer's end: a write handed to it then would hang.
                self._set_writer(None)

    def _set_writer(self, writer: Writer | None) -> None:
        self.writer = writer
        self.journal.feed.wake()
        for listener in self.on_serving_change:
            listener(writer is not None)

    @property
    def serving(self) -> bool:
        return self.writer is not None

    def _serving_writer(self) -> Writer:
        if self.writer is None or not self._leadership.certain:
            raise self._leadership.refusal()
        return self.writer

    @property
    def durable(self) -> Cluster:
        """The last durable state, whether or not this server is serving."""
        return self.journal.durable

    def read(self) -> Cluster:
        """The state that a read is answered from. It never changes."""
        self._serving_writer()
        durable = self.journal.durable
        if self._read[0] is not durable:
            self._read = durable, durable.fork(self._read[1].table_cache)
        return self._read[1]

    @asynccontextmanager
    async def what_if(self) -> AsyncIterator[Draft]:
        """A draft of the durable state that is never committed, with a node table of its own."""
        async with self._what_if_turns:
            cluster, table = self.read(), self._what_if_tables.borrow()
            try:
                yield Draft(cluster.fork(table), self.now_ms())
            finally:
                self._what_if_tables.give_back(table)

    def now_ms(self) -> int:
        return self._serving_writer().core.now_ms()

    def heard_from(self, nodes: Iterable[Node]) -> None:
        writer = self._serving_writer()
        now_ms = writer.core.now_ms()
        for node in nodes:
            self._heartbeats.heard_from(node, now_ms)

    def write(self, write: Write) -> Awaitable[bytes]:
        return self._serving_writer().submit(write)
