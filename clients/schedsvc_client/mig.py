"""NVIDIA's MIG profiles, as partitions that are cut on demand."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from schedsvc.v1.device_pb2 import Device, DeviceList
from schedsvc_client.calls import many

COMPUTE_SLICES, MEMORY_SLICES = 7, 8


class Profile(NamedTuple):
    """One size of MIG instance."""

    compute_slices: int
    memory_slices: int
    starts: tuple[int, ...]
    """The memory slices at which it can begin."""

    def name(self, card_gib: int) -> str:
        return f"{self.compute_slices}g.{card_gib * self.memory_slices // MEMORY_SLICES}gb"


PROFILES = (
    Profile(1, 1, (0, 1, 2, 3, 4, 5, 6)),
    Profile(1, 2, (0, 2, 4, 6)),
    Profile(2, 2, (0, 2, 4)),
    Profile(3, 4, (0, 4)),
    Profile(4, 4, (0,)),
    Profile(7, 8, (0,)),
)
_CARD_GIB = {"A100-40GB": 40, "A100-80GB": 80, "H100-80GB": 80}


def mig_cards(
    model: str, cards: int | Iterable[str], *, driver: str = "nvidia.com/gpu"
) -> DeviceList:
    """Every profile of an "A100-40GB", "A100-80GB" or "H100-80GB", at every place it can have.

    `cards` is their ids, or a number for "gpu-0", "gpu-1" and so on. A partition's id is
    "CARD/PROFILE/START", such as "gpu-0/3g.40gb/4", where START is its first memory slice.
    """
    if model not in _CARD_GIB:
        raise ValueError(f"model: expected one of {', '.join(_CARD_GIB)}, not {model!r}")
    if isinstance(cards, int) and cards < 0:
        raise ValueError(f"cards: {cards} is negative")
    ids = [f"gpu-{index}" for index in range(cards)] if isinstance(cards, int) else many(cards)
    built, gib = DeviceList(driver=driver), _CARD_GIB[model]
    for card, profile in itertools.product(ids, PROFILES):
        built.counter_sets[card].amounts.update(slices(0, MEMORY_SLICES))
        for start in profile.starts:
            partition = Device(
                id=f"{card}/{profile.name(gib)}/{start}",
                model=model,
                profile=profile.name(gib),
                memory_bytes=gib * 2**30 * profile.memory_slices // MEMORY_SLICES,
                card_milli=1000 * profile.compute_slices // COMPUTE_SLICES,
            )
            partition.consumed_counters[card].amounts.update(slices(start, profile.memory_slices))
            built.devices.append(partition)
    return built


def slices(start: int, size: int) -> dict[str, int]:
    """A counter for each memory slice. The places of the profiles keep compute within the card."""
    return {f"slice-{index}": 1 for index in range(start, start + size)}
