"""Makes room for work that does not fit, and commits it with its victims as one group."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from schedsvc.model.allocation import Allocation, Assignment
from schedsvc.model.base import Steps
from schedsvc.model.plan import Group, Refusal, Stop
from schedsvc.model.rejection import Rejection, Remedy
from schedsvc.placement.quota import over_quota
from schedsvc.placement.verify import apply_group
from schedsvc.planning import capacity_bounds, topology
from schedsvc.planning.demand import demand_of
from schedsvc.planning.gangs import Kind, kinds_of, place_together
from schedsvc.planning.placer import Placer
from schedsvc.planning.preemption.node import Setting, Way
from schedsvc.planning.preemption.policies import (
    Consolidate,
    Policy,
    Preempt,
    Reclaim,
    Tier,
    tiers_in,
)
from schedsvc.planning.preemption.pool import NEVER, Budget, Pool
from schedsvc.planning.preemption.search import Search
from schedsvc.planning.shares import Shares, fair_shares
from schedsvc.planning.work import Work
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon

SEARCH_STEPS = 20_000
_STEPS_PER_MEMBER = 200


def _finding(code: str, phrase: str) -> Rejection:
    return Rejection("preemption", code, phrase, remedy=Remedy.TIME)


NO_VICTIMS = _finding("no_victims", "no work may be evicted for it")
NOT_ENOUGH = _finding("not_enough_victims", "evicting all that may be evicted would not make room")
TOO_YOUNG = _finding("victims_protected", "the work in its way may not be evicted yet")
BUDGET_SPENT = _finding("search_budget_spent", "the search for victims ran out of steps")

ShareSource: TypeAlias = Callable[[Cluster, Mapping[str, Counter[str]]], Steps[Shares]]
"""The fair shares, given what the work in hand would add to its queue's demand."""


class PreemptionOptions(NamedTuple):
    """How far a planner may go to make room."""

    shares: ShareSource = fair_shares
    steps: int = SEARCH_STEPS
    can_stay_pending: bool = False
    """Work that could evict nobody is then not tied to room that is still being released."""


class Room(NamedTuple):
    placed: list[Allocation]
    evicted: list[Allocation]


class NoRoom(NamedTuple):
    finding: Rejection
    retry_ms: int | None = None


