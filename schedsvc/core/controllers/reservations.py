"""Controllers for allocations that are not yet assigned."""

from collections.abc import Sequence

from schedsvc.core.controller import Controller
from schedsvc.model.allocation import Allocation, EndReason
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.placement import lifecycle
from schedsvc.placement.nominations import settle_nominations
from schedsvc.placement.rules import Rules
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft


class Nominations(Controller):
    def __init__(self, rules: Rules) -> None:
        self._rules = rules

    def react(self, draft: Draft, changes: Sequence[Change]) -> Steps[None]:
        return settle_nominations(draft, self._rules, changes)


class Reservations(Controller):
    """Ends reservations that were not confirmed. Nothing else is ever freed by a timer."""

    _next_ms: int | None = None

    def reset(self, cluster: Cluster, now_ms: int) -> None:
        self._next_ms = min(
            (each.lapse_ms or 0 for each in cluster.reserved.values()), default=None
        )

    def observe(self, cluster: Cluster, changes: Sequence[Change], now_ms: int) -> None:
        if cluster.reserved:
            for _, new in changes:
                if isinstance(new, Allocation) and new.id in cluster.reserved and new.lapse_ms:
                    self._next_ms = min(self._next_ms or new.lapse_ms, new.lapse_ms)

    def due_in_ms(self, cluster: Cluster, now_ms: int) -> int | None:
        return None if self._next_ms is None else self._next_ms - now_ms

    def run(self, draft: Draft) -> Steps[None]:
        for _, allocation in sorted(draft.cluster.reserved.items()):
            if (allocation.lapse_ms or 0) <= draft.now_ms:
                lifecycle.end(draft, allocation, EndReason.LAPSED)
            yield
        self.reset(draft.cluster, draft.now_ms)
