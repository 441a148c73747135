"""Why the members of a nomination cannot start yet, or never will. Nothing here changes a draft."""

from collections.abc import Sequence
from typing import NamedTuple

from schedsvc.model.allocation import Allocation, State
from schedsvc.model.base import Steps
from schedsvc.model.device import Claim, DeviceGrant
from schedsvc.model.nomination import ANYTHING, Nomination, Obstacle, scrambled
from schedsvc.model.rejection import Rejection
from schedsvc.placement.plugins.topology_spread import SPREAD_EXCEEDED
from schedsvc.placement.rules import Rules
from schedsvc.placement.verify import NODE_NOT_FOUND, name_taken
from schedsvc.placement.volumes import broken_binding
from schedsvc.state.cluster import Cluster
from schedsvc.state.device_room import inventory, is_overdrawn
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState


class _FailedMember(NamedTuple):
    """A member that failed its verification, and the state that it was verified against."""

    member: Allocation
    rejection: Rejection
    cluster: Cluster


def short_of_room(cluster: Cluster, members: Sequence[Allocation]) -> Nomination | None:
    """A quick test, which finds the usual obstacle: an amount or a device that is still taken."""
    for member in sorted(members, key=lambda each: scrambled(each.id)):
        if (node := cluster.nodes.get(member.node)) and (obstacle := _shortage(node, member)):
            return Nomination(member.nomination, member.id, obstacle)
    return None


def _shortage(node: NodeState, member: Allocation) -> Obstacle | None:
    for amount in member.task.shape.resources:
        if _lacks_amount(node, *amount):
            return Obstacle(node=member.node, resources=(amount,))
    for grant in member.devices:
        if not grant.claim and _lacks_device(node, grant):
            return Obstacle(node=member.node, devices=(grant,))
    return None


def still_stands(cluster: Cluster, obstacle: Obstacle) -> bool:
    """Whether it is sure to. Only a shortage can be told without verifying the group."""
    node = cluster.nodes.get(obstacle.node)
    if node is None:
        return False
    if obstacle.resources:
        return _lacks_amount(node, *obstacle.resources[0])
    return any(_lacks_device(node, grant) for grant in obstacle.devices)


def _lacks_amount(node: NodeState, name: str, needed: int) -> bool:
    return node.now.resources.get(name, 0) + needed > node.capacity.get(name, 0)


def _lacks_device(node: NodeState, grant: DeviceGrant) -> bool:
    use = node.now.devices.get(grant.key)
    return use is not None and is_overdrawn(
        inventory(node.node.device_lists).get(grant.key), use.plus(grant.use)
    )


def ruled_out(
    draft: Draft, rules: Rules, members: Sequence[Allocation]
) -> Steps[Nomination | None]:
    """The full test of whether the members can start now."""
    misfits = yield from _misfits(draft, rules, members, Horizon.NOW)
    if not misfits:
        return None
    member, _, cluster = min(misfits, key=lambda each: scrambled(each.member.id))
    return Nomination(member.nomination, member.id, _obstacle(cluster, rules, member))


def _obstacle(cluster: Cluster, rules: Rules, member: Allocation) -> Obstacle:
    node = cluster.nodes.get(member.node)
    if node is None:
        return ANYTHING
    for check in rules.compiled(member.task.shape, Horizon.NOW).checks:
        if not check.passes(cluster, node):
            return check.obstacle(cluster, node)
    return Obstacle(node=member.node)  # The node has devices for it, but not those it was granted.


def lost_room(draft: Draft, rules: Rules, members: Sequence[Allocation]) -> Steps[Rejection | None]:
    """Why the members will not fit even when all stopping work has left."""
    misfits = yield from _misfits(draft, rules, members, Horizon.LATER)
    return misfits[0].rejection if misfits else None


def _misfits(
    draft: Draft, rules: Rules, members: Sequence[Allocation], horizon: Horizon
) -> Steps[list[_FailedMember]]:
    misfits = yield from _verify_in_turn(draft.trial(), rules, members, horizon)
    if misfits and misfits[0].rejection.code == SPREAD_EXCEEDED and len(members) > 1:
        # Work placed since has counted on all of them, so the spread may be even only with all.
        scratch, misfits = draft.trial(), []
        for member in members:
            misfits += yield from _verify_in_turn(scratch, rules, [member], horizon)
    return misfits


def _verify_in_turn(
    scratch: Draft, rules: Rules, members: Sequence[Allocation], horizon: Horizon
) -> Steps[list[_FailedMember]]:
    """Take the members out, and put them back one by one, each verified beside those before it.

    Returns the first misfit, and each later one that precedes all of them in scrambled order.
    """
    for member in members:
        scratch.remove(member)
        yield
    unallocated = _unallocate_claims(scratch, members)
    state = State.ASSIGNED if horizon is Horizon.NOW else State.WAITING
    misfits: list[_FailedMember] = []
    for member in members:
        matters = not misfits or scrambled(member.id) < scrambled(misfits[-1].member.id)
        if matters and (rejection := _verify(scratch.cluster, rules, member, horizon)):
            misfits.append(_FailedMember(member, rejection, scratch.cluster.fork()))
        for key in member.task.shape.claim_keys:
            if key in unallocated:
                scratch.put(unallocated.pop(key))
        scratch.put(member, state=state)
        yield
    return misfits


def _verify(
    cluster: Cluster, rules: Rules, member: Allocation, horizon: Horizon
) -> Rejection | None:
    node = cluster.nodes.get(member.node)
    if node is None:
        return NODE_NOT_FOUND.because(member.node)
    compiled = rules.compiled(member.task.shape, horizon)
    verdict = name_taken(cluster, member.task) or compiled.fit(cluster, node, member.devices)
    return verdict if isinstance(verdict, Rejection) else broken_binding(cluster, member)


def _unallocate_claims(scratch: Draft, members: Sequence[Allocation]) -> dict[str, Claim]:
    """Free the claims that only these members hold, so that their devices are verified too."""
    claims = {}
    for key in sorted({key for member in members for key in member.task.shape.claim_keys}):
        claim = scratch.cluster.claims.get(key)
        if claim and not claim.reported and key not in scratch.cluster.claim_users:
            claims[key] = claim
            scratch.put(claim.unallocated())
    return claims
