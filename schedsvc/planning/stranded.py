"""Members that are of no use, because their gang or subgroup stays under its minimum."""

from msgspec.structs import replace

from schedsvc.model.base import Steps
from schedsvc.model.workload import Workload
from schedsvc.placement import disruption, lifecycle
from schedsvc.placement.minimum import Standing
from schedsvc.state.draft import Draft

_BUDGET_RETRY_MS = 10_000


def grace_ms(standing: Standing, default_ms: int) -> int | None:
    """How long they are left alone. None is for ever: the default binds only enqueued gangs."""
    record = standing.record
    if record is None:
        stated = (member.terms.gang_grace_ms for member in standing.members)
        return max((each for each in stated if each is not None), default=None)
    if record.terms.gang_grace_ms is None and isinstance(record, Workload):
        return default_ms
    return record.terms.gang_grace_ms


def evict_stranded(draft: Draft, standing: Standing, subgroup: str) -> Steps[int | None]:
    """If they may not go yet, it returns when to ask again."""
    members = [each for each in standing.members_in(subgroup) if not each.terms.non_preemptible]
    protected_until_ms = max((each.protected_until_ms for each in members), default=0)
    if protected_until_ms > draft.now_ms:
        return protected_until_ms
    refusal = disruption.refusal(draft.cluster, members)
    for member in members:
        part = f"subgroup {subgroup} of " if subgroup else ""
        message = f"{part}gang {member.workload} has stayed under its minimum"
        if refusal:
            draft.put_if_changed(replace(member, message=f"{message}, but {refusal.phrase}"))
        else:
            lifecycle.stop(draft, member, message, evict=True)
        yield
    return draft.now_ms + _BUDGET_RETRY_MS if refusal else None
