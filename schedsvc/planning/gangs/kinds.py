"""Sorts a gang's members into kinds, within which any can stand in for any other."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

from schedsvc.model.allocation import Assignment
from schedsvc.model.base import Steps
from schedsvc.model.task import Shape
from schedsvc.placement.compiled_task import UNFIT
from schedsvc.planning import capacity_bounds
from schedsvc.planning.likeness import Likeness
from schedsvc.planning.placer import Barred, Placer
from schedsvc.planning.work import by_rank
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon

Kind: TypeAlias = list[Assignment]
"""Members of one subgroup that every rule treats alike, in rank order. The first go first."""


class Part(NamedTuple):
    """So many members, of any of these kinds, that are to be placed."""

    kinds: Sequence[Kind]
    needed: int
    fence: Barred | None = None
    """The domain that they must keep within."""

    def placer(self, placer: Placer) -> Placer:
        return placer.inside(self.fence) if self.fence else placer


def kinds_of(draft: Draft, placer: Placer, members: Sequence[Assignment]) -> Steps[list[Kind]]:
    """The hardest to place first, in an order that owes nothing to the one given."""
    if len(members) == 1:
        return [list(members)]
    likeness = yield from Likeness.among(
        draft.cluster, placer.rules, (member.task.shape for member in members)
    )
    kinds: dict[tuple[str, Hashable], Kind] = {}
    for member in (yield from by_rank(members)):
        kinds.setdefault((member.task.subgroup, likeness.of(member.task.shape)), []).append(member)
    ease: dict[Hashable, float] = {}
    for (_, alike), kind in kinds.items() if len(kinds) > 1 else ():
        if alike not in ease:
            ease[alike] = _ease(draft, placer, kind[0].task.shape)
            yield
    return [kinds[key] for key in sorted(kinds, key=lambda key: ease.get(key[1], 0))]


def likeness_of(draft: Draft, placer: Placer, kinds: Sequence[Kind]) -> Steps[Likeness]:
    """Two of each kind are enough to show which records its members share."""
    shapes = (member.task.shape for kind in kinds for member in kind[:2])
    return Likeness.among(draft.cluster, placer.rules, shapes)


def _ease(draft: Draft, placer: Placer, shape: Shape) -> float:
    """How many such tasks the cluster could take if it were empty."""
    placer.budget.spend()
    suitable = placer.rules.compiled(shape, Horizon.EMPTY).ranking(draft.cluster) > UNFIT
    table = draft.cluster.table()
    room = capacity_bounds.roominess(table, shape, Horizon.EMPTY)
    shares = capacity_bounds.share_slots(table, shape, Horizon.EMPTY)
    return float((room if shares is None else room.clip(max=shares))[suitable].sum())
