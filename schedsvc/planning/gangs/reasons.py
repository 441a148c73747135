"""Says why a gang's minimum was not placed, in terms of the whole gang."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from schedsvc.model.base import Steps
from schedsvc.model.rejection import Rejection, Remedy, Summary
from schedsvc.planning.gangs.layout import Layout
from schedsvc.planning.gangs.relaxation import Relaxation
from schedsvc.planning.gangs.roster import Roster
from schedsvc.planning.gangs.search import Misfit
from schedsvc.planning.placer import Barred, Placer
from schedsvc.planning.work import Work
from schedsvc.state.draft import Draft

BUDGET_SPENT = Rejection(
    "gang",
    "search_budget_spent",
    "the search for a way to fit the gang ran out of steps",
    remedy=Remedy.TIME,
)
_DOES_NOT_FIT = Rejection("gang", "gang_does_not_fit", "the gang's minimum does not fit")
_NO_DOMAIN_FITS = "no_domain_fits"
_UNITS_TO_PROVE_NEVER = 200


def why_not(
    draft: Draft, placer: Placer, work: Work, roster: Roster, layout: Layout
) -> Steps[Summary]:
    """For a search that has failed."""
    if layout.bound:
        return Summary(cause=layout.bound)
    subgroup, misfit = layout.misfit or (work.goal, Misfit(0, Summary()))
    if misfit.reason.cause or not draft.cluster.nodes:
        return misfit.reason
    topologies = (work.tree.groups[name].topology for name in work.tree.path(subgroup))
    required = [each.required_level for each in topologies if each and each.required_level]
    for key in required:
        if draft.cluster.table().label(key).among([None]).all():
            phrase = f"no node has the label {key}, which is the required level"
            return Summary(cause=Rejection("topology", "unknown_level", phrase, key))
    if work.needed == 1 and not required:
        return misfit.reason
    cause = _cause(misfit.placed, work.needed, subgroup, required, layout.undecided)
    if work.needed > 1 and (yield from _never_fits(draft, placer, work, roster)):
        return _hopeless(misfit.reason, cause, f"subgroup {work.goal}" if work.goal else "the gang")
    return replace(misfit.reason, cause=cause)


def _cause(
    placed: int, needed: int, subgroup: str, required: Sequence[str], undecided: bool
) -> Rejection:
    """`required` are the levels that bind the subgroup which fell short, the narrowest first."""
    details = [f"{placed} of {needed} tasks found a place"] if needed > 1 else []
    cause = BUDGET_SPENT if undecided else _DOES_NOT_FIT
    if required and not undecided:
        key = required[0]
        cause = Rejection("topology", _NO_DOMAIN_FITS, f"no {key} has room", key, Remedy.TIME)
        details = [f"in the best, {each}" for each in details]
    if subgroup:
        details.append(f"short in subgroup {subgroup}")
    return cause.because(", ".join(details))


def _hopeless(reason: Summary, cause: Rejection, who: str) -> Summary:
    """No eviction can help, whatever would be true of one task."""
    if cause.code == _NO_DOMAIN_FITS:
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
