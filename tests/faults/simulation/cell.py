"""A leader and a standby on one store in memory, the faults that befall them, and their client."""

import asyncio
import itertools

from schedsvc.core.options import EngineOptions
from schedsvc.engine.engine import Engine
from schedsvc.model.errors import OverloadedError, UnavailableError
from schedsvc.server.methods import methods_of
from schedsvc.server.servicers import ServicerOptions, build_servicers
from schedsvc_client.calls import Awaits
from schedsvc_client.methods import Methods
from tests.faults.simulation.virtual_time import MachineClock
from tests.support.memory_store import MemoryCell, MemoryStore


class _SlowStore(MemoryStore):
    def __init__(self, cell, random):
        super().__init__(cell)
        self._random = random

    async def append(self, record):
        await asyncio.sleep(self._random.choice((0, 0.001, 0.02)))
        await super().append(record)
        await asyncio.sleep(self._random.choice((0, 0.001)))


class _Replica:
    """The engine and the servicers of one process."""

    def __init__(self, cell):
        self.store = _SlowStore(cell.storage, cell.random)
        self.clock = MachineClock(asyncio.get_running_loop())
        options = EngineOptions(
            clock=self.clock,
            on_fault=lambda _, error: cell.fail(error),
            snapshot_min_log_bytes=20_000,
            hold_after_seconds=2,
            min_hold_seconds=20,
            gang_grace_seconds=10,
            search_units=2000,
        )
        self.engine = engine = Engine(self.store, options)
        engine.journal.on_commit.append(lambda _: cell.saw(engine.durable))
        engine.on_serving_change.append(lambda _: cell.saw(engine.durable))
        servicers = build_servicers(engine, ServicerOptions())
        self.methods = {m.full_name: m.function for each in servicers for m in methods_of(each)}


class Cell:
    def __init__(self, random, on_state):
        self.random, self.storage, self.replicas = random, MemoryCell(), []
        self.faults = 0
        self.failure = asyncio.get_running_loop().create_future()
        """Gets the first broken check that no caller would see."""
        self._on_state = on_state

    def fail(self, error):
        if not self.failure.done():
            self.failure.set_exception(error)

    def saw(self, cluster):
        try:
            self._on_state(cluster)
        except AssertionError as error:
            self.fail(error)

    @property
    def leader(self):
        return next((each for each in self.replicas if each.engine.serving), None)

    async def add_replica(self):
        self.replicas.append(replica := _Replica(self))
        await replica.engine.start()
        asyncio.ensure_future(replica.engine.wait_failed()).add_done_callback(self._ended)

    def _ended(self, task):
        if not task.cancelled() and task.exception():
            self.fail(task.exception())

    async def stop(self):
        for replica in self.replicas:
            await replica.engine.stop()

    async def inject_fault(self):
        replica, pick = self.leader, self.random
        if replica is None:
            return
        self.faults += 1
        match pick.choice(("crash", "failed", "lost", "lease", "wall", "freeze")):
            case "crash":
                replica.store.down = True
                self.replicas.remove(replica)
                await replica.engine.stop()
                self.storage.expire_lease()
                await self.add_replica()
            case "failed":
                replica.store.fail_next_append(committed=False)
            case "lost":
                replica.store.fail_next_append(committed=True)
            case "lease":
                self.storage.expire_lease()
            case "wall":
                pick.choice(self.replicas).clock.lead_ms += pick.randint(-(10**7), 10**7)
            case "freeze":
                asyncio.get_running_loop().seconds += pick.choice((3, 30, 100))


class CellClient(Methods, Awaits):
    """The real client's methods. It retries as that does, and now and then repeats a write."""

    def __init__(self, cell, manager):
        super().__init__("127.0.0.1:1", manager=manager)
        self._cell, self._numbers = cell, itertools.count()

    def _stamp(self, request, request_id):
        return super()._stamp(request, request_id or f"r{next(self._numbers)}")

    async def _run(self, steps):
        reply = None
        while True:
            try:
                call = steps.send(reply)
            except StopIteration as end:
                return end.value
            reply = await self._call(call)
            if hasattr(call.requests[0], "request_id") and self._cell.random.random() < 0.1:
                again = await self._call(call)
                assert again == reply, f"a retry of {call.rpc.name} got another answer"

    async def _call(self, call):
        for _ in range(1000):
            try:
                async with asyncio.timeout(self._cell.random.choice((0.02, 60, 60, 60))):
                    return await self._attempt(call)
            except (UnavailableError, OverloadedError, TimeoutError):
                await asyncio.sleep(0.05)
        raise AssertionError(f"{call.rpc.name} is never answered")

    async def _attempt(self, call):
        if (replica := self._cell.leader) is None:
            raise UnavailableError("no replica leads")
        is_unary = call.rpc.shape == "unary_unary"
        reply = await replica.methods[call.rpc.name](
            call.requests[0] if is_unary else _stream(call.requests)
        )
        reply = call.rpc.reply_type.FromString(reply) if isinstance(reply, bytes) else reply
        stored = self._cell.storage.head.revision
        assert reply.revision.number <= stored, "an answer came before its commit was stored"
        return reply


async def _stream(requests):
    for request in requests:
        yield request
