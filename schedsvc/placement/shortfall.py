"""What a node lacks for a task, in amounts, so that a search for victims need not try every set.

Every lack is necessary, and a victim is credited with the most that it could give. So a set
of victims that fails the arithmetic fails for certain; one that passes must still be tried.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from schedsvc.model.allocation import Allocation


class Deficit(NamedTuple):
    """An amount that must be freed."""

    amount: int
    gives: Mapping[str, int]
    """By allocation id: how much of it that allocation's eviction would free."""


class Lack(NamedTuple):
    """So many of the options, such as devices, must be had. Each takes all of its deficits."""

    options: Sequence[Sequence[Deficit]]
    wanted: int = 1

    @staticmethod
    def of(amount: int, gives: Mapping[str, int]) -> "Lack":
        return Lack([[Deficit(amount, gives)]])

    @staticmethod
    def of_all(holders: Iterable[Allocation]) -> "Lack":
        """Every one of these must go."""
        gives = dict.fromkeys((each.id for each in holders), 1)
        return Lack.of(len(gives), gives)
