"""What one node lacks, and the least harm with which its victims could make up for it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from schedsvc.placement.shortfall import Deficit, Lack
from schedsvc.planning.preemption.harm import UNBOUNDED
from schedsvc.planning.preemption.victims import Victim, VictimSet

_Numbering: TypeAlias = Callable[[str], list[int]]
"""Gives the victims that an allocation id is a member of."""


class _Giver(NamedTuple):
    """A victim, as far as one deficit is concerned."""

    number: int
    gives: int
    harm: int
    """Its harm, split evenly among the options that it helps."""


class _Gap(NamedTuple):
    """A deficit, with those that could close it, the least harm for what they give first."""

    deficit: Deficit
    givers: list[_Giver]
    moves_help: bool


class _LackInGaps(NamedTuple):
    """So many of these options are wanted, each with all its gaps closed."""

    options: list[list[_Gap]]
    wanted: int


class Choice(NamedTuple):
    """A point in the search."""

    taken: VictimSet
    passed_over: frozenset[int] = frozenset()
    """By number. Nothing that goes on from here takes them."""


class Remainder(NamedTuple):
    """What it would take to meet a need or to have one of its options."""

    floor: int
    """The least further harm. It is 0 if no more is needed."""
    next: int = -1
    """The victim to try."""
    forced: tuple[int, ...] = ()
    """The victims that it cannot do without."""


_MET, _HOPELESS = Remainder(0), Remainder(UNBOUNDED)


class Gaps:
    """Victims go by their numbers, which are their places in a list that may grow."""

    def __init__(self, victims: Sequence[Victim]) -> None:
        self._victims = victims
        self._needs: list[_LackInGaps] = []

    def add(self, lack: Lack, numbers_of: _Numbering, moves_help: bool) -> None:
        options = [
            [(deficit, self._gives(deficit, numbers_of, moves_help)) for deficit in option]
            for option in lack.options
        ]
        reach = Counter(n for option in options for n in {n for _, gives in option for n in gives})
        gaps = [[self._gap(*each, reach, moves_help) for each in option] for option in options]
        self._needs.append(_LackInGaps(gaps, lack.wanted))

    def _gives(self, deficit: Deficit, numbers_of: _Numbering, moves_help: bool) -> dict[int, int]:
        gives: dict[int, int] = {}
        for key, amount in sorted(deficit.gives.items()):
            for number in numbers_of(key) if amount else ():
                if moves_help or not self._victims[number].is_moved:
                    gives[number] = gives.get(number, 0) + amount
        return gives

    def _gap(
        self, deficit: Deficit, gives: Mapping[int, int], reach: Mapping[int, int], moves_help: bool
    ) -> _Gap:
        givers = [
            _Giver(number, min(amount, deficit.amount), self._victims[number].harm // reach[number])
            for number, amount in gives.items()
        ]
        givers.sort(key=lambda each: (each.harm << 64) // each.gives)
        return _Gap(deficit, givers, moves_help)

    def assess(self, choice: Choice) -> Remainder:
        """Of the need that takes the most, with the victims that any need forces."""
        hardest, forced = _MET, list[int]()
        for need in self._needs:
            options = sorted(self._option(gaps, choice) for gaps in need.options)
            if len(options) < need.wanted or options[need.wanted - 1] is _HOPELESS:
                return _HOPELESS
            lacking = [each for each in options[: need.wanted] if each.floor]
            if len(options) == need.wanted or options[need.wanted] is _HOPELESS:
                forced += (number for each in lacking for number in each.forced)
            if (floor := sum([each.floor for each in lacking])) > hardest.floor:
                hardest = Remainder(floor, lacking[0].next)
        return hardest._replace(forced=tuple(dict.fromkeys(forced))) if forced else hardest

    def _option(self, gaps: Sequence[_Gap], choice: Choice) -> Remainder:
        hardest, gone, victims = _MET, choice.taken.by_id, self._victims
        for (lacking, gives), givers, moves_help in gaps:
            for key, amount in gives.items():
                if key in gone and (moves_help or not gone[key].is_moved):
                    lacking -= amount
            if lacking > 0:
                left = [
                    each
                    for each in givers
                    if each.number not in choice.passed_over and victims[each.number].id not in gone
                ]
                hardest = max(hardest, _closing(lacking, left))
        return hardest


def _closing(lacking: int, givers: Sequence[_Giver]) -> Remainder:
    """The floor is what it would take if a victim could go in part, but no less than one whole."""
    surplus = sum([each.gives for each in givers]) - lacking
    if surplus < 0:
        return _HOPELESS
    floor, left = 0, lacking
    for _, gives, harm in givers:
        floor += harm if gives <= left else harm * left // gives
        if (left := left - gives) <= 0:
            break
    best = min(givers, key=lambda each: each.harm // min(each.gives, lacking))
    forced = tuple([each.number for each in givers if each.gives > surplus])
    return Remainder(max(floor, min([each.harm for each in givers]), 1), best.number, forced)
