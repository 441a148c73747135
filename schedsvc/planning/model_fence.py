"""Keeps whole gangs, and searches for victims, to the device models that quotas prefer.

Each searches the whole fleet first, and the preferred nodes only if its answer lies elsewhere.
"""

from collections.abc import Iterable
from dataclasses import replace

from schedsvc.model.allocation import Allocation, Assignment
from schedsvc.model.base import Steps
from schedsvc.model.plan import Stop
from schedsvc.model.rejection import Summary
from schedsvc.placement.model_choice import Unwanted, unwanted_nodes
from schedsvc.planning import gangs
from schedsvc.planning.placer import Barred, Placer
from schedsvc.planning.preemption.commit import Preemption
from schedsvc.planning.preemption.findings import NoRoom
from schedsvc.planning.preemption.phases import PreemptionOptions, find_room
from schedsvc.planning.work import Work
from schedsvc.state.draft import Draft


def place_on_preferred(
    draft: Draft, placer: Placer, work: Work
) -> Steps[list[Allocation] | Summary]:
    """Places the minimum. The placer steers each task by itself, but not the choice of a domain."""
    is_lone = len(work.members) == 1 and not work.tree.has_topology
    unwanted = None if is_lone else _unwanted(draft, placer, work)
    if unwanted is None:
        return (yield from gangs.place_minimum(draft, placer, work))
    trial = draft.trial()
    placed = yield from gangs.place_minimum(trial, placer, work)
    if isinstance(placed, Summary):
        return placed
    if _strays(draft, placed, unwanted):
        better = yield from gangs.place_minimum(draft, placer.inside(Barred(unwanted.rows)), work)
        if not isinstance(better, Summary):
            return better
    draft.adopt(trial)
    return placed


def find_preferred_room(
    draft: Draft, placer: Placer, work: Work, options: PreemptionOptions
) -> Steps[Preemption | NoRoom]:
    """Work that must evict does so where its quota covers it. Otherwise it would evict as a
    borrower, and leave its queue the right to evict again for the same quota."""
    found = yield from find_room(draft, placer, work, options)
    if isinstance(found, NoRoom):
        return found
    operations, keys = found.group.operations, {member.task.key for member in work.members}
    if all(each.allocation_id in found.moved for each in operations if isinstance(each, Stop)):
        return found
    unwanted = _unwanted(draft, placer, work)
    members = (e for e in operations if isinstance(e, Assignment) and e.task.key in keys)
    if not (unwanted and unwanted.is_entitled and _strays(draft, members, unwanted)):
        return found
    fenced = placer.inside(Barred(unwanted.rows))
    better = yield from find_room(draft, fenced, work, replace(options, shortlists={}))
    return found if isinstance(better, NoRoom) else better


def _unwanted(draft: Draft, placer: Placer, work: Work) -> Unwanted | None:
    """The first member with devices stands for all that have any."""
    users = [each for each in work.members if each.task.shape.devices or each.task.shape.claims]
    if not users:
        return None
    count = min(len(users), work.needed)
    return unwanted_nodes(draft.cluster, placer.compiled(users[0]), work.terms, count)


def _strays(draft: Draft, members: Iterable[Allocation | Assignment], unwanted: Unwanted) -> bool:
    rows = draft.cluster.table().rows
    return any(each.devices and unwanted.rows[rows[each.node]] for each in members)
