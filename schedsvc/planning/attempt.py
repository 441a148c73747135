"""One attempt to place one workload: its minimum, then its extras. Every planner uses it."""

from collections.abc import Hashable, Iterable

from schedsvc.model.allocation import Allocation, Assignment
from schedsvc.model.base import Steps
from schedsvc.model.budget import Budget
from schedsvc.model.rejection import Rejection, Remedy, Summary
from schedsvc.placement.rules import Rules
from schedsvc.planning import gangs
from schedsvc.planning.model_fence import find_preferred_room, place_on_preferred
from schedsvc.planning.placer import Placer
from schedsvc.planning.preemption.commit import Preemption, Room, commit_preemption
from schedsvc.planning.preemption.findings import NoRoom
from schedsvc.planning.preemption.phases import PreemptionOptions
from schedsvc.planning.work import Failure, Work, runs_of
from schedsvc.state.draft import Draft

GANG_WAITS = Rejection(
    "gang", "gang_waiting", "the rest of the gang waits for room", remedy=Remedy.TIME
)


class Attempt:
    """Call `place_minimum`. If that succeeds, call `place_extra` while there are `extras`."""

    def __init__(
        self, draft: Draft, rules: Rules, work: Work, budget: Budget, nomination: str = ""
    ) -> None:
        """With a `nomination`, all that it places waits."""
        self.work = work
        self.placed: list[Allocation] = []
        self.rooms: list[Room] = []
        """The preemptions that some of those are part of."""
        self.extras: gangs.Extras | None = None
        self._draft = draft
        self._placer = Placer(
            rules, work.manager, budget, nomination=nomination, avoided=work.avoided
        )
        self._rights: PreemptionOptions | None = None
        self._no_room: NoRoom | None = None
        self._searched_in_vain: set[Hashable] = set()

    @property
    def evicted(self) -> list[Allocation]:
        return [victim for room in self.rooms for victim in room.evicted]

    @property
    def left_over(self) -> list[tuple[Iterable[Assignment], Summary]]:
        """Extras that found no place."""
        return [] if self.extras is None else self.extras.left_over

    def place_minimum(self, rights: PreemptionOptions | None) -> Steps[Failure | None]:
        """With rights it may evict. On a failure the draft is as it was."""
        work, self._rights = self.work, rights
        if shortage := work.shortage():
            return Failure(shortage)
        if work.waits_for_room:
            return Failure(Summary(cause=GANG_WAITS))
        if work.needed:
            result = yield from place_on_preferred(self._draft, self._placer, work)
            if isinstance(result, Summary):
                result = yield from self._by_evicting(work, result)
            if isinstance(result, Summary):
                return self.failure(result)
            self.placed += result
            if result[0].nomination:  # Extras must not start before the minimum does.
                self._placer = self._placer.waiting(result[0].nomination)
        if work.runs is not None or len(work.members) > work.needed:
            runs = work.runs or (yield from runs_of(work.members))
            self.extras = gangs.Extras(work, runs, self.placed)
        return None

    def failure(self, reason: Summary) -> Failure:
        """With what the search for victims found, if there was one."""
        if self._no_room is None or self.work.terms.never_preempts:
            return Failure(reason)
        return Failure(reason, *self._no_room)

    def _may_evict(self, reason: Summary, rights: PreemptionOptions) -> bool:
        """The reason of a workload with a topology speaks of one domain only."""
        work, is_hopeless = self.work, reason.cause and reason.cause.remedy is Remedy.NONE
        elsewhere = work.tree.has_topology and reason.nodes > 0 and not is_hopeless
        could_help = reason.remedy is Remedy.EVICTION or elsewhere
        if work.terms.never_preempts:  # It may still wait for room that is being released.
            could_help &= bool(self._draft.cluster.stopping) and not rights.can_stay_pending
        return could_help

    def _by_evicting(self, work: Work, reason: Summary) -> Steps[list[Allocation] | Summary]:
        """The placements, with those of moved victims, or else the same reason."""
        draft, placer, rights = self._draft, self._placer, self._rights
        request = work.goal, frozenset(member.task.shape for member in work.members)
        if not (rights and self._may_evict(reason, rights)) or request in self._searched_in_vain:
            return reason
        result: Preemption | Room | NoRoom = yield from find_preferred_room(
            draft, placer, work, rights
        )
        if isinstance(result, Preemption):
            result = yield from commit_preemption(draft, result, rights.shares, placer.nomination)
        if isinstance(result, NoRoom):
            self._no_room = result
            self._searched_in_vain.add(request)
            return reason
        self.rooms.append(result)
        return result.placed

    def place_extra(self) -> Steps[None]:
        """Gives the next of the extras its turn: one task, or the minimum of one subgroup."""
        assert self.extras
        unit = self.extras.next_unit(self._draft)
        result = yield from self.extras.place(self._draft, self._placer, unit)
        if isinstance(result, Summary) and not unit.terms.never_preempts:
            result = yield from self._by_evicting(unit, result)
        if not isinstance(result, Summary):
            self.placed += result
        self.extras.settle(self._draft, unit, result)
        yield

    def place_extras(self) -> Steps[None]:
        while self.extras:
            yield from self.place_extra()
