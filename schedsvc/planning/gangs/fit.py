"""Places a gang's minimum in the room that there is, or says why it cannot."""

from collections.abc import Sequence

from schedsvc.model.allocation import Allocation, Assignment
from schedsvc.model.base import Steps
from schedsvc.model.rejection import Rejection, Summary
from schedsvc.placement.minimum import Tally
from schedsvc.placement.verify import name_taken
from schedsvc.planning.gangs.kinds import kinds_of, likeness_of
from schedsvc.planning.gangs.layout import Layout
from schedsvc.planning.gangs.ranks import in_rank_order
from schedsvc.planning.gangs.reasons import why_not
from schedsvc.planning.gangs.roster import Roster
from schedsvc.planning.placer import Placer
from schedsvc.planning.topology import Levels
from schedsvc.planning.work import Work
from schedsvc.state.draft import Draft

_UNITS_PER_GANG, _UNITS_PER_TASK = 20_000, 20
"""What the search in all domains may spend. The rest is kept for the search for victims."""


def place_minimum(draft: Draft, placer: Placer, work: Work) -> Steps[list[Allocation] | Summary]:
    """Places what the work needs, in its subgroups and domains, or leaves the draft as it was."""
    if len(work.members) == 1 and not (work.topology or work.subgroups):
        result = placer.place(draft, work.members[0])
        yield
        if isinstance(result, Allocation):
            return [result]
        return placer.explain(draft, work.members[0], result)
    placer = placer.limited(_UNITS_PER_GANG + _UNITS_PER_TASK * len(work.members))
    roster, trial = (yield from _roster(draft, placer, work)), draft.trial()
    layout = Layout(trial, placer, roster, work.goal, work.needed)
    placed = yield from layout.run()
    if placed is None and not layout.bound and (roster.tree.has_topology or not layout.misfit):
        undecided = layout.undecided
        layout = Layout(trial, placer, roster, work.goal, work.needed, explaining=True)
        placed, layout.undecided = (yield from layout.run()), undecided
    if placed is None:
        return (yield from why_not(draft, placer, work, roster, layout))
    arranged = yield from in_rank_order(draft.cluster, placer, work, placed)
    if any(one.task is not other.task for one, other in zip(arranged, placed, strict=True)):
        again = draft.trial()
        if placed_again := (yield from _put_all(again, placer, arranged)):
            trial, placed = again, placed_again
    draft.adopt(trial)
    return placed


def _roster(draft: Draft, placer: Placer, work: Work) -> Steps[Roster]:
    """A member whose name is taken is left out, if the others are enough."""
    free = [each for each in work.members if not name_taken(draft.cluster, each.task)]
    yield
    kinds = yield from kinds_of(draft, placer, work.members if work.shortage(free) else free)
    tally = work.tally if work.subgroups and work.tally else Tally(work.tree, 0, {})
    likeness = yield from likeness_of(draft, placer, kinds)
    return Roster(tally, kinds, likeness, Levels(draft.cluster, work))


def _put_all(
    trial: Draft, placer: Placer, assignments: Sequence[Assignment]
) -> Steps[list[Allocation] | None]:
    placed = []
    for each in assignments:
        result = placer.put(trial, each, each.node, each.devices)
        if isinstance(result, Rejection):
            return None
        placed.append(result)
        yield
    return placed
