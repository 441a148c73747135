"""When each node will have how much room, if work ends when it is expected to.

Room is counted by resource name, and by driver in thousandths of a device. A device counts as
taken for as long as anything uses it. Stopping work counts as gone, and waiting work as there.
"""

from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from schedsvc.model.allocation import Allocation, Presence
from schedsvc.model.base import Steps
from schedsvc.model.cards import partitions_of
from schedsvc.model.device import WHOLE, DeviceKey
from schedsvc.model.quota_key import amount_of, device_amounts
from schedsvc.model.runtimes import NEVER_MS
from schedsvc.placement.forced_exits import ForcedExits, queues_under
from schedsvc.placement.quota import Bound, BoundKind
from schedsvc.placement.runtimes import end_of
from schedsvc.state.cluster import Cluster
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Ints, NodeTable, RowView

_AT_ONCE = (0, NEVER_MS, NEVER_MS)
_TIMES = len(_AT_ONCE)
"""An entry starts with the two times of `end_of`, and the time of a forced exit."""
_MOST = 2**61
_NODES_PER_STEP = 16


class Openings(NamedTuple):
    """From each time on, a node can take so many more tasks. They are in order of time."""

    times: Ints
    rows: Ints
    counts: Ints


class Timeline:
    """The room of some nodes from now on. It is a copy: later changes do not show in it.

    Matrices have a line for each of `rows`, and a column for each of `names`.
    """

    def __init__(self, cluster: Cluster, now_ms: int, names: Sequence[str], rows: Ints) -> None:
        """`rows` are the table's. There must be at least one."""
        self.names, self.rows = tuple(names), rows
        chunks = _room_entries(cluster, self.names).of(rows)
        times, amounts = _unpacked(chunks, len(names), now_ms)
        # A node's entries lie together: first what is free now, then what each exit will free.
        counts = np.fromiter(map(len, chunks), np.int64, len(rows)) // (8 * (_TIMES + len(names)))
        self._firsts = counts.cumsum() - counts
        self._owners = np.arange(len(rows)).repeat(counts)
        order = np.lexsort((times, self._owners))
        totals = amounts[order].cumsum(axis=0)
        before = totals[self._firsts] - amounts[self._firsts]
        self._times: Ints = times[order]
        self._room: Ints = totals - before[self._owners]
        self._exits: dict[int, Ints] = {}

    @staticmethod
    def of(cluster: Cluster, now_ms: int, names: Sequence[str], rows: Ints) -> Steps["Timeline"]:
        """The same, with pauses while nodes are read for the first time."""
        yield from _read_slowly(partial(_room_entries, cluster, tuple(names)), rows)
        return Timeline(cluster, now_ms, names, rows)

    def room_at(self, time_ms: int) -> Ints:
        """What each node will have free at a time that is not in the past."""
        room: Ints = self._room[self._firsts + self.exits_by(time_ms)]
        return room

    def exits_by(self, time_ms: int) -> Ints:
        """How many tasks will have left each node by then."""
        if time_ms not in self._exits:
            self._exits[time_ms] = np.add.reduceat(self._times <= time_ms, self._firsts) - 1
        return self._exits[time_ms]

    def ready_ms(self, needs: Ints) -> Ints:
        """When each node will have its line of `needs` free, or `NEVER_MS`."""
        own = needs[self._owners]
        enough = ((self._room >= own) | (own == 0)).all(axis=1)
        return np.minimum.reduceat(np.where(enough, self._times, NEVER_MS), self._firsts)

    def openings(self, need: Ints, most: Ints) -> Openings:
        """For tasks that each need so much of every name, with at most `most` on each node."""
        slots = np.minimum(slots_in(self._room, need), most[self._owners])
        gained = slots.copy()
        gained[1:] -= slots[:-1]
        gained[self._firsts] = slots[self._firsts]
        found = gained.nonzero()[0]
        found = found[self._times[found].argsort(kind="stable")]
        return Openings(self._times[found], self.rows[self._owners[found]], gained[found])


