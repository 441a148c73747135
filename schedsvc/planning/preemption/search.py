"""The cheapest victims for a gang or a lone task, within one pool and one domain.

Members are given room where it is cheapest for each. For a lone task that is the optimum. For a
gang, needless victims are then dropped, and a small one is searched again exhaustively.
"""

import heapq
from collections.abc import Mapping, Sequence

import numpy as np

from schedsvc.model.allocation import Allocation, Assignment
from schedsvc.model.base import Steps
from schedsvc.model.rejection import Summary
from schedsvc.model.task import Shape
from schedsvc.placement.compiled_task import UNFIT
from schedsvc.planning import capacity_bounds
from schedsvc.planning.demand import demand_of
from schedsvc.planning.gangs import BUDGET_SPENT, Kind, could_fit, place_together
from schedsvc.planning.preemption.estimates import estimate, least_total
from schedsvc.planning.preemption.node import NodeSearch, Setting, Way, rehouse, without
from schedsvc.planning.preemption.policies import tiers_on
from schedsvc.planning.preemption.pool import NEVER, Budget, cost_of
from schedsvc.planning.preemption.shortfall import Limits, excesses, reaches_beyond_its_node
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon

_MAX_MEMBERS_SEARCHED = 16
_MAX_VICTIMS_ALWAYS_TRIMMED = 64
_MAX_ALLOCATIONS_CLEARED = 500
_MAX_UNDECIDED_REPACKINGS = 2
_SHARE_OF_BUDGET_PER_NODE = 8

_Entry = tuple[int, int, list[int]]
"""A node's least cost for each member, its row, and its estimates."""


