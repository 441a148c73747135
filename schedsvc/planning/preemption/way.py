"""Tries a set of victims on a fork."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from schedsvc.model.allocation import Allocation, Assignment, State
from schedsvc.model.base import Steps
from schedsvc.model.budget import Budget
from schedsvc.placement.gangs import to_place
from schedsvc.placement.traits import Traits
from schedsvc.planning import demand
from schedsvc.planning.gangs import Kind
from schedsvc.planning.placer import Placer
from schedsvc.planning.preemption.bounds import Bounds
from schedsvc.planning.preemption.candidates import Candidates
from schedsvc.planning.preemption.harm import Grade
from schedsvc.planning.preemption.rights import Leeway, Rights
from schedsvc.planning.preemption.victims import NOBODY, Holding, Victim, VictimSet
from schedsvc.planning.work import Work
from schedsvc.state.draft import Draft
from schedsvc.state.table import Mask

_VICTIMS_PER_STEP = 64


class Way(NamedTuple):
    """A trial from which victims have gone, and in which work has been placed in their room."""

    trial: Draft
    taken: VictimSet = NOBODY
    placed: tuple[Allocation, ...] = ()
    """In the order of their placement, with the victims that are moved."""
    members: tuple[Allocation, ...] = ()
    """Those that are the work's own."""
    usage: Holding = Holding()
    """What those are charged."""


class RoomRequest(NamedTuple):
    """The work that room is sought for, and where it could have it."""

    draft: Draft
    work: Work
    kinds: Sequence[Kind]
    rows: Sequence[Mask]
    """By kind: the nodes that nothing but other work keeps it from."""
    reaches_far: bool
    """Victims could help from other nodes than the one that a member goes to."""
    rescue: Budget
    """What may go into trying sets of victims blindly, once the ordinary search has failed."""

    @property
    def rows_of_victims(self) -> Mask:
        """The nodes on which victims could be of use."""
        rows: Mask = np.logical_or.reduce(self.rows) | self.reaches_far
        return rows

    @property
    def is_lone(self) -> bool:
        """Whether one task is to be placed, with no choice of which."""
        is_plain = len(self.work.members) == 1 or not self.work.subgroups
        return self.work.needed == 1 and len(self.kinds) == 1 and is_plain


class SearchContext(NamedTuple):
    """All that stays the same during one search."""

    request: RoomRequest
    placer: Placer
    candidates: Candidates
    leeway: Leeway
    polish: Budget
    """The part of the placer's budget that may go into bettering an answer."""
    ceiling: Grade
    bounds: Bounds

    @property
    def rights(self) -> Rights:
        return self.candidates.rights

    def traits(self, kind: Kind) -> Traits:
        return self.placer.compiled(kind[0]).traits(self.rights.cluster)

    def can_share_a_step(self, kind: Kind) -> bool:
        """Whether arithmetic can tell what several of its members lack on one node."""
        has_fixed_size = demand.has_fixed_size(self.placer.compiled(kind[0]))
        return has_fixed_size and not self.traits(kind).order_matters

    def spend(self, units: int, has_answer: bool) -> bool:
        """Says whether the search may go on."""
        if has_answer:
            return self.polish.spend(units)
        if not self.placer.budget.spend(units):
            self.candidates.notes.was_cut_short = True
        return self.placer.budget.left >= 0

    def taking(self, taken: VictimSet, victims: Iterable[Victim]) -> VictimSet | None:
        """The set with these too, and with what must go with them. None if it may not go."""
        candidates, rights, batch = self.candidates, self.rights, list[Victim]()
        for wanted in victims:
            lead = wanted.members[0]
            if (
                rights.eligibility.gang_of(lead.allocation.workload, lead.allocation.manager)
                is None
            ):
                batch.append(wanted)
                continue
            if wanted.id not in taken.by_id:
                # What it drags along depends on what its gang has lost so far.
                victim = candidates.victim(lead, wanted.is_moved, self.ceiling, taken)
                if victim is None:
                    return None
                taken = rights.adding(taken, [victim])
        taken = rights.adding(taken, batch) if batch else taken
        if refusal := rights.refusal(taken):
            candidates.notes.refusal = candidates.notes.refusal or refusal
            candidates.notes.was_denied = True
            return None
        credit_standing = candidates.credit_standing
        with_credit = credit_standing is not None and self.ceiling.standing >= credit_standing
        is_allowed = self.is_allowed(lambda leeway: rights.could_allow(taken, leeway, with_credit))
        return taken if is_allowed else None

    def is_allowed(self, test: Callable[[Leeway], bool]) -> bool:
        """Notes a denial, and whether crossing a quota would have helped."""
        if test(self.leeway):
            return True
        notes = self.candidates.notes
        notes.was_denied = True
        notes.met_a_quota = notes.met_a_quota or test(self.leeway._replace(crosses_quota=True))
        return False


def without(draft: Draft, victims: Iterable[Allocation]) -> Steps[Draft]:
    """A trial whose room later is as if they had been told to stop."""
    trial, keys = draft.trial(), list(dict.fromkeys([each.id for each in victims]))
    for start in range(0, len(keys), _VICTIMS_PER_STEP):
        present = map(trial.cluster.allocations.get, keys[start : start + _VICTIMS_PER_STEP])
        trial.apply_all([(each, _left_behind(trial, each)) for each in present if each])
        yield
    return trial


def _left_behind(trial: Draft, victim: Allocation) -> Allocation | None:
    """A claim without users would stay charged, so its user stays, as stopping."""
    if not victim.task.shape.claims:
        return None
    return replace(victim, state=State.STOPPING, revision=trial.revision)


def allocations_of(victims: Iterable[Victim]) -> list[Allocation]:
    return [member.allocation for victim in victims for member in victim.members]


def unplaced(allocation: Allocation) -> Assignment:
    return Assignment(allocation.task, "", (), allocation.workload, to_place(allocation.terms))


def completed(
    context: SearchContext,
    before: Way,
    trial: Draft,
    taken: VictimSet,
    members: Sequence[Allocation],
) -> Steps[Way | None]:
    """A step in which these members have been placed, if the promises allow it and all the victims
    that it moves find another place."""
    usage = context.rights.usage(trial.cluster, members, before.usage)
    if not context.is_allowed(partial(context.rights.allows, taken, usage)):
        return None
    moving = [each for each in taken.victims[len(before.taken.victims) :] if each.is_moved]
    placer, placed = context.placer.anywhere(), [*before.placed, *members]
    for victim in sorted(allocations_of(moving), key=_largest_first):
        result = placer.place(trial, unplaced(victim))
        yield
        if not isinstance(result, Allocation):
            return None
        placed.append(result)
    return Way(trial, taken, tuple(placed), (*before.members, *members), usage)


def _largest_first(victim: Allocation) -> tuple[int, list[int], str]:
    devices = sum(grant.quota_milli for grant in victim.devices)
    return -devices, [-amount for _, amount in victim.task.shape.resources], victim.id


def placed_as_before(
    context: SearchContext, trial: Draft, members: Sequence[Allocation]
) -> Steps[list[Allocation] | None]:
    """On the same nodes, and on the same devices if those are free. A failure spoils the trial."""
    placed = []
    for each in members:
        result = context.placer.put(trial, unplaced(each), each.node, each.devices)
        if each.devices and not isinstance(result, Allocation):
            result = context.placer.put(trial, unplaced(each), each.node)
        yield
        if not isinstance(result, Allocation):
            return None
        placed.append(result)
    return placed
