"""Room for a task's resources, of any name. The horizon decides which allocations count."""

from collections.abc import Iterable
from functools import partial

from msgspec.structs import replace

from schedsvc.model.allocation import Allocation
from schedsvc.model.memo import memo
from schedsvc.model.rejection import Rejection, Remedy, Unit
from schedsvc.model.task import Shape
from schedsvc.placement.plugin import Check, Failures, RoomCheck
from schedsvc.placement.shortfall import Lack
from schedsvc.placement.traits import OF_NODE_FACTS, OF_ROOM, Traits
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Ints, Mask, NodeTable


def resources(shape: Shape, horizon: Horizon) -> Check | None:
    return _Resources(shape, horizon) if shape.resources else None


def _free(node: NodeState, name: str, horizon: Horizon) -> int:
    """The free amount. It is never below 0, so that no overcommit can overflow a column."""
    free = node.capacity.get(name, 0) - node.loads[horizon].resources.get(name, 0)
    return free if free > 0 else 0


def free_column(table: NodeTable, name: str, horizon: Horizon) -> Ints:
    return table.column(
        ("free", name, horizon),
        lambda node: _free(node, name, horizon),
        static=horizon is Horizon.EMPTY,
        node_only=True,
    )


@memo()
def _insufficient(name: str, remedy: Remedy) -> Rejection:
    unit = Unit.of_resource(name)
    return Rejection(
        "resources", "insufficient_resource", f"insufficient {name}", name, remedy, unit=unit
    )


@memo()
def _is_a_driver(name: str) -> Rejection:
    phrase = (
        f"insufficient {name} as a resource (these nodes list it under devices: ask for it there)"
    )
    return replace(_insufficient(name, Remedy.NONE), phrase=phrase)


def _has_only_as_devices(node: NodeState, name: str) -> bool:
    return name not in node.capacity and any(e.driver == name for e in node.node.device_lists)


class _Resources(RoomCheck):
    """Rejects nodes that have too little of a resource free."""

    def __init__(self, shape: Shape, horizon: Horizon) -> None:
        self._amounts, self._horizon = shape.resources, horizon
        self._unusual = {k: n for k, n in shape.resources if k not in ("cpu", "memory", "pods")}
        """Those that may be meant as devices."""
        # A resource that is short even on an empty node comes first: no eviction helps then.
        self._stages = ((Horizon.EMPTY, Remedy.NONE), (horizon, Remedy.EVICTION))

    def passes(self, cluster: Cluster, node: NodeState) -> bool:
        capacity, used = node.capacity, node.loads[self._horizon].resources
        for name, needed in self._amounts:
            if needed > capacity.get(name, 0) - used.get(name, 0):
                return False
        return True

    def reject(self, cluster: Cluster, node: NodeState) -> Rejection | None:
        if self.passes(cluster, node):
            return None
        for name, needed in self._unusual.items():
            if _has_only_as_devices(node, name):
                return _is_a_driver(name).short(needed, 0)
        for horizon, remedy in self._stages:
            for name, needed in self._amounts:
                if needed > _free(node, name, horizon):
                    free = _free(node, name, self._horizon)
                    return _insufficient(name, remedy).short(needed, free)
        return None

    def failures(self, cluster: Cluster) -> Failures:
        table = cluster.table()
        for name in self._unusual:
            mistaken = partial(_has_only_as_devices, name=name)
            mask = table.column(("only as devices", name), mistaken, bool, True, node_only=True)
            yield _is_a_driver(name), mask
        for horizon, remedy in self._stages:
            for name, needed in self._amounts:
                yield _insufficient(name, remedy), free_column(table, name, horizon) < needed

    def rejected_rows(self, cluster: Cluster) -> Iterable[Mask]:
        table, horizon = cluster.table(), self._horizon
        return [free_column(table, name, horizon) < needed for name, needed in self._amounts]

    def planning_traits(self, cluster: Cluster) -> Traits:
        return OF_NODE_FACTS if self._horizon is Horizon.EMPTY else OF_ROOM

    def shortfalls(self, cluster: Cluster, node: NodeState, count: int) -> Iterable[Lack]:
        used = node.loads[self._horizon].resources
        for name, needed in self._amounts:
            if (lacking := needed * count + used.get(name, 0) - node.capacity.get(name, 0)) > 0:
                holders = node.allocations.items()
                gives = {
                    key: n for key, e in holders for k, n in e.task.shape.resources if k == name
                }
                yield Lack.of(lacking, gives)

    def in_the_way(self, cluster: Cluster, node: NodeState) -> Iterable[Allocation]:
        short = {
            name for name, needed in self._amounts if needed > _free(node, name, self._horizon)
        }
        return [
            each
            for each in node.allocations.values()
            if any(name in short for name, _ in each.task.shape.resources)
        ]
