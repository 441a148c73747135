"""Backtracking over all of a demand's requests, on one node.

Requests are met in order. Devices that no request can tell apart form a kind, and only how many
are taken of each kind is varied, so eight equal GPUs make one choice and not 8!. A state that has
failed once is not entered again. Partitions are taken one at a time, since each rules out others,
and there it is whole cards that are interchangeable.
"""

import operator
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias, cast

from schedsvc.model.base import T
from schedsvc.model.cards import DeviceLists, partitions_of
from schedsvc.model.device import UNUSED, DeviceKey, DeviceUse
from schedsvc.placement.devices.asks import Candidate, offer_of
from schedsvc.placement.devices.choice import DeviceOrder, best_linked
from schedsvc.placement.devices.demand import Binding, Demand, Option, attribute_value
from schedsvc.placement.devices.kinds import device_kinds, needed_for, selections
from schedsvc.placement.devices.named import Named
from schedsvc.state.device_room import Uses

STEP_BUDGET = 30_000
"""Looks at a device that a search may spend on backtracking."""

_LOOKS_PER_STEP = 8
"""Trying one more partition copies the devices' states, which is far cheaper than testing them."""

Pick: TypeAlias = tuple[Option, Sequence[Candidate]]


class BudgetSpentError(Exception):
    """The search gave up. The demand may or may not fit."""


class Shortfall(NamedTuple):
    """The option that could not be met. Enough may be available, but not beside the others."""

    option: Option
    needed: int
    available: int


class _Device(NamedTuple):
    """All that matters of a device, part-way through a search. Equal ones are interchangeable."""

    kind: int
    uses: tuple[DeviceUse, ...]
    """During each of the demand's steps."""
    owed: frozenset[tuple[str, str]]
    """The caller's namings of it that no grant has answered yet."""


class _State(NamedTuple):
    devices: dict[DeviceKey, _Device]
    bound: Mapping[Binding, Hashable]
    """The value that each constraint has settled on, or the set of those that it has used up."""
    picks: tuple[Pick, ...]
    partitions: tuple[int, ...]
    """Those in use, for each card."""


_Progress: TypeAlias = tuple[_State, tuple[Candidate, ...]]
"""Part-way through one request: the state, and the devices that it has so far."""


