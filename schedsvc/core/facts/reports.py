"""What managers report of allocations. Facts are never refused."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from schedsvc.core.facts.inferred_devices import move_claim
from schedsvc.core.facts.ownership import check_owner
from schedsvc.model.allocation import Allocation, Assignment, EndReason, Event, Report, State
from schedsvc.model.base import Steps
from schedsvc.model.bookkeeping import Tombstone
from schedsvc.model.device import Claim, DeviceGrant, DeviceKey
from schedsvc.model.rejection import APPLIER, Rejection
from schedsvc.model.task import DEFAULT_TERMS
from schedsvc.placement import lifecycle
from schedsvc.placement.devices import reported_grants
from schedsvc.placement.gangs import note_success
from schedsvc.placement.groups import NO_SUCH_ALLOCATION
from schedsvc.placement.lifecycle import Trigger
from schedsvc.placement.runtimes import recorded_stay_ms, time_limit_ms
from schedsvc.state.draft import Draft

ENDED = Rejection(APPLIER, "allocation_ended", "the allocation has ended")
WRONG_STATE = Rejection(APPLIER, "wrong_state", "the report does not suit the allocation's state")

FIRST_REFUSAL_PROTECTS_MS = 30_000
_MAX_DOUBLINGS = 6
_TRIGGERS: Mapping[Event, Trigger | EndReason] = {
    Event.RUNNING: Trigger.SEEN_RUNNING,
    Event.STOPPING: Trigger.SEEN_STOPPING,
    Event.EXITED: EndReason.EXITED,
    Event.FAILED: EndReason.FAILED,
    Event.DECLINED: EndReason.DECLINED,
    Event.EVICTION_REFUSED: Trigger.EVICTION_REFUSED,
    Event.CONFIRMED: Trigger.CONFIRMED,
}
_EXITS = (Event.EXITED, Event.FAILED)


def apply_reports(
    draft: Draft, reports: Sequence[Report], manager: str
) -> Steps[list[tuple[str, Rejection]]]:
    """Returns the reports that were ignored, and why."""
    ignored = []
    for report in reports:
        allocation = draft.cluster.allocations.get(report.id)
        check_owner(allocation, manager)
        if allocation is None:
            rejection = _report_unknown(draft, report, manager)
        else:
            rejection = _report_known(draft, report, allocation)
        if rejection:
            ignored.append((report.id, rejection))
        yield
    return ignored


def _report_unknown(draft: Draft, report: Report, manager: str) -> Rejection | None:
    """If the service only inferred that an allocation had ended, a fact brings it back."""
    tombstone = draft.cluster.tombstones.get(Tombstone.key_of(Allocation.__name__, report.id))
    if tombstone and tombstone.reported:
        return ENDED
    if report.assignment is not None:
        record_fact(draft, report, manager)
        return None
    if report.event in _EXITS:  # It has overtaken the report that the work runs.
        draft.bury(Allocation, report.id, reported=True)
    success = tombstone.if_exited if tombstone and report.event is Event.EXITED else None
    if success and success.manager == manager:
        note_success(draft, success)
    return ENDED if tombstone else NO_SUCH_ALLOCATION


def _report_known(draft: Draft, report: Report, allocation: Allocation) -> Rejection | None:
    trigger = _TRIGGERS[report.event]
    if not lifecycle.allows(allocation, trigger):
        return WRONG_STATE.because(allocation.state.name)
    match trigger:
        case Trigger.SEEN_RUNNING | Trigger.SEEN_STOPPING:
            record_fact(draft, report, allocation.manager)
        case EndReason():
            lifecycle.end(draft, allocation, trigger, report.message)
        case Trigger.EVICTION_REFUSED:
            protects_ms = FIRST_REFUSAL_PROTECTS_MS << min(allocation.refusals, _MAX_DOUBLINGS)
            lifecycle.advance(
                draft,
                allocation,
                trigger,
                evicted=False,
                overdue=False,
                nomination="",
                protected_until_ms=draft.now_ms + protects_ms,
                refusals=allocation.refusals + 1,
                message=report.message,
            )
            _reclaim_name(draft, allocation)
        case Trigger.CONFIRMED if allocation.state is State.RESERVED:
            lifecycle.advance(draft, allocation, trigger, lapse_ms=None)
    return None


def _reclaim_name(draft: Draft, allocation: Allocation) -> None:
    """Work that stays after all takes its name back from a successor that has not started."""
    message = f"the eviction of {allocation.task.key} was refused"
    for holder in draft.cluster.holders(allocation.task.key, allocation.task.canary):
        if holder.id != allocation.id and not holder.acknowledged:
            lifecycle.stop(draft, holder, message, evict=holder.state in lifecycle.NOT_LAUNCHED)


def record_fact(draft: Draft, report: Report, manager: str) -> bool:
    """Record that work runs, whatever rule that breaks. Says whether anything changed."""
    allocation = known = draft.cluster.allocations.get(report.id)
    if report.assignment is not None:
        allocation = _as_assigned(draft, report, report.assignment, known, manager)
    assert allocation is not None
    was_stopping = allocation.state is State.STOPPING
    allocation = replace(
        allocation,
        state=lifecycle.next_state(allocation, _TRIGGERS[report.event]),
        acknowledged=allocation.acknowledged or draft.revision,
        nomination=allocation.nomination if was_stopping else "",
        winding_down=allocation.winding_down if was_stopping else report.event is Event.STOPPING,
        lapse_ms=None,
        healthy=allocation.healthy if report.healthy is None else report.healthy,
        message=report.message or allocation.message,
    )
    draft.put_if_changed(allocation)
    changed = draft.cluster.allocations[report.id] is not known  # Its claim may have moved it.
    if changed and known is not None:
        for key in known.task.shape.claim_keys:
            lifecycle.release_claim(draft, key, known)
    return changed


def _as_assigned(
    draft: Draft, report: Report, fact: Assignment, known: Allocation | None, manager: str
) -> Allocation:
    """What the fact leaves out stays as it was known."""
    if known is not None:
        _release_misplaced_claims(draft, fact, known)
    _drop_refuted_guesses(draft, fact)
    grants = _grants(draft, fact, known)
    _record_claims(draft, fact, grants)
    guessed = bool(grants) and not fact.devices
    if known is None:
        pending = None
        if report.event is Event.RUNNING:
            pending = lifecycle.take_pending(draft, fact.task, manager)
        return Allocation(
            report.id,
            fact.task,
            fact.node,
            State.RUNNING,
            grants,
            fact.workload or (pending.workload if pending else ""),
            fact.terms,
            manager,
            _start_ms(draft, report),
            devices_guessed=guessed,
            expected_ms=recorded_stay_ms(draft.cluster, fact.task, fact.terms),
            time_limit_ms=time_limit_ms(draft.cluster, fact.task, fact.terms),
        )
    if guessed and (fact.node, grants) == (known.node, known.devices):
        guessed = known.devices_guessed
    known = replace(known, node=fact.node, devices=grants, devices_guessed=guessed)
    if known.task.replica and known.task.replica.version:
        # Its job may have promoted or updated it since the manager took its copy.
        shape = known.task.shape.holding(fact.task.shape)
        task = replace(known.task, shape=shape, reference=fact.task.reference)
        return replace(known, task=task)
    return replace(
        known,
        task=fact.task,
        workload=fact.workload or known.workload,
        terms=known.terms if fact.terms == DEFAULT_TERMS else fact.terms,
    )


def _start_ms(draft: Draft, report: Report) -> int:
    wall_ms = report.start_ms
    return draft.now_ms if wall_ms is None else draft.cluster.wall_time.to_service(wall_ms)


def _grants(draft: Draft, fact: Assignment, known: Allocation | None) -> tuple[DeviceGrant, ...]:
    shape = fact.task.shape
    if not (shape.devices or shape.claims or fact.devices):
        return ()
    if known is None:
        return reported_grants(draft.cluster, fact.node, shape, fact.devices)
    asked = known.task.shape
    unmoved = (known.node, asked.devices, asked.claims) == (fact.node, shape.devices, shape.claims)
    if unmoved and not fact.devices:
        return known.devices
    without_it = draft.trial()
    without_it.remove(known)
    grants = reported_grants(without_it.cluster, fact.node, shape, fact.devices)
    return known.devices if set(grants) == set(known.devices) else grants


def _release_misplaced_claims(draft: Draft, fact: Assignment, known: Allocation) -> None:
    """A claim that the service allocated for this work alone goes where the work really is."""
    for key in known.task.shape.claim_keys:
        claim = draft.cluster.claims.get(key)
        if not claim or claim.reported or len(draft.cluster.claim_users[key]) > 1:
            continue
        named = _named_for(claim, fact)
        elsewhere = named and named != {each.key for each in claim.devices}
        if claim.node and (elsewhere or not claim.is_allocated_for(fact.node)):
            draft.put(claim.unallocated())


def _drop_refuted_guesses(draft: Draft, fact: Assignment) -> None:
    """Any user that names a claim's devices knows better than a guess."""
    for key in fact.task.shape.claim_keys:
        claim = draft.cluster.claims.get(key)
        if claim and claim.devices_guessed and claim.node == fact.node and _named_for(claim, fact):
            draft.put(claim.unallocated())


def _named_for(claim: Claim, fact: Assignment) -> set[DeviceKey]:
    shape = fact.task.shape
    has_all_devices = len(shape.claims) == 1 and not shape.devices
    return {each.key for each in fact.devices if has_all_devices or each.claim == claim.name}


def _record_claims(draft: Draft, fact: Assignment, grants: Sequence[DeviceGrant]) -> None:
    """A running task shows that its claims are allocated, even if that was not reported."""
    for key in fact.task.shape.claim_keys:
        claim = draft.cluster.claims.get(key)
        if claim and not claim.node:
            held = tuple(grant for grant in grants if grant.claim == claim.name)
            if held:
                guessed = {each.key for each in held}.isdisjoint(each.key for each in fact.devices)
                move_claim(
                    draft, replace(claim, node=fact.node, devices=held, devices_guessed=guessed)
                )
