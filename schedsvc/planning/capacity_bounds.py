"""Quick bounds on what could fit. They may promise too much, but never too little."""

from collections.abc import Iterable, Iterator

import numpy as np

from schedsvc.model.base import Amounts
from schedsvc.model.cards import DeviceLists
from schedsvc.model.device import WHOLE, DeviceRequest, Share
from schedsvc.model.memo import memo
from schedsvc.model.task import Shape
from schedsvc.placement.devices.asks import MIB, share_memory
from schedsvc.placement.devices.columns import DeviceRoom, device_layout, device_room
from schedsvc.placement.plugins.resources import free_column
from schedsvc.state.cluster import Cluster
from schedsvc.state.device_room import inventory
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Floats, Ints, Mask, NodeTable

WHOLE_DEVICES = ""
"""In place of a resource's name, which is never empty."""

DEVICE_MEMORY, DEVICE_COMPUTE = "\nmemory", "\ncompute"
"""The same for the sums over a node's devices, in MiB and in thousandths. Names are printable."""

_MAX_SLOTS = 2**20


@memo(16)
def size_of(shape: Shape) -> Amounts:
    """The least that a task takes of any node."""
    whole = whole_devices(shape.devices)
    return ((WHOLE_DEVICES, whole), *shape.resources) if whole else shape.resources


def whole_devices(requests: Iterable[DeviceRequest]) -> int:
    """The fewest that these requests take for themselves while the task proper runs."""
    return sum(
        min((each.count or 1) * (each.share is None and not each.startup_step) for each in choices)
        for choices in (request.first_available or (request,) for request in requests)
    )


def _shares(shape: Shape) -> Iterator[tuple[Share, int]]:
    """The shares that a task is sure to hold while it runs, each with its number of devices."""
    for request in shape.devices:
        if request.share and not (request.first_available or request.startup_step):
            yield request.share, request.count or 1


def asks_for_shares(shape: Shape) -> bool:
    return any(_shares(shape))


def shares_without_compute(shape: Shape) -> bool:
    """Such a share cannot join a device whose compute is all taken, though others can join it."""
    return any(not share.compute_milli for share, _ in _shares(shape))


