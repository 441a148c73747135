"""Room for a task's resources, of any name. The horizon decides which allocations count."""

from functools import lru_cache

from schedsvc.model.rejection import Rejection, Remedy, Unit
from schedsvc.model.task import Shape
from schedsvc.placement.plugin import Check, Failures
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Ints, NodeTable


def resources(shape: Shape, horizon: Horizon) -> Check | None:
    return _Resources(shape, horizon) if shape.resources else None


def free_column(table: NodeTable, name: str, horizon: Horizon) -> Ints:
    """What each node has left. Never below 0, so that no overcommit can overflow int64."""
    return table.column(
        ("free", name, horizon),
        lambda node: max(
            node.capacity.get(name, 0) - node.loads[horizon].resources.get(name, 0), 0
        ),
        static=horizon is Horizon.EMPTY,
    )


@lru_cache(maxsize=1024)
def _insufficient(name: str, remedy: Remedy) -> Rejection:
    unit = Unit.of_resource(name)
    return Rejection(
        "resources", "insufficient_resource", f"insufficient {name}", name, remedy, unit=unit
    )


class _Resources(Check):
    local = True

    def __init__(self, shape: Shape, horizon: Horizon) -> None:
        self._amounts, self._horizon = shape.resources, horizon

    def reject(self, cluster: Cluster, node: NodeState) -> Rejection | None:
        capacity, used = node.capacity, node.loads[self._horizon].resources
        for name, needed in self._amounts:
            if needed > capacity.get(name, 0) - used.get(name, 0):
                return self._explain(node, name)
        return None

    def _explain(self, node: NodeState, short: str) -> Rejection:
        """A resource that is short even on an empty node comes first: no eviction helps then."""
        too_big = [name for name, needed in self._amounts if needed > node.capacity.get(name, 0)]
        name, remedy = (too_big[0], Remedy.NONE) if too_big else (short, Remedy.EVICTION)
        free = node.capacity.get(name, 0) - node.loads[self._horizon].resources.get(name, 0)
        return _insufficient(name, remedy).short(dict(self._amounts)[name], free)

    def failures(self, cluster: Cluster) -> Failures:
        table = cluster.table()
        for horizon, remedy in ((Horizon.EMPTY, Remedy.NONE), (self._horizon, Remedy.EVICTION)):
            for name, needed in self._amounts:
                yield _insufficient(name, remedy), free_column(table, name, horizon) < needed
