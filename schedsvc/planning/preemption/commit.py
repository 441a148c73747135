"""The outcome of a search as a value, and the one way in which it takes effect."""

from collections.abc import Sequence
from typing import NamedTuple

from schedsvc.model.allocation import Allocation, Assignment
from schedsvc.model.base import Steps
from schedsvc.model.plan import Group, Refusal, Stop
from schedsvc.model.rejection import Rejection
from schedsvc.model.workload import WorkloadSpec
from schedsvc.placement.groups import apply_group
from schedsvc.planning.demand import Shapes
from schedsvc.planning.gangs import in_rank_order
from schedsvc.planning.placer import Placer
from schedsvc.planning.preemption.eligibility import Ground
from schedsvc.planning.preemption.findings import STALE, TOO_YOUNG, NoRoom
from schedsvc.planning.preemption.rights import Leeway, Rights, rights_of
from schedsvc.planning.preemption.stability import could_be_undone
from schedsvc.planning.preemption.victims import NOBODY, Holding, Victim, VictimSet
from schedsvc.planning.preemption.way import Way
from schedsvc.planning.residents import resident_of
from schedsvc.planning.shares import FairShares
from schedsvc.planning.work import Work
from schedsvc.state.draft import Draft

_VICTIMS_PER_STEP = 64
_MOST_DISPLACED = 16


class Preemption(NamedTuple):
    """It holds nothing of the state that it was found in, so it can be committed to a later one."""

    work: Work
    shapes: Shapes
    """The least that the work must place. Empty if there are no victims."""
    group: Group
    """The victims' stops, and then the placements: the work's, and those of the moved."""
    moved: frozenset[str] = frozenset()
    """The ids of the victims that are placed again."""
    leeway: Leeway = Leeway()
    asked: Sequence[WorkloadSpec] = ()
    """The request that it is part of, which counts as demand."""


class Room(NamedTuple):
    """A preemption as it was committed."""

    preemption: Preemption
    placed: list[Allocation]
    evicted: list[Allocation]


def without_victims(work: Work, placed: Sequence[Allocation]) -> Preemption:
    """For work that need only wait for room that is being released."""
    return Preemption(work, (), _group(work, (), assignments_of(placed)))


def preemption_of(rights: Rights, placer: Placer, way: Way, leeway: Leeway) -> Steps[Preemption]:
    work, stops, moved = rights.work, list[Stop](), set[str]()
    name = work.name or work.members[0].task.key
    for victim in way.taken.victims:
        for each in victim.members:
            if victim.is_moved:
                moved.add(each.allocation.id)
                message = f"moved for {name}"
            elif each.allocation.id in work.suspendable:
                message = f"suspended for {name}"
            elif rights.eligibility.ground(each.tier) is Ground.BORROWED:
                message = f"reclaimed for {name} of queue {work.terms.queue}"
            else:
                message = f"preempted for {name}"
            stops.append(Stop(each.allocation.id, evict=True, message=message))
    placements = yield from in_rank_order(rights.cluster, placer, work, way.placed)
    return Preemption(
        work,
        rights.shapes,
        _group(work, stops, placements),
        frozenset(moved),
        leeway,
        rights.shares.asked,
    )


def _group(work: Work, stops: Sequence[Stop], placements: Sequence[Assignment]) -> Group:
    return Group((*stops, *placements), may_wait=True, gangs=(work.gang,) if work.gang else ())


def commit_preemption(
    draft: Draft, preemption: Preemption, shares: FairShares, joining: str = ""
) -> Steps[Room | NoRoom]:
    """Checks, without a search, that the promises still allow it, and hands it to the applier.

    `joining` is the nomination of a minimum that these extras must not start before. Without room,
    the draft is as it was.
    """
    work, group = preemption.work, preemption.group
    stops = [each.allocation_id for each in group.operations if isinstance(each, Stop)]
    rights = yield from rights_of(draft, work, preemption.shapes, shares)
    taken = yield from _victims_now(rights, stops, preemption.moved)
    if isinstance(taken, Rejection):
        return NoRoom(taken)
    trial = draft.trial()
    placed = yield from apply_group(trial, shares.rules, group, work.manager, joining)
    if isinstance(placed, Refusal):
        return NoRoom(placed.rejection)
    if taken.tolls or taken.credits:
        moved = {e.task.key for e in taken.allocations() if e.id in preemption.moved}
        members = [each for each in placed if each.task.key not in moved]
        usage = rights.usage(trial.cluster, members, Holding())
        if not rights.allows(taken, usage, preemption.leeway) or (
            yield from could_be_undone(rights, trial, taken, members, usage)
        ):
            return NoRoom(STALE)
    if taken.tolls:
        placed = [_with_displaced(trial, each, taken) for each in placed]
    changed = (new for _, new in trial.changes if isinstance(new, Allocation))
    evicted = [each for each in changed if each.id in taken.by_id]
    draft.adopt(trial)
    return Room(preemption, placed, evicted)


def _with_displaced(draft: Draft, placed: Allocation, taken: VictimSet) -> Allocation:
    """A shared claim's charge passes to it when the payer leaves, which no search can foresee. Its
    victims could then evict it back, and so on for ever."""
    if not placed.task.shape.claims:
        return placed
    workloads = sorted({each.workload for each in taken.allocations()} - {""})
    return draft.put(placed, displaced=tuple(workloads[:_MOST_DISPLACED]))


def _victims_now(
    rights: Rights, ids: Sequence[str], moved: frozenset[str]
) -> Steps[VictimSet | Rejection]:
    """The victims as they stand. One that has left by itself is no loss, unless it was to move."""
    cluster, everyone, taken, batch = rights.cluster, set(ids), NOBODY, list[Victim]()
    for key in ids:
        allocation = cluster.allocations.get(key)
        if allocation is None or allocation.id in cluster.stopping:
            if key in moved:
                return STALE
        elif key not in taken.by_id:
            victim = rights.eligibility.victim(
                resident_of(cluster, allocation), key in moved, taken
            )
            if victim is None or any(e.allocation.id not in everyone for e in victim.members):
                return STALE
            if max(map(rights.eligibility.protected_until_ms, victim.members)) > rights.now_ms:
                return TOO_YOUNG
            batch.append(victim)
            if len(batch) == _VICTIMS_PER_STEP or rights.eligibility.gang_of(
                allocation.workload, allocation.manager
            ):
                taken, batch = rights.adding(taken, batch), []
                yield
    return rights.adding(taken, batch)


def assignments_of(placed: Sequence[Allocation]) -> list[Assignment]:
    return [Assignment(e.task, e.node, e.devices, e.workload, e.terms) for e in placed]