class Search:
    def __init__(self, draft: Draft, setting: Setting, kinds: Sequence[Kind], needed: int) -> None:
        self._draft, self._setting, self._needed = draft, setting, needed
        # One that must be near another can be placed only after it.
        self._kinds = sorted(kinds, key=lambda kind: bool(kind[0].task.shape.affinity))
        self._node_steps = setting.budget.left // _SHARE_OF_BUDGET_PER_NODE
        self._reserve = 0
        self._limits: dict[Shape, Limits] = {}
        self._limited = False
        self._best: Way | None = None
        self._limit = NEVER
        self._entangled = False
        """The victims of one step may have made those of another needless."""

    def run(self, limit: int, polish: Budget) -> Steps[Way | None]:
        """A way that costs less than `limit`. `polish` pays for all but the first answer."""
        self._limit = limit
        yield from self._read_limits()
        if not (yield from self._is_conceivable()):
            return None
        way = yield from self._greedily()
        if self._needed == 1 and len(self._kinds) == 1:
            return way
        self._setting = self._setting._replace(budget=polish)
        if way is not None:
            self._offer((yield from self._trimmed(way)))
        if self._needed <= _MAX_MEMBERS_SEARCHED and (way or (yield from self._fits_if_cleared())):
            first = self._best
            yield from self._extend(Way(self._draft), self._kinds, self._needed, 0)
            if polish.ran_out and self._best and self._best is not first:
                # Only a search that ran to its end has no needless victim.
                enough = Budget(self._needed * len(self._best.victims))
                self._setting, self._entangled = self._setting._replace(budget=enough), True
                self._offer((yield from self._trimmed(self._best)))
        return self._best

    def _offer(self, way: Way) -> None:
        if way.cost < self._limit:
            self._best, self._limit = way, way.cost

    def _read_limits(self) -> Steps[None]:
        cluster, queue = self._draft.cluster, self._kinds[0][0].terms.queue
        payers: list[Allocation] = []
        has_limit = any(
            q.limit for q in filter(None, map(cluster.queues.get, cluster.lineage(queue)))
        )
        for kind in self._kinds:
            shape = kind[0].task.shape
            cost = (yield from demand_of(cluster, [(shape, 1)])) if has_limit else {}
            self._limits[shape] = Limits(queue, cost, payers)
            self._limited |= any(excesses(cluster, queue, cost, self._needed))
        for allocation in cluster.allocations.values() if self._limited else ():
            if self._setting.pool.offers(cluster, allocation):
                payers.append(allocation)
            yield

    def _estimates(self, draft: Draft, kind: Kind) -> Steps[dict[int, list[int]]]:
        """For the nodes that suit a kind."""
        placer, pool, _ = self._setting
        cluster, member = draft.cluster, kind[0]
        shape, checks = member.task.shape, placer.checks(draft, member)
        rows = placer.rules.compiled(shape, Horizon.EMPTY).ranking(cluster, checks) > UNFIT
        if self._needed == 1 and not (self._limited or reaches_beyond_its_node(cluster, shape)):
            tiers = cluster.table().classes("tiers", tiers_on)
            rows &= tiers.where(lambda present: not pool.tiers.isdisjoint(present))
        size = capacity_bounds.size_of(shape)
        return estimate(cluster, np.flatnonzero(rows).tolist(), size, pool.tiers)

    def _is_conceivable(self) -> Steps[bool]:
        most = 0
        for kind in self._kinds:
            estimates = yield from self._estimates(self._draft, kind)
            most += min(len(kind), sum(map(len, estimates.values())))
        return most >= self._needed

    def _greedily(self) -> Steps[Way | None]:
        trial, needed, steps = self._draft.trial(), self._needed, []
        for kind in self._kinds:
            left: Kind = kind[:needed]
            heap: list[_Entry] | None = None
            while left:
                step = self._without_victims(trial, left)
                if step is None:
                    if heap is None:
                        heap = self._heap((yield from self._estimates(trial, kind)), left)
                    step = yield from self._cheapest(trial, left, heap)
                if step is None:
                    break
                moved = len(step.victims) if self._setting.pool.policy.moves else 0
                count = len(step.placed) - moved
                trial, left, needed = step.trial, left[count:], needed - count
                steps.append(step)
                yield
        if needed:
            return None
        nodes = [{victim.node for victim in step.victims} for step in steps if step.victims]
        self._entangled = len(set().union(*nodes)) != len(nodes) or any(len(n) > 1 for n in nodes)
        victims = tuple(victim for step in steps for victim in step.victims)
        placed = tuple(each for step in steps for each in step.placed)
        return Way(trial, victims, placed, cost_of(victims))

    def _without_victims(self, trial: Draft, left: Kind) -> Way | None:
        placer, member = self._setting.placer, left[0]
        if not capacity_bounds.slots(trial.cluster.table(), member.task.shape, Horizon.LATER).any():
            return None
        result = placer.place(trial, member)
        return Way(trial, placed=(result,)) if isinstance(result, Allocation) else None

    def _heap(self, estimates: Mapping[int, list[int]], left: Kind) -> list[_Entry]:
        heap = [(self._rate(costs, left)[0], row, costs) for row, costs in estimates.items()]
        heapq.heapify(heap)
        return heap

    def _rate(self, costs: list[int], left: Kind) -> tuple[int, int]:
        """The least cost for each member, and how many members it takes to reach it."""
        most = len(left) if _scales(left[0].task.shape) else 1
        least = self._setting.pool.least_weight
        rate, count = min((max(c, least) // n, -n) for n, c in enumerate(costs[:most], 1))
        return rate, -count

    def _cheapest(self, draft: Draft, left: Kind, heap: list[_Entry]) -> Steps[Way | None]:
        """The way with the least cost for each member. The heap learns what nodes really cost."""
        best: Way | None = None
        lone = self._needed == 1
        best_rate, tried = self._limit if lone else NEVER, []
        names = draft.cluster.table().names
        budget = self._setting.budget
        # Enough steps must be left to give the other members some room, if not the cheapest.
        self._reserve = 0 if lone else budget.left - budget.left // (2 * len(left))
        while heap and heap[0][0] < best_rate:
            if budget.left <= (self._reserve if best else 0):
                budget.ran_out = True
                break
            known, row, costs = heapq.heappop(heap)
            rate, count = self._rate(costs, left)
            if rate > known:
                heapq.heappush(heap, (rate, row, costs))
                continue
            way = yield from self._on_node(draft, names[row], left[:count], best_rate * count)
            if way is not None:
                best, best_rate = way, way.cost // count
                tried.append((best_rate, row, costs))
            elif count > 1:
                heapq.heappush(heap, (known, row, costs[: count // 2]))
            elif best is not None:
                tried.append((best_rate, row, costs))
        if best is not None and not lone:
            row = draft.cluster.table().rows[best.placed[0].node]
            size, tiers = capacity_bounds.size_of(left[0].task.shape), self._setting.pool.tiers
            afresh = yield from estimate(best.trial.cluster, [row], size, tiers)
            for entry in [e for e in tried if e[1] != row] + self._heap(afresh, left):
                heapq.heappush(heap, entry)
        return best

    def _on_node(self, draft: Draft, node: str, members: Kind, limit: int) -> Steps[Way | None]:
        best: Way | None = None

        def to_beat() -> int:
            return best.cost if best else limit

        spare = self._setting.budget.left - self._reserve

        def most_steps() -> int:
            return self._node_steps if to_beat() >= NEVER else min(self._node_steps, spare)

        for way in self._node_search(draft, node, members).ways(to_beat, most_steps):
            best = way or best
            yield
        return best

    def _node_search(self, draft: Draft, node: str, members: Kind) -> NodeSearch:
        kind = next(k for k in self._kinds if len(self._kinds) == 1 or members[0] in k)
        return NodeSearch(draft, self._setting, self._limits[kind[0].task.shape], node, members)

    def _trimmed(self, way: Way) -> Steps[Way]:
        """Spares each victim that the gang can do without, the most valued first."""
        placer, pool, budget = self._setting
        room_left = any(
            capacity_bounds.slots(
                way.trial.cluster.table(), kind[0].task.shape, Horizon.LATER
            ).any()
            for kind in self._kinds
        )
        if not (self._entangled or room_left or len(way.victims) <= _MAX_VICTIMS_ALWAYS_TRIMMED):
            return way
        cleared = yield from without(self._draft, way.victims)
        batches = pool.batches(self._draft.cluster, way.victims)
        batches.sort(key=lambda b: (-max(v.terms.priority for v in b), -len(b), b[0].start_ms))
        patience = _MAX_UNDECIDED_REPACKINGS
        for batch in batches:
            spared = cleared.trial()
            for victim in batch:
                spared.put(victim)
            if not (yield from could_fit(spared, placer, self._kinds, self._needed)):
                continue
            if not budget.spend(self._needed):
                break
            trial, ids = spared.trial(), {victim.id for victim in batch}
            placed: list[Allocation] | Summary | None = yield from self._in_place(trial, way)
            if placed is None and patience:
                trial = spared.trial()
                placed = yield from place_together(trial, placer, self._kinds, self._needed)
                patience -= isinstance(placed, Summary) and placed.code == BUDGET_SPENT.code
            rest = [victim for victim in way.victims if victim.id not in ids]
            if isinstance(placed, list) and (
                moves := (yield from rehouse(trial, self._setting, rest))
            ):
                way, cleared = Way(trial, placed=tuple(placed)).then(moves), spared
        return way

    def _in_place(self, trial: Draft, way: Way) -> Steps[list[Allocation] | None]:
        """Puts the members on the nodes that a way gave them. A failure spoils the trial."""
        moved, placed = {victim.task.key for victim in way.victims}, []
        for each in way.placed:
            if not (self._setting.pool.policy.moves and each.task.key in moved):
                member = Assignment(each.task, "", (), each.workload, each.terms)
                result = self._setting.placer.put(trial, member, each.node)
                if not isinstance(result, Allocation):
                    return None
                placed.append(result)
                yield
        return placed

    def _fits_if_cleared(self) -> Steps[bool]:
        """False only if it is certain that no victims are enough."""
        cluster, (placer, pool, _) = self._draft.cluster, self._setting
        needs_others = any(k[0].task.shape.affinity or k[0].task.shape.spread for k in self._kinds)
        if needs_others or len(cluster.allocations) > _MAX_ALLOCATIONS_CLEARED:
            return True
        everyone = [e for _, e in sorted(cluster.allocations.items()) if pool.offers(cluster, e)]
        cleared = yield from without(self._draft, everyone)
        placed = yield from place_together(cleared, placer, self._kinds, self._needed)
        return isinstance(placed, list) or placed.code == BUDGET_SPENT.code

    def _extend(self, way: Way, kinds: Sequence[Kind], needed: int, first_row: int) -> Steps[None]:
        """Tries every way to place the next member, and to leave out the rest of its kind."""
        if not needed:
            self._offer(way)
            return
        kind, others = kinds[0], kinds[1:]
        estimates = yield from self._estimates(way.trial, kind)
        floor = yield from self._floor(way.trial, kinds, needed, estimates)
        if not self._setting.budget.spend(4 + len(estimates) * needed // 8):
            return
        shape, names = kind[0].task.shape, way.trial.cluster.table().names
        rest = [kind[1:], *others] if len(kind) > 1 else others
        # Members that are alike go to nodes in order, unless the order could matter.
        in_order = len(kind) > 1 and not (shape.affinity or shape.spread)
        for row in sorted(estimates, key=lambda row: estimates[row][0]):
            if way.cost + max(floor, estimates[row][0]) >= self._limit or row < first_row:
                continue
            search = self._node_search(way.trial, names[row], kind[:1])
            for step in search.ways(lambda: self._limit - way.cost, lambda: self._node_steps):
                if step is not None:
                    yield from self._extend(way.then(step), rest, needed - 1, row * in_order)
                yield
            if self._setting.budget.left < 0:
                return
        if sum(map(len, others)) >= needed:
            yield from self._extend(way, others, needed, 0)

    def _floor(
        self, draft: Draft, kinds: Sequence[Kind], needed: int, first: Mapping[int, list[int]]
    ) -> Steps[int]:
        """The least that room for the remaining members could cost."""
        optional = sum(map(len, kinds)) - needed
        floor = least_total(first.values(), max(len(kinds[0]) - optional, 0))
        if len(kinds) > 1:
            size = capacity_bounds.smallest(kind[0].task.shape for kind in kinds)
            rows = range(len(draft.cluster.nodes))
            joint = yield from estimate(draft.cluster, rows, size, self._setting.pool.tiers)
            floor = max(floor, least_total(joint.values(), needed))
        return floor


def _scales(shape: Shape) -> bool:
    """Whether room for several is simply several times the room for one."""
    whole = all(r.share is None and r.count and not r.first_available for r in shape.devices)
    alone = (
        shape.affinity or shape.anti_affinity or shape.spread or shape.claims or shape.host_ports
    )
    return whole and not alone and not any(request.startup_step for request in shape.devices)
