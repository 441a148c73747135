"""NodeService."""

from schedsvc.codec import fields
from schedsvc.codec.common import read_selector
from schedsvc.codec.nodes import read_device_update, read_node, write_node_state
from schedsvc.core import node_manager
from schedsvc.core.facts.ownership import check_owner
from schedsvc.core.write import URGENT, Write, check_caller
from schedsvc.engine.pacing import drive
from schedsvc.model.base import Steps
from schedsvc.model.errors import InvalidArgumentError, NotFoundError
from schedsvc.server.servicers.base import (
    BaseServicer,
    caller_of,
    read_names,
    read_records,
    stamped,
)
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.v1 import node_service_pb2 as pb


class NodeServicer(BaseServicer):
    service = pb.DESCRIPTOR.services_by_name["NodeService"]

    async def register_nodes(self, request: pb.RegisterNodesRequest) -> bytes:
        records = await read_records(request.nodes, "nodes", read_node)
        return await self.write(
            request,
            records,
            lambda draft, manager: node_manager.register_all(draft, records, manager),
            pb.RegisterNodesResponse,
        )

    async def update_devices(self, request: pb.UpdateDevicesRequest) -> bytes:
        updates = await drive(fields.batch(request.updates, "updates", read_device_update))
        return await self.write(
            request,
            updates,
            lambda draft, manager: node_manager.update_devices(draft, updates, manager),
            pb.UpdateDevicesResponse,
        )

    async def heartbeat(self, request: pb.HeartbeatRequest) -> pb.HeartbeatResponse:
        caller, names = caller_of(request), await read_names(request.nodes, "nodes")
        cluster = self.engine.read()
        check_caller(cluster, caller)
        known = [node for name in names if (node := cluster.node_records.get(name))]
        for node in known:
            check_owner(node, caller.manager)
        self.engine.heard_from(known)
        if silent := [node.name for node in known if node.unreachable]:

            def revive(draft: Draft) -> Steps[None]:
                present = [name for name in silent if name in draft.cluster.nodes]
                return node_manager.set_flag(draft, present, caller.manager, unreachable=False)

            await self.engine.write(Write(revive, caller=caller, priority=URGENT))
            cluster = self.engine.read()
        reply = stamped(pb.HeartbeatResponse, cluster)
        reply.unknown_nodes.extend(name for name in names if name not in cluster.nodes)
        return reply

    async def cordon_nodes(self, request: pb.CordonNodesRequest) -> bytes:
        names, on = await read_names(request.nodes, "nodes"), not request.undo
        return await self.write(
            request,
            (names, on),
            lambda draft, manager: node_manager.set_flag(draft, names, manager, cordoned=on),
            pb.CordonNodesResponse,
        )

    async def drain_nodes(self, request: pb.DrainNodesRequest) -> bytes:
        names, on = await read_names(request.nodes, "nodes"), not request.undo
        deadline_ms = None
        if request.HasField("deadline_ms"):
            if request.undo:
                raise InvalidArgumentError("deadline_ms", "cannot go with undo")
            deadline_ms = fields.duration(request.deadline_ms, "deadline_ms", 0)
        return await self.write(
            request,
            (names, on) if deadline_ms is None else (names, on, deadline_ms),
            lambda draft, manager: node_manager.drain(draft, names, manager, on, deadline_ms),
            pb.DrainNodesResponse,
        )

    async def remove_nodes(self, request: pb.RemoveNodesRequest) -> bytes:
        names = await read_names(request.nodes, "nodes")
        return await self.write(
            request,
            names,
            lambda draft, manager: node_manager.remove_all(draft, names, manager),
            pb.RemoveNodesResponse,
            lambda reply, lost, _: reply.lost_allocation_ids.extend(lost),
        )

    async def get_node(self, request: pb.GetNodeRequest) -> pb.GetNodeResponse:
        name, cluster = fields.name(request.name, "name"), self.engine.read()
        if name not in cluster.nodes:
            raise NotFoundError(f"node {name} is not registered")
        reply = stamped(pb.GetNodeResponse, cluster)
        write_node_state(reply.node, cluster, name)
        return reply

    async def list_nodes(self, request: pb.ListNodesRequest) -> pb.ListNodesResponse:
        selector = fields.inside("selector", read_selector, request.selector)

        def wanted(cluster: Cluster, name: str) -> bool:
            state = cluster.nodes[name]
            return request.manager in ("", state.node.manager) and selector.matches(state.labels)

        page = await self.pager.page(
            request, self.engine.read(), lambda cluster: cluster.nodes, wanted
        )
        reply = stamped(pb.ListNodesResponse, page.cluster)
        reply.next_page_token = await page.fill(
            reply.nodes, lambda out, name: write_node_state(out, page.cluster, name)
        )
        return reply
