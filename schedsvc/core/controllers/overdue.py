"""Ends holds that have lapsed, and gangs that stay under their minimum."""

from collections.abc import Sequence

from schedsvc.core.controller import Controller
from schedsvc.core.options import EngineOptions
from schedsvc.model.allocation import Allocation, State
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.model.workload import Hold, Workload
from schedsvc.planning import overdue
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.maps import EMPTY

# The kinds of alarm. The last two are for one workload.
_AGE_HOLDS, _CHECK_GANG, _GRACE_ENDS = range(3)


class Overdue(Controller):
    """A restart gives every gang its full grace again."""

    def __init__(self, options: EngineOptions) -> None:
        self._grace_ms = round(options.gang_grace_seconds * 1000)

    def reset(self, cluster: Cluster, now_ms: int) -> None:
        for name in sorted(cluster.workloads):
            if any(map(_in_gang, cluster.members.get(name, EMPTY).values())):
                self.alarms.ring((_CHECK_GANG, name))
        self._watch_holds(cluster)

    def _watch_holds(self, cluster: Cluster) -> None:
        time_ms = min(map(overdue.next_change_ms, cluster.holds.values()), default=None)
        self.alarms.set((_AGE_HOLDS, ""), time_ms)

    def observe(self, cluster: Cluster, changes: Sequence[Change], now_ms: int) -> None:
        for old, new in changes if cluster.workloads or cluster.holds else ():
            if type(new) is Allocation:
                acknowledgement = type(old) is Allocation and old.state is State.ASSIGNED
                if _in_gang(new) and not (acknowledgement and new.state is State.RUNNING):
                    self.alarms.ring((_CHECK_GANG, new.workload))
            elif type(new) is Workload and (new.terms.min_tasks or 1) > 1:
                self.alarms.ring((_CHECK_GANG, new.name))
            elif type(new) is Hold:
                self.alarms.by((_AGE_HOLDS, ""), overdue.next_change_ms(new))

    def run(self, draft: Draft) -> Steps[None]:
        for kind, name in self.alarms.take():
            if kind == _AGE_HOLDS:
                overdue.age_holds(draft)
                self._watch_holds(draft.cluster)
            elif kind == _GRACE_ENDS:
                yield from overdue.evict_stranded(draft, name)
            elif overdue.stranded_members(draft.cluster, name):
                self.alarms.by((_GRACE_ENDS, name), draft.now_ms + self._grace_ms)
            else:
                self.alarms.set((_GRACE_ENDS, name), None)
            yield


def _in_gang(allocation: Allocation) -> bool:
    return (allocation.terms.min_tasks or 1) > 1
