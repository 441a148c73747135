"""The limits on how many volumes of a driver a node can attach."""

from collections.abc import Collection, Iterator, Set
from typing import NamedTuple, TypeAlias

import numpy as np

from schedsvc.model.allocation import Allocation, Presence
from schedsvc.model.volume import Volume
from schedsvc.state.cluster import Cluster
from schedsvc.state.ledger import Ledger
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Ints, Mask, NodeTable, RowView

Attachment: TypeAlias = tuple[str, str]

_NO_LIMIT = 2**62
_NONE: frozenset[Attachment] = frozenset()


def volumes_of(cluster: Ledger, allocation: Allocation, driver: str) -> Iterator[Volume]:
    for key in allocation.task.shape.volume_keys:
        volume = cluster.volumes.get(key)
        if volume is not None and volume.driver == driver:
            yield volume


class AttachSlots(NamedTuple):
    """One driver's slots on each node, as they are taken at one time."""

    driver: str
    when: Presence | None
    """None means that none is taken."""

    def limit(self, node: NodeState) -> int:
        return dict(node.node.volume_limits).get(self.driver, _NO_LIMIT)

    def taken(self, cluster: Ledger, node: NodeState) -> frozenset[Attachment]:
        """Nothing is counted on a node that has no limit."""
        if self.when is None or self.limit(node) == _NO_LIMIT:
            return _NONE
        return frozenset(
            volume.attachment
            for each in node.allocations.values()
            if each.task.shape.volumes and each.presence & self.when
            for volume in volumes_of(cluster, each, self.driver)
        )

    def shortage(
        self, cluster: Cluster, node: NodeState, wanted: Set[Attachment]
    ) -> tuple[int, int] | None:
        """The slots needed and free, if there are too few. A volume that is attached needs none."""
        taken = self.taken(cluster, node)
        needed, free = len(wanted - taken), self.limit(node) - len(taken)
        return (needed, free) if needed > max(free, 0) else None

    def free_by_row(self, table: NodeTable) -> Ints:
        key = ("volume limit", self.driver)
        limits = table.column(key, self.limit, static=True, node_only=True)
        free: Ints = np.maximum(limits - self._taken_by_row(table).values, 0)
        return free

    def short_rows(self, table: NodeTable, wanted: Set[Attachment]) -> Mask:
        """The rows on which `shortage` finds one."""
        free, taken = self.free_by_row(table), self._taken_by_row(table).sets
        short = free < len(wanted)
        for row in np.flatnonzero(short).tolist():
            if not wanted.isdisjoint(taken[row]):
                short[row] = free[row] < len(wanted - taken[row])
        return short

    def _taken_by_row(self, table: NodeTable) -> "_Taken":
        return table.view(("attached", self.driver, self.when), lambda: _Taken(self))


class _Taken(RowView):
    """Each node's attachments in `sets`, and their number in `values`."""

    def __init__(self, slots: AttachSlots) -> None:
        self._slots = slots

    def build(self, table: NodeTable) -> None:
        self.sets = [self._slots.taken(table.cluster, node) for node in table.states]
        self.values = np.fromiter(map(len, self.sets), np.int64, len(self.sets))

    def rearrange(self, table: NodeTable, source: Ints) -> None:
        if self.sets:
            self.sets = list(map(self.sets.__getitem__, source.tolist()))
        super().rearrange(table, source)

    def update(self, table: NodeTable, rows: Collection[int]) -> None:
        for row in rows:
            self.sets[row] = self._slots.taken(table.cluster, table.states[row])
            self.values[row] = len(self.sets[row])
