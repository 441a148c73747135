"""Drives the core on the event loop, and answers each write once it is durable.

A write runs here and not in its handler, so a call that is cancelled never leaves half a commit.
"""

import asyncio
import time
from collections.abc import Sequence

from schedsvc.core.controller import Controller
from schedsvc.core.core import Core
from schedsvc.core.history.stories import events_of
from schedsvc.core.options import EngineOptions
from schedsvc.core.plan_queue import Ticket
from schedsvc.core.write import URGENT, Write
from schedsvc.engine import pacing, spans
from schedsvc.engine.gc_tuning import collect_and_freeze
from schedsvc.engine.journal import Journal, encode_commit
from schedsvc.engine.pacing import drive
from schedsvc.model.base import Steps
from schedsvc.model.errors import OverloadedError, UnavailableError
from schedsvc.model.history import HistoryEvent
from schedsvc.state.draft import Draft

_WRITES_BETWEEN_WAKES = 16
_SMALL_WRITE_SECONDS = 0.001
_GATHER_STEP_SECONDS = 0.001
_MAX_GATHER_STEPS = 10
_SEARCH_SECONDS_PER_COLLECTION = 0.1
"""A long search makes no commit, so the `Collector` would get all its objects at once."""
_FULL_GROUP = 16
"""With larger ones, the callers and the server would take turns at being idle."""


class _Call(Ticket):
    """A write whose caller waits for it."""

    started_ns = ended_ns = 0

    def __init__(
        self, write: Write, journal: Journal, core: Core, answer: asyncio.Future[bytes]
    ) -> None:
        self.write, self._journal, self._core, self.answer = write, journal, core, answer

    def begin(self) -> None:
        self.started_ns = time.time_ns()

    def end(self) -> None:
        self.ended_ns = time.time_ns()
        self._journal.when_durable(self._core.head.revision, self._answer)

    def _answer(self) -> None:
        if self.answer.done():
            return
        if self.error:
            self.answer.set_exception(self.error)
        else:
            self.answer.set_result(self.reply)


class Writer:
    """Serves for as long as memory is known to match the store."""

    def __init__(
        self, journal: Journal, controllers: Sequence[Controller], options: EngineOptions
    ) -> None:
        self._journal, self._options, self._loop = journal, options, asyncio.get_running_loop()
        self.core = Core(journal.durable, controllers, options, self._record)
        self._unanswered: dict[_Call, None] = {}
        self._has_writes, self._has_searches = asyncio.Event(), asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_ms = 0
        self._last_group, self._last_write_seconds = 0, 0.0

    @property
    def idle(self) -> bool:
        """Whether all is durable and answered, and the core has nothing to do."""
        is_durable = self._journal.durable.revision == self.core.head.revision
        return self.core.idle and is_durable and not self._unanswered

    @property
    def calls(self) -> int:
        """How many callers wait for a write."""
        return len(self._unanswered)

    async def submit(self, write: Write) -> bytes:
        """Returns the reply, or raises the refusal, once the state that it saw is durable."""
        waiting = len(self.core.queue)
        if waiting >= self._options.max_queued_writes and write.priority < URGENT:
            raise OverloadedError(f"{waiting} writes are waiting")
        queued_ns = time.time_ns()
        call = _Call(write, self._journal, self.core, self._loop.create_future())
        self._unanswered[call] = None
        self.core.submit(call)
        self._has_writes.set()
        try:
            return await call.answer
        finally:
            call.abandoned = True
            del self._unanswered[call]
            if call.ended_ns and spans.recording_span():
                spans.past_phase("plan queue", queued_ns, call.started_ns)
                spans.past_phase("verify", call.started_ns, call.ended_ns)
                spans.past_phase("commit", call.ended_ns, time.time_ns())

    def wake(self) -> None:
        """Has the core look at its alarms: one was set from outside, or a clock was moved."""
        self._has_writes.set()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._keep_searching())
                while True:
                    self._has_writes.clear()
                    await drive(self._write())
                    self._set_timer()
                    await self._has_writes.wait()
                    await self._gather()
        finally:
            if self._timer:
                self._timer.cancel()
            for call in self._unanswered:
                if not call.answer.done():
                    why = "the server stopped serving; retry with the same request id"
                    call.answer.set_exception(UnavailableError(why))

    def _record(self, commit: Draft) -> Steps[None]:
        events: Sequence[HistoryEvent] = ()
        if self._options.history_days:
            events = yield from events_of(commit.cluster, commit.changes, self.core.now_ms())
        self._journal.append((yield from encode_commit(commit, events)))

    def _write(self) -> Steps[None]:
        core, queue, unwoken = self.core, self.core.queue, _WRITES_BETWEEN_WAKES
        while True:
            was_long = self._last_write_seconds >= _SMALL_WRITE_SECONDS
            if was_long or unwoken >= _WRITES_BETWEEN_WAKES or not queue.has_ready:
                core.wake()
                unwoken = 0
            if not queue.has_ready:
                self._journal.flush()
                return
            started = pacing.perf_counter()
            taken = yield from core.write_next()
            self._last_write_seconds = (pacing.perf_counter() - started) / taken
            unwoken += taken
            if core.searches:
                self._has_searches.set()
            yield

    async def _keep_searching(self) -> None:
        while True:
            await self._has_searches.wait()
            self._has_searches.clear()
            await drive(self._search())

    def _search(self) -> Steps[None]:
        core, collect_at = self.core, pacing.perf_counter() + _SEARCH_SECONDS_PER_COLLECTION
        while core.searches:
            core.search_next()
            if self._options.owns_process and pacing.perf_counter() > collect_at:
                collect_and_freeze()
                collect_at = pacing.perf_counter() + _SEARCH_SECONDS_PER_COLLECTION
            if core.queue.has_ready:
                self._has_writes.set()
            yield

    def _set_timer(self) -> None:
        """A timer that rings early does no harm, so one is only ever brought nearer."""
        due_ms = self.core.next_due()
        if due_ms is None or (self._timer and self._timer_ms <= due_ms):
            return
        if self._timer:
            self._timer.cancel()
        seconds = (due_ms - self.core.now_ms()) / 1000
        self._timer = self._loop.call_later(seconds, self._timer_rang)
        self._timer_ms = due_ms

    def _timer_rang(self) -> None:
        self._timer = None
        self.wake()

    async def _gather(self) -> None:
        """While small writes keep coming from several callers, let a group of them build up.

        gRPC hands calls over one at a time, and a commit for each would cost more than the write.
        A lone caller is never kept waiting.
        """
        queue = self.core.queue
        crowded = self._last_group > 1 or len(self._unanswered) > 1
        if crowded and self._last_write_seconds < _SMALL_WRITE_SECONDS and not self.core.searches:
            for _ in range(_MAX_GATHER_STEPS):
                if (queued := len(queue)) >= _FULL_GROUP:
                    break
                await asyncio.sleep(_GATHER_STEP_SECONDS)
                if len(queue) == queued:
                    break
        self._last_group = len(queue)
