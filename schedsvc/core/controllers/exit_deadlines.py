"""Stops counting on exits that take too long."""

from collections.abc import Sequence

from schedsvc.core.controller import Controller
from schedsvc.core.options import EngineOptions
from schedsvc.model.allocation import Allocation, State
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft


class ExitDeadlines(Controller):
    """Marks stopping work as overdue, which frees nothing: its room then counts as taken for good.

    A restart gives every task its full time again, as no exit could be reported meanwhile.
    """

    minds_starts = False

    def __init__(self, options: EngineOptions) -> None:
        self._default_ms = round(options.exit_deadline_seconds * 1000)

    def reset(self, cluster: Cluster, now_ms: int) -> None:
        for _, allocation in sorted(cluster.stopping.items()):
            self._watch(allocation, now_ms)

    def observe(self, cluster: Cluster, changes: Sequence[Change], now_ms: int) -> None:
        for old, new in changes:
            if type(new) is Allocation and new.state is State.STOPPING:
                self._watch(new, now_ms)
            elif type(old) is Allocation and old.state is State.STOPPING:
                self.alarms.set(old.id, None)

    def _watch(self, allocation: Allocation, now_ms: int) -> None:
        if not allocation.overdue:
            own_ms = allocation.terms.exit_deadline_ms
            self.alarms.by(allocation.id, now_ms + (self._default_ms if own_ms is None else own_ms))

    def run(self, draft: Draft) -> Steps[None]:
        for identifier in self.alarms.take():
            allocation = draft.cluster.stopping.get(identifier)
            if allocation and not allocation.overdue:
                draft.put(allocation, overdue=True)
            yield
