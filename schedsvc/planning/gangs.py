"""Places a number of tasks together, or none.

The hardest go first, each to its best node. Where that could miss a way, a search follows.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
from msgspec.structs import replace

from schedsvc.model.allocation import Allocation, Assignment
from schedsvc.model.base import Steps
from schedsvc.model.rejection import Rejection, Remedy, Summary
from schedsvc.model.task import Shape
from schedsvc.placement.compiled_task import UNFIT
from schedsvc.planning import capacity_bounds
from schedsvc.planning.placer import Barred, Placer
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Ints, Mask

SEARCH_STEPS = 3000
_MAX_KINDS_BOUNDED = 8

BUDGET_SPENT = Rejection(
    "gang",
    "search_budget_spent",
    "the search for a way to fit the gang ran out of steps",
    remedy=Remedy.TIME,
)
_DOES_NOT_FIT = Rejection("gang", "gang_does_not_fit", "the gang's minimum does not fit")

Kind: TypeAlias = list[Assignment]
"""Members that can stand in for each other."""


def minds_neighbours(shape: Shape) -> bool:
    return bool(shape.affinity or shape.anti_affinity or shape.spread)


def kinds_of(draft: Draft, placer: Placer, members: Sequence[Assignment]) -> Steps[list[Kind]]:
    """The hardest to place first, in an order that owes nothing to the one given."""
    if len(members) == 1:
        return [list(members)]
    shapes = {member.task.shape for member in members}
    labels_matter = draft.cluster.repelling_terms or any(map(minds_neighbours, shapes))
    keys = {shape: shape if labels_matter else replace(shape, labels=()) for shape in shapes}
    kinds: dict[Shape, Kind] = {}
    for member in sorted(members, key=lambda member: (member.task.key, member.task.canary)):
        kinds.setdefault(keys[member.task.shape], []).append(member)
    ranked = []
    for position, kind in enumerate(kinds.values()):
        ranked.append((_ease(draft, placer, kind[0].task.shape), position, kind))
        yield
    return [kind for _, _, kind in sorted(ranked)]


def _ease(draft: Draft, placer: Placer, shape: Shape) -> float:
    """How many such tasks the cluster could take if it were empty."""
    suitable = placer.rules.compiled(shape, Horizon.EMPTY).ranking(draft.cluster) > UNFIT
    return float(
        capacity_bounds.roominess(draft.cluster.table(), shape, Horizon.EMPTY)[suitable].sum()
    )


def slots_of(draft: Draft, placer: Placer, kind: Kind) -> Ints:
    """At most how many of a kind each node could take, whatever other members join it."""
    member = kind[0]
    shape, checks = member.task.shape, placer.checks(draft, member)
    # Another member may yet meet its affinity, or even out its spread.
    relaxed = replace(shape, affinity=(), spread=()) if shape.affinity or shape.spread else shape
    fits = placer.rules.compiled(relaxed, placer.horizon).ranking(draft.cluster, checks) > UNFIT
    return capacity_bounds.slots(draft.cluster.table(), shape, placer.horizon) * fits


def could_fit(draft: Draft, placer: Placer, kinds: Sequence[Kind], needed: int) -> Steps[bool]:
    most, usable = 0, np.zeros(len(draft.cluster.nodes), np.bool_)
    for kind in kinds:
        slots = slots_of(draft, placer, kind)
        most += min(len(kind), int(slots.sum()))
        usable |= slots > 0
        yield
    return most >= needed and _totals_suffice(draft, placer, kinds, needed, usable)


def _totals_suffice(
    draft: Draft, placer: Placer, kinds: Sequence[Kind], needed: int, usable: Mask
) -> bool:
    sizes = [(dict(capacity_bounds.size_of(kind[0].task.shape)), len(kind)) for kind in kinds]
    for name in {name for size, _ in sizes for name in size}:
        least, left = 0, needed
        for amount, count in sorted((size.get(name, 0), count) for size, count in sizes):
            least, left = least + amount * min(count, left), max(left - count, 0)
        if least > sum(
            capacity_bounds.free(draft.cluster.table(), name, placer.horizon)[usable].tolist()
        ):
            return False
    return True


def place_together(
    draft: Draft, placer: Placer, kinds: Sequence[Kind], needed: int
) -> Steps[list[Allocation] | Summary]:
    """Places exactly `needed` members, or leaves the draft as it was."""
    trial = draft.trial()
    placed, reason = yield from _greedily(trial, placer, kinds, needed)
    if reason is None:
        draft.adopt(trial)
        return placed
    verdict = _DOES_NOT_FIT
    if (
        needed > 1
        and _order_matters(kinds)
        and (yield from could_fit(draft, placer, kinds, needed))
    ):
        found = yield from _Search(placer, kinds, needed).run(draft)
        if isinstance(found, list):
            return found
        verdict = found
    if reason.cause or needed == 1:
        return reason
    return replace(reason, cause=verdict.because(f"{len(placed)} of {needed} tasks found a place"))


def _order_matters(kinds: Sequence[Kind]) -> bool:
    shape = kinds[0][0].task.shape
    keys = {term.topology_key for term in shape.anti_affinity}
    return len(kinds) > 1 or bool(shape.affinity or shape.spread or shape.claims) or len(keys) > 1


def _greedily(
    trial: Draft, placer: Placer, kinds: Sequence[Kind], needed: int
) -> Steps[tuple[list[Allocation], Summary | None]]:
    placed: list[Allocation] = []
    left = [kind[::-1] for kind in kinds]
    while True:
        before, refusals = len(placed), []
        for kind in left:
            while kind:
                result = placer.place(trial, kind[-1])
                yield
                if not isinstance(result, Allocation):
                    refusals.append((kind[-1], result))
                    break
                kind.pop()
                placed.append(result)
                if len(placed) == needed:
                    return placed, None
        # A member that was placed later may be the neighbour that an earlier one lacked.
        if len(placed) == before or not any(minds_neighbours(m.task.shape) for m, _ in refusals):
            reasons = [placer.explain(trial, *each) for each in refusals[:_MAX_KINDS_BOUNDED]]
            # If all must be placed, the one for which least can be done is the obstacle.
            choose = min if needed == sum(map(len, kinds)) else max
            return placed, choose(reasons, key=lambda reason: reason.remedy)


class _Branch(NamedTuple):
    trial: Draft
    placed: tuple[tuple[int, Allocation], ...]
    """Each with its kind."""
    barred: dict[int, Barred]
    """By kind: the nodes on which every way has been tried."""


class _Search:
    """At each step either one more of a kind goes to its best node, or no more of it does."""

    def __init__(self, placer: Placer, kinds: Sequence[Kind], needed: int) -> None:
        self._placer, self._kinds, self._needed = placer, kinds, needed
        shapes = [kind[0].task.shape for kind in kinds]
        self._independent = not any(minds_neighbours(shape) or shape.claims for shape in shapes)
        self._steps = SEARCH_STEPS + 4 * needed

    def run(self, draft: Draft) -> Steps[list[Allocation] | Rejection]:
        stack = [_Branch(draft, (), {})]
        while stack:
            branch = stack.pop()
            if len(branch.placed) == self._needed:
                return (yield from self._repeat(draft, branch))
            if self._steps <= 0:
                return BUDGET_SPENT
            stack += yield from self._split(branch)
        return _DOES_NOT_FIT

    def _repeat(self, draft: Draft, branch: _Branch) -> Steps[list[Allocation] | Rejection]:
        trial, placed = draft.trial(), []
        for _, found in branch.placed:
            member = Assignment(found.task, "", (), found.workload, found.terms)
            result = self._placer.put(trial, member, found.node)
            if isinstance(result, Rejection):
                return _DOES_NOT_FIT
            placed.append(result)
            yield
        draft.adopt(trial)
        return placed

    def _split(self, branch: _Branch) -> Steps[list[_Branch]]:
        trial, taken = branch.trial, Counter(index for index, _ in branch.placed)
        left = {i: kind[taken[i] :] for i, kind in enumerate(self._kinds) if taken[i] < len(kind)}
        placers = {i: self._placer.inside(bar) for i, bar in branch.barred.items()}
        if self._is_hopeless(branch, left, placers):
            return []
        for index, kind in left.items():
            self._steps -= 1
            yield
            node = placers.get(index, self._placer).best(trial, kind[0])
            if node is None:
                continue
            rows = self._alike(trial, node, list(left.values()), branch)
            if index in branch.barred:
                rows |= branch.barred[index].rows
            without = _Branch(trial, branch.placed, branch.barred | {index: Barred(rows)})
            child = trial.trial()
            result = self._placer.put(child, kind[0], node)
            if isinstance(result, Rejection):
                return [without]
            return [without, _Branch(child, (*branch.placed, (index, result)), branch.barred)]
        return []

    def _is_hopeless(
        self, branch: _Branch, left: dict[int, Kind], placers: dict[int, Placer]
    ) -> bool:
        if len(left) > _MAX_KINDS_BOUNDED:
            return False
        slots = {i: slots_of(branch.trial, placers.get(i, self._placer), left[i]) for i in left}
        most = sum(min(len(left[index]), int(slots[index].sum())) for index in left)
        needed = self._needed - len(branch.placed)
        usable = sum(slots.values(), np.zeros(len(branch.trial.cluster.nodes), np.int64)) > 0
        kinds = list(left.values())
        return most < needed or not _totals_suffice(
            branch.trial, self._placer, kinds, needed, usable
        )

    def _alike(self, trial: Draft, node: str, kinds: Sequence[Kind], branch: _Branch) -> Mask:
        """The nodes that could only repeat what this one gives."""
        table, horizon = trial.cluster.table(), self._placer.horizon
        if not self._independent or len(kinds) > _MAX_KINDS_BOUNDED:
            return table.named([node])
        row = table.rows[node]
        traits = [table.classes(("likeness", horizon), partial(_likeness, horizon)).values]
        traits += [slots_of(trial, self._placer, kind) for kind in kinds]
        traits += [bar.rows for bar in branch.barred.values()]  # type: ignore[misc]
        rows: Mask = np.logical_and.reduce([trait == trait[row] for trait in traits])
        return rows


def _likeness(horizon: Horizon, node: NodeState) -> Hashable:
    load = node.loads[horizon]
    used = (load.resources.items(), load.devices.items(), load.ports)
    return node.node.resources, node.node.device_lists, tuple(frozenset(each) for each in used)
