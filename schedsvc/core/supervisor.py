"""Runs one controller, and keeps its faults from the others."""

from collections.abc import Callable, Hashable, Sequence

from schedsvc.core.controller import Controller
from schedsvc.core.plan_queue import Ticket
from schedsvc.core.write import Write
from schedsvc.model.change import Change
from schedsvc.model.deadlines import Alarms, Deadlines
from schedsvc.state.cluster import Cluster

_FIRST_BACKOFF_MS = 1000
_LONGEST_BACKOFF_MS = 60_000


class Supervisor:
    """A controller that raises is left alone for a time that doubles, and is then reset."""

    def __init__(
        self,
        controller: Controller,
        deadlines: Deadlines[tuple[Alarms, Hashable]],
        now_ms: Callable[[], int],
        on_fault: Callable[[str, Exception], None],
    ) -> None:
        self.controller, self._now_ms, self._on_fault = controller, now_ms, on_fault
        self._alarms = controller.alarms = Alarms(deadlines)
        controller.report_fault = on_fault
        self._restart = Alarms(deadlines)
        self._restart.ring()
        self._is_down, self._backoff_ms = True, _FIRST_BACKOFF_MS
        self._run: _Run | None = None
        self._unseen: list[tuple[Cluster, Sequence[Change], int]] = []

    @property
    def is_due(self) -> bool:
        return self._run is None and bool(self._alarms.due or self._restart.due)

    def revive(self, cluster: Cluster) -> None:
        """Resets the controller, if it is down and its time has come."""
        if self._restart.due:
            self._restart.due.clear()
            self._is_down = False
            try:
                self.controller.reset(cluster, self._now_ms())
            except Exception as error:
                self._fail(error)

    def next_run(self, cluster: Cluster) -> Ticket | None:
        self.revive(cluster)
        if not self._alarms.due:
            return None
        self._run = _Run(self.controller.write(), self._run_ended)
        return self._run

    def observe(self, cluster: Cluster, changes: Sequence[Change], now_ms: int) -> None:
        if self._run is not None and self._run.has_begun:
            self._unseen.append((cluster, changes, now_ms))
        elif not self._is_down:
            try:
                self.controller.observe(cluster, changes, now_ms)
            except Exception as error:  # The write is committed, and must not be said to fail.
                self._fail(error)

    def close(self) -> None:
        self._run = None

    def _run_ended(self, error: Exception | None) -> None:
        unseen, self._unseen, self._run = self._unseen, [], None
        if error is not None:
            self._fail(error)
            return
        self._backoff_ms = _FIRST_BACKOFF_MS
        for commit in unseen:
            self.observe(*commit)

    def _fail(self, error: Exception) -> None:
        self._on_fault(f"controller {type(self.controller).__name__}", error)
        self._is_down = True
        if self._run is not None:
            self._run.abandoned, self._run = True, None
        self._alarms.clear()
        self._restart.set(None, self._now_ms() + self._backoff_ms)
        self._backoff_ms = min(2 * self._backoff_ms, _LONGEST_BACKOFF_MS)


class _Run(Ticket):
    """A controller's write."""

    def __init__(self, write: Write, on_end: Callable[[Exception | None], None]) -> None:
        super().__init__(write)
        self._on_end, self.has_begun = on_end, False

    def begin(self) -> None:
        self.has_begun = True

    def end(self) -> None:
        self._on_end(self.error)
