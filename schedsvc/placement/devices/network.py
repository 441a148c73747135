"""Devices that several nodes reach. Only claims hold them, and a claim is charged once."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from schedsvc.model.allocation import Allocation
from schedsvc.model.cards import DeviceLists
from schedsvc.model.device import ANY_NODE, DeviceGrant, DeviceKey, Reach
from schedsvc.model.memo import memo
from schedsvc.state.cluster import Cluster
from schedsvc.state.device_room import inventory
from schedsvc.state.maps import EMPTY
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Mask, NodeTable


@memo(16)
def networked(lists: DeviceLists) -> frozenset[DeviceKey]:
    """The devices that other nodes list too."""
    return frozenset(key for key, device in inventory(lists).items() if device.reach)


def networked_nodes(table: NodeTable) -> Mask:
    return table.column(
        "networked", lambda node: bool(networked(node.node.device_lists)), bool, True, True
    )


def _holders(cluster: Cluster, node: NodeState) -> list[str]:
    keys = networked(node.node.device_lists)
    return sorted({claim for key in keys for claim in cluster.device_claims.get(key, EMPTY)})


def with_network(cluster: Cluster, node: NodeState) -> NodeState:
    """The node, charged also with what claims elsewhere hold of its networked devices."""
    if keys := networked(node.node.device_lists):
        for footprint in map(cluster.claim_footprints.__getitem__, _holders(cluster, node)):
            if footprint.node != node.name:
                devices = {key: use for key, use in footprint.devices.items() if key in keys}
                node = node.charged([(replace(footprint, devices=devices), 1)], node.allocations)
    return node


def users_elsewhere(cluster: Cluster, node: NodeState) -> Iterable[Allocation]:
    """The work on other nodes that holds this one's networked devices."""
    claims = (cluster.claim_users.get(key, EMPTY) for key in _holders(cluster, node))
    return {e.id: e for users in claims for e in users.values() if e.node != node.name}.values()


def reaches(node: NodeState, grants: Sequence[DeviceGrant]) -> bool:
    """Whether all of these are networked devices that the node can use."""
    devices = inventory(node.node.device_lists)
    return all(e.key in devices and devices[e.key].reach is Reach.NETWORKED for e in grants)


def home_of(node: NodeState, grants: Sequence[DeviceGrant]) -> str:
    """The node of a claim that gets these grants for a task on this node."""
    return ANY_NODE if reaches(node, grants) else node.name
