"""The plan queue, and the one task that takes writes from it.

A write runs here and not in its handler, so a call that is cancelled never leaves half a commit.
"""

import asyncio
import heapq
import itertools
import time
from collections.abc import Sequence
from contextlib import suppress

import structlog

from schedsvc.core.controller import Controller
from schedsvc.core.options import EngineOptions
from schedsvc.core.write import URGENT, Write, check_caller
from schedsvc.engine import spans
from schedsvc.engine.journal import Journal, encode_commit
from schedsvc.engine.pacing import drive
from schedsvc.model.base import Steps
from schedsvc.model.bookkeeping import Manager, Receipt
from schedsvc.model.errors import InvalidArgumentError, OverloadedError, UnavailableError
from schedsvc.state.draft import Draft

log = structlog.get_logger()

_RETRY_FAILED_CONTROLLER_SECONDS = 1.0
_WRITES_BETWEEN_ALARMS = 16
_SMALL_WRITE_NS = 1_000_000
_GATHER_STEP_SECONDS = 0.001
_MAX_GATHER_STEPS = 10


class _Ticket:
    """A write on its way."""

    __slots__ = ("done", "ended_ns", "outcome", "started_ns", "write")

    def __init__(self, write: Write) -> None:
        self.write = write
        self.done: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self.outcome: bytes | Exception = b""
        self.started_ns = self.ended_ns = 0

    def finish(self) -> None:
        if self.done.done():
            return
        if isinstance(self.outcome, Exception):
            self.done.set_exception(self.outcome)
        else:
            self.done.set_result(self.outcome)