class DeviceSearch:
    """One search for one demand on one node."""

    def __init__(
        self,
        demand: Demand,
        lists: DeviceLists,
        uses: Uses,
        *,
        closed: frozenset[str] = frozenset(),
        any_health: bool = False,
        named: Named | None = None,
        order: DeviceOrder | None = None,
    ) -> None:
        """Without an `order`, only whether the demand fits is of interest."""
        self._demand, self._lists, self._uses = demand, lists, uses
        self._closed, self._any_health, self._named, self._order = closed, any_health, named, order
        self._steps_left, self._partitions = STEP_BUDGET, partitions_of(lists)
        self._card_kinds: list[Hashable] = []

    def run(self) -> tuple[Pick, ...] | Shortfall:
        requests, start = self._requests(), self._start()
        if shortfall := self._plain_shortfall(start):
            return shortfall
        self._steps_left += 3 * len(self._demand.options) * len(start.devices)
        if self._partitions:
            picks = sum(max(map(self._needed, options)) for options in requests)
            self._steps_left += 3 * min(picks, len(start.devices)) * len(start.devices)
        stack, deepest = [iter([start])], 0
        seen: set[Hashable] = set()
        for state in _depth_first(stack):
            self._spend(len(state.devices))
            depth = len(state.picks)
            if depth == len(requests):
                if not any(device.owed for device in state.devices.values()):
                    return state.picks
                continue
            if (mark := self._mark(state)) not in seen:
                seen.add(mark)
                deepest = max(deepest, depth)
                if not (self._partitions and self._lacks_room(state, requests[depth:])):
                    stack.append(self._successors(state, requests[depth]))
        return self._shortfall(start, requests[deepest][0])

    def every_way(self, told_apart: Mapping[DeviceKey, Hashable]) -> Iterator[tuple[Pick, ...]]:
        """Each choice that leaves the node in another state, the preferred one first.

        Devices are interchangeable only if they also have equal values in `told_apart`.
        """
        requests = self._requests()
        stack, seen = [iter([self._start(told_apart)])], set[Hashable]()
        for state in _depth_first(stack):
            self._spend(len(state.devices))
            if (mark := self._mark(state)) not in seen:
                seen.add(mark)
                if len(state.picks) == len(requests):
                    yield state.picks
                else:
                    stack.append(self._successors(state, requests[len(state.picks)]))

    def _requests(self) -> Sequence[Sequence[Option]]:
        """Large partitions have the fewest places, so they go first, unless order is preference."""
        requests = self._demand.requests
        if not self._partitions or len(requests) < len(self._demand.options):
            return requests

        def smallest(options: Sequence[Option]) -> int:
            candidates = offer_of(options[0].ask, self._lists).candidates.values()
            return min((each.device.card_milli for each in candidates), default=0)

        return sorted(requests, key=smallest, reverse=True)

    def _mark(self, state: _State) -> Hashable:
        """Equal for states from which the same can follow."""
        parts: Iterable[Hashable] = state.devices.values()
        if self._partitions:
            places = self._partitions.places
            cards = (self._card_mark(state, card) for card in range(len(state.partitions)))
            parts = (*cards, *(each for key, each in state.devices.items() if key not in places))
        in_claim = _granted(state, state.picks[-1][0].claim) if state.picks else 0
        bound = frozenset(state.bound.items())
        return len(state.picks), in_claim, frozenset(Counter(parts).items()), bound

    def _card_mark(self, state: _State, card: int) -> Hashable:
        devices = tuple(map(state.devices.get, self._partitions.cards[card].keys))
        return self._card_kinds[card], state.partitions[card], devices

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps + 1
        if self._steps_left < 0:
            raise BudgetSpentError

    def _start(self, told_apart: Mapping[DeviceKey, Hashable] | None = None) -> _State:
        codes: dict[Hashable, int] = {}
        devices, named, steps = {}, self._named, len(self._demand.steps)
        for key, kind in device_kinds(self._demand, self._lists).items():
            marks = named and named.labels.get(key), told_apart and told_apart.get(key)
            code = codes.setdefault((kind, *marks), len(codes))
            owed = named.owed.get(key, frozenset()) if named else frozenset()
            devices[key] = _Device(code, (self._uses.get(key, UNUSED),) * steps, owed)
        self._card_kinds = [
            codes.setdefault((card.geometry, *map((told_apart or {}).get, card.keys)), len(codes))
            for card in self._partitions.cards
        ]
        return _State(devices, {}, (), self._partitions.used(self._uses))

    def _needed(self, option: Option) -> int:
        return needed_for(option, self._lists)

    def _free_seats(self, state: _State, option: Option) -> list[Candidate]:
        wants_idle = option.ask.request.count is None
        during = [at for at, step in enumerate(self._demand.steps) if step in option.steps]
        free = []
        for candidate in offer_of(option.ask, self._lists).candidates.values():
            if candidate.key[0] in self._closed or (
                candidate.device.unhealthy and not self._any_health
            ):
                continue
            if self._named and not self._named.allows(option, candidate.key):
                continue
            if state.partitions and not self._partitions.allows(state.partitions, candidate.key):
                continue
            uses, alone = (
                state.devices[candidate.key].uses,
                wants_idle and not candidate.device.consumable,
            )
            if all(candidate.admits(uses[at]) and not (alone and uses[at].grants) for at in during):
                free.append(candidate)
        return free

    def _shortfall(self, state: _State, option: Option) -> Shortfall:
        return Shortfall(option, self._needed(option), len(self._free_seats(state, option)))

    def _plain_shortfall(self, start: _State) -> Shortfall | None:
        """What counting shows: a request that fails alone, or more whole devices than there are."""
        whole, pool = 0, set[DeviceKey]()
        for options in self._demand.requests:
            free = [(option, self._free_seats(start, option)) for option in options]
            possible = [pair for pair in free if len(pair[1]) >= self._needed(pair[0])]
            if not possible:
                return self._shortfall(start, options[0])
            if all(0 in each.steps and _are_whole(seats) for each, seats in possible):
                whole += min(self._needed(option) for option, _ in possible)
                pool.update(candidate.key for _, candidates in possible for candidate in candidates)
                if whole > len(pool):
                    return Shortfall(options[0], whole, len(pool))
        return None

    def _lacks_room(self, state: _State, requests: Sequence[Sequence[Option]]) -> bool:
        """Whether the partitions that are still to be found add up to more than the cards have."""
        size, wanted = 0, set[DeviceKey]()
        for option, *alternatives in requests:
            offer = offer_of(option.ask, self._lists).candidates
            are_partitions = offer and offer.keys() <= self._partitions.places.keys()
            if (
                are_partitions
                and 0 in option.steps
                and _are_whole(offer.values())
                and not alternatives
            ):
                size += self._needed(option) * min(e.device.card_milli for e in offer.values())
                wanted.update(offer)
        cards = zip(
            self._partitions.cards, state.partitions, self._partitions.used(wanted), strict=True
        )
        return size > 0.5 + sum(card.geometry.room(used, bits) for card, used, bits in cards)

    def _successors(self, state: _State, options: Sequence[Option]) -> Iterator[_State]:
        for option in options:
            self._spend(len(state.devices))
            needed = self._needed(option)
            if option.max_devices and _granted(state, option.claim) + needed > option.max_devices:
                continue
            pools = self._pools(state, option, needed)
            if option.distinct or self._has_partitions(pools):
                for pool in pools:
                    yield from self._one_by_one(state, option, pool, needed)
                continue
            if self._order:
                linked = [best_linked(pool, needed) for pool in pools]
                for _, candidates in sorted(linked, key=lambda pair: -pair[0]):
                    yield self._after(state, option, candidates)
            for pool in pools:
                kinds: dict[_Device, list[Candidate]] = {}
                for candidate in pool:
                    kinds.setdefault(state.devices[candidate.key], []).append(candidate)
                for candidates in selections(list(kinds.values()), needed):
                    yield self._after(state, option, candidates)

    def _has_partitions(self, pools: Sequence[Sequence[Candidate]]) -> bool:
        places = self._partitions.places
        return bool(places) and any(each.key in places for pool in pools for each in pool)

    def _one_by_one(
        self, start: _State, option: Option, pool: Sequence[Candidate], needed: int
    ) -> Iterator[_State]:
        """The ways to meet an option where taking one device can rule out another."""

        def steps(state: _State, chosen: tuple[Candidate, ...]) -> Iterator[_Progress]:
            taken = {each.key for each in chosen}
            rest = [e for e in pool if e.key not in taken and self._may_add(state, option, e)]
            rest.sort(key=lambda each: self._preference(state, option, each))
            tried: set[Hashable] = set()
            for candidate in rest if len(chosen) + len(rest) >= needed else ():
                place = self._partitions.places.get(candidate.key)
                like = (
                    (self._card_mark(state, place[0]), place[1])
                    if place
                    else state.devices[candidate.key]
                )
                if like not in tried:
                    tried.add(like)
                    yield self._taking(state, option, [candidate]), (*chosen, candidate)

        stack, seen = [steps(start, ())], set[Hashable]()
        for state, chosen in _depth_first(stack):
            self._spend(len(state.devices) // _LOOKS_PER_STEP)
            if (mark := self._mark(state)) not in seen:
                seen.add(mark)
                if len(chosen) == needed:
                    yield state._replace(picks=(*state.picks, (option, chosen)))
                else:
                    stack.append(steps(state, chosen))

    def _may_add(self, state: _State, option: Option, candidate: Candidate) -> bool:
        for rule in option.distinct:
            value = attribute_value(candidate.key[0], candidate.device, rule[2])
            if value is None or value in _used_up(state.bound, rule):
                return False
        return self._partitions.allows(state.partitions, candidate.key)

    def _pools(self, state: _State, option: Option, needed: int) -> list[list[Candidate]]:
        """The free seats, best first, in groups that agree on all that they must."""
        candidates = self._free_seats(state, option)
        if self._order or self._named:
            candidates.sort(key=lambda candidate: self._preference(state, option, candidate))
        one_numa_node = option.ask.request.same_numa_node and needed > 1
        pools: dict[Hashable, list[Candidate]] = {}
        for candidate in candidates:
            values = _values(option, candidate)
            if any(v is None or state.bound.get(rule, v) != v for rule, v in values.items()):
                continue
            numa_node = candidate.device.numa_node if one_numa_node else 0
            if numa_node is not None:
                pools.setdefault((numa_node, *values.values()), []).append(candidate)
        return [pool for pool in pools.values() if len(pool) >= needed]

    def _preference(self, state: _State, option: Option, candidate: Candidate) -> tuple[float, ...]:
        """A device that the task holds during other steps costs nothing more, so it comes first.

        Of partitions, the smallest is best, and then the one that rules out the least.
        """
        device = state.devices[candidate.key]
        use = device.uses[self._demand.steps.index(min(option.steps))]
        held_anyway = any(other.grants > use.grants for other in device.uses)
        size, loss = (
            candidate.device.card_milli,
            self._partitions.loss(state.partitions, candidate.key),
        )
        cost = self._order(candidate.device, use) if self._order else 0.0
        return not device.owed, not held_anyway, size, loss, cost

    def _after(self, state: _State, option: Option, candidates: Sequence[Candidate]) -> _State:
        picks = (*state.picks, (option, candidates))
        return self._taking(state, option, candidates)._replace(picks=picks)

    def _taking(self, state: _State, option: Option, candidates: Sequence[Candidate]) -> _State:
        devices, partitions = dict(state.devices), state.partitions
        for candidate in candidates:
            kind, uses, owed = devices[candidate.key]
            uses = tuple(
                use.plus(candidate.grant.use) if step in option.steps else use
                for step, use in zip(self._demand.steps, uses, strict=True)
            )
            if self._named:
                owed = frozenset(each for each in owed if not self._named.answers(option, each))
            devices[candidate.key] = _Device(kind, uses, owed)
        bound = {**state.bound, **_values(option, candidates[0])}
        for rule in option.distinct:
            values = {attribute_value(each.key[0], each.device, rule[2]) for each in candidates}
            bound[rule] = _used_up(bound, rule) | values
        if partitions:
            added = self._partitions.used([each.key for each in candidates])
            partitions = tuple(map(operator.or_, partitions, added))
        return _State(devices, bound, state.picks, partitions)


def _depth_first(stack: list[Iterator[T]]) -> Iterator[T]:
    """To go deeper, the caller puts an item's successors on the stack."""
    while stack:
        if (item := next(stack[-1], None)) is None:
            stack.pop()
        else:
            yield item


def _used_up(bound: Mapping[Binding, Hashable], rule: Binding) -> frozenset[Hashable]:
    return cast(frozenset[Hashable], bound.get(rule, frozenset()))


def _granted(state: _State, claim: int) -> int:
    return sum(len(candidates) for option, candidates in state.picks if option.claim == claim)


def _are_whole(candidates: Iterable[Candidate]) -> bool:
    return all(each.grant.exclusive for each in candidates)


def _values(option: Option, candidate: Candidate) -> dict[Binding, Hashable | None]:
    return {
        rule: attribute_value(candidate.key[0], candidate.device, rule[2])
        for rule in option.bindings
    }
