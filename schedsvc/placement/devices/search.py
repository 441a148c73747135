"""Backtracking over all of a demand's requests, on one node.

Requests are met in order. Devices that no request can tell apart form a kind, and only how many
are taken of each kind is varied, so eight equal GPUs make one choice and not 8!. A state that has
failed once is not entered again.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from schedsvc.model.device import UNUSED, DeviceKey, DeviceUse
from schedsvc.placement.devices.asks import Candidate, DeviceLists, Uses, inventory, offer_of
from schedsvc.placement.devices.choice import DeviceOrder, best_linked
from schedsvc.placement.devices.demand import Binding, Demand, Option, attribute_value
from schedsvc.placement.devices.named import Named

STEP_BUDGET = 30_000
"""Looks at a device that a search may spend on backtracking."""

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
    picks: tuple[Pick, ...]


def device_kinds(demand: Demand, lists: DeviceLists) -> dict[DeviceKey, Hashable]:
    """For each device that some option could take, all that the options can see of it."""
    takers: dict[DeviceKey, list[int]] = {}
    for position, option in enumerate(demand.options):
        for candidate in offer_of(option.ask, lists).candidates.values():
            takers.setdefault(candidate.key, []).append(position)
    numa = any(option.ask.request.same_numa_node for option in demand.options)
    return {
        key: (
            tuple(takers[key]),
            (device.memory_bytes, device.compute_milli, device.share_slots, device.unhealthy),
            (key[0], device.numa_node if numa else None),
            tuple(attribute_value(key[0], device, name) for name in demand.attributes),
        )
        for key, device in inventory(lists).items()
        if key in takers
    }


class DeviceSearch:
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
        self._steps_left = STEP_BUDGET

    def run(self) -> tuple[Pick, ...] | Shortfall:
        requests, start = self._demand.requests, self._start()
        if shortfall := self._plain_shortfall(start):
            return shortfall
        self._steps_left += 3 * len(self._demand.options) * len(start.devices)
        stack, deepest = [iter([start])], 0
        seen: set[Hashable] = set()
        while stack:
            state = next(stack[-1], None)
            if state is None:
                stack.pop()
                continue
            self._spend(len(state.devices))
            depth = len(state.picks)
            if depth == len(requests):
                if not any(device.owed for device in state.devices.values()):
                    return state.picks
                continue
            if (mark := _mark(state)) not in seen:
                seen.add(mark)
                deepest = max(deepest, depth)
                stack.append(self._successors(state, requests[depth]))
        return self._shortfall(start, requests[deepest][0])

    def every_way(self, told_apart: Mapping[DeviceKey, Hashable]) -> Iterator[tuple[Pick, ...]]:
        """Each choice that leaves the node in another state, the preferred one first.

        Devices are interchangeable only if they also have equal values in `told_apart`.
        """
        requests = self._demand.requests
        stack, seen = [iter([self._start(told_apart)])], set[Hashable]()
        while stack:
            state = next(stack[-1], None)
            if state is None:
                stack.pop()
                continue
            self._spend(len(state.devices))
            if (mark := _mark(state)) not in seen:
                seen.add(mark)
                if len(state.picks) == len(requests):
                    yield state.picks
                else:
                    stack.append(self._successors(state, requests[len(state.picks)]))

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
        return _State(devices, {}, ())

    def _needed(self, option: Option) -> int:
        if count := option.ask.request.count:
            return count
        offer = offer_of(option.ask, self._lists)
        # A device on which a selector fails may be one of "all".
        return max(offer.matching + bool(offer.error), 1)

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
            uses = state.devices[candidate.key].uses
            if all(
                candidate.admits(uses[at]) and not (wants_idle and uses[at].grants) for at in during
            ):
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
            if all(each.ask.request.share is None and 0 in each.steps for each, _ in possible):
                whole += min(self._needed(option) for option, _ in possible)
                pool.update(candidate.key for _, candidates in possible for candidate in candidates)
                if whole > len(pool):
                    return Shortfall(options[0], whole, len(pool))
        return None

    def _successors(self, state: _State, options: Sequence[Option]) -> Iterator[_State]:
        for option in options:
            self._spend(len(state.devices))
            needed = self._needed(option)
            pools = self._pools(state, option, needed)
            if self._order:
                linked = [best_linked(pool, needed) for pool in pools]
                for _, candidates in sorted(linked, key=lambda pair: -pair[0]):
                    yield self._after(state, option, candidates)
            for pool in pools:
                kinds: dict[_Device, list[Candidate]] = {}
                for candidate in pool:
                    kinds.setdefault(state.devices[candidate.key], []).append(candidate)
                for candidates in _selections(list(kinds.values()), needed):
                    yield self._after(state, option, candidates)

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

    def _preference(
        self, state: _State, option: Option, candidate: Candidate
    ) -> tuple[bool, bool, float]:
        """A device that the task holds during other steps costs nothing more, so it comes first."""
        device = state.devices[candidate.key]
        use = device.uses[self._demand.steps.index(min(option.steps))]
        held_anyway = any(other.grants > use.grants for other in device.uses)
        return not device.owed, not held_anyway, self._order(candidate, use) if self._order else 0.0

    def _after(self, state: _State, option: Option, candidates: Sequence[Candidate]) -> _State:
        devices = dict(state.devices)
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
        return _State(devices, bound, (*state.picks, (option, candidates)))


def _mark(state: _State) -> Hashable:
    devices = frozenset(Counter(state.devices.values()).items())
    return len(state.picks), devices, frozenset(state.bound.items())


def _values(option: Option, candidate: Candidate) -> dict[Binding, Hashable | None]:
    return {
        rule: attribute_value(candidate.key[0], candidate.device, rule[2])
        for rule in option.bindings
    }


def _selections(kinds: Sequence[Sequence[Candidate]], count: int) -> Iterator[list[Candidate]]:
    """Every way to draw `count` seats from the kinds, most from the first kinds first."""
    taken, start, left = [0] * len(kinds), 0, count
    while True:
        for at in range(start, len(kinds)):
            taken[at] = min(len(kinds[at]), left)
            left -= taken[at]
        yield [
            candidate
            for kind, number in zip(kinds, taken, strict=True)
            for candidate in kind[:number]
        ]
        room = 0
        for at in reversed(range(len(kinds))):
            if taken[at] and room > left:
                taken[at] -= 1
                start, left = at + 1, left + 1
                break
            left += taken[at]
            room += len(kinds[at])
        else:
            return
