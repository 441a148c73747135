"""WAITING groups: promoted whole in the commit that frees their room, or withdrawn whole."""

from collections.abc import Iterable, Sequence

from schedsvc.model.allocation import Allocation, EndReason, State
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.model.device import Claim
from schedsvc.model.node import Namespace, Node
from schedsvc.model.rejection import Rejection
from schedsvc.placement import lifecycle
from schedsvc.placement.devices.asks import inventory
from schedsvc.placement.plugins.topology_spread import SPREAD_EXCEEDED
from schedsvc.placement.rules import Rules
from schedsvc.placement.verify import NODE_NOT_FOUND, name_taken
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import exceeds

_DEADLOCKED = "it waits only for work that waits too"


def settle_nominations(draft: Draft, rules: Rules, changes: Sequence[Change]) -> Steps[None]:
    """Deal with the promises that these changes bear on. Holds and quota were checked when each
    was made, and are not asked again."""
    if not draft.cluster.nominations:
        return
    broken, touched, stirred = _effects(changes)
    if not stirred:
        return
    cluster, changes_before = draft.cluster, len(draft.changes)
    due = [
        nomination
        for nomination, members in cluster.nominations.items()
        if nomination in broken
        or (touched and any(member.node in touched for member in members.values()))
        or _room_is_free(cluster, members.values())
    ]
    for nomination in sorted(due, key=_age):
        members = _members(draft.cluster, nomination)
        if nomination in broken:
            _withdraw(draft, members, broken[nomination])
        else:
            yield from _settle(draft, rules, members)
    if len(draft.changes) == changes_before and not draft.cluster.stopping:
        # Nothing is left to wait for, and none of them can go first.
        for nomination in sorted(draft.cluster.nominations, key=_age):
            _withdraw(draft, _members(draft.cluster, nomination), _DEADLOCKED)


def _settle(draft: Draft, rules: Rules, members: Sequence[Allocation]) -> Steps[None]:
    free = _room_is_free(draft.cluster, members)
    if free and (yield from _verify_again(draft, rules, members, Horizon.NOW)) is None:
        for member in members:
            draft.put(member, state=State.ASSIGNED, nomination="", start_ms=draft.now_ms)
            yield
    elif rejection := (yield from _verify_again(draft, rules, members, Horizon.LATER)):
        _withdraw(draft, members, rejection.message)


def _age(identifier: str) -> list[tuple[int, str]]:
    """Orders the ids of one epoch as they were given out."""
    return [(len(part), part) for part in identifier.split("-")]


def _members(cluster: Cluster, nomination: str) -> list[Allocation]:
    return sorted(cluster.nominations[nomination].values(), key=lambda member: _age(member.id))


def _effects(changes: Sequence[Change]) -> tuple[dict[str, str], set[str], bool]:
    """The promises that are broken, and why; the nodes whose room may have shrunk; and whether
    anything happened that could decide a promise, which through affinity may be on any node."""
    broken: dict[str, str] = {}
    touched: set[str] = set()
    stirred = False
    for old, new in changes:
        record = new or old
        if isinstance(new, Allocation):
            before = old if isinstance(old, Allocation) else None
            if why := _breach(before, new):
                broken.setdefault(before.nomination if before else "", why)
            if _takes_more(before, new):
                touched.add(new.node)
            stirred |= new.state in (State.ENDED, State.WAITING)
            stirred |= before is not None and before.state is State.WAITING
        elif isinstance(record, Node):
            touched.add(record.name)
        elif isinstance(record, Claim):
            touched.add(record.node)
        elif isinstance(record, Namespace):
            stirred = True
    return broken, touched, stirred or bool(touched)


def _breach(before: Allocation | None, after: Allocation) -> str:
    if before is None or not before.nomination:
        return ""
    if before.state is State.WAITING and after.state in (State.STOPPING, State.ENDED):
        return f"{before.task.key}, of the same group, has ended"
    if before.state is State.STOPPING and after.state in (State.ASSIGNED, State.RUNNING):
        return f"the eviction of {before.task.key} was refused"
    return ""


def _takes_more(before: Allocation | None, after: Allocation) -> bool:
    """Whether a fact may have taken room that was promised."""
    if after.state is State.ENDED:
        return bool(after.task.shape.claims)  # A reported claim can outlast its last user.
    if before is None:
        return bool(after.acknowledged)
    if before.state is State.STOPPING and after.state is not State.STOPPING:
        return True
    return (before.node, before.task, before.devices) != (after.node, after.task, after.devices)


def _room_is_free(cluster: Cluster, members: Iterable[Allocation]) -> bool:
    """A quick test that spares a large gang its full verification at each victim's exit."""
    for member in members:
        node = cluster.nodes.get(member.node)
        if node is None:
            return False
        used = node.now
        for name, needed in member.task.shape.resources:
            if used.resources.get(name, 0) + needed > node.capacity.get(name, 0):
                return False
        for grant in member.devices:
            if not grant.claim and (use := used.devices.get(grant.key)):
                device = inventory(node.node.device_lists).get(grant.key)
                if exceeds(use.plus(grant.use), device):
                    return False
    return True


def _verify_again(
    draft: Draft, rules: Rules, members: Sequence[Allocation], horizon: Horizon
) -> Steps[Rejection | None]:
    """It leaves the draft as it was."""
    rejection = yield from _verify_in_turn(draft.trial(), rules, members, horizon)
    if rejection and rejection.code == SPREAD_EXCEEDED and len(members) > 1:
        # Work placed since has counted on all of them, so the spread may be even only with all.
        scratch = draft.trial()
        for member in members:
            if rejection := (yield from _verify_in_turn(scratch, rules, [member], horizon)):
                break
    return rejection


def _verify_in_turn(
    scratch: Draft, rules: Rules, members: Sequence[Allocation], horizon: Horizon
) -> Steps[Rejection | None]:
    """Take the members out, and put each back if it fits beside those before it."""
    for member in members:
        scratch.remove(member)
        yield
    unallocated = _unallocate_claims(scratch, members)
    state = State.ASSIGNED if horizon is Horizon.NOW else State.WAITING
    for member in members:
        cluster, shape = scratch.cluster, member.task.shape
        node = cluster.nodes.get(member.node)
        if node is None:
            return NODE_NOT_FOUND.because(member.node)
        verdict = name_taken(cluster, member.task) or rules.compiled(shape, horizon).fit(
            cluster, node, member.devices
        )
        if isinstance(verdict, Rejection):
            return verdict
        for key in shape.claim_keys:
            if key in unallocated:
                scratch.put(unallocated.pop(key))
        scratch.put(member, state=state)
        yield
    return None


def _unallocate_claims(scratch: Draft, members: Sequence[Allocation]) -> dict[str, Claim]:
    """Claims that only these members hold have to find their devices free again."""
    claims = {}
    for key in sorted({key for member in members for key in member.task.shape.claim_keys}):
        claim = scratch.cluster.claims.get(key)
        if claim and not claim.reported and key not in scratch.cluster.claim_users:
            claims[key] = claim
            scratch.put(claim.unallocated())
    return claims


def _withdraw(draft: Draft, members: Sequence[Allocation], why: str) -> None:
    for member in members:
        lifecycle.end(draft, member, EndReason.WITHDRAWN, why)
