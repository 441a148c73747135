"""The order in which a subgroup tries the domains of its topology."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from schedsvc.model.base import Steps
from schedsvc.model.gang import Topology
from schedsvc.planning.gangs.relaxation import Relaxation
from schedsvc.planning.gangs.roster import Roster
from schedsvc.planning.placer import Barred
from schedsvc.planning.topology import keys_to_try
from schedsvc.state.table import Ints


class DomainChoice(NamedTuple):
    """Where a subgroup is to be tried."""

    fence: Barred | None
    is_widest: bool
    """If not, it is only a preference, and a later choice holds all its nodes."""


class DomainChooser:
    """For one subgroup that needs so many tasks, within what its parent has chosen.

    `before` is the room before the search, and `now` what the other subgroups have left of it.
    """

    def __init__(
        self, roster: Roster, name: str, needed: int, before: Relaxation, now: Relaxation
    ) -> None:
        topology = roster.tree.groups[name].topology
        assert topology is not None
        self._topology: Topology = topology
        self._roster, self._levels, self._name, self._needed = roster, roster.levels, name, needed
        self._before, self._now = before, now

    def choices(self, outer: Barred | None) -> Iterator[DomainChoice | None]:
        """From the preferred level up to the required one, or to no bound. None is a pause."""
        topology, allowed = self._topology, self._levels.allowed(self._name, outer)
        for depth, keys in enumerate(keys_to_try(topology)):
            is_widest = keys == topology.required_keys
            for fence in (yield from self._fences(keys, allowed, is_widest)):
                if depth:
                    yield from self._gathered(fence)
                yield DomainChoice(fence, is_widest)

    def nearest_miss(self, outer: Barred | None) -> Steps[DomainChoice]:
        """Of the widest domains, the one that could take the most."""
        keys, allowed = self._topology.required_keys, self._levels.allowed(self._name, outer)
        if keys and not self._levels.around(self._name, keys, allowed):
            codes = yield from self._ranked(keys, allowed, self._now, 0)
            if len(codes):
                allowed = self._levels.at(keys).fence(codes[:1], allowed, self._name)
        return DomainChoice(allowed, True)

    def _fences(
        self, keys: tuple[str, ...], allowed: Barred | None, is_widest: bool
    ) -> Steps[Iterator[Barred | None]]:
        if not keys:
            return iter([allowed])
        if home := self._levels.around(self._name, keys, allowed):
            return iter([home])
        # The other subgroups are moved to make room only if the widest level needs that.
        room = self._before if is_widest else self._now
        codes = yield from self._ranked(keys, allowed, room, self._needed)
        level = self._levels.at(keys)
        return (level.fence([code], allowed, self._name) for code in codes)

    def _ranked(
        self, keys: tuple[str, ...], fence: Barred | None, room: Relaxation, least: int
    ) -> Steps[Ints]:
        """Domains with room for the `least`. Of those that can take most, the tightest is first."""
        roster, level = self._roster, self._levels.at(keys)
        slots, counts = yield from roster.slots_by_domain(room, self._name, keys, fence)
        codes = level.codes_within(fence)
        codes = codes[np.minimum(slots, counts).sum(0)[codes] >= least]
        slots, counts = yield from roster.slots_by_domain(self._now, self._name, keys, fence)
        most, spare = np.minimum(slots, counts).sum(0)[codes], slots.sum(0)[codes]
        ranked: Ints = codes[np.lexsort((spare, -most))]
        return ranked

    def _gathered(self, fence: Barred | None) -> Iterator[DomainChoice | None]:
        """Where no domain of the preferred level will do, as few of them as can."""
        keys = keys_to_try(self._topology)[0]
        level, name = self._levels.at(keys), self._name
        slots, counts = yield from self._roster.slots_by_domain(self._now, name, keys, fence)
        codes = level.codes_within(fence)
        is_home = np.isin(codes, self._levels.homes(name, keys))
        codes = codes[np.lexsort((-np.minimum(slots, counts).sum(0)[codes], ~is_home))]
        most = np.minimum(slots[:, codes].cumsum(1), counts).sum(0)
        fewest = int(np.searchsorted(most, self._needed)) + 1
        # Members of different sorts count the same room twice, and may need one more.
        for count in range(max(fewest, 2), min(fewest + 1 + (len(counts) > 1), len(codes))):
            yield DomainChoice(level.fence(codes[:count], fence, name), False)
