"""The waste that a task adds in one node's room. Nodes in the same state share the answers."""

from typing import NamedTuple

from schedsvc.model.device import Device, DeviceUse, Share
from schedsvc.model.forecast import PAIRED_RESOURCES, Mix
from schedsvc.model.memo import memo
from schedsvc.placement.devices.asks import Ask
from schedsvc.placement.devices.choice import DeviceOrder
from schedsvc.placement.devices.states import DeviceState, RoomLeft, has_room_for
from schedsvc.placement.scorers.waste.fleet import percent_of
from schedsvc.placement.scorers.waste.formula import IDLE_SEAT, formula_of
from schedsvc.state.device_room import free_percent

NOTHING = (0,) * len(PAIRED_RESOURCES)


class Waste(NamedTuple):
    """What a task does to a node."""

    added: float
    """On its shared devices, and by stranding others."""
    usable_left: int
    devices_taken: float


@memo(8, lambda _: 0)
def waste_with_devices(
    mix: Mix, ask: Ask, count: int, asked: tuple[int, ...], room: RoomLeft
) -> Waste:
    """As if each of its `count` devices were like the room's best one for it."""
    marks = [_mark(mix, ask, each) for each in room.distinct] if ask.request.share else []
    on_seats, lost, taken = _seating(mix, min(marks, default=IDLE_SEAT), count)
    usable, before = _standing(mix, ask.request.driver, room)
    rest = max(usable - lost, 0)
    stranded = formula_of(mix).stranded(rest, room.free, asked) - before
    return Waste(on_seats + stranded, rest, taken)


def waste_without_devices(mix: Mix, driver: str, asked: tuple[int, ...], room: RoomLeft) -> Waste:
    usable, before = _standing(mix, driver, room)
    return Waste(formula_of(mix).stranded(usable, room.free, asked) - before, usable, 0)


@memo()
def least_waste_first(mix: Mix, share: Share | None) -> DeviceOrder:
    def order(device: Device, use: DeviceUse) -> float:
        return _seat_mark(mix, free_percent(device, use), percent_of(share, device))

    return order


@memo(8, lambda _: 0)
def _standing(mix: Mix, driver: str, room: RoomLeft) -> tuple[int, float]:
    """How much of the room's devices is usable, and how much is stranded as things are."""
    formula = formula_of(mix)
    percents = [each.percent for each in room.devices if driver in ("", each.driver)]
    usable = sum(map(formula.usable.item, percents))
    return usable, formula.stranded(usable, room.free, NOTHING)


@memo()
def _mark(mix: Mix, ask: Ask, state: DeviceState) -> int:
    if not has_room_for(ask, state):
        return IDLE_SEAT
    return _seat_mark(mix, state.percent, percent_of(ask.request.share, state.kind))


@memo()
def _seat_mark(mix: Mix, free: int, percent: int) -> int:
    return int(formula_of(mix).seat_mark(free, percent))


@memo()
def _seating(mix: Mix, mark: int, count: int) -> tuple[float, int, float]:
    waste, lost, taken = formula_of(mix).seating(mark, count)
    return float(waste), int(lost), taken