class Eviction:
    def __init__(self, draft: Draft, placer: Placer, work: Work, rights: PreemptionOptions) -> None:
        self._draft, self._work, self._rights = draft, work, rights
        self._placer = placer.waiting(draft.next_id())
        self._kinds: list[Kind] = []
        self._obstacle: Rejection | None = None
        self._ran_out = False
        self._retry_ms: int | None = None

    def make_room(self) -> Steps[Room | NoRoom]:
        """Without room, the draft is as it was."""
        draft, work = self._draft, self._work
        tiers = tiers_in(draft.cluster)
        self._kinds = yield from kinds_of(draft, self._placer, work.members)
        policies = [policy for policy in (yield from self._policies(tiers)) if policy.tiers]
        if draft.cluster.stopping and (policies or not self._rights.can_stay_pending):
            for placer in self._domains():
                trial = draft.trial()
                placed = yield from place_together(trial, placer, self._kinds, work.needed)
                if isinstance(placed, list):
                    return (yield from self._commit(Way(trial, placed=tuple(placed)), ""))
        for policy in policies:
            if way := (yield from self._lowest(policy)):
                return (yield from self._commit(way, policy.verb))
        if self._ran_out:
            return NoRoom(BUDGET_SPENT, self._retry_ms)
        if self._retry_ms is not None:
            return NoRoom(TOO_YOUNG, self._retry_ms)
        return NoRoom(self._obstacle or (NOT_ENOUGH if policies else NO_VICTIMS))

    def _policies(self, tiers: set[Tier]) -> Steps[list[Policy]]:
        cluster, work = self._draft.cluster, self._work
        if work.terms.never_preempts:
            return []
        others = any(queue != work.terms.queue for queue, _ in tiers)
        preempt, consolidate = Preempt(work, tiers), Consolidate(cluster, work, tiers)
        if not (others or (cluster.queues and (preempt.tiers or consolidate.tiers))):
            return [preempt]
        cost = yield from self._least_cost()
        refusal = over_quota(cluster, work.terms, cost)
        if refusal and refusal.remedy is not Remedy.EVICTION:
            self._obstacle = refusal
            return []
        policies: list[Policy] = []
        if consolidate.tiers and not refusal and self._has_room_in_total():
            policies.append(consolidate)
        if others:
            shares = yield from self._rights.shares(cluster, {work.terms.queue: cost})
            reclaim = Reclaim(cluster, work, tiers, shares, cost)
            self._obstacle = None if reclaim.tiers else reclaim.obstacle
            policies.append(reclaim)
        return [*policies, preempt]

    def _least_cost(self) -> Steps[Counter[str]]:
        """What the minimum would be charged, if it were made up of the smallest members."""
        members = [member for kind in reversed(self._kinds) for member in kind]
        shapes = Counter(member.task.shape for member in members[: self._work.needed])
        return demand_of(self._draft.cluster, shapes.items())

    def _has_room_in_total(self) -> bool:
        """Moving work about frees nothing."""
        table = self._draft.cluster.table()
        return all(
            sum(capacity_bounds.free(table, name, Horizon.LATER).tolist())
            >= amount * self._work.needed
            for name, amount in capacity_bounds.smallest(kind[0].task.shape for kind in self._kinds)
        )

    def _domains(self) -> Iterator[Placer]:
        return topology.bounds(self._draft.cluster, self._placer, self._work)

    def _lowest(self, policy: Policy) -> Steps[Way | None]:
        """The cheapest way under the lowest ceiling on priority that allows any."""
        ceilings = sorted({priority for _, priority in policy.tiers})
        best, low, high = None, 0, len(ceilings)
        # The lowest is most often enough; if it is not, the highest says whether any is.
        probes = [high - 1, 0]
        while low < high:
            probe = probes.pop() if probes else (low + high) // 2
            if way := (yield from self._cheapest(policy, ceilings[probe])):
                top = max((victim.terms.priority for victim in way.victims), default=ceilings[0])
                best, high = way, ceilings.index(top)
            else:
                low = probe + 1
        return best

    def _cheapest(self, policy: Policy, ceiling: int) -> Steps[Way | None]:
        draft, work, steps = self._draft, self._work, self._rights.steps
        pool, best = Pool(draft, work, policy, ceiling), None
        budget, polish = Budget(steps + _STEPS_PER_MEMBER * work.needed), Budget(steps // 2)
        for placer in self._domains():
            search = Search(draft, Setting(placer, pool, budget), self._kinds, work.needed)
            best = (yield from search.run(best.cost if best else NEVER, polish)) or best
            if budget.left < 0:
                break
        self._ran_out |= budget.ran_out or polish.ran_out
        if (until_ms := pool.shielded_until_ms) is not None:
            self._retry_ms = min(self._retry_ms or until_ms, until_ms)
        return best

    def _commit(self, way: Way, verb: str) -> Steps[Room | NoRoom]:
        """Through the applier, as the plan of a caller would go."""
        draft, work = self._draft, self._work
        message = f"{verb} for {work.name or work.members[0].task.key}"
        stops = [Stop(victim.id, evict=True, message=message) for victim in way.victims]
        group = Group((*stops, *assignments_of(way.placed)), may_wait=True)
        start = len(draft.changes)
        placed = yield from apply_group(draft, self._placer.rules, group, work.manager)
        if isinstance(placed, Refusal):
            return NoRoom(placed.rejection)
        ids = {victim.id for victim in way.victims}
        changed = (new for _, new in draft.changes[start:] if isinstance(new, Allocation))
        return Room(placed, [each for each in changed if each.id in ids])


def assignments_of(placed: Sequence[Allocation]) -> list[Assignment]:
    return [Assignment(e.task, e.node, e.devices, e.workload, e.terms) for e in placed]
