"""Cards: the hardware behind a node's devices.

Partitions that share counters are one card, and any other device is a card by itself. What is left
of a counter is never stored: it follows from which of the card's devices are in use. A set of them
is an integer, with a bit for each position on the card.
"""

import operator
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from statistics import fmean
from typing import NamedTuple, TypeAlias

from schedsvc.model.device import WHOLE, CounterSets, Device, DeviceKey, DeviceList, Reach
from schedsvc.model.memo import memo

DeviceLists: TypeAlias = tuple[DeviceList, ...]
_Draws: TypeAlias = tuple[tuple[int, int], ...]
"""What one partition consumes: indexes of counters, each with an amount."""


class Geometry:
    """The ways to cut one make of card. Equal cards share one object."""

    def __init__(
        self, totals: tuple[int, ...], draws: tuple[_Draws, ...], sizes: tuple[int, ...]
    ) -> None:
        self._totals, self.draws, self._sizes = totals, draws, sizes
        self.possible = lru_cache(maxsize=1024)(self._possible)
        self.loss = lru_cache(maxsize=1024)(self._loss)

    def left(self, used: int) -> list[int]:
        """Of each counter. It is negative where reported work has overdrawn one."""
        left = list(self._totals)
        for position in positions(used):
            for counter, amount in self.draws[position]:
                left[counter] -= amount
        return left

    def _possible(self, used: int) -> int:
        """The partitions in use, and each that the counters allow beside them."""
        left = self.left(used)
        return used | sum(
            1 << position
            for position, draws in enumerate(self.draws)
            if all(amount <= left[counter] for counter, amount in draws)
        )

    def _loss(self, used: int, position: int) -> int:
        """The sizes of the other partitions that taking this one would rule out, summed."""
        lost = self.possible(used) & ~self.possible(used | 1 << position)
        return sum(self._sizes[each] for each in positions(lost))

    def room(self, used: int, wanted: int) -> float:
        """At least the most that could still be cut of the wanted partitions, by their sizes.

        Each counter is priced at the most size that any of them gets out of it.
        """
        prices, unbounded = [0.0] * len(self._totals), 0
        for position in positions(self.possible(used) & wanted & ~used):
            draws, size = self.draws[position], self._sizes[position]
            cost = sum(amount / self._totals[counter] for counter, amount in draws)
            unbounded += 0 if draws else size
            for counter, _ in draws:
                prices[counter] = max(prices[counter], size / cost / self._totals[counter])
        return unbounded + sum(map(operator.mul, prices, self.left(used)))


_geometry = memo(32, lambda _: 200_000)(Geometry)


def positions(bits: int) -> Iterator[int]:
    while bits:
        yield (bits & -bits).bit_length() - 1
        bits &= bits - 1


class Card(NamedTuple):
    """Partitions that share counters."""

    geometry: Geometry
    keys: tuple[DeviceKey, ...]
    """By position."""


class Partitions:
    """The partitioned cards of one node. It is false if there is none."""

    def __init__(self, lists: DeviceLists) -> None:
        self.cards = [_card(each, group) for each in lists for group in sharing_counters(each)]
        self.places = {
            key: (index, position)
            for index, card in enumerate(self.cards)
            for position, key in enumerate(card.keys)
        }
        """Each partition's card, and its position there."""
        self._card_keys = {key: card.keys[0] for card in self.cards for key in card.keys}

    def __bool__(self) -> bool:
        return bool(self.cards)

    def used(self, keys: Collection[DeviceKey]) -> tuple[int, ...]:
        """For each card, those of its partitions that are among these devices."""
        used = [0] * len(self.cards)
        for key in keys if used else ():
            if place := self.places.get(key):
                used[place[0]] |= 1 << place[1]
        return tuple(used)

    def allows(self, used: Sequence[int], key: DeviceKey) -> bool:
        if (place := self.places.get(key)) is None:
            return True
        return bool(self.cards[place[0]].geometry.possible(used[place[0]]) >> place[1] & 1)

    def loss(self, used: Sequence[int], key: DeviceKey) -> int:
        place = self.places.get(key)
        return self.cards[place[0]].geometry.loss(used[place[0]], place[1]) if place else 0

    def overdrawn(self, keys: Collection[DeviceKey]) -> Iterator[DeviceKey]:
        """Those of the devices in use that consume a counter of which too much is taken."""
        for (geometry, members), used in zip(self.cards, self.used(keys), strict=True):
            left = geometry.left(used)
            for position in positions(used):
                if any(left[counter] < 0 for counter, _ in geometry.draws[position]):
                    yield members[position]

    def card_key(self, key: DeviceKey) -> DeviceKey:
        """One key for all the devices of a card."""
        return self._card_keys.get(key, key)


