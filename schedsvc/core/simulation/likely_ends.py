"""When a forecast takes work to end.

Holds believe a stated runtime, because it is a promise. A forecast wants the best guess, and
people state far more than they use.
"""

from schedsvc.model.allocation import Allocation, State
from schedsvc.model.runtimes import NEVER_MS, RunHistory
from schedsvc.model.task import Shape, Terms
from schedsvc.placement.lifecycle import NOT_LAUNCHED
from schedsvc.placement.runtimes import end_of, likely_runtime_ms, served_ms
from schedsvc.state.cluster import Cluster


class LikelyEnds:
    """Guesses from what one state has learnt."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._runtimes: dict[tuple[Shape, Terms], int] = {}

    def of(self, allocation: Allocation, now_ms: int) -> int:
        """`NEVER_MS` for a service's replica, and for work that will not stop."""
        if allocation.state is State.STOPPING:
            return NEVER_MS if allocation.overdue else now_ms
        if end_of(allocation)[0] == NEVER_MS:
            return NEVER_MS
        terms, is_launched = allocation.terms, allocation.state not in NOT_LAUNCHED
        done_ms = served_ms(allocation, now_ms) if is_launched else allocation.served_ms
        # Runtimes have a long tail: work goes on for at least as long again as it has run.
        left_ms = max(self._runtime_ms(allocation.task.shape, terms) - done_ms, done_ms)
        if terms.max_runtime_ms is not None:
            left_ms = min(left_ms, abs(terms.max_runtime_ms - done_ms))
        resume_ms = (terms.resume_cost_ms or 0) if allocation.served_ms else 0
        return max(now_ms, allocation.start_ms + resume_ms) + left_ms

    def _runtime_ms(self, shape: Shape, terms: Terms) -> int:
        if (shape, terms) not in self._runtimes:
            likely_ms = likely_runtime_ms(self._cluster, shape, terms)
            self._runtimes[shape, terms] = max(likely_ms, self._least_ms(terms))
        return self._runtimes[shape, terms]

    def _least_ms(self, terms: Terms) -> int:
        """Its user is taken to use no less of a stated runtime than in any remembered run."""
        history = self._cluster.run_histories.get(RunHistory.key_of(terms.queue, terms.user))
        runs = history.runs if history else ()
        parts = (min(run.length_ms / run.stated_ms, 1) for run in runs if run.stated_ms)
        return round((terms.max_runtime_ms or 0) * min(parts, default=1))
