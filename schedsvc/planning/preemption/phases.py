"""One preemption, from the top down."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from schedsvc.model.allocation import Allocation
from schedsvc.model.base import Steps
from schedsvc.model.rejection import Remedy
from schedsvc.model.task import Shape
from schedsvc.placement.quota import bounds_of, over_quota
from schedsvc.planning import demand
from schedsvc.planning.gangs import kinds_of
from schedsvc.planning.likeness import traits_of
from schedsvc.planning.placer import Placer
from schedsvc.planning.preemption import search, shortlist, whole_gang
from schedsvc.planning.preemption.bounds import Bounds
from schedsvc.planning.preemption.candidates import Candidates, candidates_for
from schedsvc.planning.preemption.commit import Preemption, preemption_of, without_victims
from schedsvc.planning.preemption.findings import (
    DELAYED,
    NO_VICTIMS,
    VICTIMS_OVERDUE,
    NoRoom,
    explain,
)
from schedsvc.planning.preemption.harm import Grade, capacity_in
from schedsvc.planning.preemption.rights import Leeway, rights_of
from schedsvc.planning.preemption.shortlist import Shortlist
from schedsvc.planning.preemption.way import RoomRequest, SearchContext, Way
from schedsvc.planning.shares import FairShares
from schedsvc.planning.work import Work
from schedsvc.state.draft import Draft

_BUDGET_PER_POLISH = 12
"""A search may spend this part of what is left on bettering an answer that it has."""
_BUDGET_PER_RESCUE = 40


@dataclass(frozen=True)
class PreemptionOptions:
    """How a planner may make room. It serves one request or pass."""

    shares: FairShares
    can_stay_pending: bool = False
    """Work that could evict nobody is then not tied to room that is still being released."""
    shortlists: dict[Hashable, Shortlist | None] = field(default_factory=dict)


def find_room(
    draft: Draft, placer: Placer, work: Work, options: PreemptionOptions
) -> Steps[Preemption | NoRoom]:
    """For work whose minimum does not fit. It leaves the draft as it is."""
    placer = placer.waiting(placer.nomination or draft.next_id())
    request = yield from _request(draft, placer, work)
    candidates = yield from _candidates(request, options.shares)
    if placed := (yield from _in_released_room(request, placer, candidates, options)):
        return without_victims(work, placed)
    if isinstance(candidates, NoRoom):
        return candidates
    rights, key = candidates.rights, shortlist.key_of(request, candidates)
    if way := (
        yield from _on_a_shortlist(request, placer, candidates, options.shortlists.get(key))
    ):
        return (yield from preemption_of(rights, placer, way, Leeway()))
    if not (yield from candidates.gather(request.rows_of_victims)):
        return explain(rights, candidates.residents, candidates.notes, had_candidates=False)
    for phase in (_by_moves_alone, _down_to_quotas, _across_a_quota):
        if way := (yield from phase(request, placer, candidates)):
            if key and phase is _down_to_quotas:  # It pays from the second such task on.
                listed = key in options.shortlists and shortlist.shortlist_after(
                    request, candidates, way
                )
                options.shortlists[key] = listed or None
            leeway = Leeway(crosses_quota=phase is _across_a_quota)
            way = yield from _evened_out(request, placer, candidates, way, leeway)
            return (yield from preemption_of(rights, placer, way, leeway))
    return explain(rights, candidates.residents, candidates.notes, had_candidates=True)


def _request(draft: Draft, placer: Placer, work: Work) -> Steps[RoomRequest]:
    """What the work asks for, and where it could have it."""
    cluster, kinds, rows = draft.cluster, (yield from kinds_of(draft, placer, work.members)), []
    for kind in kinds:
        reach = demand.reach_of(cluster, placer.rules, kind[0].task.shape)
        rows.append(reach.rows & demand.could_pass(cluster, placer.checks(draft, kind[0])))
        yield
    traits = traits_of(cluster, placer.rules, (kind[0].task.shape for kind in kinds))
    has_limits = any(each.yields_to_eviction for each in bounds_of(cluster, work.terms))
    rescue = placer.budget.part(placer.budget.left // _BUDGET_PER_RESCUE)
    return RoomRequest(draft, work, kinds, rows, traits.reads_other_nodes or has_limits, rescue)


def _candidates(request: RoomRequest, shares: FairShares) -> Steps[Candidates | NoRoom]:
    """Whether it may evict at all, what its queue is due, and who could be a victim."""
    draft, work = request.draft, request.work
    if work.terms.never_preempts:
        return NoRoom(NO_VICTIMS)
    record = draft.cluster.workloads.get(work.name)
    if record and record.evicts_after_ms > draft.now_ms:
        return NoRoom(VICTIMS_OVERDUE, record.evicts_after_ms)
    if record and (until_ms := record.enqueue_ms + work.terms.preemption_delay_ms) > draft.now_ms:
        return NoRoom(DELAYED, until_ms)
    shapes: Counter[Shape] = Counter()
    for kind in reversed(request.kinds):  # The minimum, if it were made up of the easiest members.
        shapes[kind[0].task.shape] += min(len(kind), work.needed - shapes.total())
    rights = yield from rights_of(draft, work, list(shapes.items()), shares)
    refusal = over_quota(draft.cluster, work.terms, rights.least_charge)
    if refusal and refusal.remedy is not Remedy.EVICTION:
        return NoRoom(refusal)
    return (yield from candidates_for(rights, request.rows_of_victims))


def _in_released_room(
    request: RoomRequest,
    placer: Placer,
    candidates: Candidates | NoRoom,
    options: PreemptionOptions,
) -> Steps[list[Allocation] | None]:
    """Room that work is already leaving needs no victims."""
    draft = request.draft
    if not draft.cluster.stopping or (
        request.is_lone and not placer.best(draft, request.kinds[0][0])
    ):
        return None
    if options.can_stay_pending:
        if isinstance(candidates, NoRoom):
            return None
        # A borrower that took the room that entitled work waits for would be evicted at once.
        if not (
            candidates.notes.is_entitled or (yield from candidates.gather(request.rows_of_victims))
        ):
            return None
    return (yield from whole_gang.fit(request, placer, draft.trial()))


def _on_a_shortlist(
    request: RoomRequest, placer: Placer, candidates: Candidates, listed: Shortlist | None
) -> Steps[Way | None]:
    """Where an earlier task of the same request has already looked at every node."""
    rows = listed.rows_now(candidates) if listed else None
    if listed is None or rows is None or not (yield from candidates.gather(rows)):
        return None
    few = request._replace(rows=[request.rows[0] & rows])
    way = yield from _down_to_quotas(few, placer, candidates)
    return way if way and listed.proves_best(way) and _is_even(candidates, way, Leeway()) else None


def _by_moves_alone(
    request: RoomRequest, placer: Placer, candidates: Candidates
) -> Steps[Way | None]:
    """Every victim is placed again, so neither quotas nor shares have a say."""
    rights = candidates.rights
    if not (
        candidates.columns.is_movable.any() and candidates.has_room_in_total(request.kinds, {})
    ):
        return None
    if over_quota(rights.cluster, request.work.terms, rights.least_charge):
        return None
    return (yield from _least_harmful(request, _halved(placer), candidates, Leeway(), [0]))


def _down_to_quotas(
    request: RoomRequest, placer: Placer, candidates: Candidates
) -> Steps[Way | None]:
    """Moves, reclaim and preemption in any mix, which take no queue under its quota."""
    placer = _halved(placer) if candidates.lenders else placer
    return _least_harmful(request, placer, candidates, Leeway(), candidates.standings())


def _across_a_quota(
    request: RoomRequest, placer: Placer, candidates: Candidates
) -> Steps[Way | None]:
    """The last resort of entitled work: its last victim from a queue may be too large."""
    if not candidates.notes.met_a_quota:
        return None
    leeway = Leeway(crosses_quota=True)
    return (yield from _least_harmful(request, placer, candidates, leeway, candidates.standings()))


def _evened_out(
    request: RoomRequest, placer: Placer, candidates: Candidates, way: Way, leeway: Leeway
) -> Steps[Way]:
    """A queue is the furthest over its share only until it has given enough. Where several are
    over, the victims are spread among them if that stops no more capacity."""
    if not _is_even(candidates, way, leeway):
        even = leeway._replace(keeps_shares=True)
        last = max(candidates.last_lender, way.taken.grade.standing)
        standings = [each for each in candidates.standings() if each <= last]
        other = yield from _least_harmful(request, placer, candidates, even, standings)
        if other and capacity_in(other.taken.harm) <= capacity_in(way.taken.harm):
            return other
    return way


def _is_even(candidates: Candidates, way: Way, leeway: Leeway) -> bool:
    even = leeway._replace(keeps_shares=True)
    return candidates.lenders < 2 or candidates.rights.allows(way.taken, way.usage, even)


def _halved(placer: Placer) -> Placer:
    """So that a phase that finds nothing leaves the next one its chance."""
    return placer.limited(placer.budget.left // 2)


def _least_harmful(
    request: RoomRequest,
    placer: Placer,
    candidates: Candidates,
    leeway: Leeway,
    standings: Sequence[int],
) -> Steps[Way | None]:
    """Under the lowest ceiling that allows any way: on queues first, and then on priorities."""
    contexts: dict[Grade, SearchContext | None] = {}

    def context_for(ceiling: Grade) -> SearchContext | None:
        """None if arithmetic rules it out."""
        if ceiling not in contexts:
            polish = placer.budget.part(placer.budget.left // _BUDGET_PER_POLISH)
            bounds = Bounds(candidates, ceiling)
            context = SearchContext(request, placer, candidates, leeway, polish, ceiling, bounds)
            contexts[ceiling] = context if search.is_conceivable(context) else None
        return contexts[ceiling]

    def under(ceiling: Grade) -> Steps[Way | None]:
        context = context_for(ceiling)
        return context and (yield from search.least_harmful(context))

    def at(standing: int) -> Steps[Way | None]:
        return _lowest(
            candidates.seniorities(standing),
            lambda seniority: context_for(Grade(standing, seniority)) is not None,
            lambda seniority: under(Grade(standing, seniority)),
            lambda way: way.taken.grade.seniority,
        )

    def is_conceivable(standing: int) -> bool:
        return any(
            context_for(Grade(standing, top)) for top in candidates.seniorities(standing)[-1:]
        )

    return _lowest(standings, is_conceivable, at, lambda way: way.taken.grade.standing)


def _lowest(
    levels: Sequence[int],
    is_conceivable: Callable[[int], bool],
    attempt: Callable[[int], Steps[Way | None]],
    level_of: Callable[[Way], int],
) -> Steps[Way | None]:
    """The way of the lowest level that has one. Each level allows all that those before it do."""
    best, low, high = None, bisect_left(levels, True, key=is_conceivable), len(levels)
    # The lowest that is conceivable is most often enough; if not, the highest says whether any is.
    probes = [high - 1, low]
    while low < high:
        probe = probes.pop() if probes else (low + high) // 2
        if way := (yield from attempt(levels[probe])):
            best, high = way, min(bisect_left(levels, level_of(way)), probe)
        else:
            low = probe + 1
    return best
