"""Work that is reported without its devices is charged free ones, which is a guess. So is
any choice among anonymous devices.

Once a guess is seen to be wrong it must move: or the device that the work really has looks free.
"""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from schedsvc.core.controller import Controller
from schedsvc.core.facts.device_models import follow_models
from schedsvc.model.allocation import Allocation, State
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.model.device import Claim, DeviceGrant, DeviceKey
from schedsvc.model.node import Node
from schedsvc.model.task import Shape
from schedsvc.placement.devices import reported_grants
from schedsvc.state.cluster import Cluster
from schedsvc.state.device_room import overdrawn_devices
from schedsvc.state.draft import Draft
from schedsvc.state.maps import EMPTY
from schedsvc.state.node_state import NodeState


class Guesses(Controller):
    """Moves wrong guesses in the commit that shows them to be wrong."""

    minds_starts = False

    def react(self, draft: Draft, changes: Sequence[Change]) -> Steps[None]:
        yield from follow_models(draft, changes)
        for name in sorted(_nodes_with_news(changes)):
            state = draft.cluster.nodes.get(name)
            if state and _is_overdrawn(state, state.now.devices):
                _review(draft, name, list(state.allocations.values()))
                yield


def guess_claim(draft: Draft, claim: Claim, node: str) -> Claim | None:
    """The claim on free devices of the node, whatever it held before."""
    trial = draft.trial()
    trial.put(claim.unallocated())
    grants = reported_grants(trial.cluster, node, Shape(claim.namespace, claims=(claim.name,)), ())
    return replace(claim, node=node, devices=grants, devices_guessed=True) if grants else None


def move_claim(draft: Draft, claim: Claim) -> None:
    """Store a claim's devices, and show them in place of the old ones on its users."""
    draft.put(claim)
    for _, user in sorted(draft.cluster.claim_users.get(claim.key, EMPTY).items()):
        others = tuple(grant for grant in user.devices if grant.claim != claim.name)
        devices = others + claim.devices
        if (
            claim.is_allocated_for(user.node)
            and others != user.devices
            and set(devices) != set(user.devices)
        ):
            draft.put(user, devices=devices)


def _nodes_with_news(changes: Sequence[Change]) -> set[str]:
    names = set()
    for old, new in changes:
        if type(new) is Allocation:
            if new.devices and (new.acknowledged or new.state is State.ENDED):
                names.add(new.node)
        elif type(new) is Node:
            names.add(new.name)
        elif type(old) is Claim or type(new) is Claim:
            names.update(each.node for each in (old, new) if isinstance(each, Claim))
    return names


def _review(draft: Draft, node: str, allocations: Sequence[Allocation]) -> None:
    lists = draft.cluster.nodes[node].node.device_lists
    anonymous = {each.driver for each in lists if each.anonymous}
    guesses = [each for each in allocations if each.devices_guessed or _has_only(anonymous, each)]
    for allocation in sorted(guesses, key=lambda each: each.id):
        _guess_again(draft, allocation)
    keys = {key for each in allocations for key in each.task.shape.claim_keys}
    for claim in map(draft.cluster.claims.get, sorted(keys)):
        if claim and claim.devices_guessed and claim.node == node:
            _guess_claim_again(draft, claim)


def _has_only(drivers: set[str], allocation: Allocation) -> bool:
    """Whether it holds devices of its own now, and all are of these drivers."""
    if not drivers or allocation.state is State.WAITING:
        return False
    own = {grant.driver for grant in _own(allocation.devices)}
    return bool(own) and own <= drivers


def _guess_again(draft: Draft, allocation: Allocation) -> None:
    if _are_possible(draft.cluster, allocation.node, _own(allocation.devices)):
        return
    trial = draft.trial()
    trial.remove(allocation)
    grants = reported_grants(trial.cluster, allocation.node, allocation.task.shape, ())
    better = trial.put(allocation, devices=grants)
    if _are_possible(trial.cluster, better.node, _own(grants)):
        draft.put(better)


def _guess_claim_again(draft: Draft, claim: Claim) -> None:
    if _are_possible(draft.cluster, claim.node, claim.devices):
        return
    if better := guess_claim(draft, claim, claim.node):
        trial = draft.trial()
        move_claim(trial, better)
        if _are_possible(trial.cluster, better.node, better.devices):
            draft.adopt(trial)


def _own(grants: Iterable[DeviceGrant]) -> list[DeviceGrant]:
    return [grant for grant in grants if not grant.claim]


def _are_possible(cluster: Cluster, node: str, grants: Iterable[DeviceGrant]) -> bool:
    """Whether these devices exist, and have room for all that is charged to them."""
    return not _is_overdrawn(cluster.nodes[node], (grant.key for grant in grants))


def _is_overdrawn(node: NodeState, keys: Iterable[DeviceKey]) -> bool:
    return not set(overdrawn_devices(node.node.device_lists, node.now.devices)).isdisjoint(keys)