def slots_in(room: Ints, need: Ints) -> Ints:
    """How many tasks fit in each line of a matrix."""
    each = room // np.maximum(need, 1)
    slots: Ints = np.maximum(each.min(axis=1, initial=_MOST, where=need > 0), 0)
    return slots


def room_on(
    cluster: Cluster, node: NodeState, names: tuple[str, ...], now_ms: int, time_ms: int
) -> list[int]:
    """One node's line of `Timeline.room_at`."""
    past = [
        amounts
        for due_ms, since_ms, stop_ms, *amounts in _releases(names, ForcedExits.of(cluster), node)
        if min(max(due_ms, 2 * now_ms - since_ms), max(stop_ms, 2 * now_ms - stop_ms)) <= time_ms
    ]
    return [sum(column) for column in zip(*past, strict=True)]


def staying(node: NodeState) -> Iterator[Allocation]:
    """The work that takes up a node's room later."""
    return (each for each in node.allocations.values() if each.presence & Presence.LATER)


def _releases(
    names: tuple[str, ...], forced: ForcedExits, node: NodeState
) -> list[tuple[int, ...]]:
    """What is free now, then what each allocation will free, each after its times."""
    load = node.later
    card_of = partitions_of(node.node.device_lists).card_key  # Partitions count as shares do.
    devices = set(map(card_of, _working_devices(node, names)))
    idle = [driver for driver, _ in devices.difference(map(card_of, load.devices))]
    free = [
        node.capacity.get(n, 0) - load.resources.get(n, 0) + WHOLE * idle.count(n) for n in names
    ]
    entries = [(*_AT_ONCE, *[max(amount, -_MOST) for amount in free])]
    forced = forced.on(node)
    ends = [((*end_of(each), forced.stop_ms(node, each)), each.id, each) for each in staying(node)]
    ends.sort(key=lambda each: (min(each[0][0], each[0][2]), each[:2]), reverse=True)
    for end, _, allocation in ends:  # The last to leave a shared device frees it.
        freed = dict(allocation.task.shape.resources)
        for grant in allocation.devices:
            if (key := card_of((grant.driver, grant.device_id))) in devices:
                devices.remove(key)
                freed[grant.driver] = freed.get(grant.driver, 0) + WHOLE
        if min(end) != NEVER_MS:
            entries.append((*end, *[freed.get(name, 0) for name in names]))
    return entries


def _working_devices(node: NodeState, drivers: tuple[str, ...]) -> set[DeviceKey]:
    return {
        (each.driver, device.id)
        for each in node.node.device_lists
        if each.driver in drivers
        for device in each.devices
        if not device.unhealthy
    }


class BoundTimeline:
    """How much will be left under one of a queue's bounds, from now on."""

    def __init__(self, cluster: Cluster, now_ms: int, bound: Bound) -> None:
        chunks = _charge_entries(cluster, bound).of(np.arange(len(cluster.nodes)))
        self._times, amounts = _unpacked(chunks, 1, now_ms)
        self._amounts, self._left, self._now_ms = amounts[:, 0], bound.left, now_ms

    @staticmethod
    def of(cluster: Cluster, now_ms: int, bound: Bound) -> Steps["BoundTimeline"]:
        """The same, with pauses."""
        rows = np.arange(len(cluster.nodes))
        yield from _read_slowly(partial(_charge_entries, cluster, bound), rows)
        return BoundTimeline(cluster, now_ms, bound)

    def left_at(self, time_ms: int) -> int:
        freed: list[int] = self._amounts[self._times <= time_ms].tolist()
        return self._left + sum(freed)

    def ready_ms(self, needed: int) -> int:
        """When so much will be left, or `NEVER_MS`."""
        if needed <= self._left:
            return self._now_ms
        order = self._times.argsort()
        enough = self._amounts[order].cumsum(dtype=np.float64) >= needed - self._left
        return int(self._times[order[enough.argmax()]]) if enough.any() else NEVER_MS


