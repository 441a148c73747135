"""Places a gang's minimum in the room that there is, or says why it cannot."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from schedsvc.model.allocation import Allocation, Assignment
from schedsvc.model.base import Steps
from schedsvc.model.rejection import Rejection, Remedy, Summary
from schedsvc.placement.minimum import Tally
from schedsvc.placement.verify import name_taken
from schedsvc.planning.gangs.kinds import kinds_of, likeness_of
from schedsvc.planning.gangs.layout import Layout
from schedsvc.planning.gangs.ranks import in_rank_order
from schedsvc.planning.gangs.relaxation import Relaxation
from schedsvc.planning.gangs.roster import Roster
from schedsvc.planning.gangs.search import Misfit
from schedsvc.planning.placer import Barred, Placer
from schedsvc.planning.topology import Levels
from schedsvc.planning.work import Work
from schedsvc.state.draft import Draft

BUDGET_SPENT = Rejection(
    "gang",
    "search_budget_spent",
    "the search for a way to fit the gang ran out of steps",
    remedy=Remedy.TIME,
)
_DOES_NOT_FIT = Rejection("gang", "gang_does_not_fit", "the gang's minimum does not fit")
_UNITS_PER_GANG, _UNITS_PER_TASK = 20_000, 20
"""What the search in all domains may spend. The rest is kept for the search for victims."""
_UNITS_TO_PROVE_NEVER = 200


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
        return (yield from _why_not(draft, placer, work, roster, layout))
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


def _summary(misfit: Misfit, needed: int) -> Summary:
    if misfit.reason.cause or needed == 1:
        return misfit.reason
    verdict = BUDGET_SPENT if misfit.undecided else _DOES_NOT_FIT
    detail = f"{misfit.placed} of {needed} tasks found a place"
    return replace(misfit.reason, cause=verdict.because(detail))


def _why_not(
    draft: Draft, placer: Placer, work: Work, roster: Roster, layout: Layout
) -> Steps[Summary]:
    if layout.bound:
        return Summary(cause=layout.bound)
    subgroup, misfit = layout.misfit or (work.goal, Misfit(0, Summary()))
    if misfit.reason.cause or not draft.cluster.nodes:
        return misfit.reason
    reason = _summary(misfit._replace(undecided=layout.undecided), work.needed)
    topologies = filter(
        None, (work.tree.groups[name].topology for name in work.tree.path(subgroup))
    )
    required = [each.required_level for each in topologies if each.required_level]
    for key in required:
        if draft.cluster.table().label(key).among([None]).all():
            phrase = f"no node has the label {key}, which is the required level"
            return Summary(cause=Rejection("topology", "unknown_level", phrase, key))
    cause = reason.cause
    if required and not layout.undecided:
        key, detail = required[0], f"in the best, {cause.detail}" if cause else ""
        cause = Rejection("topology", "no_domain_fits", f"no {key} has room", key, Remedy.TIME)
        cause = cause.because(detail)
    if cause is None:
        return reason
    if subgroup:
        cause = cause.because(
            ", ".join(filter(None, (cause.detail, f"short in subgroup {subgroup}")))
        )
    if work.needed > 1 and (yield from _never_fits(draft, placer, work, roster)):
        return _hopeless(reason, cause, f"subgroup {work.goal}" if work.goal else "the gang")
    return replace(reason, cause=cause)


def _hopeless(reason: Summary, cause: Rejection, who: str) -> Summary:
    """No eviction can help, whatever would be true of one task."""
    if cause.code == "no_domain_fits":
        phrase = f"{who} can never fit, even if each {cause.subject} were empty"
        cause = replace(cause, phrase=phrase)
    else:
        phrase = f"{who} can never fit, even on empty nodes"
        cause = replace(_DOES_NOT_FIT, phrase=phrase, detail=cause.detail)
    counts = tuple((replace(each, remedy=Remedy.NONE), count) for each, count in reason.counts)
    return replace(reason, counts=counts, cause=replace(cause, remedy=Remedy.NONE))


def _never_fits(draft: Draft, placer: Placer, work: Work, roster: Roster) -> Steps[bool]:
    """Whether counting shows that the nodes would be too small if they were empty."""
    empty, goal = Relaxation(draft, placer, roster.likeness, empty=True), work.goal
    topology, budget = work.tree.groups[goal].topology, placer.budget.part(_UNITS_TO_PROVE_NEVER)
    fences: list[Barred | None] = [None]
    if topology and (keys := topology.required_keys):
        slots, counts = yield from roster.slots_by_domain(empty, goal, keys, None)
        codes = np.flatnonzero(np.minimum(slots, counts).sum(0) >= work.needed)
        fences = [roster.levels.at(keys).fence([code], None, goal) for code in codes.tolist()]
    for fence in fences:
        if (yield from roster.has_domains(empty, goal, fence)):
            problem = yield from empty.problem(roster.least_parts(goal, work.needed, fence))
            if problem and (yield from problem.packing.may_be_possible(budget)):
                return False
    return True
