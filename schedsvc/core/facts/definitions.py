"""Claims, device classes, namespaces and disruption budgets: what managers define for tasks."""

from collections.abc import Sequence
from typing import TypeAlias

from msgspec.structs import replace

from schedsvc.core.facts.inferred_devices import guess_claim
from schedsvc.core.facts.ownership import check_owner
from schedsvc.model.allocation import Allocation
from schedsvc.model.base import Steps
from schedsvc.model.device import Claim, DeviceClass
from schedsvc.model.disruption import DisruptionBudget
from schedsvc.model.node import Namespace
from schedsvc.model.volume import StoragePool, Volume
from schedsvc.placement.devices import reported_claim_grants
from schedsvc.state.draft import Draft

Definition: TypeAlias = Claim | DeviceClass | Namespace | DisruptionBudget | Volume | StoragePool


def put(draft: Draft, record: Definition, manager: str) -> bool:
    """Says whether that changed anything."""
    old = draft.cluster.ledger(type(record)).get(record.key)
    assert old is None or isinstance(old, Definition)
    check_owner(old, manager)
    if isinstance(record, Claim):
        record = _with_allocation(draft, record)
    return draft.put_if_changed(replace(record, manager=manager))


def _with_allocation(draft: Draft, claim: Claim) -> Claim:
    cluster = draft.cluster
    if claim.node:
        return replace(claim, devices=reported_claim_grants(cluster, claim), reported=True)
    old = cluster.claims.get(claim.key)
    if claim.key not in cluster.claim_users:
        return claim
    if old and old.node:
        return replace(
            claim,
            node=old.node,
            devices=old.devices,
            reported=old.reported,
            devices_guessed=old.devices_guessed,
        )
    return _held_by_its_users(draft, claim)


def _held_by_its_users(draft: Draft, claim: Claim) -> Claim:
    """Work that was reported before its claim was put runs on the claim's devices. If its report
    named more devices than it asks for itself, it has been charged for them already."""
    users = [user for _, user in sorted(draft.cluster.claim_users[claim.key].items())]
    if any(map(_holds_unrequested_devices, users)):
        return claim
    return guess_claim(draft, claim, users[0].node) or claim


def _holds_unrequested_devices(user: Allocation) -> bool:
    requests = {request.name for request in user.task.shape.devices}
    own = (grant for grant in user.devices if not grant.claim)
    return any(grant.request.partition("/")[0] not in requests for grant in own)


def remove(draft: Draft, record: Definition) -> None:
    if isinstance(record, Claim) and record.key in draft.cluster.claim_users:
        draft.put_if_changed(replace(record, removed=True))
    else:
        draft.remove(record)
    draft.bury(type(record), record.key)


def put_all(draft: Draft, records: Sequence[Definition], manager: str) -> Steps[None]:
    for record in records:
        put(draft, record, manager)
        yield


def remove_all(
    draft: Draft, kind: type[Definition], keys: Sequence[str], manager: str
) -> Steps[None]:
    for key in keys:
        record = draft.cluster.ledger(kind).get(key)
        if isinstance(record, Definition):
            check_owner(record, manager)
            remove(draft, record)
        else:
            draft.bury(kind, key)
        yield