class Writer:
    """Serves for as long as memory is known to match the store."""

    def __init__(
        self, journal: Journal, controllers: Sequence[Controller], options: EngineOptions
    ) -> None:
        self._journal, self._controllers, self._options = journal, controllers, options
        self._reacting = [each for each in controllers if type(each).react is not Controller.react]
        self.head = journal.durable
        self.queue: list[tuple[int, int, _Ticket]] = []
        self._arrivals = itertools.count()
        self._unanswered: set[_Ticket] = set()
        self._work = asyncio.Event()
        self._last_group = self._last_write_ns = 0
        self._alarms = {controller: asyncio.Event() for controller in controllers}
        self._wake_at: dict[Controller, float] = {}
        for controller in controllers:
            controller.reset(self.head, options.clock())

    async def submit(self, write: Write) -> bytes:
        """Returns the reply, or raises the refusal, once the state that it saw is durable."""
        if len(self.queue) >= self._options.max_queued_writes and write.priority < URGENT:
            raise OverloadedError(f"{len(self.queue)} writes are waiting")
        queued_ns = time.time_ns()
        ticket = self._enqueue(write)
        try:
            return await ticket.done
        finally:
            self._unanswered.discard(ticket)
            if ticket.ended_ns and spans.recording_span():
                spans.past_phase("plan queue", queued_ns, ticket.started_ns)
                spans.past_phase("verify", ticket.started_ns, ticket.ended_ns)
                spans.past_phase("commit", ticket.ended_ns, time.time_ns())

    def _enqueue(self, write: Write) -> _Ticket:
        ticket = _Ticket(write)
        heapq.heappush(self.queue, (-write.priority, next(self._arrivals), ticket))
        self._unanswered.add(ticket)
        self._work.set()
        return ticket

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for controller in self._controllers:
                    tasks.create_task(self._keep_running(controller))
                while True:
                    await self._work.wait()
                    await self._gather()
                    self._work.clear()
                    await drive(self._drain())
        finally:
            for ticket in self._unanswered:
                ticket.outcome = UnavailableError(
                    "the server stopped serving; retry with the same request id"
                )
                ticket.finish()

    async def _gather(self) -> None:
        """While small writes keep coming from several callers, let a group of them build up.

        gRPC hands calls over one at a time, and a commit for each would cost more than the write.
        A lone caller is never kept waiting.
        """
        crowded = self._last_group > 1 or len(self._unanswered) > 1
        if crowded and self._last_write_ns < _SMALL_WRITE_NS:
            for _ in range(_MAX_GATHER_STEPS):
                queued = len(self.queue)
                await asyncio.sleep(_GATHER_STEP_SECONDS)
                if len(self.queue) == queued:
                    break
        self._last_group = len(self.queue)

    def _drain(self) -> Steps[None]:
        for count in itertools.count(1):
            was_long = self._last_write_ns >= _SMALL_WRITE_NS
            if not self.queue or was_long or count % _WRITES_BETWEEN_ALARMS == 0:
                self._ring_alarms()
            if not self.queue:
                return
            ticket = heapq.heappop(self.queue)[2]
            if ticket.done.done():
                continue  # Its caller has gone.
            ticket.started_ns = time.time_ns()
            try:
                ticket.outcome = yield from self._apply(ticket.write)
            except Exception as error:
                ticket.outcome = error
            ticket.ended_ns = time.time_ns()
            self._last_write_ns = ticket.ended_ns - ticket.started_ns
            self._journal.when_durable(self.head.revision, ticket.finish)
            yield

    def _apply(self, write: Write) -> Steps[bytes]:
        caller = write.caller
        check_caller(self.head, caller)
        if write.request_id and (receipt := self._receipt(write)):
            return receipt.reply
        draft = Draft(self.head, self._options.clock())
        if caller.generation is not None:
            draft.put_if_changed(Manager(caller.manager, caller.generation))
        result = yield from write.act(draft)
        yield from self._react(draft)
        if not (draft.changes or write.request_id):
            return write.reply(result, self.head)
        reply = write.reply(result, draft.cluster)
        if write.request_id:
            draft.put(Receipt(caller.manager, write.request_id, write.digest, reply, draft.now_ms))
        commit = yield from encode_commit(draft.cluster, draft.changes)
        self.head = draft.cluster
        self._journal.append(commit)
        self._tell_controllers(draft)
        return reply

    def _receipt(self, write: Write) -> Receipt | None:
        receipt = self.head.receipts.get(Receipt.key_of(write.caller.manager, write.request_id))
        if receipt and receipt.digest != write.digest:
            raise InvalidArgumentError("request_id", "was already used for another request")
        return receipt

    def _react(self, draft: Draft) -> Steps[None]:
        seen = 0
        while seen < len(draft.changes):
            changes, seen = draft.changes[seen:], len(draft.changes)
            for controller in self._reacting:
                yield from controller.react(draft, changes)

    def _tell_controllers(self, draft: Draft) -> None:
        for controller in self._controllers:
            try:
                controller.observe(self.head, draft.changes, draft.now_ms)
            except Exception:  # The write is committed, and must not be reported as failed.
                log.exception("controller failed", controller=type(controller).__name__)
                controller.reset(self.head, draft.now_ms)

    def _ring_alarms(self) -> None:
        """Wake the sleeping controllers whose work has come nearer."""
        now_ms = self._options.clock()
        for controller, wake_at in self._wake_at.items():
            due_in_ms = controller.due_in_ms(self.head, now_ms)
            if due_in_ms is not None and now_ms + due_in_ms < wake_at - 1:
                self._alarms[controller].set()

    def look_again(self) -> None:
        """For when the clock has jumped."""
        for alarm in self._alarms.values():
            alarm.set()

    async def _keep_running(self, controller: Controller) -> None:
        alarm = self._alarms[controller]
        while True:
            now_ms = self._options.clock()
            due_in_ms = controller.due_in_ms(self.head, now_ms)
            if due_in_ms is not None and due_in_ms <= 0:
                await self._run_once(controller)
                continue
            self._wake_at[controller] = float("inf") if due_in_ms is None else now_ms + due_in_ms
            alarm.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(None if due_in_ms is None else due_in_ms / 1000):
                    await alarm.wait()
            del self._wake_at[controller]

    async def _run_once(self, controller: Controller) -> None:
        ticket = self._enqueue(Write(controller.run))
        try:
            await ticket.done
        except Exception:
            log.exception("controller failed", controller=type(controller).__name__)
            await asyncio.sleep(_RETRY_FAILED_CONTROLLER_SECONDS)
            controller.reset(self.head, self._options.clock())
        finally:
            self._unanswered.discard(ticket)
