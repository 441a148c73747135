"""Start forecasts: a second core plays the backlog forward on a stepped clock.

Its policy is therefore the real one. What is made up is the world: nothing more is submitted, work
ends when it is likely to, and managers obey at once.
"""

import dataclasses
import heapq
from collections import defaultdict
from collections.abc import Iterable

from schedsvc.core.clock import SteppedClock
from schedsvc.core.controllers import standard_controllers
from schedsvc.core.controllers.heartbeats import Heartbeats
from schedsvc.core.controllers.packing import PackingForecasts
from schedsvc.core.controllers.reservations import Reservations
from schedsvc.core.controllers.retention import Retention
from schedsvc.core.controllers.run_histories import RunHistories
from schedsvc.core.core import Core
from schedsvc.core.options import EngineOptions
from schedsvc.core.plan_queue import Ticket
from schedsvc.core.searches import TablePool
from schedsvc.core.simulation.likely_ends import LikelyEnds
from schedsvc.core.write import URGENT, Write
from schedsvc.model.allocation import Allocation, EndReason, State
from schedsvc.model.base import Steps
from schedsvc.model.plan import Outcome
from schedsvc.model.rejection import Rejection, Remedy, Summary
from schedsvc.model.runtimes import NEVER_MS
from schedsvc.model.start_forecast import StartForecast
from schedsvc.placement import lifecycle
from schedsvc.placement.rules import Rules
from schedsvc.planning.backlog.equivalence import EquivalenceClass, Rank
from schedsvc.planning.likeness import traits_of
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft

HORIZON_MS = 366 * 24 * 3_600_000
_STEPS_TO_JOIN = 2
_FRUITLESS_ALARMS = 16
_MERGED_ALARMS_PER_WAIT = 50
# Nodes stay alive, reservations are confirmed, and nothing is learnt from made-up exits.
_NOT_PLAYED = (Heartbeats, Reservations, RunHistories, PackingForecasts, Retention)

NEVER_FITS = Rejection("forecast", "never_fits", "no exit would let it start")
BLOCKED = Rejection("forecast", "blocked", "it still waits when all work that ends has ended")
TOO_LATE = Rejection("forecast", "beyond_horizon", "it does not start within a year")
TOO_FAR_BACK = Rejection(
    "forecast", "forecast_budget_spent", "too much work is ahead of it", remedy=Remedy.TIME
)


class _Managers:
    """Stands in for all managers: it notes what starts, and knows when each task will exit."""

    def __init__(self, cluster: Cluster, clock: SteppedClock, start_ms: int) -> None:
        self._likely_ends, self._clock, self._start_ms = LikelyEnds(cluster), clock, start_ms
        self._exits: list[tuple[int, str]] = []
        """A heap of times and allocation ids. An id may have left already."""
        self.starts: dict[str, int] = {}
        """By workload: when a task of it was first launched."""
        self.at_once = Outcome()
        self.changes = self.launches = 0

    @property
    def elapsed_ms(self) -> int:
        return self._clock.steady_ms()

    def expect_exit(self, allocation: Allocation, now_ms: int) -> None:
        if allocation.state is not State.WAITING:
            end_ms = self._likely_ends.of(allocation, now_ms)
            if end_ms < NEVER_MS:
                heapq.heappush(self._exits, (end_ms, allocation.id))

    def watch(self, commit: Draft) -> Steps[None]:
        self.changes += len(commit.changes)
        for old, new in commit.changes:
            before = old.state if type(old) is Allocation else None
            if type(new) is Allocation and new.state not in (before, State.ENDED):
                self._moved(new)
                yield

    def _moved(self, allocation: Allocation) -> None:
        if allocation.state is State.ASSIGNED:
            # A core may begin a millisecond late, to be after all that is on record.
            start_ms = allocation.start_ms if self.elapsed_ms else self._start_ms
            self.starts.setdefault(allocation.workload, start_ms)
            self.launches += 1
            if not self.elapsed_ms:
                self.at_once.placed.append(allocation)
        elif allocation.state is State.STOPPING and not self.elapsed_ms:
            self.at_once.evicted.append(allocation)
        self.expect_exit(allocation, allocation.start_ms)

    def next_exit_ms(self, cluster: Cluster) -> int:
        while self._exits and self._exits[0][1] not in cluster.allocations:
            heapq.heappop(self._exits)
        return self._exits[0][0] if self._exits else NEVER_MS

    def report_exits(self, draft: Draft) -> Steps[None]:
        while self.next_exit_ms(draft.cluster) <= draft.now_ms:
            leaving = draft.cluster.allocations[heapq.heappop(self._exits)[1]]
            lifecycle.end(draft, leaving, EndReason.EXITED)
            yield


