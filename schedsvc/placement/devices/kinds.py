"""Devices that no request can tell apart form a kind. A search varies only how many it takes."""

from collections.abc import Hashable, Iterator, Sequence

from schedsvc.model.cards import DeviceLists
from schedsvc.model.device import DeviceKey
from schedsvc.placement.devices.asks import Candidate, offer_of
from schedsvc.placement.devices.demand import Demand, Option, attribute_value
from schedsvc.state.device_room import inventory


def needed_for(option: Option, lists: DeviceLists) -> int:
    if count := option.ask.request.count:
        return count
    offer = offer_of(option.ask, lists)
    # A device on which a selector fails may be one of "all".
    return max(offer.matching + bool(offer.error), 1)


def device_kinds(demand: Demand, lists: DeviceLists) -> dict[DeviceKey, Hashable]:
    """For each device that some option could take, all that the options can see of it."""
    takers: dict[DeviceKey, list[Hashable]] = {}
    for position, option in enumerate(demand.options):
        for candidate in offer_of(option.ask, lists).candidates.values():
            takers.setdefault(candidate.key, []).append((position, candidate.grant.capacities))
    numa = any(option.ask.request.same_numa_node for option in demand.options)
    return {
        key: (
            tuple(takers[key]),
            (device.memory_bytes, device.compute_milli, device.share_slots, device.unhealthy),
            (key[0], device.numa_node if numa else None, device.card_milli),
            device.consumable and device.capacities,
            tuple(attribute_value(key[0], device, name) for name in demand.attributes),
        )
        for key, device in inventory(lists).items()
        if key in takers
    }


def selections(kinds: Sequence[Sequence[Candidate]], count: int) -> Iterator[list[Candidate]]:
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
