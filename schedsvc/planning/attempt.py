"""One attempt to place one workload: its minimum, then its extras. Every planner uses it."""

from collections.abc import Iterable

from schedsvc.model.allocation import Allocation, Assignment
from schedsvc.model.base import Steps
from schedsvc.model.budget import Budget
from schedsvc.model.rejection import Rejection, Remedy, Summary
from schedsvc.placement.rules import Rules
from schedsvc.planning import gangs
from schedsvc.planning.placer import Placer
from schedsvc.planning.preemption.eviction import Eviction, NoRoom, PreemptionOptions
from schedsvc.planning.work import Failure, Work
from schedsvc.state.draft import Draft

GANG_WAITS = Rejection(
    "gang", "gang_waiting", "the rest of the gang waits for room", remedy=Remedy.TIME
)


class Attempt:
    """Call `place_minimum`. If that succeeds, call `place_extra` while there are `extras`."""

    def __init__(self, draft: Draft, rules: Rules, work: Work, budget: Budget) -> None:
        self.work = work
        self.placed: list[Allocation] = []
        self.evicted: list[Allocation] = []
        self.extras: gangs.Extras | None = None
        self._draft = draft
        self._placer = Placer(rules, work.manager, budget, avoided=work.avoided)

    @property
    def left_over(self) -> list[tuple[Iterable[Assignment], Summary]]:
        """Extras that found no place."""
        return [] if self.extras is None else self.extras.left_over

    def place_minimum(self, rights: PreemptionOptions | None) -> Steps[Failure | None]:
        """With rights it may evict. On a failure the draft is as it was."""
        work = self.work
        if shortage := work.shortage():
            return Failure(shortage)
        if work.waits_for_room:
            return Failure(Summary(cause=GANG_WAITS))
        if work.needed:
            result = yield from gangs.place_minimum(self._draft, self._placer, work)
            if not isinstance(result, Summary):
                self.placed += result
            elif rights is None or not self._may_evict(result, rights):
                return Failure(result)
            elif failure := (yield from self._evict(result, rights)):
                return failure
        if work.runs is not None or len(work.members) > work.needed:
            self.extras = gangs.Extras(work, self.placed)
        return None

    def _may_evict(self, reason: Summary, rights: PreemptionOptions) -> bool:
        """The reason of a workload with a topology speaks of one domain only."""
        work, is_hopeless = self.work, reason.cause and reason.cause.remedy is Remedy.NONE
        elsewhere = work.tree.has_topology and reason.nodes > 0 and not is_hopeless
        could_help = reason.remedy is Remedy.EVICTION or elsewhere
        if work.terms.never_preempts:  # It may still wait for room that is being released.
            could_help &= bool(self._draft.cluster.stopping) and not rights.can_stay_pending
        return could_help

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

    def place_extra(self) -> Steps[None]:
        """Gives the next of the extras its turn: one task, or the minimum of one subgroup."""
        assert self.extras
        unit = self.extras.next_unit(self._draft)
        result = yield from self.extras.place(self._draft, self._placer, unit)
        if not isinstance(result, Summary):
            self.placed += result
        self.extras.settle(self._draft, unit, result)
        yield

    def place_extras(self) -> Steps[None]:
        while self.extras:
            yield from self.place_extra()
