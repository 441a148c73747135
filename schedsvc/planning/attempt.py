"""One attempt to place one workload: its minimum, then its extras. Every planner uses it."""

from collections import deque

from msgspec.structs import replace

from schedsvc.model.allocation import Allocation, Assignment, State
from schedsvc.model.base import Steps
from schedsvc.model.budget import Budget
from schedsvc.model.rejection import Rejection, Remedy, Summary
from schedsvc.model.task import Shape
from schedsvc.placement.rules import Rules
from schedsvc.placement.verify import NAME_TAKEN
from schedsvc.planning import topology
from schedsvc.planning.gangs import Kind, kinds_of, place_together
from schedsvc.planning.placer import Placer
from schedsvc.planning.preemption.eviction import Eviction, NoRoom, PreemptionOptions
from schedsvc.planning.work import Failure, Work
from schedsvc.state.draft import Draft

TOO_FEW = Rejection(
    "gang", "gang_incomplete", "the gang has fewer tasks than its minimum", remedy=Remedy.TIME
)
GANG_WAITS = Rejection(
    "gang", "gang_waiting", "the rest of the gang waits for room", remedy=Remedy.TIME
)


class Attempt:
    def __init__(self, draft: Draft, rules: Rules, work: Work, budget: Budget) -> None:
        self.work = work
        self.placed: list[Allocation] = []
        self.evicted: list[Allocation] = []
        self.left_over: list[tuple[Assignment, Summary]] = []
        """Extras that found no place."""
        self.extras: deque[Assignment] = deque()
        self._draft = draft
        self._placer = Placer(rules, work.manager, budget, avoided=work.avoided)
        self._surroundings: list[Placer] = []
        self._misfits: dict[Shape, Summary] = {}

    def place_minimum(self, rights: PreemptionOptions | None) -> Steps[Failure | None]:
        """With rights it may evict. On a failure the draft is as it was."""
        work = self.work
        if work.needed > len(work.members):
            known = len(work.members) + (work.terms.min_tasks or 0) - work.needed
            detail = f"{known} of {work.terms.min_tasks} are here"
            return Failure(Summary(cause=TOO_FEW.because(detail)))
        waiting = sum(member.state is State.WAITING for member in work.live)
        if waiting and (work.terms.min_tasks or 1) > max(len(work.live) - waiting, 1):
            return Failure(Summary(cause=GANG_WAITS))
        # The first member chooses the domain, even if it is not needed for the minimum.
        needed = work.needed or int(work.topology is not None and not work.live)
        if needed:
            result = yield from self._place_together(needed)
            if not isinstance(result, Summary):
                self.placed += result
            elif rights is None or not self._may_evict(result, rights):
                return Failure(result)
            elif failure := (yield from self._evict(result, rights)):
                return failure
        self._list_extras()
        return None

    def _may_evict(self, reason: Summary, rights: PreemptionOptions) -> bool:
        """The reason of a workload with a topology speaks of one domain only."""
        work = self.work
        could_help = reason.remedy is Remedy.EVICTION or bool(work.topology and reason.nodes)
        if work.terms.never_preempts:  # It may still wait for room that is being released.
            could_help &= bool(self._draft.cluster.stopping) and not rights.can_stay_pending
        return could_help and work.needed > 0

    def _evict(self, reason: Summary, rights: PreemptionOptions) -> Steps[Failure | None]:
        result = yield from Eviction(self._draft, self._placer, self.work, rights).make_room()
        if isinstance(result, NoRoom):
            finding = None if self.work.terms.never_preempts else result.finding
            return Failure(reason, finding, result.retry_ms)
        self.placed += result.placed
        self.evicted += result.evicted
        # Extras must not start before the minimum does.
        self._placer = self._placer.waiting(result.placed[0].nomination)
        return None

    def _place_together(self, needed: int) -> Steps[list[Allocation] | Summary]:
        draft, placer, work = self._draft, self._placer, self.work
        if len(work.members) == 1 and work.topology is None:
            result = placer.place(draft, work.members[0])
            yield
            if isinstance(result, Allocation):
                return [result]
            return placer.explain(draft, work.members[0], result)
        kinds = yield from kinds_of(draft, placer, work.members)
        if work.topology is None:
            return (yield from place_together(draft, placer, kinds, needed))
        return (yield from self._place_close(kinds, needed))

    def _place_close(self, kinds: list[Kind], needed: int) -> Steps[list[Allocation] | Summary]:
        """Of the domains that could take the most members, the tightest is tried first."""
        draft, placer, work = self._draft, self._placer, self.work
        assert work.topology is not None
        for level in topology.levels_of(draft.cluster, work.topology):
            sizes = yield from level.capacities(draft, placer, kinds)
            codes = level.open_to(draft.cluster, work.live)
            codes.sort(key=lambda code: (-sizes[code][0], sizes[code][1]))
            for code in codes:
                if sizes[code][0] >= needed:
                    inside = placer.inside(level.fence(code))
                    result = yield from place_together(draft, inside, kinds, needed)
                    if isinstance(result, list):
                        return result
        key = work.topology.required_level
        if not key:
            return (yield from place_together(draft, placer, kinds, needed))
        nearest = placer.inside(level.fence(codes[0]) if codes else level.nowhere())
        result = yield from place_together(draft, nearest, kinds, needed)
        if isinstance(result, Summary) and result.nodes:
            detail = result.cause.detail if result.cause else ""
            cause = Rejection("topology", "no_domain_fits", f"no {key} has room", key, Remedy.TIME)
            return replace(result, cause=cause.because(detail and f"in the best, {detail}"))
        return result

    def _list_extras(self) -> None:
        work = self.work
        if len(work.members) > work.needed:
            own = [each for each in self.placed if each.workload == work.name]
            done = {(each.task.key, each.task.canary) for each in own}
            self.extras += (m for m in work.members if (m.task.key, m.task.canary) not in done)
            self._surroundings = topology.surroundings(
                self._draft.cluster, self._placer, work.topology, [*work.live, *own]
            )

    def place_extra(self) -> None:
        """Deals with the next of `extras`."""
        member = self.extras.popleft()
        shape = member.task.shape
        reason = self._misfits.get(shape)
        if reason is None:
            refusal = None
            for placer in self._surroundings:
                result = placer.place(self._draft, member)
                if isinstance(result, Allocation):
                    self.placed.append(result)
                    return
                refusal = result
            reason = placer.explain(self._draft, member, refusal)
            if reason.code != NAME_TAKEN.code:
                self._misfits[shape] = reason
        self.left_over.append((member, reason))

    def place_extras(self) -> Steps[None]:
        while self.extras:
            self.place_extra()
            yield