def _charges(
    queues: frozenset[str],
    user: str,
    pinned_only: bool,
    key: str,
    forced: ForcedExits,
    node: NodeState,
) -> list[tuple[int, ...]]:
    entries: list[tuple[int, ...]] = [(*_AT_ONCE, 0)]  # So that a node that was read has bytes.
    forced = forced.on(node)
    for each in staying(node):
        terms, end = each.terms, (*end_of(each), forced.stop_ms(node, each))
        counts = terms.queue in queues and user in ("", terms.user)
        if counts and terms.non_preemptible >= pinned_only and min(end) != NEVER_MS:
            charge = _summed((*each.task.shape.resources, *device_amounts(each.devices)))
            entries.append((*end, amount_of(key, charge)))
    return sorted(entries)


def _summed(amounts: Iterable[tuple[str, int]]) -> Mapping[str, int]:
    total: Counter[str] = Counter()
    for name, amount in amounts:
        total[name] += amount
    return total


class _Entries(RowView):
    """Each node's entries as bytes, so that those of a whole fleet join into one array at once.

    A row that has changed is None until somebody asks for it.
    """

    def __init__(self, read: Callable[[NodeState], list[tuple[int, ...]]]) -> None:
        self._read = read

    def build(self, table: NodeTable) -> None:
        self.values, self._table = np.full(len(table), None, object), table

    def update(self, table: NodeTable, rows: Collection[int]) -> None:
        self.values[list(rows)] = None

    def unread(self, rows: Ints) -> list[int]:
        unread: list[int] = rows[~self.values[rows].astype(np.bool_)].tolist()
        return unread

    def of(self, rows: Ints) -> list[bytes]:
        for row in self.unread(rows):
            numbers = [number for entry in self._read(self._table.states[row]) for number in entry]
            self.values[row] = array("q", numbers).tobytes()
        chunks: list[bytes] = self.values[rows].tolist()
        return chunks

    def nbytes(self) -> int:
        return self.values.nbytes + sum(map(len, filter(None, self.values.tolist())))

    def content(self) -> list[Any]:
        return self.of(np.arange(len(self.values)))


def _room_entries(cluster: Cluster, names: tuple[str, ...]) -> _Entries:
    counted = names, ForcedExits.of(cluster)
    return cluster.table().view(("room", counted), lambda: _Entries(partial(_releases, *counted)))


def _charge_entries(cluster: Cluster, bound: Bound) -> _Entries:
    queues, forced = queues_under(cluster.queues, bound.queue), ForcedExits.of(cluster)
    counted = (queues, bound.user, bound.kind is BoundKind.QUOTA, bound.key, forced)
    return cluster.table().view(("charges", counted), lambda: _Entries(partial(_charges, *counted)))


def _read_slowly(entries: Callable[[], _Entries], rows: Ints) -> Steps[None]:
    unread = np.array(entries().unread(rows), np.int64)
    for start in range(_NODES_PER_STEP, len(unread), _NODES_PER_STEP):
        entries().of(unread[start - _NODES_PER_STEP : start])
        yield


def _unpacked(chunks: Sequence[bytes], width: int, now_ms: int) -> tuple[Ints, Ints]:
    """The entries' times, as `leaves_ms` gives them, and their amounts."""
    entries = np.frombuffer(b"".join(chunks), np.int64).reshape(-1, _TIMES + width)
    due_ms, since_ms, stop_ms = entries[:, :_TIMES].T
    end_ms = np.maximum(due_ms, 2 * now_ms - since_ms)
    times = np.minimum(end_ms, np.maximum(stop_ms, 2 * now_ms - stop_ms))
    return np.maximum(times, now_ms), entries[:, _TIMES:]
