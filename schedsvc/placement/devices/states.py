"""Devices and nodes that are in the same state, so that each state is judged and rated once.

A fleet has many devices but few kinds of them, and few amounts in use. Equal states are one object
here, so a function of a `DeviceState` or of a node's `RoomLeft` can be remembered at little cost.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from schedsvc.model.cards import DeviceLists
from schedsvc.model.device import UNUSED, Device, DeviceKey, DeviceUse
from schedsvc.model.forecast import PAIRED_RESOURCES
from schedsvc.model.memo import memo
from schedsvc.placement.devices.asks import Ask
from schedsvc.state.device_room import (
    closed_drivers,
    free_percent,
    inventory,
    ruled_out_by_counters,
    share_room,
)
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState

_RECENT_NODES = 256


def kind_of(device: Device) -> Device:
    """The device without its id, place and attributes. Of its counters it keeps that it has any."""
    counters = (("", ()),) if device.consumed_counters else ()
    blank: dict[str, Any] = dict.fromkeys(
        ("link_scores", "attributes", "capacities", "capacity_policies"), ()
    )
    return replace(device, id="", numa_node=None, consumed_counters=counters, **blank)


class DeviceState(msgspec.Struct, frozen=True, eq=False, gc=False):
    """A kind of device, and what is taken of it."""

    driver: str
    kind: Device
    use: DeviceUse
    percent: int
    """The part of it that new work could get."""
    cells: tuple[int, ...]
    """Its column of `DeviceRoom`."""


@memo()
def _state(
    driver: str, kind: Device, use: DeviceUse, is_open: bool = True, is_ruled_out: bool = False
) -> DeviceState:
    percent = 0 if is_ruled_out else free_percent(kind, use)
    room = share_room(kind, use) if use.grants else (kind.memory_bytes, kind.compute_milli)
    cells = (*room, kind.memory_bytes, not use.grants, is_open, percent)
    return DeviceState(driver, kind, use, percent, cells)


def idle_state(driver: str, kind: Device) -> DeviceState:
    return _state(driver, kind, UNUSED)


@memo()
def has_room_for(ask: Ask, state: DeviceState) -> bool:
    """Whether a healthy device could give an ask one grant. The ask must read only its kind."""
    driver, kind = state.driver, state.kind
    if kind.unhealthy or ask.matches(driver, kind) is not True or not ask.tolerates(kind):
        return False
    candidate = ask.fitting(driver, kind)
    return candidate is not None and candidate.admits(state.use)


class _Hardware(NamedTuple):
    """What follows from a node's device lists alone."""

    positions: Mapping[DeviceKey, int]
    idle: Sequence[DeviceState]
    is_plain: bool


@memo(48, lambda hardware: 200 * len(hardware.idle))
def _hardware(lists: DeviceLists) -> _Hardware:
    devices = inventory(lists)
    return _Hardware(
        {key: position for position, key in enumerate(devices)},
        [idle_state(key[0], kind_of(device)) for key, device in devices.items()],
        not any(each.consumed_counters or each.taints or each.profile for each in devices.values()),
    )


def device_states(horizon: Horizon, node: NodeState) -> tuple[list[DeviceState], bool]:
    """In the order of the node's `inventory`, and whether they are plain: see `RoomLeft`."""
    lists, uses = node.node.device_lists, node.loads[horizon].devices
    positions, idle, is_plain = _hardware(lists)
    if is_plain and uses.keys() <= positions.keys():
        states = list(idle)
        for key, use in uses.items():
            unused = idle[position := positions[key]]
            states[position] = _state(unused.driver, unused.kind, use)
        return states, True
    closed, ruled_out = closed_drivers(lists, uses), ruled_out_by_counters(lists, uses)
    return [
        _state(key[0], each.kind, uses.get(key, UNUSED), key[0] not in closed, key in ruled_out)
        for key, each in zip(positions, idle, strict=True)
    ], False


def free_amounts(node: NodeState, horizon: Horizon) -> tuple[int, ...]:
    """Of `PAIRED_RESOURCES`."""
    capacity, used = node.capacity, node.loads[horizon].resources
    return tuple([max(capacity.get(name, 0) - used.get(name, 0), 0) for name in PAIRED_RESOURCES])


class RoomLeft:
    """What a node has left of its devices, and of the resources that go with them."""

    __slots__ = ("devices", "distinct", "free", "is_plain", "made_from")

    def __init__(self, free: tuple[int, ...], is_plain: bool, *devices: DeviceState) -> None:
        self.free, self.devices, self.distinct = free, devices, [*dict.fromkeys(devices)]
        self.is_plain = is_plain
        """It has no partition, taint or missing device, so counting devices gives any verdict."""
        self.made_from = [each.cells for each in devices]


_room = memo(8)(RoomLeft)


def _room_reader(horizon: Horizon) -> Callable[[NodeState], RoomLeft]:
    """It keeps the last few answers, since a node that changes is rated for each shape in turn."""
    recent: dict[int, tuple[RoomLeft, object, object, object]] = {}

    def room_of(node: NodeState) -> RoomLeft:
        load, lists = node.loads[horizon], node.node.device_lists
        entry = recent.get(id(load))
        if entry and entry[1] is lists and entry[2] is node.capacity:
            return entry[0]
        if len(recent) >= _RECENT_NODES:
            recent.clear()
        states, is_plain = device_states(horizon, node)
        room = _room(free_amounts(node, horizon), is_plain, *states)
        recent[id(load)] = (room, lists, node.capacity, load)  # Kept alive, its id stays its own.
        return room

    return room_of


ROOM_AT = tuple(map(_room_reader, Horizon))
"""For each horizon, the function that gives a node's room."""
