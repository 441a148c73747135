"""The controller of enqueued workloads."""

from collections.abc import Sequence

from schedsvc.core.controller import Controller
from schedsvc.core.options import EngineOptions
from schedsvc.core.pass_replay import PassReplay
from schedsvc.core.write import URGENT, Planner, Write
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.placement.rules import Rules
from schedsvc.planning.backlog.scheduling_pass import SchedulingPass
from schedsvc.planning.backlog.wakeups import Backlog
from schedsvc.planning.holds import HoldTimes
from schedsvc.planning.proposal import Proposal
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft

_NEWCOMERS_HOLD_WRITER_MS = 30
"""More are sure to overtake them outside, and a replay costs as much as placing them did."""


class PendingQueue(Controller, Planner[None]):
    """Each run is one pass over the backlog, on a fork. A workload whose decision has gone stale
    meanwhile is tried again by the next pass."""

    def __init__(self, rules: Rules, options: EngineOptions) -> None:
        self._rules, self._search_units = rules, options.search_units
        self._times = HoldTimes(
            round(options.hold_after_seconds * 1000), round(options.min_hold_seconds * 1000)
        )

    def reset(self, cluster: Cluster, now_ms: int) -> None:
        self._backlog = Backlog(cluster, self.alarms)
        self._stale_passes = 0
        self._replay: PassReplay | None = None

    def observe(self, cluster: Cluster, changes: Sequence[Change], now_ms: int) -> None:
        self._backlog.observe(cluster, changes)
        if self._replay:
            self.alarms.ring()

    def write(self) -> Write:
        if self._replay is None:
            return Write(self)
        # Before any other plan, which could take the room that the rest of the pass counts on.
        return Write(self._go_on, priority=URGENT - 1, places=True)

    def plan(self, fork: Draft) -> Steps[None]:
        self.proposal, self._fork = Proposal(self._search_units), fork
        self.stale_plans, self._stale_passes = self._stale_passes, 0
        backlog, on_fault = self._backlog, self.report_fault
        self._pass = SchedulingPass(
            fork, self._rules, backlog, self._times, self.proposal, on_fault
        )
        return self._pass.run()

    @property
    def writer_ms(self) -> int:
        return _NEWCOMERS_HOLD_WRITER_MS if self._pass.places_newcomers else super().writer_ms

    def replay(self, draft: Draft, base: Cluster) -> Steps[None]:
        self._replay = PassReplay(self._rules, self._backlog, self, base, self._fork)
        return self._go_on(draft)

    def _go_on(self, draft: Draft) -> Steps[None]:
        assert self._replay is not None
        if (yield from self._replay.commit_part(draft)):
            self._stale_passes = self.stale_plans + 1 if self._replay.was_stale else 0
            self._replay = None
            self._backlog.plan_next_pass()
        else:
            self.alarms.ring()