class Forecaster:
    """The future of one state. It is played only as far as it is asked about, and a later
    question carries on from there. A caller may give up at any pause. Call `close` at the end."""

    def __init__(
        self, cluster: Cluster, now_ms: int, rules: Rules, options: EngineOptions, tables: TablePool
    ) -> None:
        self.cluster, self.now_ms = cluster, now_ms
        self._rules, self._options, self._tables = rules, options, tables
        self._clock = SteppedClock(now_ms + cluster.wall_time.lead_ms)
        self._managers = _Managers(cluster, self._clock, now_ms)
        self._positions: dict[str, int] = {}
        self._core: Core | None = None
        self._has_settled = False
        """Whether all has been done that happens at once."""
        self._end: Rejection | None = None
        """Once no more is played: why whatever still waits has no start."""
        self._future = self._play()
        self._steps_left = options.forecast_steps + _STEPS_TO_JOIN * len(
            cluster.pending_by_workload
        )

    @property
    def at_once(self) -> Outcome:
        """What is launched and stopped before any time passes. Call `of` first."""
        return self._managers.at_once

    def of(self, names: Iterable[str]) -> Steps[dict[str, StartForecast]]:
        """The forecasts of those of these workloads that are pending."""
        starts, forecasts = self._managers.starts, {}
        while not (self._has_settled or self._end):
            self._step()
            yield
        for name in filter(self._positions.__contains__, names):
            cause = None if name in starts else self._never_fits(name)
            while not (cause or name in starts or self._end):
                self._step()
                yield
            start = starts[name] if name in starts else cause or self._unknown(name)
            forecasts[name] = StartForecast(self._positions[name], start)
            yield
        return forecasts

    def close(self) -> None:
        self._future.close()
        if self._core:
            self._core.close()

    def _step(self) -> None:
        """Each of the core's steps is charged, and each record that it changes."""
        next(self._future, None)
        if self._core and not self._end:
            self._steps_left -= 1
            if self._steps_left < self._managers.changes:
                self._end = TOO_FAR_BACK

    def _play(self) -> Steps[None]:
        yield from self._line_up()
        for allocation in self.cluster.allocations.values() if self._positions else ():
            self._managers.expect_exit(allocation, self.now_ms)
            yield
        options = dataclasses.replace(self._options, clock=self._clock)
        controllers = standard_controllers(self._rules, options)
        played = [each for each in controllers if not isinstance(each, _NOT_PLAYED)]
        self._core = Core(self.cluster, played, options, self._managers.watch, self._tables)
        yield from self._run(self._core)

    def _line_up(self) -> Steps[None]:
        cluster = self.cluster
        lines: defaultdict[str, list[Rank]] = defaultdict(list)
        for name in cluster.pending_by_workload:
            line = EquivalenceClass(name, cluster, cluster.workloads[name])
            line.add(cluster.workloads[name])
            lines[line.queue].append(line.first())
            yield
        for ranks in lines.values():
            self._positions.update((rank[-1], at) for at, rank in enumerate(sorted(ranks), 1))
            yield

    def _run(self, core: Core) -> Steps[None]:
        managers, fruitless = self._managers, 0
        while True:
            launches = managers.launches
            yield from self._settle(core)
            self._has_settled = True
            yield
            fruitless = 0 if managers.launches > launches else fruitless + 1
            exit_ms, alarm_ms = managers.next_exit_ms(core.head), core.next_due() or NEVER_MS
            if fruitless > _FRUITLESS_ALARMS:  # Such as retries: they must not use up the budget.
                least_ms = managers.elapsed_ms // _MERGED_ALARMS_PER_WAIT
                alarm_ms = max(alarm_ms, core.now_ms() + least_ms)
            if min(exit_ms, alarm_ms) > self.now_ms + HORIZON_MS:
                self._end = BLOCKED if exit_ms == NEVER_MS else TOO_LATE
                return
            self._clock.advance(min(exit_ms, alarm_ms) - core.now_ms())

    def _settle(self, core: Core) -> Steps[None]:
        """Does all that happens at this instant."""
        while self._managers.next_exit_ms(core.head) <= core.now_ms() or not core.idle:
            exits = Ticket(Write(self._managers.report_exits, priority=URGENT))
            core.submit(exits)
            yield from core.due_steps()
            if exits.error:
                raise exits.error

    def _reason(self, name: str) -> Summary | None:
        workload = self._core.head.workloads.get(name) if self._core else None
        return workload.reason if workload else None

    def _never_fits(self, name: str) -> Rejection | None:
        """Spares playing to the end for work that only another fleet could take."""
        if (reason := self._reason(name)) is None or reason.remedy is not Remedy.NONE:
            return None
        assert self._core
        shapes = {each.task.shape for each in self.cluster.pending_by_workload[name].values()}
        minds_others = traits_of(self._core.head, self._rules, shapes).order_matters
        return None if minds_others else NEVER_FITS.because(reason.message)

    def _unknown(self, name: str) -> Rejection:
        assert self._end
        if self._end is TOO_FAR_BACK:
            minutes = self._managers.elapsed_ms // 60_000
            return TOO_FAR_BACK.because(f"it does not start within {minutes:,} minutes")
        reason = self._reason(name)
        return self._end.because(reason.message) if reason else self._end
