"""What must leave a node's devices before they could meet a demand."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property

from schedsvc.model.cards import partitions_of, positions
from schedsvc.model.device import DeviceKey, DeviceUse, peak_use
from schedsvc.placement.devices.asks import Candidate, offer_of
from schedsvc.placement.devices.demand import Demand
from schedsvc.placement.shortfall import Deficit, Lack
from schedsvc.state.device_room import share_excess
from schedsvc.state.node_state import NodeState


class DeviceShortfalls:
    """Of one node, once its stopping work has left."""

    def __init__(self, node: NodeState) -> None:
        self._node, self._partitions = node, partitions_of(node.node.device_lists)

    def of(self, demand: Demand, count: int) -> Iterator[Lack]:
        """For so many tasks. Shares count for one only, and alternatives not at all."""
        whole: dict[DeviceKey, list[Deficit]] = {}
        wholes = []
        for option, *alternatives in demand.requests:
            request = option.ask.request
            if alternatives or request.count is None:
                continue
            candidates = offer_of(option.ask, self._node.node.device_lists).candidates.values()
            options = {
                each.key: [*self._on_device(each), *self._on_counters(each.key)]
                for each in candidates
                if not each.device.unhealthy
            }
            is_whole = 0 in option.steps and all(each.grant.exclusive for each in candidates)
            yield Lack(list(options.values()), request.count * (count if is_whole else 1))
            if is_whole:
                whole |= options
                wholes.append(request.count * count)
        if len(wholes) > 1:
            yield Lack(list(whole.values()), sum(wholes))

    @cached_property
    def _holders(self) -> Mapping[DeviceKey, Mapping[str, DeviceUse]]:
        """By device and allocation id. Each user of a claim is credited with all of it."""
        holders: dict[DeviceKey, dict[str, DeviceUse]] = {}
        for key, allocation in self._node.allocations.items():
            for device, use in peak_use(allocation.devices).items():
                holders.setdefault(device, {})[key] = use
        return holders

    def _on_device(self, candidate: Candidate) -> Iterator[Deficit]:
        use = self._node.later.devices.get(candidate.key)
        if use is None or candidate.admits(use):
            return
        holders = self._holders.get(candidate.key, {}).items()
        excess = share_excess(candidate.device, use, candidate.grant)
        *amounts, capacities = DeviceUse(grants=use.grants) if candidate.needs_unused else excess
        for part, amount in enumerate(amounts):
            if amount > 0:
                yield Deficit(amount, {key: held[:-1][part] for key, held in holders})
        for name, amount in capacities:
            yield Deficit(
                amount, {key: dict(held.capacities).get(name, 0) for key, held in holders}
            )

    @cached_property
    def _partitions_in_use(self) -> tuple[int, ...]:
        return self._partitions.used(self._node.later.devices)

    def _on_counters(self, key: DeviceKey) -> Iterator[Deficit]:
        """Each holder of a partition is credited with all that the partition consumes."""
        if key not in self._partitions.places:
            return
        card, position = self._partitions.places[key]
        geometry, members = self._partitions.cards[card]
        others = self._partitions_in_use[card] & ~(1 << position)
        left = geometry.left(others)
        for counter, amount in geometry.draws[position]:
            if amount > left[counter]:
                gives: Counter[str] = Counter()
                for other in positions(others):
                    if freed := dict(geometry.draws[other]).get(counter):
                        gives.update(dict.fromkeys(self._holders.get(members[other], ()), freed))
                yield Deficit(amount - left[counter], gives)
