"""Ends holds that have lapsed."""

from collections.abc import Sequence

from schedsvc.core.controller import Controller
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.model.workload import Hold
from schedsvc.planning import overdue
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft


class Overdue(Controller):
    """Its one alarm is for the hold that changes next."""

    def reset(self, cluster: Cluster, now_ms: int) -> None:
        time_ms = min(map(overdue.next_change_ms, cluster.holds.values()), default=None)
        self.alarms.set(None, time_ms)

    def observe(self, cluster: Cluster, changes: Sequence[Change], now_ms: int) -> None:
        for _, new in changes if cluster.holds else ():
            if type(new) is Hold:
                self.alarms.by(None, overdue.next_change_ms(new))

    def run(self, draft: Draft) -> Steps[None]:
        overdue.age_holds(draft)
        self.reset(draft.cluster, draft.now_ms)
        yield
