"""Follows gangs' members, and evicts what is left of a gang that stays under its minimum."""

from collections.abc import Sequence

from schedsvc.core.controller import Controller
from schedsvc.core.options import EngineOptions
from schedsvc.model.allocation import Allocation, State
from schedsvc.model.base import Record, Steps
from schedsvc.model.change import Change
from schedsvc.model.gang import ScheduledGang, SucceededTask
from schedsvc.model.workload import Workload
from schedsvc.placement.minimum import Standing
from schedsvc.planning.membership import follow_members, is_in_gang
from schedsvc.planning.stranded import evict_stranded, grace_ms
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.gangs import GangKey

_RECORDS = (Workload, ScheduledGang)


class Gangs(Controller):
    """A restart gives every gang its full grace again. Each alarm is a `GangKey`."""

    def __init__(self, options: EngineOptions) -> None:
        self._default_grace_ms = round(options.gang_grace_seconds * 1000)

    def reset(self, cluster: Cluster, now_ms: int) -> None:
        self._stranded_since: dict[GangKey, dict[str, int]] = {}
        """When each subgroup that is under its minimum fell under it."""
        in_workloads = (each for members in cluster.members.values() for each in members.values())
        members = (each for each in in_workloads if is_in_gang(cluster, each))
        for gang in sorted({(member.workload, member.manager) for member in members}):
            self.alarms.ring(gang)

    def react(self, draft: Draft, changes: Sequence[Change]) -> Steps[None]:
        return follow_members(draft, changes)

    def observe(self, cluster: Cluster, changes: Sequence[Change], now_ms: int) -> None:
        for old, new in changes:
            if type(new) is Allocation:
                if new.workload and not (old and _is_acknowledgement(old, new)):
                    gang = new.workload, new.manager
                    if gang in self._stranded_since or is_in_gang(cluster, new):
                        self.alarms.ring(gang)
            elif type(new) is SucceededTask:
                self.alarms.ring((new.workload, new.manager))
            elif isinstance(new, _RECORDS) and (new.name, new.manager) in cluster.cohorts:
                self.alarms.ring((new.name, new.manager))

    def run(self, draft: Draft) -> Steps[None]:
        for gang in self.alarms.take():
            self.alarms.set(gang, (yield from self._review(draft, gang)))
            yield

    def _review(self, draft: Draft, gang: GangKey) -> Steps[int | None]:
        """Returns when to look again."""
        standing, now_ms = Standing(draft.cluster, *gang), draft.now_ms
        earlier = self._stranded_since.pop(gang, {})
        stranded = standing.stranded()
        grace = grace_ms(standing, self._default_grace_ms) if stranded else None
        if grace is None:
            return None
        since = self._stranded_since[gang] = {name: earlier.get(name, now_ms) for name in stranded}
        times = []
        for name, since_ms in since.items():
            if since_ms + grace > now_ms:
                times.append(since_ms + grace)
            elif retry_ms := (yield from evict_stranded(draft, standing, name)):
                times.append(retry_ms)
        return min(times, default=None)


def _is_acknowledgement(old: Record, new: Allocation) -> bool:
    return type(old) is Allocation and old.state is State.ASSIGNED and new.state is State.RUNNING
