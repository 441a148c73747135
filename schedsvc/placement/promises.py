"""WAITING groups: promoted whole in the commit that frees their room, or withdrawn whole."""

from collections.abc import Sequence

from schedsvc.model.allocation import Allocation, EndReason, State
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.model.device import Claim
from schedsvc.model.node import Node
from schedsvc.model.rejection import Rejection
from schedsvc.placement import lifecycle
from schedsvc.placement.rules import Rules
from schedsvc.placement.verify import NODE_NOT_FOUND, name_taken
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon


def settle_promises(draft: Draft, rules: Rules, changes: Sequence[Change]) -> Steps[None]:
    """Deal with the promises that these changes bear on. Holds and quota were checked when each
    was made, and are not asked again."""
    if not draft.cluster.promises:
        return
    broken, touched, freed = _effects(changes)
    for promise in sorted(draft.cluster.promises, key=_age):
        members = _members(draft.cluster, promise)
        if promise in broken:
            _withdraw(draft, members, broken[promise])
            continue
        disturbed = any(member.node in touched for member in members)
        if not (freed or disturbed):
            continue
        if _room_is_free(draft.cluster, members):
            trial = draft.trial()
            if (yield from _verify_again(trial, rules, members, Horizon.NOW)) is None:
                draft.adopt(trial)
                continue
        elif not disturbed:
            continue
        if rejection := (yield from _verify_again(draft.trial(), rules, members, Horizon.LATER)):
            _withdraw(draft, members, rejection.message)


def _age(identifier: str) -> tuple[int, str]:
    """Orders the ids of one commit as they were given out."""
    return len(identifier), identifier


def _members(cluster: Cluster, promise: str) -> list[Allocation]:
    return sorted(cluster.promises[promise].values(), key=lambda member: _age(member.id))


def _effects(changes: Sequence[Change]) -> tuple[dict[str, str], set[str], bool]:
    """The promises that are broken, and why; the nodes whose room may have shrunk; and whether
    any room was freed."""
    broken: dict[str, str] = {}
    touched: set[str] = set()
    freed = False
    for old, new in changes:
        record = new or old
        if isinstance(record, Node):
            touched.add(record.name)
        elif isinstance(record, Claim):
            freed = True
            touched.add(record.node)
        elif isinstance(new, Allocation):
            before = old if isinstance(old, Allocation) else None
            freed |= new.state is State.ENDED or (before is not None and before.node != new.node)
            if why := _breach(before, new):
                broken.setdefault(before.promise if before else "", why)
            if new.acknowledged and _takes_more(before, new):
                touched.add(new.node)
    return broken, touched, freed


def _breach(before: Allocation | None, after: Allocation) -> str:
    if before is None or not before.promise:
        return ""
    if before.state is State.WAITING and after.state is State.ENDED:
        return f"{before.task.key}, of the same group, has ended"
    if before.state is State.STOPPING and after.state in (State.ASSIGNED, State.RUNNING):
        return f"the eviction of {before.task.key} was refused"
    return ""


def _takes_more(before: Allocation | None, after: Allocation) -> bool:
    """Whether a fact may have taken room that was promised."""
    if after.state is State.ENDED:
        return False
    return (
        before is None
        or (before.state is State.STOPPING and after.state is not State.STOPPING)
        or (before.node, before.task, before.devices) != (after.node, after.task, after.devices)
    )


def _room_is_free(cluster: Cluster, members: Sequence[Allocation]) -> bool:
    """A quick test that spares a large gang its full verification at each victim's exit."""
    for member in members:
        node = cluster.nodes.get(member.node)
        if node is None:
            return False
        used = node.now
        for name, needed in member.task.shape.resources:
            if used.resources.get(name, 0) + needed > node.capacity.get(name, 0):
                return False
        whole = [grant for grant in member.devices if grant.exclusive and not grant.claim]
        if any((grant.driver, grant.device_id) in used.devices for grant in whole):
            return False
    return True


def _verify_again(
    trial: Draft, rules: Rules, members: Sequence[Allocation], horizon: Horizon
) -> Steps[Rejection | None]:
    """Check each member beside those before it, and assign it if the horizon is NOW."""
    # The members are taken out on a scratch fork, so that watchers see one change for each.
    scratch = trial.trial()
    for member in members:
        scratch.remove(member)
    unallocated = _unallocate_claims(scratch, members)
    state = State.ASSIGNED if horizon is Horizon.NOW else State.WAITING
    for member in members:
        cluster, shape = scratch.cluster, member.task.shape
        node = cluster.nodes.get(member.node)
        if node is None:
            return NODE_NOT_FOUND.because(member.node)
        verdict = name_taken(cluster, member.task) or rules.cycle(shape, horizon).fit(
            cluster, node, member.devices
        )
        if isinstance(verdict, Rejection):
            return verdict
        for key in shape.claim_keys:
            if key in unallocated:
                scratch.put(unallocated.pop(key))
        scratch.put(member, state=state)
        trial.put(member, state=State.ASSIGNED, promise="", start_ms=trial.now_ms)
        yield
    return None


def _unallocate_claims(scratch: Draft, members: Sequence[Allocation]) -> dict[str, Claim]:
    """Claims that only these members hold have to find their devices free again."""
    claims = {}
    for key in sorted({key for member in members for key in member.task.shape.claim_keys}):
        claim = scratch.cluster.claims.get(key)
        if claim and not claim.reported and key not in scratch.cluster.claim_users:
            claims[key] = claim
            scratch.put(claim, node="", devices=())
    return claims


def _withdraw(draft: Draft, members: Sequence[Allocation], why: str) -> None:
    for member in members:
        lifecycle.end(draft, member, EndReason.WITHDRAWN, why)
