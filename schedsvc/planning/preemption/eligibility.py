"""Who may be a victim of some waiting work at all, whatever the quotas and shares say."""

import enum

from schedsvc.model.allocation import Allocation, State
from schedsvc.model.gang import tree_of
from schedsvc.model.task import Terms
from schedsvc.placement.gangs import record_of
from schedsvc.placement.minimum import Standing
from schedsvc.placement.quota import effective_priority
from schedsvc.planning.preemption.victims import Victim, VictimSet
from schedsvc.planning.residents import NEVER_STARTED, Resident, Tier, resident_of
from schedsvc.planning.shares import FairShares
from schedsvc.planning.work import Work
from schedsvc.state.cluster import Cluster


class Ground(enum.Enum):
    """Why work may be evicted."""

    PRIORITY = enum.auto()
    """It has a lower priority: in the same queue, or in any if the waiting work is critical."""
    EXTRA = enum.auto()
    """It has the same queue and priority, so a minimum may take its extras, or suspend it."""
    OUTRANKED = enum.auto()
    """It is never reclaimed, but has a lower priority. Its quota still protects it."""
    BORROWED = enum.auto()
    """It is another queue's, and may be reclaimed as far as quotas and shares allow."""


class Eligibility:
    """Judges running work one piece at a time, in one state."""

    def __init__(self, cluster: Cluster, work: Work, shares: FairShares) -> None:
        self._cluster, self._work, self._shares = cluster, work, shares
        self._priority = effective_priority(cluster, work.terms)
        self._own_workloads = {member.workload for member in work.members} - {""}
        # Only a rollout's budget decides when one replica makes way for another.
        self._own_job_groups = {member.task.job_group for member in work.members} - {None}
        self._grounds: dict[Tier, Ground | None] = {}
        self._gangs: dict[tuple[str, str], Standing] = {}
        self._min_runtimes: dict[str, int] = {}

    def priority_of(self, tier: Tier) -> int:
        return effective_priority(self._cluster, Terms(tier.queue, tier.priority))

    def ground(self, tier: Tier) -> Ground | None:
        """On what ground such work could be evicted, if on any."""
        if tier not in self._grounds:
            self._grounds[tier] = self._ground(tier) if tier.is_evictable else None
        return self._grounds[tier]

    def _ground(self, tier: Tier) -> Ground | None:
        terms, lead = self._work.terms, self._priority - self.priority_of(tier)
        if lead > 0 and (terms.critical or tier.queue == terms.queue):
            return Ground.PRIORITY
        if tier.critical:
            return None
        if tier.never_reclaimed:
            return Ground.OUTRANKED if lead > 0 else None
        if tier.queue == terms.queue:
            return Ground.EXTRA if lead == 0 and not self._work.is_extra else None
        # Work of a higher priority could evict this again, whatever the quotas.
        return None if terms.never_reclaimed and lead < 0 else Ground.BORROWED

    def may_move(self, tier: Tier) -> bool:
        lead = self._priority - self.priority_of(tier)
        return (
            tier.is_evictable
            and tier.manager == self._work.manager
            and lead >= (tier.critical or tier.never_reclaimed)
            and is_movable(self._cluster, tier.queue)
        )

    def min_runtime_ms(self, queue: str) -> int:
        if queue not in self._min_runtimes:
            records = filter(None, map(self._cluster.queues.get, self._cluster.lineage(queue)))
            self._min_runtimes[queue] = max((e.min_runtime_ms for e in records), default=0)
        return self._min_runtimes[queue]

    def protected_until_ms(self, resident: Resident) -> int:
        """By its minimum runtime, or because it has refused an eviction."""
        runtime_ms, start_ms = self.min_runtime_ms(resident.tier.queue), resident.start_ms
        until_ms = start_ms + runtime_ms if runtime_ms and start_ms != NEVER_STARTED else 0
        return max(until_ms, resident.allocation.protected_until_ms)

    def _is_off_limits(self, allocation: Allocation) -> bool:
        return (
            # What this very commit has placed has no id that a plan could name.
            allocation.revision == self._cluster.revision
            or allocation.workload in self._own_workloads
            or allocation.id in self._work.spared
            or (bool(self._own_job_groups) and allocation.task.job_group in self._own_job_groups)
        )

    def gang_of(self, workload: str, manager: str) -> Standing | None:
        """None for a task that is alone."""
        if len(self._cluster.members.get(workload, ())) < 2:
            return None
        if (workload, manager) not in self._gangs:
            self._gangs[workload, manager] = Standing(self._cluster, workload, manager)
        return self._gangs[workload, manager]

    def has_extras(self, workload: str, manager: str) -> bool:
        def look() -> bool:
            return Standing(self._cluster, workload, manager).spare > 0

        return self._shares.once(self._cluster, ("extras", workload, manager), look)

    def victim(self, resident: Resident, is_moved: bool, after: VictimSet) -> Victim | None:
        """The resident and all that must go with it, if each may. It may still be protected."""
        allocation = resident.allocation
        members, of_minimum = [resident], True
        if gang := self.gang_of(allocation.workload, allocation.manager):
            gone = after.by_gang.get((allocation.workload, allocation.manager), ())
            if len(gone) < gang.spare and not (gang.record and gang.record.subgroups):
                of_minimum = False
            else:
                lost, of_minimum = gang.loss(allocation, gone)
                members += (resident_of(self._cluster, each) for each in lost[1:])
                if len(lost) > 1 and any(after.by_id[e.id].is_moved != is_moved for e in gone):
                    return None
        for each in members:
            if self._is_off_limits(each.allocation):
                return None
            if not (self._can_move(each) if is_moved else self._can_evict(each, of_minimum)):
                return None
        return Victim(tuple(members), of_minimum, is_moved)

    def _can_evict(self, resident: Resident, of_minimum: bool) -> bool:
        ground = self.ground(resident.tier)
        if ground is Ground.EXTRA and of_minimum:
            return resident.allocation.id in self._work.suspendable
        return ground is not None

    def _can_move(self, resident: Resident) -> bool:
        allocation = resident.allocation
        if allocation.state is State.WAITING or not self.may_move(resident.tier):
            return False
        record = record_of(self._cluster, allocation.workload, allocation.manager)
        return not (record and tree_of(record.topology, record.subgroups).has_topology)


def is_movable(cluster: Cluster, queue: str) -> bool:
    records = filter(None, map(cluster.queues.get, cluster.lineage(queue)))
    return any(record.movable for record in records)
