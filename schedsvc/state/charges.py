"""Charges footprints to nodes and queues, for `Cluster.apply`."""

from schedsvc.model.allocation import Presence
from schedsvc.model.node import Node
from schedsvc.state.ledger import Ledger
from schedsvc.state.load import Footprint, claim_footprint
from schedsvc.state.maps import link, unlink
from schedsvc.state.node_state import NodeState
from schedsvc.state.queue_use import NO_USE, QueueUse
from schedsvc.state.trail import extend_trail


def state_to_charge(cluster: Ledger, name: str) -> NodeState:
    """Work may be reported on a node that is not registered."""
    return cluster.nodes.get(name) or cluster.absent_nodes.get(name) or NodeState.of(Node(name))


def put_node_state(cluster: Ledger, name: str, state: NodeState) -> None:
    if name in cluster.nodes:
        cluster.nodes = cluster.nodes.set(name, state)
        cluster.trail = extend_trail(cluster.trail, name)
    else:
        absent = cluster.absent_nodes.set(name, state)
        cluster.absent_nodes = absent.delete(name) if state.is_idle else absent


def charge_payer(cluster: Ledger, footprint: Footprint, times: int) -> None:
    if footprint.queue is not None and footprint.presence is not Presence.NOW:
        for name in cluster.lineage(footprint.queue):
            use = cluster.queue_use.get(name, NO_USE)
            put_queue_use(cluster, name, use.charged(footprint, times))


def put_queue_use(cluster: Ledger, name: str, use: QueueUse) -> None:
    uses = cluster.queue_use.set(name, use)
    cluster.queue_use = uses if use.used else uses.delete(name)


def recharge_claim(cluster: Ledger, key: str) -> None:
    claim, old, new = cluster.claims.get(key), cluster.claim_footprints.get(key), None
    if claim and claim.node:
        first = next(iter(cluster.claim_payers.get(key, ())), None)
        payer = cluster.allocations[first[1]] if first else None
        new = claim_footprint(claim, key in cluster.claim_users_now, payer)
    if new != old:
        footprints = cluster.claim_footprints
        cluster.claim_footprints = footprints.set(key, new) if new else footprints.delete(key)
        before, after = (set(each.devices if each else ()) for each in (old, new))
        for device in before - after:
            cluster.device_claims = unlink(cluster.device_claims, device, key)
        for device in after - before:
            cluster.device_claims = link(cluster.device_claims, device, key, None)
        for footprint, sign in ((old, -1), (new, 1)):
            if footprint:
                state = state_to_charge(cluster, footprint.node)
                state = state.charged([(footprint, sign)], state.allocations)
                put_node_state(cluster, footprint.node, state)
                charge_payer(cluster, footprint, sign)