@memo(32, lambda partitions: 200 * len(partitions.places))
def partitions_of(lists: DeviceLists) -> Partitions:
    return Partitions(lists)


def sharing_counters(devices: DeviceList) -> list[list[Device]]:
    """The groups of devices that consume from the same sets, directly or through one another."""
    parents = {name: name for name, _ in devices.counter_sets}

    def root(name: str) -> str:
        while parents[name] != name:
            parents[name] = parents[parents[name]]
            name = parents[name]
        return name

    partitions = [each for each in devices.devices if each.consumed_counters] if parents else []
    for device in partitions:
        for name, _ in device.consumed_counters[1:]:
            parents[root(name)] = root(device.consumed_counters[0][0])
    groups: dict[str, list[Device]] = {}
    for device in partitions:
        groups.setdefault(root(device.consumed_counters[0][0]), []).append(device)
    return list(groups.values())


def _card(devices: DeviceList, members: Sequence[Device]) -> Card:
    sets = _set_names(members)
    totals = _flat(tuple(each for each in devices.counter_sets if each[0] in sets))
    index = {counter: at for at, counter in enumerate(totals)}
    draws = tuple(
        tuple((index[counter], n) for counter, n in _flat(each.consumed_counters).items() if n)
        for each in members
    )
    geometry = _geometry(tuple(totals.values()), draws, tuple(each.card_milli for each in members))
    return Card(geometry, tuple((devices.driver, each.id) for each in members))


def _flat(sets: CounterSets) -> dict[tuple[str, str], int]:
    return {(name, counter): amount for name, counters in sets for counter, amount in counters}


def _set_names(members: Sequence[Device]) -> set[str]:
    return {name for device in members for name, _ in device.consumed_counters}


def parts_of_cards(devices: DeviceList) -> dict[str, int]:
    """By id, each partition's part of its counter sets, in thousandths.

    It is the mean of its parts of the counters that all of a set's partitions consume, such as
    compute, and of the others as one, such as memory slices. So no layout costs more than its card.
    """
    consumers: dict[str, dict[str, dict[str, int]]] = {}
    for device in devices.devices:
        for name, counters in device.consumed_counters:
            consumers.setdefault(name, {})[device.id] = dict(counters)
    parts: dict[str, float] = {}
    for name, counters in devices.counter_sets:
        totals, members = {c: total for c, total in counters if total}, consumers.get(name, {})
        common = {c for c in totals if all(draws.get(c) for draws in members.values())}
        for member, draws in members.items():
            rest = sum(n / totals[c] for c, n in draws.items() if c in totals and c not in common)
            shares = [draws[c] / totals[c] for c in sorted(common)]
            shares += [rest / (len(totals) - len(common))] if len(common) < len(totals) else []
            parts[member] = parts.get(member, 0) + fmean(shares or [1])
    return {key: min(max(int(WHOLE * part + 1e-6), 1), WHOLE) for key, part in parts.items()}


@memo(16)
def card_supply(devices: DeviceList, without: frozenset[str] | None = None) -> Counter[str]:
    """Thousandths of cards by model: the most that can be in use at once. Do not change it.

    With `without`, neither the devices of those ids count nor unhealthy ones.
    """

    def size(device: Device) -> int:
        is_out = without is not None and (device.unhealthy or device.id in without)
        return 0 if is_out or device.reach is Reach.ELSEWHERE else device.card_milli

    supply: Counter[str] = Counter()
    for device in devices.devices:
        supply[device.model] += 0 if device.consumed_counters else size(device)
    for members in sharing_counters(devices):
        supply[members[0].model] += min(sum(map(size, members)), WHOLE * len(_set_names(members)))
    return supply


def working_supply(devices: DeviceList) -> Counter[str]:
    return card_supply(devices, frozenset())
