"""Victims, and the running totals of a set of them."""

from collections.abc import Mapping
from typing import NamedTuple

from immutables import Map

from schedsvc.model.allocation import Allocation
from schedsvc.planning.preemption.harm import Grade
from schedsvc.planning.residents import Resident
from schedsvc.state.maps import EMPTY, added

_NOTHING: Mapping[str, int] = {}


class Victim(NamedTuple):
    """Allocations that can only go together: one task, a subgroup, or the rest of a gang."""

    members: tuple[Resident, ...]
    of_minimum: bool
    """Their workload stops. Otherwise they are extras."""
    is_moved: bool
    """They are placed again in the same commit."""
    grade: Grade = Grade(0, 0)
    harm: int = 0

    @property
    def id(self) -> str:
        return self.members[0].allocation.id


class Drawdown(NamedTuple):
    """What a set takes from one side, to be held against its lines: its quotas, or its shares.

    The lines are given as `excess`: by key, how far the side is over each before any victim goes.
    """

    groups: Mapping[tuple[str, ...], tuple[Mapping[str, int], Mapping[str, int]]] = {}
    """By the keys that victims use: all that they take, and the most that the last could."""

    def plus(
        self, keys: tuple[str, ...], taken: Mapping[str, int], last: Mapping[str, int], times: int
    ) -> "Drawdown":
        total, most = self.groups.get(keys, (_NOTHING, _NOTHING))
        most = {key: max(most.get(key, 0), last.get(key, 0)) for key in keys}
        return Drawdown({**self.groups, keys: (added(total, taken.items(), times), most)})

    def left(self, excess: Mapping[str, int]) -> dict[str, int]:
        totals = [total for total, _ in self.groups.values()]
        return {key: over - sum(t.get(key, 0) for t in totals) for key, over in excess.items()}

    def stops_at_the_line(self, excess: Mapping[str, int]) -> bool:
        """Each victim uses something that the side is over on, and it ends under none of those."""
        left = self.left(excess)
        return all(left[key] >= 0 for key, over in excess.items() if over > 0) and all(
            any(excess[key] > 0 for key in keys) for keys in self.groups
        )

    def is_over_until_the_last(self, excess: Mapping[str, int]) -> bool:
        """Whether there is an order in which each victim uses something that the side is still
        over on. The order is built from its end. Victims that use no key go first."""
        left, groups = self.left(excess), dict(self.groups)
        if groups.pop((), None) and max(excess.values(), default=0) <= 0:
            return False
        while groups:
            over = {key for _, most in groups.values() for key in most if left[key] + most[key] > 0}
            if not over:
                return False
            for keys in [keys for keys in groups if not over.isdisjoint(keys)]:
                for key, amount in groups.pop(keys)[0].items():
                    left[key] += amount
        return True


class Toll(NamedTuple):
    """What a set takes from one other side."""

    own_side: str
    """The side of the work that they make room for."""
    of_quota: Drawdown = Drawdown()
    """Without the victims that its quota does not cover."""
    of_share: Drawdown = Drawdown()
    """Without the victims that go for their priority alone."""


class Holding(NamedTuple):
    """What victims of its own give back to one of the work's accounts."""

    charge: Mapping[str, int] = _NOTHING
    held: Mapping[str, int] = _NOTHING
    """The part of that in the contested pools."""


class VictimSet(NamedTuple):
    """Immutable, so that a search can branch from it. `Rights.adding` makes a larger one."""

    victims: tuple[Victim, ...] = ()
    by_id: "Map[str, Victim]" = EMPTY
    """By the id of each member."""
    by_gang: "Map[tuple[str, str], tuple[Allocation, ...]]" = EMPTY
    """By workload and manager, if that has other members."""
    budgeted: tuple[Allocation, ...] = ()
    """Those that a disruption budget has a say in."""
    tolls: Mapping[str, Toll] = {}
    credits: Mapping[str, Holding] = {}
    harm: int = 0

    def allocations(self) -> list[Allocation]:
        return [member.allocation for victim in self.victims for member in victim.members]

    @property
    def grade(self) -> Grade:
        """The highest. Moves count only if there is nothing else."""
        grades = {each.grade for each in self.victims}
        grades = {each for each in grades if each.standing} or grades or {Grade(0, 0)}
        return Grade(*map(max, zip(*grades, strict=True)))


NOBODY = VictimSet()
