"""The scheduler as a state machine, with no I/O. The server, the tests and the simulators drive it.

One writer takes writes from the plan queue, and turns each into a commit. A write with a planner
is planned on a fork. A quick plan is committed at once; a slow one leaves the writer, and is
verified against the newer state when it comes back.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from schedsvc.core.bundle import Bundle
from schedsvc.core.clock import ServiceClock
from schedsvc.core.controller import Controller
from schedsvc.core.controller_set import ControllerSet, RunawayError
from schedsvc.core.options import EngineOptions
from schedsvc.core.plan_queue import PlanQueue, Ticket
from schedsvc.core.searches import MAX_SEARCHES, Replay, Search, TablePool
from schedsvc.core.write import (
    URGENT,
    AtomicPlanner,
    Planner,
    Routine,
    StalePlanError,
    Write,
    check_caller,
)
from schedsvc.model.base import Steps, finish
from schedsvc.model.bookkeeping import Manager, Receipt
from schedsvc.model.errors import InvalidArgumentError
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft

Recorder: TypeAlias = Callable[[Draft], Steps[None]]
"""Is given each commit just before it becomes the head. If it raises, the commit is dropped."""

_MAX_CHANGES_REPLAYED_IN_WRITER = 200
_REVISIONS_SKIPPED_PER_CHANGE = 4
"""More than facts can use up in the time that a replay takes."""
_MAX_RESTLESS_ROUNDS = 100_000


def unrecorded(_commit: Draft) -> Steps[None]:
    yield from ()


class Core:
    """`commit` and `run_due` do all the work at once. A driver that has other things to do uses
    `submit` and `wake`, and interleaves `write_next` with `search_next`."""

    def __init__(
        self,
        cluster: Cluster,
        controllers: Sequence[Controller],
        options: EngineOptions,
        record: Recorder = unrecorded,
        tables: TablePool | None = None,
    ) -> None:
        self._tables = tables or TablePool()
        self._table = self._tables.borrow()
        self.head = cluster.fork(self._table)
        self.queue = PlanQueue()
        self.searches: deque[Search] = deque()
        """Those that are under way outside the writer."""
        self._planned: dict[Ticket, Search] = {}
        self._replay: Replay | None = None
        """It has the right of way, so there is one at most."""
        self._is_writing = False
        self._record = record
        self._clock = ServiceClock(options.clock, cluster)
        self.now_ms = self._clock.now_ms
        self._controllers = ControllerSet(self.head, controllers, self.now_ms, options.on_fault)

    def commit(self, write: Write) -> Any:
        """Carries out one write, and returns what its action did. No controller runs."""
        ticket = Ticket(write)
        self.submit(ticket)
        self.work_off()
        if ticket.error:
            raise ticket.error
        return ticket.result

    def run_due(self) -> None:
        """Runs the controllers until none has anything to do at this time."""
        finish(self.due_steps())

    def due_steps(self) -> Steps[None]:
        """`run_due`, with pauses."""
        for _ in range(_MAX_RESTLESS_ROUNDS):
            self.wake()
            if not (self.queue or self.searches):
                return
            yield from self._submitted_steps()
        raise RunawayError("the controllers never come to rest")

    def next_due(self) -> int | None:
        """The service time at which a controller next has work, if no write comes first."""
        return self._controllers.next_due()

    @property
    def idle(self) -> bool:
        """Whether nothing more happens until a write comes or time passes."""
        due_ms = self.next_due()
        is_busy = self._is_writing or self.queue or self.searches
        return not is_busy and (due_ms is None or due_ms > self.now_ms())

    def submit(self, ticket: Ticket) -> None:
        self.queue.push(ticket, ticket.write.priority)

    def wake(self, only: Controller | None = None) -> None:
        """Rings the alarms whose time has come, and submits a run of each due controller."""
        for ticket in self._controllers.due_runs(self.head, only):
            self.submit(ticket)

    def write_next(self) -> Steps[int]:
        """The writer's turn, if `queue.has_ready`. No two may overlap. Says how many it took."""
        routine = self.queue.peek().write.routine
        if routine and len(self.queue) > 1 and (count := (yield from self._write_bundle(routine))):
            return count
        yield from self._write_alone(self.queue.pop())
        return 1

    def _write_bundle(self, first: Routine) -> Steps[int]:
        draft = Draft(self.head, self.now_ms())
        if self._clock.wall_step(self.head.wall_time, draft.now_ms):
            return 0
        bundle, self._is_writing = Bundle(draft, first.rules), True
        try:
            bundle.fill(self.queue)
            if bundle.tickets:
                yield from self._controllers.react(draft)
                yield from self._advance(draft)
        except Exception:  # Done alone, the one at fault fails and the others do not.
            for ticket in bundle.tickets:
                ticket.write.routine, ticket.result, ticket.reply = None, None, b""
                self.submit(ticket)
        else:
            for ticket in bundle.tickets:
                ticket.end()
        self._is_writing = False
        return len(bundle.tickets)

    def _write_alone(self, ticket: Ticket) -> Steps[None]:
        ticket.write.routine = None  # Its planner may come back through the queue.
        search = self._planned.pop(ticket, None)
        if search is None:
            if ticket.abandoned:
                return
            ticket.begin()
        elif self.queue.right_of_way is ticket:
            self.queue.right_of_way = self._replay = None
        self._is_writing = True
        try:
            has_ended = yield from self._carry_out(ticket, search)
        except Exception as error:
            ticket.error, has_ended = error, True
        self._is_writing = False
        if has_ended:
            ticket.end()

    def search_next(self) -> None:
        """One step of one of the `searches`, each in turn."""
        search, queue = self.searches.popleft(), self.queue
        if not search.step():
            self._planned[search.ticket] = search
            queue.push(search.ticket, URGENT + 1)  # Before anything else can make it stale.
            return
        has_room = len(self.searches) < MAX_SEARCHES
        if queue.right_of_way is search.ticket and search.may_be_overtaken and has_room:
            queue.right_of_way = None
        self.searches.append(search)

    def work_off(self) -> None:
        """Carries out all that has been submitted."""
        finish(self._submitted_steps())

    def close(self) -> None:
        """Gives its node tables back to the pool, and breaks its reference cycles, which a server
        collects only hourly. It is not to be used again."""
        self._controllers.close()
        for search in (*self.searches, *self._planned.values()):
            self._tables.give_back(search.table)
        self._tables.give_back(self._table)

    def _submitted_steps(self) -> Steps[None]:
        while self.queue or self.searches:
            if self.queue.has_ready:
                yield from self.write_next()
            else:
                self.search_next()
            yield

    def _carry_out(self, ticket: Ticket, search: Search | None) -> Steps[bool]:
        """Says whether the write has ended. If not, its planner goes on outside the writer."""
        write = ticket.write
        check_caller(self.head, write.caller)
        if write.request_id and (receipt := self._receipt(write)):
            ticket.reply = receipt.reply
            return True
        if not isinstance(write.act, Planner):
            draft = self._draft(self.head, write)
            yield from self._commit(ticket, draft, (yield from write.act(draft)))
            return True
        while search := search or (yield from self._plan(ticket, write.act)):
            if self._takes_long_to_replay(search):
                self._replay_outside(search)
                break
            table = search.table
            try:
                yield from self._commit(ticket, *(yield from self._verified(search)))
            except StalePlanError:
                search = None
            else:
                return True
            finally:
                self._tables.give_back(table)
        return False

    def _plan(self, ticket: Ticket, planner: Planner[Any]) -> Steps[Search | None]:
        """Returns the search if it ends soon. Otherwise it is left to go on among `searches`."""
        fork = self._draft(self.head.fork(self._tables.borrow()), ticket.write)
        search = Search(ticket, planner, self.head, fork)
        while search.step():
            if planner.is_searching or self.now_ms() > fork.now_ms + planner.writer_ms:
                self.queue.right_of_way = ticket
                self.searches.append(search)
                return None
            try:
                yield
            except GeneratorExit:  # Its driver has given up.
                self._tables.give_back(search.table)
                raise
        return search

    def _takes_long_to_replay(self, search: Search) -> bool:
        if search.error or search.base is self.head or isinstance(search, Replay):
            return False
        is_large = len(search.fork.changes) > _MAX_CHANGES_REPLAYED_IN_WRITER
        return is_large and isinstance(search.planner, AtomicPlanner)

    def _replay_outside(self, search: Search) -> None:
        base = self.head.fork(search.table)
        base.revision += _REVISIONS_SKIPPED_PER_CHANGE * len(search.fork.changes)
        self._replay = Replay(search, self.head, self._draft(base, search.ticket.write))
        self.queue.right_of_way = search.ticket
        self.searches.append(self._replay)

    def _verified(self, search: Search) -> Steps[tuple[Draft, Any]]:
        """A draft of the head that holds the plan. A fork of this very head already is one.

        It keeps the search's node table, which is the one that is warm.
        """
        if search.error:
            raise search.error
        fork, base = search.fork, search.base
        if base is self.head:
            return fork, search.result
        if isinstance(search, Replay):
            is_ahead, base = fork.revision > self.head.revision, search.planned_on
            if is_ahead and (
                yield from search.planner.carry_over(fork, search.result, search.overtaking)
            ):
                fork.now_ms = self.now_ms()
                return fork, search.result
        draft = self._draft(self.head.fork(search.table), search.ticket.write)
        return draft, (yield from search.planner.replay(draft, base))

    def _draft(self, base: Cluster, write: Write) -> Draft:
        draft, caller = Draft(base, self.now_ms()), write.caller
        if stepped := self._clock.wall_step(base.wall_time, draft.now_ms):
            draft.put(stepped)
        if caller.generation is not None:
            draft.put_if_changed(Manager(caller.manager, caller.generation))
        return draft

    def _receipt(self, write: Write) -> Receipt | None:
        receipt = self.head.receipts.get(Receipt.key_of(write.caller.manager, write.request_id))
        if receipt and receipt.digest != write.digest:
            raise InvalidArgumentError("request_id", "was already used for another request")
        return receipt

    def _commit(self, ticket: Ticket, draft: Draft, result: Any) -> Steps[None]:
        write, ticket.result = ticket.write, result
        if not (draft.changes or write.request_id):
            ticket.reply = write.reply(result, self.head)
            return
        yield from self._controllers.react(draft)
        reply = write.reply(result, draft.cluster)
        if write.request_id:
            draft.put(write.receipt(reply, self.now_ms(), draft.revision))
        yield from self._advance(draft)
        ticket.reply = reply

    def _advance(self, draft: Draft) -> Steps[None]:
        """Makes the draft the head."""
        if draft.cluster.table_cache is not self._table:
            draft.cluster = draft.cluster.fork(self._table)
        yield from self._record(draft)
        self.head = draft.cluster
        if self._replay:
            self._replay.overtaking += draft.changes
        self._controllers.observe(draft)
