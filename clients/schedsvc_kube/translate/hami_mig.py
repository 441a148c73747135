"""HAMi's MIG mode, in which the scheduler reserves a profile and a place on a card, and the
device plugin then cuts that instance."""

import re
from collections.abc import Iterable, Sequence

import msgspec

from schedsvc.v1.device_pb2 import Device, DeviceGrant, DeviceList
from schedsvc_client.mig import slices
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.objects.base import Int32

ALLOCATIONS = "hami.io/vgpu-mig-allocations"
MODE = "nvidia.com/vgpu-mode"
IS_INSTANCE = '"mig" in device.attributes["nvidia.com/gpu"]'

_MAX_SLICES = 64
_INSTANCE_ID = re.compile(r"(?P<card>.+)/(?P<profile>[^/]+)/(?P<start>[0-9]+)\+(?P<size>[0-9]+)")


class Placement(msgspec.Struct):
    """A run of a card's memory slices."""

    start: Int32 = 0
    size: Int32 = 0


class Profile(msgspec.Struct):
    """One size of instance that a card's registration allows."""

    name: str
    memory_mib: Int32 = msgspec.field(default=0, name="memoryMB")
    core: Int32 = 0
    """Its percentage of the card's compute."""
    placements: tuple[Placement, ...] = ()


class _Reservation(msgspec.Struct, rename="camel", kw_only=True):
    """An entry of a pod's annotation."""

    container_index: Int32 = 0
    device_index: Int32 = 0
    card: str = msgspec.field(name="gpuUUID")
    profile: str
    placement: Placement


def _instance_id(card: str, profile: str, placement: Placement) -> str:
    return f"{card}/{profile}/{placement.start}+{placement.size}"


def card_of(device_id: str) -> str:
    match = _INSTANCE_ID.fullmatch(device_id)
    return match["card"] if match else device_id


def add_instances(out: DeviceList, card: Device, profiles: Iterable[Profile]) -> None:
    """Adds every instance that a card could have, in place of the card."""
    for profile in profiles:
        for place in profile.placements:
            if not 0 <= place.start < place.start + place.size <= _MAX_SLICES:
                raise ManifestError(f"a placement of {profile.name} is not within a card")
            instance = out.devices.add(
                id=_instance_id(card.id, profile.name, place),
                model=card.model,
                profile=profile.name,
                memory_bytes=profile.memory_mib * 2**20,
                compute_milli=profile.core * 10,
                unhealthy=card.unhealthy,
                numa_node=card.numa_node if card.HasField("numa_node") else None,
                card_milli=min(profile.core * 10, 1000) or None,
            )
            instance.attributes["mig"].bool_value = True
            instance.consumed_counters[card.id].amounts.update(slices(place.start, place.size))
            out.counter_sets[card.id].amounts.update(slices(place.start, place.size))


def annotation(containers: Iterable[Sequence[DeviceGrant]]) -> dict[str, str]:
    """For the grants of each container in turn. It is empty if none is an instance."""
    reservations = [
        _Reservation(
            container_index=container,
            device_index=index,
            card=match["card"],
            profile=match["profile"],
            placement=Placement(int(match["start"]), int(match["size"])),
        )
        for container, grants in enumerate(containers)
        for index, grant in enumerate(grants)
        if (match := _INSTANCE_ID.fullmatch(grant.device_id))
    ]
    return {ALLOCATIONS: msgspec.json.encode(reservations).decode()} if reservations else {}


def reserved_instances(annotations: dict[str, str]) -> dict[tuple[int, int], str]:
    """The ids of a bound pod's instances, by container and by position among its devices."""
    try:
        found = msgspec.json.decode(annotations.get(ALLOCATIONS) or "[]", type=list[_Reservation])
    except (msgspec.DecodeError, RecursionError) as error:
        raise ManifestError(f"metadata.annotations.{ALLOCATIONS}: {error}") from None
    return {
        (each.container_index, each.device_index): _instance_id(
            each.card, each.profile, each.placement
        )
        for each in found
    }
