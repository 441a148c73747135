"""One node with all that is placed on it."""

from collections.abc import Mapping, Sequence

import msgspec
from immutables import Map
from msgspec.structs import replace

from schedsvc.model.allocation import Allocation, Presence
from schedsvc.model.device import Device, DeviceKey
from schedsvc.model.node import Node
from schedsvc.state.device_room import overdrawn_devices
from schedsvc.state.load import NO_LOAD, Charge, Load
from schedsvc.state.maps import EMPTY

_NOW, _LATER, _ALWAYS = Presence.NOW, Presence.LATER, Presence.ALWAYS


class NodeState(msgspec.Struct, frozen=True, gc=False):
    """A node and its work. Each change makes a new object, so identity shows a change."""

    node: Node
    labels: Mapping[str, str]
    capacity: Mapping[str, int]
    allocations: "Map[str, Allocation]" = EMPTY
    now: Load = NO_LOAD
    loads: tuple[Load, Load, Load] = (NO_LOAD, NO_LOAD, NO_LOAD)
    """What a newcomer must fit beside, indexed by `Horizon`."""

    @staticmethod
    def of(node: Node, previous: "NodeState | None" = None) -> "NodeState":
        """The state of a node as newly reported, with the work that was on it."""
        labels, capacity = dict(node.labels), dict(node.resources)
        if previous is None:
            return NodeState(node, labels, capacity)
        return replace(previous, node=node, labels=labels, capacity=capacity)

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def later(self) -> Load:
        return self.loads[1]

    @property
    def is_idle(self) -> bool:
        return not self.allocations and self.loads[0] == NO_LOAD

    def charged(
        self, charges: Sequence[Charge], allocations: "Map[str, Allocation]"
    ) -> "NodeState":
        now, later = self.now, self.loads[1]
        # On most nodes nothing is stopping or waiting, and one object serves as all three loads.
        if now is later and _are_lasting(charges):
            both = now = later = now.plus(charges)
        else:
            now = now.plus([each for each in charges if each[0].presence is not _LATER])
            later = later.plus([each for each in charges if each[0].presence is not _NOW])
            both, later = (now, now) if now == later else (now.peak(later), later)
        loads = (both, later, NO_LOAD)
        return NodeState(self.node, self.labels, self.capacity, allocations, now, loads)

    def devices(self) -> dict[DeviceKey, Device]:
        lists = self.node.device_lists
        return {(each.driver, device.id): device for each in lists for device in each.devices}

    def overcommitted(self, load: Load | None = None) -> list[str]:
        """The resources and drivers of which reported work takes more than there is."""
        load = load or self.now
        short = {name for name, used in load.resources.items() if used > self.capacity.get(name, 0)}
        if load.devices:
            short |= {key[0] for key in overdrawn_devices(self.node.device_lists, load.devices)}
        return sorted(short)


def _are_lasting(charges: Sequence[Charge]) -> bool:
    for footprint, _ in charges:  # noqa: SIM110 - a generator costs more than the test
        if footprint.presence is not _ALWAYS:
            return False
    return True
