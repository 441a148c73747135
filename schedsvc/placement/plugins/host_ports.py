"""Ports that are taken. The horizon decides which allocations count."""

from collections.abc import Iterable

from schedsvc.model.allocation import Allocation, Presence
from schedsvc.model.nomination import Obstacle
from schedsvc.model.rejection import Rejection, Remedy
from schedsvc.model.task import HostPort, Shape
from schedsvc.placement.plugin import Check, Failures, RoomCheck, one_of
from schedsvc.placement.shortfall import Lack
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState

IN_USE = Rejection("host_ports", "host_port_in_use", "host port in use", remedy=Remedy.EVICTION)


def host_ports(shape: Shape, horizon: Horizon) -> Check | None:
    return _HostPorts(shape, horizon) if shape.host_ports and horizon != Horizon.EMPTY else None


class _HostPorts(RoomCheck):
    """Rejects nodes on which one of the task's ports is taken."""

    def __init__(self, shape: Shape, horizon: Horizon) -> None:
        self._horizon = horizon
        self._wanted: dict[int, list[HostPort]] = {}
        for port in shape.host_ports:
            self._wanted.setdefault(port.port, []).append(port)

    def _is_wanted(self, taken: HostPort) -> bool:
        return any(taken.collides_with(port) for port in self._wanted.get(taken.port, ()))

    def reject(self, cluster: Cluster, node: NodeState) -> Rejection | None:
        clash = min(filter(self._is_wanted, node.loads[self._horizon].ports), default=None)
        return IN_USE.because(f"{clash.port}/{clash.protocol}") if clash else None

    def failures(self, cluster: Cluster) -> Failures:
        horizon = self._horizon
        nodes = cluster.table().classes(
            ("ports", horizon), lambda node: frozenset(node.loads[horizon].ports)
        )
        yield IN_USE, nodes.where(lambda taken: any(map(self._is_wanted, taken)))

    def shortfalls(self, cluster: Cluster, node: NodeState, count: int) -> Iterable[Lack]:
        holders = (e for e in self.in_the_way(cluster, node) if e.presence & Presence.LATER)
        yield Lack.of_all(holders)

    def in_the_way(self, cluster: Cluster, node: NodeState) -> Iterable[Allocation]:
        residents = node.allocations.values()
        return [each for each in residents if any(map(self._is_wanted, each.task.shape.host_ports))]

    def obstacle(self, cluster: Cluster, node: NodeState) -> Obstacle:
        return one_of(self.in_the_way(cluster, node))
