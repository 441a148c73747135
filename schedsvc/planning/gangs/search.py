"""Places a number of tasks together, or none.

The hardest go first, each to its best node. Only where that could miss a way does a search follow.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from schedsvc.model.allocation import Allocation, Assignment
from schedsvc.model.base import Steps
from schedsvc.model.rejection import Rejection, Summary
from schedsvc.placement.compiled_task import UNFIT
from schedsvc.placement.traits import ClusterEvent
from schedsvc.planning.gangs.backtracking import Backtracking
from schedsvc.planning.gangs.bounds import passed_bound
from schedsvc.planning.gangs.kinds import Kind, Part
from schedsvc.planning.gangs.packing import Filling, OutOfBudgetError, Pattern
from schedsvc.planning.gangs.relaxation import Problem, Relaxation
from schedsvc.planning.likeness import Likeness
from schedsvc.planning.placer import Barred, Placer
from schedsvc.state.draft import Draft

SEARCH_UNITS = 10_000
"""What one search may spend of its workload's budget, apart from placing its tasks."""
_UNITS_PER_TASK = 8
_MAX_KINDS_EXPLAINED = 8


class Misfit(NamedTuple):
    """Why tasks were not placed: how far best fit got, and what stopped it."""

    placed: int
    reason: Summary
    undecided: bool = False
    """A search for another way ran out of budget."""


def place_parts(
    draft: Draft, placer: Placer, likeness: Likeness, parts: Sequence[Part], search: bool = True
) -> Steps[list[Allocation] | Misfit]:
    """Places exactly as many as each part needs, or leaves the draft as it was."""
    trial = draft.trial()
    result = yield from _best_fit(trial, placer, likeness, parts)
    if not isinstance(result, Misfit):
        draft.adopt(trial)
        return result
    if result.reason.cause and (bound := (yield from passed_bound(draft, placer, parts))):
        return result._replace(reason=Summary(cause=bound))
    if not search or _best_fit_is_exact(placer, likeness, parts):
        return result
    units = SEARCH_UNITS + _UNITS_PER_TASK * sum(part.needed for part in parts)
    try:
        return (
            yield from _GangSearch(draft, placer.limited(units), likeness, parts).run()
        ) or result
    except OutOfBudgetError:
        return result._replace(undecided=True)


def _best_fit(
    trial: Draft, placer: Placer, likeness: Likeness, parts: Sequence[Part]
) -> Steps[list[Allocation] | Misfit]:
    placed: list[Allocation] = []
    needs = [part.needed for part in parts]
    left = [
        (index, part.placer(placer), kind[: part.needed][::-1])
        for index, part in enumerate(parts)
        for kind in part.kinds
    ]
    while True:
        before, refusals = len(placed), []
        for index, inside, kind in left:
            while kind and needs[index]:
                result = inside.place(trial, kind[-1])
                yield
                if not isinstance(result, Allocation):
                    refusals.append((index, inside, kind[-1], result))
                    break
                kind.pop()
                placed.append(result)
                needs[index] -= 1
        if not any(needs):
            return placed
        # A member that was placed later may be the neighbour that an earlier one lacked.
        if len(placed) == before or likeness.traits.relents_on is not ClusterEvent.ARRIVAL:
            unmet = [each for each in refusals if needs[each[0]]]
            return Misfit(len(placed), (yield from _obstacle(trial, parts, unmet)))


def _obstacle(
    trial: Draft,
    parts: Sequence[Part],
    refusals: Sequence[tuple[int, Placer, Assignment, Rejection | None]],
) -> Steps[Summary]:
    reasons = []
    for _, placer, member, refusal in refusals[:_MAX_KINDS_EXPLAINED]:
        reasons.append(placer.explain(trial, member, refusal))
        yield
    # If all must be placed, the one for which least can be done is the obstacle.
    choose = min if all(part.needed == sum(map(len, part.kinds)) for part in parts) else max
    return choose(reasons, key=lambda reason: reason.remedy, default=Summary())


def _best_fit_is_exact(placer: Placer, likeness: Likeness, parts: Sequence[Part]) -> bool:
    """One task has tried every node. Tasks that are alike have filled every node, if that is the
    same whatever the other nodes hold and whichever devices they took."""
    part = parts[0]
    if len(parts) > 1 or part.needed == 1:
        return len(parts) == 1
    if len(part.kinds) > 1 or likeness.traits.reads_other_nodes:
        return False
    return not placer.compiled(part.kinds[0][0]).choice_of_devices_matters


class _NodesAreTiedError(Exception):
    """A node has refused its pattern because of what is on other nodes, so no veto would hold."""


