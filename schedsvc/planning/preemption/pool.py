"""The allocations that one search may take, and what it costs to take them."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from schedsvc.model.allocation import Allocation
from schedsvc.placement.lifecycle import NOT_LAUNCHED
from schedsvc.planning.minimum import Standing
from schedsvc.planning.preemption.policies import Batch, Policy, can_be_evicted
from schedsvc.planning.work import Work
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft

ONE_VICTIM = 2**64
"""More than any sum of priorities, so that one number orders sets by size and then by that sum."""
NEVER = 2**128


def weight(victim: Allocation) -> int:
    return ONE_VICTIM + victim.terms.priority


def cost_of(victims: Iterable[Allocation]) -> int:
    return sum(map(weight, victims))


class Budget:
    """Counts steps of roughly equal work."""

    def __init__(self, steps: int) -> None:
        self.left = steps
        self.ran_out = False

    def spend(self, steps: int) -> bool:
        """Says whether the search may go on."""
        self.left -= steps
        self.ran_out |= self.left < 0
        return self.left >= 0


class _Gang(NamedTuple):
    index_entry: object
    live: list[Allocation]
    spare: int
    """How many it can lose and keep its minimum."""


class Pool:
    def __init__(self, draft: Draft, work: Work, policy: Policy, ceiling: int) -> None:
        self.policy = policy
        self.tiers = frozenset(tier for tier in policy.tiers if tier[1] <= ceiling)
        self.least_weight = ONE_VICTIM + min(priority for _, priority in self.tiers)
        self.shielded_until_ms: int | None = None
        """When the first of the victims that were passed over for their age may be taken."""
        self._now_ms, self._revision = draft.now_ms, draft.revision
        self._own = {member.workload for member in work.members} - {""}
        self._spared = work.spared
        # Only a rollout's budget decides when one replica makes way for another.
        self._own_groups = {member.task.job_group for member in work.members} - {None}
        self._min_runtimes = {queue: _min_runtime(draft.cluster, queue) for queue, _ in self.tiers}
        self._gangs: dict[tuple[str, str], _Gang] = {}

    def offers(self, cluster: Cluster, victim: Allocation) -> bool:
        terms = victim.terms
        if (terms.queue, terms.priority) not in self.tiers or not can_be_evicted(victim):
            return False
        # What this very commit has placed has no id that a plan could name.
        if victim.revision == self._revision or victim.workload in self._own:
            return False
        if victim.id in self._spared or victim.task.job_group in self._own_groups:
            return False
        runtime = 0 if victim.state in NOT_LAUNCHED else self._min_runtimes[terms.queue]
        until_ms = max(victim.protected_until_ms, runtime and victim.start_ms + runtime)
        if until_ms > self._now_ms:
            self.shielded_until_ms = min(self.shielded_until_ms or until_ms, until_ms)
            return False
        return self.policy.covers(cluster, victim)

    def is_in_gang(self, cluster: Cluster, victim: Allocation) -> bool:
        return len(cluster.members.get(victim.workload, ())) > 1

    def batch(
        self, cluster: Cluster, victim: Allocation, chosen: Collection[Allocation]
    ) -> Batch | None:
        """Who must go if this one goes after those chosen. None if some of them may not."""
        if not self.is_in_gang(cluster, victim):
            return (victim,)
        gang = self._gang(cluster, victim)
        gone = {each.id for each in chosen if _same_gang(each, victim)}
        if len(gone) < gang.spare:
            return (victim,)
        rest = [each for each in gang.live if each.id not in gone and each.id != victim.id]
        return (victim, *rest) if all(self.offers(cluster, each) for each in rest) else None

    def spare(self, cluster: Cluster, victim: Allocation) -> tuple[int, int]:
        """How many members its workload can lose singly, and how many it has."""
        if not self.is_in_gang(cluster, victim):
            return 1, 1
        gang = self._gang(cluster, victim)
        return gang.spare, len(gang.live)

    def batches(self, cluster: Cluster, victims: Sequence[Allocation]) -> list[Batch]:
        """Victims in the sets that can be spared only together."""
        gangs: dict[tuple[str, str], list[Allocation]] = {}
        for victim in victims:
            gangs.setdefault((victim.workload, victim.manager), []).append(victim)
        batches: list[Batch] = []
        for members in gangs.values():
            whole = members[0].workload and len(members) > self.spare(cluster, members[0])[0]
            batches += [tuple(members)] if whole else [(member,) for member in members]
        return batches

    def _gang(self, cluster: Cluster, member: Allocation) -> _Gang:
        key, entry = (member.workload, member.manager), cluster.members[member.workload]
        gang = self._gangs.get(key)
        if gang is None or gang.index_entry is not entry:
            standing = Standing(cluster, *key)
            live = sorted(standing.members, key=lambda each: each.id)
            spare = standing.spare if standing.tally.minimum != 1 else len(live)
            gang = self._gangs[key] = _Gang(entry, live, spare)
        return gang


def _same_gang(one: Allocation, other: Allocation) -> bool:
    return one.workload == other.workload and one.manager == other.manager


def _min_runtime(cluster: Cluster, queue: str) -> int:
    records = filter(None, map(cluster.queues.get, cluster.lineage(queue)))
    return max((record.min_runtime_ms for record in records), default=0)
