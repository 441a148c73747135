"""NodeService."""

from collections.abc import Iterable, Mapping

from schedsvc.v1 import node_service_pb2 as pb
from schedsvc.v1.common_pb2 import Selector
from schedsvc.v1.node_pb2 import Node, NodeStatus
from schedsvc_client.base import BaseClient
from schedsvc_client.calls import Steps, many, method, pages, send


class NodeMethods(BaseClient):
    @method
    def register_nodes(
        self, nodes: Node | Iterable[Node], *, request_id: str = ""
    ) -> Steps[pb.RegisterNodesResponse]:
        """Adds nodes, or updates those that are known."""
        request = pb.RegisterNodesRequest(nodes=many(nodes))
        return self._write(request, request_id, pb.RegisterNodesResponse)

    @method
    def update_devices(
        self, updates: pb.DeviceUpdate | Iterable[pb.DeviceUpdate], *, request_id: str = ""
    ) -> Steps[pb.UpdateDevicesResponse]:
        """Replaces drivers' device lists, and nothing else of their nodes."""
        request = pb.UpdateDevicesRequest(updates=many(updates))
        return self._write(request, request_id, pb.UpdateDevicesResponse)

    @method
    def heartbeat(self, nodes: Iterable[str]) -> Steps[pb.HeartbeatResponse]:
        """Says that nodes are alive."""
        request = pb.HeartbeatRequest(caller=self.caller, nodes=many(nodes))
        return send(request, pb.HeartbeatResponse)

    @method
    def cordon_nodes(
        self, nodes: Iterable[str], *, undo: bool = False, request_id: str = ""
    ) -> Steps[pb.CordonNodesResponse]:
        """Closes nodes to new work, or opens them again."""
        request = pb.CordonNodesRequest(nodes=many(nodes), undo=undo)
        return self._write(request, request_id, pb.CordonNodesResponse)

    @method
    def drain_nodes(
        self,
        nodes: Iterable[str],
        *,
        undo: bool = False,
        deadline_ms: int | None = None,
        request_id: str = "",
    ) -> Steps[pb.DrainNodesResponse]:
        """Closes nodes and has jobs move their replicas away, or ends a drain.

        Work that is still there `deadline_ms` from now is told to stop.
        """
        request = pb.DrainNodesRequest(nodes=many(nodes), undo=undo, deadline_ms=deadline_ms)
        return self._write(request, request_id, pb.DrainNodesResponse)

    @method
    def remove_nodes(
        self, nodes: Iterable[str], *, request_id: str = ""
    ) -> Steps[pb.RemoveNodesResponse]:
        """Forgets nodes, and ends their allocations as lost."""
        request = pb.RemoveNodesRequest(nodes=many(nodes))
        return self._write(request, request_id, pb.RemoveNodesResponse)

    @method
    def get_node(self, name: str) -> Steps[NodeStatus]:
        """One node with its use, or `NotFoundError`."""
        return (yield from send(pb.GetNodeRequest(name=name), pb.GetNodeResponse)).node

    @method
    def list_nodes(
        self, *, manager: str = "", selector: Selector | Mapping[str, str] | None = None
    ) -> Steps[list[NodeStatus]]:
        """Nodes by name."""
        if isinstance(selector, Mapping):
            selector = Selector(labels=selector)
        request = pb.ListNodesRequest(manager=manager, selector=selector)
        return pages(request, pb.ListNodesResponse, lambda page: page.nodes)
