"""Ends booked windows, and keeps them at their wall times."""

from collections.abc import Sequence

from schedsvc.core.controller import Controller
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.model.wall_time import WallTime
from schedsvc.model.window import Window
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft


class Windows(Controller):
    """Removes each window at its end, which wakes the work that waits for its nodes."""

    minds_starts = False

    def reset(self, cluster: Cluster, now_ms: int) -> None:
        for name, window in sorted(cluster.windows.items()):
            self.alarms.set(name, window.end_ms)

    def react(self, draft: Draft, changes: Sequence[Change]) -> Steps[None]:
        """A window is a date and not a wait, so it follows a step of the wall clock."""
        old, new = changes[0]  # The core notes a step before all else.
        if type(new) is WallTime:
            step_ms = new.lead_ms - (old.lead_ms if type(old) is WallTime else 0)
            for _, window in sorted(draft.cluster.windows.items()):
                if window.revision < draft.revision:
                    start_ms = window.start_ms - step_ms * (window.start_ms > draft.now_ms)
                    draft.put(window, start_ms=start_ms, end_ms=window.end_ms - step_ms)
                yield

    def observe(self, cluster: Cluster, changes: Sequence[Change], now_ms: int) -> None:
        for old, new in changes:
            if type(new) is Window:
                self.alarms.set(new.name, new.end_ms)
            elif type(old) is Window:
                self.alarms.set(old.name, None)

    def run(self, draft: Draft) -> Steps[None]:
        if draft.changes:  # The wall clock has stepped: the windows are moved first.
            return
        for name in self.alarms.take():
            if window := draft.cluster.windows.get(name):
                draft.remove(window)
            yield
