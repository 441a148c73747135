"""A node's devices as the cards that people count. A card may be listed as many partitions."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from schedsvc.v1.device_pb2 import DEVICE_REACH_ELSEWHERE, Device
from schedsvc.v1.node_pb2 import DeviceUsage, NodeStatus

WHOLE = 1000


class Card(NamedTuple):
    """Amounts are thousandths of a card, as queues are charged."""

    driver: str
    id: str
    model: str
    size: int
    """Less than a whole for a partition that was cut beforehand."""
    load: int
    is_usable: bool
    """It is neither unhealthy nor tainted."""
    is_networked: bool
    device_ids: tuple[str, ...]


def cards_of(status: NodeStatus, *, with_promised: bool = True) -> list[Card]:
    """`with_promised` counts what is promised to waiting work as load too."""
    cards: list[Card] = []
    uses = iter(status.usage.devices)  # In the order of the lists.
    for listed in status.node.device_lists:
        driver, has_counters = listed.driver, bool(listed.counter_sets)
        partitions: list[tuple[set[str], Card]] = []
        for device, use in zip(listed.devices, uses, strict=False):
            if device.reach == DEVICE_REACH_ELSEWHERE:
                continue
            card = _as_card(driver, device, _part_taken(use, with_promised))
            if has_counters and device.consumed_counters:
                partitions.append(({*device.consumed_counters}, card))
            else:
                cards.append(card)
        cards += _joined(partitions)
    return cards


def _as_card(driver: str, device: Device, part_taken: int) -> Card:
    size, is_usable = device.card_milli or WHOLE, not (device.unhealthy or device.taints)
    load = -(-size * part_taken // WHOLE)
    name = device.id
    return Card(driver, name, device.model, size, load, is_usable, bool(device.reach), (name,))


def _part_taken(use: DeviceUsage, with_promised: bool) -> int:
    """The largest of the parts of its compute, its memory and its capacities, in thousandths."""
    part = int(use.grant_count > 0)
    for each in (use.compute_milli, use.memory_bytes, *use.capacities.values()):
        if taken := max(each.now, each.later) if with_promised else each.now:
            if taken >= each.capacity:
                return WHOLE
            part = max(part, 1, WHOLE * taken // each.capacity)
    return part


def _joined(partitions: Sequence[tuple[set[str], Card]]) -> Iterator[Card]:
    """One card for the partitions that draw on the same counter sets, even through others."""
    groups: dict[frozenset[str], list[Card]] = {}
    for sets, partition in partitions:
        if frozenset(sets) not in groups:
            touched = [other for other in groups if not other.isdisjoint(sets)]
            members = [member for other in touched for member in groups.pop(other)]
            groups[frozenset(sets := sets.union(*touched))] = members
        groups[frozenset(sets)].append(partition)
    for names, members in groups.items():
        size = min(sum(each.size for each in members), WHOLE * len(names))
        yield members[0]._replace(
            id="+".join(sorted(names)),
            size=size,
            load=min(sum(each.load for each in members), size),
            is_usable=any(each.is_usable for each in members),
            device_ids=tuple(each.id for each in members),
        )
