"""Keeps the model and the charge in each grant true to its device, so that quotas count it.

A grant lacks its model if the work was reported before its node, or was stored by release 0.1.
"""

from collections.abc import Sequence
from typing import TypeVar

from msgspec.structs import replace

from schedsvc.model.allocation import Allocation
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.model.device import Claim, Device, DeviceGrant
from schedsvc.model.node import Node
from schedsvc.placement.devices.asks import quota_milli
from schedsvc.state.cluster import Cluster
from schedsvc.state.device_room import inventory
from schedsvc.state.draft import Draft

Holder = TypeVar("Holder", Allocation, Claim)


def with_models(cluster: Cluster, holder: Holder) -> Holder:
    """The same record if nothing changes. A grant whose device has gone keeps its model."""
    node = cluster.node_records.get(holder.node)
    if node is None or not holder.devices:
        return holder
    devices = inventory(node.device_lists)
    grants = tuple(
        _following(grant, devices[grant.key]) if grant.key in devices else grant
        for grant in holder.devices
    )
    return holder if grants == holder.devices else replace(holder, devices=grants)


def _following(grant: DeviceGrant, device: Device) -> DeviceGrant:
    if grant.exclusive or grant.capacities or device.profile:
        grant = replace(grant, quota_milli=quota_milli(grant, device))
    return replace(grant, model=device.model)


def follow_models(draft: Draft, changes: Sequence[Change]) -> Steps[None]:
    """Corrects the grants on nodes that have reported another model or size for a device in use."""
    cluster = draft.cluster
    nodes = {new.name for old, new in changes if type(new) is Node and _renames(cluster, old, new)}
    if not nodes:
        return
    cluster = cluster.fork()
    for name in sorted(nodes):
        for _, allocation in sorted(cluster.nodes[name].allocations.items()):
            draft.put_if_changed(with_models(cluster, allocation))
        yield
    claims = [claim for claim in cluster.claims.values() if claim.node in nodes]
    for claim in sorted(claims, key=lambda claim: claim.key):
        draft.put_if_changed(with_models(cluster, claim))
        yield


def _renames(cluster: Cluster, old: object, new: Node) -> bool:
    state = cluster.nodes.get(new.name)
    if state is None or not state.loads[0].devices:
        return False
    before = inventory(old.device_lists) if isinstance(old, Node) else {}
    after = inventory(new.device_lists)
    return any(
        key not in before
        or before[key].model != after[key].model
        or before[key].card_milli != after[key].card_milli
        for key in state.loads[0].devices
        if key in after
    )
