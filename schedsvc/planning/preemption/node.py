"""The best victims for some members on one node: branch and bound over sets of victims.

The checks say what the node lacks. Each step picks a victim that could give some of it, and tries
first with that victim and then without. A set that meets the arithmetic is tried on a fork, and if
a check still objects, those in its way are the next to choose from.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from schedsvc.model.allocation import Allocation, Assignment
from schedsvc.model.base import Steps
from schedsvc.model.rejection import Rejection, Remedy
from schedsvc.placement.quota import Bound, bounds_of
from schedsvc.placement.shortfall import Lack
from schedsvc.planning import demand
from schedsvc.planning.preemption.gaps import Choice, Gaps, Remainder
from schedsvc.planning.preemption.stability import is_stable
from schedsvc.planning.preemption.victims import Victim, VictimSet
from schedsvc.planning.preemption.way import SearchContext, Way, allocations_of, completed, without
from schedsvc.planning.residents import Resident, resident_of
from schedsvc.state.draft import Draft

_VICTIMS_PER_UNIT = 8
_SPARE_PAYERS = 16
_SHARE_OF_BUDGET = 8
"""One node may use up this part of what is left, so that it cannot starve the others."""
_LEAST_UNITS = 200


class _FailedTrial(NamedTuple):
    """A trial in which a member was rejected."""

    trial: Draft
    member: Assignment
    rejection: Rejection


class NodeSearch:
    """The next step of a way: room for these members, which are alike, on this node."""

    def __init__(
        self, context: SearchContext, way: Way, node: str, members: Sequence[Assignment]
    ) -> None:
        self._context, self._way, self._node, self._members = context, way, node, members
        self._victims: list[Victim] = []
        self._numbers: dict[str, list[int]] = {}
        """By allocation id: the victims that it is a member of."""
        cluster = way.trial.cluster
        self._row = cluster.table().rows[node]
        self._here = {e.allocation.id: e for e in context.candidates.residents.on_row[self._row]}
        checks, state = context.placer.compiled(members[0]).checks, cluster.nodes[node]
        self._gaps = Gaps(self._victims)
        for check in checks:
            for lack in check.shortfalls(cluster, state, len(members)):
                self._gaps.add(lack, self._numbers_by_id, moves_help=True)
        for lack in self._over_limits():
            self._gaps.add(lack, self._numbers_by_id, moves_help=False)

    def best(self, limit: int, has_answer: bool, is_last: bool) -> Steps[Way | None]:
        """The way that adds the least harm, if that is under the limit. `is_last` says that it
        places all the members that are left."""
        context, before, best = self._context, self._way.taken.harm, None
        units, stack = 1 + len(self._victims) // _VICTIMS_PER_UNIT, [Choice(self._way.taken)]
        allowed = max(context.placer.budget.left // _SHARE_OF_BUDGET, _LEAST_UNITS)
        stop_at = context.placer.budget.spent + allowed
        while stack and context.spend(units, has_answer or best is not None):
            if context.placer.budget.spent > stop_at:
                context.candidates.notes.was_cut_short = True
                break
            choice = stack.pop()
            remainder = self._gaps.assess(choice)
            yield
            if choice.taken.harm - before + remainder.floor >= limit:
                continue
            if remainder.floor:
                stack += self._branches(choice, remainder)
                continue
            context.spend(len(choice.taken.by_id) - len(self._way.taken.by_id), has_answer)
            result = yield from self._try(choice.taken)
            if isinstance(result, _FailedTrial):
                stack += yield from self._past_the_obstacle(choice, result)
            elif result is None:
                stack += self._with_one_move_less(choice)
            elif not is_last or (yield from is_stable(context, result)):
                best, limit = result, result.taken.harm - before
        return best

    # What the node lacks.

    def _over_limits(self) -> Iterator[Lack]:
        """Work on any node may be evicted to keep a queue's limits."""
        cluster, member, context = self._way.trial.cluster, self._members[0], self._context
        bounds = [each for each in bounds_of(cluster, member.terms) if each.yields_to_eviction]
        if bounds:
            rules, node = context.placer.rules, cluster.nodes[self._node]
            charge = demand.least_charge_on(
                cluster, rules, member.task.shape, node, len(self._members)
            )
            for bound in bounds:
                if bound.is_passed_by(charge):
                    excess = bound.needed(charge) - bound.left
                    yield Lack.of(excess, self._payers(bound, excess))

    def _payers(self, bound: Bound, excess: int) -> dict[str, int]:
        """Those on the node, enough of the others, and some more to choose from."""
        context, gives = self._context, dict[str, int]()

        def add(resident: Resident) -> int:
            if not bound.is_eased_by(context.rights.cluster, resident.allocation.terms):
                return 0
            for victim in map(self._victims.__getitem__, self._numbers_of(resident)):
                if not victim.is_moved:
                    gives.update((e.allocation.id, bound.needed(e.charge)) for e in victim.members)
            return gives.get(resident.allocation.id, 0)

        for resident in self._here.values():
            add(resident)
        total = count = 0
        for resident in context.bounds.residents(context.bounds.payers(bound, excess)):
            if total >= excess and (count := count + 1) > _SPARE_PAYERS:
                break
            total += add(resident)
        return gives

    def _numbers_of(self, resident: Resident) -> list[int]:
        """The victims that it could be, each numbered when it is first seen."""
        key, context, taken = resident.allocation.id, self._context, self._way.taken
        if key not in self._numbers:
            self._numbers[key] = []
            victims = context.candidates.victims(resident, context.ceiling, taken)
            for victim in () if key in taken.by_id else victims:
                for each in victim.members:
                    self._numbers.setdefault(each.allocation.id, []).append(len(self._victims))
                self._victims.append(victim)
        return self._numbers[key]

    def _numbers_by_id(self, key: str) -> list[int]:
        if key in self._numbers:
            return self._numbers[key]
        if key in self._here:
            return self._numbers_of(self._here[key])
        cluster = self._context.rights.cluster
        allocation = cluster.allocations.get(key)
        return self._numbers_of(resident_of(cluster, allocation)) if allocation else []

    # The branches.

    def _branches(self, choice: Choice, remainder: Remainder) -> Iterator[Choice]:
        """The one to be tried first comes last."""
        if not remainder.forced:
            yield choice._replace(
                passed_over=choice.passed_over | self._no_better_than(remainder.next)
            )
        yield from self._taking(choice, remainder.forced or [remainder.next])

    def _taking(self, choice: Choice, numbers: Iterable[int]) -> Iterator[Choice]:
        victims = [self._victims[number] for number in numbers]
        are_distinct = len({each.id for each in victims}) == len(victims)  # Not moved and evicted.
        if are_distinct and (taken := self._context.taking(choice.taken, victims)):
            yield choice._replace(taken=taken)

    def _with_one_move_less(self, choice: Choice) -> Iterator[Choice]:
        """The same room, with the last of the moved evicted instead. The other branches would come
        to that too, but only after every set of more moves. Nothing goes on from it."""
        context, before = self._context, self._way.taken
        fresh = list(choice.taken.victims[len(before.victims) :])
        if moves := [at for at, each in enumerate(fresh) if each.is_moved]:
            lead = fresh.pop(moves[-1]).members[0]
            evicted = context.candidates.victim(lead, False, context.ceiling, before)
            if evicted and (taken := context.taking(before, [*fresh, evicted])):
                yield Choice(taken, frozenset(range(len(self._victims))))

    def _no_better_than(self, number: int) -> set[int]:
        """A victim, and those that would do exactly the same for no less harm."""
        victim = self._victims[number]
        return {
            other
            for other, each in enumerate(self._victims)
            if other == number or (each.harm >= victim.harm and _are_twins(each, victim))
        }

    # Trials.

    def _try(self, taken: VictimSet) -> Steps[Way | _FailedTrial | None]:
        context, way = self._context, self._way
        fresh = taken.victims[len(way.taken.victims) :]
        trial = yield from without(way.trial, allocations_of(fresh))
        placed, rejection = yield from context.placer.put_all(trial, self._members, self._node)
        if rejection is None:
            return (yield from completed(context, way, trial, taken, placed))
        if rejection.remedy is not Remedy.EVICTION:
            return None
        return _FailedTrial(trial, self._members[len(placed)], rejection)

    def _past_the_obstacle(self, choice: Choice, failed: _FailedTrial) -> Steps[list[Choice]]:
        """Finds victims that mend what the arithmetic did not foresee. Any other way does without
        at least one of them, so those are the other branches."""
        gone = choice.taken.by_id
        numbers = {n for key in self._suspects(failed) for n in self._numbers_by_id(key)}
        suspects = [
            number
            for number in numbers - choice.passed_over
            if self._victims[number].id not in gone
        ]
        suspects.sort(key=lambda n: (self._victims[n].harm, self._victims[n].id))
        culprits = yield from self._culprits(failed, suspects)
        branches: list[Choice] = []
        for count, spared in enumerate(culprits):
            sparing = choice._replace(passed_over=choice.passed_over | {spared})
            branches += self._taking(sparing, culprits[:count])
        return [*branches, *self._taking(choice, culprits)] if culprits else []

    def _suspects(self, failed: _FailedTrial) -> Iterator[str]:
        trial, member, rejection = failed
        cluster, placer = trial.cluster, self._context.placer
        for check in placer.compiled(member).checks:
            if not check.passes(cluster, cluster.nodes[self._node]):
                yield from sorted(
                    e.id for e in check.in_the_way(cluster, cluster.nodes[self._node])
                )
                return
        for bound in bounds_of(cluster, member.terms):
            if bound.yields_to_eviction and bound.key == rejection.subject:
                yield from self._payers(bound, max((rejection.needed or 0) - bound.left, 1))

    def _culprits(self, failed: _FailedTrial, suspects: list[int]) -> Steps[list[int]]:
        """A set of the suspects that lifts the rejection and has none to spare, the earliest if
        there are several. Each is the last of the shortest run of suspects that would do."""
        culprits: list[int] = []
        if not (suspects and (yield from self._lifts(failed, suspects))):
            return []
        while suspects and not (culprits and (yield from self._lifts(failed, culprits))):
            low, high = 0, len(suspects) - 1
            while low < high:
                middle = (low + high) // 2
                if (yield from self._lifts(failed, culprits + suspects[: middle + 1])):
                    high = middle
                else:
                    low = middle + 1
            culprits, suspects = [*culprits, suspects[low]], suspects[:low]
        return culprits

    def _lifts(self, failed: _FailedTrial, numbers: Sequence[int]) -> Steps[bool]:
        victims = allocations_of(self._victims[number] for number in numbers)
        present: dict[str, Allocation] = {each.id: each for each in victims}
        self._context.placer.budget.spend(len(present) // 2)
        trial = yield from without(failed.trial, present.values())
        result = self._context.placer.put(trial, failed.member, self._node)
        return not isinstance(result, Rejection) or result.general() != failed.rejection.general()


def _are_twins(one: Victim, other: Victim) -> bool:
    if len(one.members) + len(other.members) > 2 or one.members[0][1:] != other.members[0][1:]:
        return False
    return _likeness(one) == _likeness(other)


def _likeness(victim: Victim) -> Hashable:
    each = victim.members[0].allocation
    gang = None if victim.of_minimum else (each.workload, each.task.subgroup)
    state = each.state, each.healthy, victim.is_moved
    return each.node, each.task.shape, each.devices, each.volumes, each.terms, gang, state
