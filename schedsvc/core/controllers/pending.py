"""The controllers of enqueued workloads."""

from collections.abc import Sequence

import structlog

from schedsvc.core.controller import Controller
from schedsvc.core.options import EngineOptions
from schedsvc.model.allocation import Allocation, State
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.model.workload import Workload
from schedsvc.placement.rules import Rules
from schedsvc.planning import overdue
from schedsvc.planning.backlog.scheduling_pass import SchedulingPass
from schedsvc.planning.backlog.wakeups import Backlog
from schedsvc.planning.holds import HoldTimes
from schedsvc.planning.workloads import tidy
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.maps import EMPTY

log = structlog.get_logger()


class PendingQueue(Controller):
    def __init__(self, rules: Rules, options: EngineOptions) -> None:
        self._rules = rules
        self._times = HoldTimes(
            round(options.hold_after_seconds * 1000), round(options.min_hold_seconds * 1000)
        )

    def reset(self, cluster: Cluster, now_ms: int) -> None:
        self._backlog = Backlog(cluster)

    def react(self, draft: Draft, changes: Sequence[Change]) -> Steps[None]:
        if draft.cluster.workloads:
            yield from tidy(draft, changes)

    def observe(self, cluster: Cluster, changes: Sequence[Change], now_ms: int) -> None:
        self._backlog.observe(cluster, changes)

    def due_in_ms(self, cluster: Cluster, now_ms: int) -> int | None:
        return self._backlog.due_in_ms(now_ms)

    def run(self, draft: Draft) -> Steps[None]:
        return SchedulingPass(draft, self._rules, self._backlog, self._times, _log_fault).run()


def _log_fault(workload: str) -> None:
    log.exception("the attempt to place a workload failed", workload=workload)


class Overdue(Controller):
    """A restart gives every gang its full grace again."""

    def __init__(self, options: EngineOptions) -> None:
        self._grace_ms = round(options.gang_grace_seconds * 1000)

    def reset(self, cluster: Cluster, now_ms: int) -> None:
        self._unchecked = {
            name
            for name in cluster.workloads
            if any(map(_in_gang, cluster.members.get(name, EMPTY).values()))
        }
        self._deadlines: dict[str, int] = {}
        """In the order in which they fall due."""
        self._note_holds(cluster)

    def _note_holds(self, cluster: Cluster) -> None:
        self._holds = cluster.holds
        self._hold_ms = min(map(overdue.next_change_ms, cluster.holds.values()), default=None)

    def observe(self, cluster: Cluster, changes: Sequence[Change], now_ms: int) -> None:
        if cluster.holds is not self._holds:
            self._note_holds(cluster)
        for old, new in changes if cluster.workloads else ():
            if type(new) is Allocation:
                acknowledgement = type(old) is Allocation and old.state is State.ASSIGNED
                if _in_gang(new) and not (acknowledgement and new.state is State.RUNNING):
                    self._unchecked.add(new.workload)
            elif type(new) is Workload and (new.terms.min_tasks or 1) > 1:
                self._unchecked.add(new.name)

    def due_in_ms(self, cluster: Cluster, now_ms: int) -> int | None:
        if self._unchecked:
            return 0
        times = [t for t in (self._hold_ms, next(iter(self._deadlines.values()), None)) if t]
        return min(times) - now_ms if times else None

    def run(self, draft: Draft) -> Steps[None]:
        overdue.age_holds(draft)
        unchecked, self._unchecked = self._unchecked, set()
        for name in sorted(unchecked):
            if overdue.stranded_members(draft.cluster, name):
                self._deadlines.setdefault(name, draft.now_ms + self._grace_ms)
            else:
                self._deadlines.pop(name, None)
            yield
        for name, deadline_ms in list(self._deadlines.items()):
            if deadline_ms <= draft.now_ms:
                del self._deadlines[name]
                yield from overdue.evict_stranded(draft, name)


def _in_gang(allocation: Allocation) -> bool:
    return (allocation.terms.min_tasks or 1) > 1