class _GangSearch:
    """The search for a way that best fit has missed. It raises `OutOfBudgetError`."""

    def __init__(
        self, draft: Draft, placer: Placer, likeness: Likeness, parts: Sequence[Part]
    ) -> None:
        self._draft, self._placer, self._likeness = draft, placer, likeness
        self._parts = [part for part in parts if part.needed]
        self._is_local = not likeness.traits.reads_other_nodes
        self._may_relent = likeness.traits.relents_on is ClusterEvent.ARRIVAL

    def run(self) -> Steps[list[Allocation] | None]:
        if self._is_local and self._may_relent:
            yield from self._drop_closed_nodes()
        relaxation = Relaxation(self._draft, self._placer, self._likeness)
        problem = yield from relaxation.problem(self._parts)
        if problem is None:
            return None
        try:
            return (yield from self._by_packing(relaxation, problem))
        except (OutOfBudgetError, _NodesAreTiedError):
            return (yield from self._backtrack(self._draft, self._parts))

    def _drop_closed_nodes(self) -> Steps[None]:
        """A node that takes no member first will not change its mind."""
        closed = np.ones(len(self._draft.cluster.nodes), np.bool_)
        for part in self._parts:
            for kind in part.kinds:
                closed &= self._placer.compiled(kind[0]).ranking(self._draft.cluster) == UNFIT
                yield
        self._placer = self._placer.inside(Barred(closed))

    def _by_packing(
        self, relaxation: Relaxation, problem: Problem
    ) -> Steps[list[Allocation] | None]:
        """Solves the numbers, and tries the answer. None means that there is no way.

        If nodes are independent, a pattern that a node refuses is vetoed there, and the numbers
        are solved again.
        """
        budget = self._placer.budget.part(self._placer.budget.left * 3 // 4)
        refused: defaultdict[int, list[Pattern]] = defaultdict(list)
        is_merged = any(len(kinds) > 1 for kinds in problem.kinds)
        while True:
            vetoes = {row: partial(self._is_among, each) for row, each in refused.items()}
            filling = yield from problem.packing.solve(budget, vetoes)
            if filling is None:
                return None
            trial, placed, failed = yield from self._try(problem, filling)
            if not failed:
                self._draft.adopt(trial)
                return placed
            if not self._is_local:
                raise _NodesAreTiedError
            if is_merged:  # A veto must be about the very kinds that were tried.
                unmerged = yield from relaxation.problem(self._parts, merge=False)
                if unmerged is None:
                    return None
                problem, is_merged = unmerged, False
                continue
            for row, parts in failed.items():
                if placed and (yield from self._fill_node(self._draft.trial(), parts)):
                    raise _NodesAreTiedError  # By a bound of the queue.
                refused[row].append(filling[row])

    def _is_among(self, refused: list[Pattern], pattern: Pattern) -> bool:
        if self._may_relent:
            return pattern in refused
        return any(all(map(int.__ge__, pattern, each)) for each in refused)

    def _try(
        self, problem: Problem, filling: Filling
    ) -> Steps[tuple[Draft, list[Allocation], dict[int, list[Part]]]]:
        """Places each node's pattern. Returns what was placed, and what failed by row."""
        trial, placed, failed = self._draft.trial(), [], {}
        supplies: list[Iterator[tuple[int, Assignment]]] = [
            chain.from_iterable(
                ([(at, member) for member in kind] for at, kind in enumerate(kinds))
            )
            for kinds in problem.kinds
        ]
        for row, pattern in filling.items():
            fence = Barred(np.arange(len(trial.cluster.nodes)) != row)
            kinds: defaultdict[tuple[int, int], Kind] = defaultdict(list)
            for item, count in enumerate(pattern):
                for at, member in islice(supplies[item], count):
                    kinds[item, at].append(member)
            parts = [Part(list(kinds.values()), sum(pattern), fence)]
            if result := (yield from self._fill_node(trial, parts)):
                placed += result
            else:
                failed[row] = parts
                if not self._is_local:
                    break
        return trial, placed, failed

    def _fill_node(self, trial: Draft, parts: list[Part]) -> Steps[list[Allocation] | None]:
        attempt = trial.trial()
        result = yield from _best_fit(attempt, self._placer, self._likeness, parts)
        if not isinstance(result, Misfit):
            trial.adopt(attempt)
            return result
        if not self._is_local or _best_fit_is_exact(self._placer, self._likeness, parts):
            return None
        return (yield from self._backtrack(trial, parts))

    def _backtrack(self, draft: Draft, parts: Sequence[Part]) -> Steps[list[Allocation] | None]:
        search = partial(Backtracking, self._placer, self._likeness, parts)
        placed = yield from search(every_order=False).run(draft)
        if placed is None and self._may_relent:
            return (yield from search(every_order=True).run(draft))
        return placed
