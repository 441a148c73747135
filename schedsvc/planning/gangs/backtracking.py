"""The search by real placements. It assumes nothing of the rules, and is the last resort."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from schedsvc.model.allocation import Allocation
from schedsvc.model.base import Steps
from schedsvc.model.device import DeviceGrant
from schedsvc.placement.devices.search import BudgetSpentError
from schedsvc.planning import capacity_bounds
from schedsvc.planning.gangs.kinds import Kind, Part
from schedsvc.planning.gangs.packing import OutOfBudgetError
from schedsvc.planning.gangs.relaxation import Relaxation
from schedsvc.planning.likeness import Likeness
from schedsvc.planning.placer import Barred, Placer
from schedsvc.state.draft import Draft

_MAX_KINDS_BOUNDED = 8
_PLACED_PER_UNIT = 200


class _PartialPlacement(NamedTuple):
    """Some members placed on a trial."""

    trial: Draft
    placed: tuple[tuple[int, Allocation], ...]
    """Each with the index of its kind."""
    barred: dict[int, Barred]
    """By kind: the nodes on which every way has been tried."""


class Backtracking:
    """At each step one more of a kind goes to its best node, on each choice of devices there.

    When that leads nowhere, the kind is barred from the node. For most rules the bar can stay.
    With `every_order` it lasts for that step only, as the task may do better after some other.
    """

    def __init__(
        self, placer: Placer, likeness: Likeness, parts: Sequence[Part], every_order: bool
    ) -> None:
        self._placer, self._likeness, self._every_order = placer, likeness, every_order
        self._parts = parts
        kinds = [(index, kind) for index, part in enumerate(parts) for kind in part.kinds]
        self._kinds = sorted(kinds, key=lambda each: not _goes_first(each[1]))
        self._needed = sum(part.needed for part in parts)
        self._seen: set[Hashable] = set()

    def run(self, draft: Draft) -> Steps[list[Allocation] | None]:
        """Without a way, the draft is as it was. It raises `OutOfBudgetError`."""
        root = _PartialPlacement(draft, (), {})
        stack = [(root, self._branches(root))]
        while stack:
            if len(stack[-1][0].placed) == self._needed:
                for branch, _ in stack[1:]:
                    draft.adopt(branch.trial)
                return [allocation for _, allocation in stack[-1][0].placed]
            if not self._placer.budget.spend(len(stack) // _PLACED_PER_UNIT):
                raise OutOfBudgetError
            try:
                if child := next(stack[-1][1]):
                    stack.append((child, self._branches(child)))
            except StopIteration:
                stack.pop()
            except BudgetSpentError:
                raise OutOfBudgetError from None
            yield
        return None

    def _branches(self, branch: _PartialPlacement) -> Iterator[_PartialPlacement | None]:
        """None is a pause."""
        trial, barred = branch.trial, branch.barred
        taken = Counter(index for index, _ in branch.placed)
        needs = [part.needed for part in self._parts]
        for index, count in taken.items():
            needs[self._kinds[index][0]] -= count
        left = {
            index: kind[taken[index] : taken[index] + needs[part]]
            for index, (part, kind) in enumerate(self._kinds)
            if needs[part] and taken[index] < len(kind)
        }
        if (yield from self._is_hopeless(trial, left, needs, barred)):
            return
        for index, kind in left.items():
            placer = self._parts[self._kinds[index][0]].placer(self._placer)
            while node := _outside(placer, barred.get(index)).best(trial, kind[0]):
                for devices in self._device_choices(trial, kind, node):
                    child = trial.trial()
                    result = placer.put(child, kind[0], node, devices)
                    if isinstance(result, Allocation):
                        placed = (*branch.placed, (index, result))
                        if self._is_new(placed):
                            yield _PartialPlacement(
                                child, placed, {} if self._every_order else barred
                            )
                    yield None
                rows = trial.cluster.table().named([node])
                rows = rows | barred[index].rows if index in barred else rows
                barred = barred | {index: Barred(rows)}
                lasting = not self._every_order
                if lasting and (yield from self._is_hopeless(trial, left, needs, barred)):
                    return
            yield None

    def _device_choices(
        self, trial: Draft, kind: Kind, node: str
    ) -> Iterator[tuple[DeviceGrant, ...]]:
        compiled = self._placer.compiled
        rivals = (compiled(each[0]) for _, each in self._kinds)
        return compiled(kind[0]).device_choices(trial.cluster, trial.cluster.nodes[node], rivals)

    def _is_new(self, placed: tuple[tuple[int, Allocation], ...]) -> bool:
        """The same placements in another order have the same future."""
        spots = Counter((index, each.node, frozenset(each.devices)) for index, each in placed)
        mark, known = frozenset(spots.items()), len(self._seen)
        self._seen.add(mark)
        return len(self._seen) > known

    def _is_hopeless(
        self, trial: Draft, left: dict[int, Kind], needs: list[int], barred: dict[int, Barred]
    ) -> Steps[bool]:
        if len(left) > _MAX_KINDS_BOUNDED:
            return False
        available = Counter[int]()
        for index, kind in left.items():
            available[self._kinds[index][0]] += len(kind)
        parts = []
        for at, part in enumerate(self._parts):
            own = [index for index in left if self._kinds[index][0] == at]
            if available[at] > needs[at]:
                parts.append(part._replace(kinds=[left[i] for i in own], needed=needs[at]))
            elif available[at] < needs[at]:
                return True
            else:  # All of each kind are needed, so each can have its own fence.
                parts += (
                    Part([left[i]], len(left[i]), Barred.joined([part.fence, barred.get(i)]))
                    for i in own
                )
        return (yield from Relaxation(trial, self._placer, self._likeness).problem(parts)) is None


def _goes_first(kind: Kind) -> bool:
    return capacity_bounds.shares_without_compute(kind[0].task.shape)


def _outside(placer: Placer, barred: Barred | None) -> Placer:
    return placer.inside(barred) if barred else placer
