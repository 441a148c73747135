"""Does this device have room? The allocator, the scorers and the controllers all ask here.

Whether a card's counters allow a partition is a question for `model/cards.py`.
"""

from collections.abc import Iterator, Mapping
from typing import TypeAlias

from schedsvc.model.cards import DeviceLists, partitions_of
from schedsvc.model.device import WHOLE, Device, DeviceGrant, DeviceKey, DeviceUse
from schedsvc.model.memo import memo
from schedsvc.model.rejection import Unit

Uses: TypeAlias = Mapping[DeviceKey, DeviceUse]

NO_SHARE = (-1, 0)
"""The room of a device that takes no further share, not even an empty one."""


@memo(48, lambda devices: 100 * len(devices))
def inventory(lists: DeviceLists) -> Mapping[DeviceKey, Device]:
    return {(each.driver, device.id): device for each in lists for device in each.devices}


def share_room(device: Device, use: DeviceUse) -> tuple[int, int]:
    """The most memory and compute that one more share may have."""
    slots, compute = device.share_slots, device.compute_milli
    if use.exclusive_grants or (slots is not None and use.grants >= slots):
        return NO_SHARE
    if not use.grants:
        return device.memory_bytes, compute
    if 0 < compute <= use.compute_milli or use.memory_bytes > device.memory_bytes:
        return NO_SHARE
    # A share of all the compute needs an unused device.
    compute_left = compute - (use.compute_milli or 1) if compute else 0
    return device.memory_bytes - use.memory_bytes, compute_left


def has_room(device: Device, use: DeviceUse, grant: DeviceGrant) -> bool:
    """Whether a new grant fits beside this use."""
    if grant.exclusive:
        return not use.grants
    memory, compute = share_room(device, use)
    if grant.capacities and capacity_excess(device, use.plus(grant.use)):
        return False
    return grant.memory_bytes <= memory and grant.compute_milli <= compute


def capacity_excess(device: Device, use: DeviceUse) -> dict[str, int]:
    """The capacities of which more is taken than there is, each with the difference."""
    sizes = dict(device.capacities)
    return {name: n - sizes.get(name, 0) for name, n in use.capacities if n > sizes.get(name, 0)}


def share_excess(device: Device, use: DeviceUse, grant: DeviceGrant) -> DeviceUse:
    """The least that must leave a device before `has_room` can hold. Amounts may be negative."""
    if grant.exclusive or 0 < device.compute_milli <= grant.compute_milli:
        return DeviceUse(grants=use.grants)
    compute, slots = device.compute_milli, device.share_slots
    return DeviceUse(
        use.memory_bytes + grant.memory_bytes - device.memory_bytes,
        compute and use.compute_milli + (grant.compute_milli or 1) - compute,
        0 if slots is None else use.grants + 1 - slots,
        use.exclusive_grants,
        capacities=tuple(capacity_excess(device, use.plus(grant.use)).items()),
    )


def is_overdrawn(device: Device | None, use: DeviceUse) -> bool:
    """Whether more is taken than there is. Only reported facts can do that."""
    if device is None:
        return True
    if use.exclusive_grants:
        return use.grants > 1
    return (
        use.memory_bytes > device.memory_bytes
        or use.compute_milli > device.compute_milli
        or (device.share_slots is not None and use.grants > device.share_slots)
        or bool(use.capacities and capacity_excess(device, use))
    )


def overdrawn_devices(lists: DeviceLists, uses: Uses) -> Iterator[DeviceKey]:
    """Those that are missing, hold too much, or consume a counter of which too much is taken."""
    devices = inventory(lists)
    yield from (key for key, use in uses.items() if is_overdrawn(devices.get(key), use))
    if partitions := partitions_of(lists):
        yield from partitions.overdrawn(uses)


def free_percent(device: Device, use: DeviceUse) -> int:
    """The part of a device that new work could get: the smaller of its memory and compute.

    It is 0 for a partition, as the rest of its card has the say.
    """
    if use.exclusive_grants or device.unhealthy or device.card_milli < WHOLE or device.profile:
        return 0
    if not use.grants:
        return 100
    if share_room(device, use) is NO_SHARE:
        return 0
    memory, compute = device.memory_bytes or 1, device.compute_milli or 1
    taken = max(-(-100 * use.memory_bytes // memory), -(-100 * use.compute_milli // compute), 1)
    return max(100 - taken, 0)


def describe_shortage(device: Device, use: DeviceUse, grant: DeviceGrant) -> str:
    """What a device lacks for a share that it has no room for."""
    memory = max(device.memory_bytes - use.memory_bytes, 0)
    compute = max(device.compute_milli - use.compute_milli, 0)
    if use.exclusive_grants:
        return f"{device.id} is taken whole"
    if memory < grant.memory_bytes or use.memory_bytes > device.memory_bytes:
        show = Unit.BYTES.format
        return f"{device.id} has {show(memory)} of memory free for {show(grant.memory_bytes)}"
    if device.share_slots is not None and use.grants >= device.share_slots:
        return f"{device.id} has no free share slot"
    if compute >= grant.compute_milli > 0:
        return f"{device.id} is in use, and all its compute is asked for"
    return f"{device.id} has {compute}m of compute free for {grant.compute_milli}m"


def closed_drivers(lists: DeviceLists, uses: Uses) -> frozenset[str]:
    """Work on a device that the node does not report may really be on any other of its driver."""
    if not uses or uses.keys() <= (known := inventory(lists).keys()):
        return frozenset()
    return frozenset(key[0] for key in uses if key not in known)


def ruled_out_by_counters(lists: DeviceLists, uses: Uses) -> frozenset[DeviceKey]:
    """The idle devices that the counters do not allow beside those in use."""
    if not (uses and (partitions := partitions_of(lists))):
        return frozenset()
    used = partitions.used(uses)
    return frozenset(key for key in partitions.places if not partitions.allows(used, key))
