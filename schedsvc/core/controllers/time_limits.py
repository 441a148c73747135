"""Stops work that has run for as long as its queue allows."""

from collections.abc import Sequence

from schedsvc.core.controller import Controller
from schedsvc.model.allocation import Allocation, State
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.placement import lifecycle
from schedsvc.placement.runtimes import out_of_time_ms, time_limit_ms
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft


class TimeLimits(Controller):
    """Work keeps the limit that it was placed with, unless that has since been raised or lifted.
    So a new or lower limit stops nothing that runs already."""

    def reset(self, cluster: Cluster, now_ms: int) -> None:
        limited = (each for each in cluster.allocations.values() if each.time_limit_ms is not None)
        for allocation in sorted(limited, key=lambda each: each.id):
            self._watch(allocation)

    def observe(self, cluster: Cluster, changes: Sequence[Change], now_ms: int) -> None:
        for _, new in changes:
            if type(new) is Allocation and new.time_limit_ms is not None:
                self._watch(new)

    def _watch(self, allocation: Allocation) -> None:
        is_running = allocation.state in (State.ASSIGNED, State.RUNNING)
        self.alarms.set(allocation.id, out_of_time_ms(allocation) if is_running else None)

    def run(self, draft: Draft) -> Steps[None]:
        for identifier in self.alarms.take():
            allocation = draft.cluster.allocations[identifier]
            limit_ms = time_limit_ms(draft.cluster, allocation.task, allocation.terms)
            if limit_ms is None or limit_ms > (allocation.time_limit_ms or 0):
                draft.put(allocation, time_limit_ms=limit_ms)
            else:
                seconds = (allocation.time_limit_ms or 0) / 1000
                lifecycle.stop(
                    draft, allocation, f"it has reached its time limit of {seconds:,.10g} s"
                )
            yield
