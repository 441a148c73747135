"""Controllers for allocations that are not yet assigned."""

from collections.abc import Sequence

from schedsvc.core.controller import Controller
from schedsvc.model.allocation import Allocation, EndReason, State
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

    minds_starts = False

    def reset(self, cluster: Cluster, now_ms: int) -> None:
        for identifier, allocation in sorted(cluster.reserved.items()):
            self.alarms.set(identifier, allocation.lapse_ms)

    def observe(self, cluster: Cluster, changes: Sequence[Change], now_ms: int) -> None:
        for old, new in changes:
            if type(new) is Allocation and new.state is State.RESERVED:
                self.alarms.set(new.id, new.lapse_ms)
            elif type(old) is Allocation and old.state is State.RESERVED:
                self.alarms.set(old.id, None)

    def run(self, draft: Draft) -> Steps[None]:
        for identifier in self.alarms.take():
            if allocation := draft.cluster.reserved.get(identifier):
                lifecycle.end(draft, allocation, EndReason.LAPSED)
            yield