def device_pieces(table: NodeTable, shape: Shape) -> list[tuple[tuple[int, int], int]]:
    """The least MiB and compute that a task takes of a device, each with its number of devices."""
    empty = device_room(table, Horizon.EMPTY).values
    if not (shape.devices and empty.size):
        return []
    smallest_bytes = int(empty[DeviceRoom.SIZE].min())
    pieces = [
        ((share_memory(share, smallest_bytes) // MIB, share.compute_milli), count)
        for share, count in _shares(shape)
    ]
    if whole := whole_devices(shape.devices):
        pieces.append(((smallest_bytes // MIB, int(empty[DeviceRoom.COMPUTE].min())), whole))
    return pieces


def device_size(table: NodeTable, shape: Shape) -> Amounts:
    """The sums of its `device_pieces`."""
    pieces = device_pieces(table, shape)
    return (
        (DEVICE_MEMORY, sum(memory * count for (memory, _), count in pieces)),
        (DEVICE_COMPUTE, sum(compute * count for (_, compute), count in pieces)),
    )


def device_room_on(table: NodeTable, nodes: Mask, horizon: Horizon) -> Ints:
    """A line for each device of these nodes, with the MiB and the compute that it has left."""
    memory, compute = _device_free(table, horizon)
    chosen = np.repeat(nodes, device_layout(table).counts) & (memory >= 0)
    return np.column_stack((-(-memory[chosen] // MIB), compute[chosen]))


def _device_free(table: NodeTable, horizon: Horizon) -> tuple[Ints, Ints]:
    """Each device's bytes, which are -1 if it takes no more shares, and its compute."""
    room = device_room(table, horizon).values
    # `DeviceRoom` keeps a used device's compute under the whole of it.
    compute = room[DeviceRoom.COMPUTE] + (room[DeviceRoom.IDLE] == 0)
    return room[DeviceRoom.MEMORY], compute * (room[DeviceRoom.MEMORY] >= 0)


def share_slots(table: NodeTable, shape: Shape, horizon: Horizon) -> Ints | None:
    """How many tasks each node's devices have room for, by the task's shares if it has any."""
    slots = None
    for share, count in _shares(shape):
        memory, compute = _device_free(table, horizon)
        sizes = device_room(table, horizon).values[DeviceRoom.SIZE]
        asked = share.memory_bytes or sizes * share.memory_milli // (WHOLE * MIB) * MIB
        each = np.where(asked > 0, memory // np.maximum(asked, 1), _MAX_SLOTS).clip(0, _MAX_SLOTS)
        if share.compute_milli:
            each = np.minimum(each, compute // share.compute_milli)
        own = device_layout(table).per_node(each) // count
        slots = own if slots is None else np.minimum(slots, own)
    return slots


def is_full(cluster: Cluster, shape: Shape) -> bool:
    """Whether no node has room now for any task that asks for these resources and devices."""
    room = slots(cluster.table(), shape, Horizon.NOW)
    shares = share_slots(cluster.table(), shape, Horizon.NOW)
    return not (room if shares is None else np.minimum(room, shares)).any()


def smallest(shapes: Iterable[Shape]) -> Amounts:
    """What each of these tasks takes at least."""
    sizes = [dict(size_of(shape)) for shape in set(shapes)]
    least = ((name, min(size.get(name, 0) for size in sizes)) for name in sizes[0])
    return tuple(sorted((name, amount) for name, amount in least if amount))


def free(table: NodeTable, name: str, horizon: Horizon) -> Ints:
    if name in (DEVICE_MEMORY, DEVICE_COMPUTE):
        memory, compute = _device_free(table, horizon)
        each = -(-memory.clip(0) // MIB) if name == DEVICE_MEMORY else compute
        return device_layout(table).per_node(each)
    if name != WHOLE_DEVICES:
        return free_column(table, name, horizon)

    def idle_devices(node: NodeState) -> int:
        lists = node.node.device_lists
        return len(inventory(lists).keys() - node.loads[horizon].devices.keys()) + _repeats(lists)

    return table.column(("idle devices", horizon), idle_devices, static=horizon is Horizon.EMPTY)


@memo()
def _repeats(lists: DeviceLists) -> int:
    """A claim's request for a whole device takes only a part of one that is consumable."""
    return _MAX_SLOTS * any(each.consumable for each in inventory(lists).values())


def slots(table: NodeTable, shape: Shape, horizon: Horizon) -> Ints:
    """How many tasks of a shape each node has room for."""
    counts = np.full(len(table), 1 if shape.host_ports else _MAX_SLOTS, np.int64)
    for name, amount in size_of(shape):
        np.minimum(counts, free(table, name, horizon) // amount, out=counts)
    return counts


def roominess(table: NodeTable, shape: Shape, horizon: Horizon) -> Floats:
    """As `slots`, with fractions."""
    counts = np.full(len(table), float(_MAX_SLOTS))
    for name, amount in size_of(shape):
        np.minimum(counts, free(table, name, horizon) / amount, out=counts)
    return counts


class Largest:
    """The most that any one of some nodes, or of all, has free. Ask it about one state only."""

    def __init__(self, nodes: Iterable[str] | None = None) -> None:
        self._nodes = nodes
        self._most: dict[str, int] = {}

    def could_take(self, cluster: Cluster, size: Amounts) -> bool:
        for name, amount in size:
            if name not in self._most:
                table = cluster.table()
                amounts = free(table, name, Horizon.NOW)
                chosen = amounts if self._nodes is None else amounts[table.named(self._nodes)]
                self._most[name] = int(chosen.max(initial=0))
            if amount > self._most[name]:
                return False
        return True
