"""What managers report of allocations. Facts are never refused."""

from collections.abc import Sequence

from msgspec.structs import replace

from schedsvc.engine.ownership import check_owner
from schedsvc.model.allocation import Allocation, Assignment, EndReason, Event, Report, State
from schedsvc.model.base import Steps
from schedsvc.model.bookkeeping import Tombstone
from schedsvc.model.device import DeviceGrant
from schedsvc.model.rejection import APPLIER, Rejection
from schedsvc.model.task import DEFAULT_TERMS
from schedsvc.placement import lifecycle
from schedsvc.placement.devices import reported_grants
from schedsvc.placement.verify import NO_SUCH_ALLOCATION
from schedsvc.state.draft import Draft

ENDED = Rejection(APPLIER, "allocation_ended", "the allocation has ended")
WRONG_STATE = Rejection(APPLIER, "wrong_state", "the report does not suit the allocation's state")

REFUSAL_PROTECTS_MS = 30_000
_EXITS = {Event.EXITED: EndReason.EXITED, Event.FAILED: EndReason.FAILED}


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
        draft.put(Tombstone(Allocation.__name__, report.id, reported=True))
    return ENDED if tombstone else NO_SUCH_ALLOCATION


def _report_known(draft: Draft, report: Report, allocation: Allocation) -> Rejection | None:
    state = allocation.state
    match report.event:
        case Event.RUNNING | Event.STOPPING:
            record_fact(draft, report, allocation.manager)
        case Event.EXITED | Event.FAILED:
            lifecycle.end(draft, allocation, _EXITS[report.event], report.message)
        case Event.DECLINED if not allocation.acknowledged:
            lifecycle.end(draft, allocation, EndReason.DECLINED, report.message)
        case Event.EVICTION_REFUSED if state is State.STOPPING and allocation.evicted:
            draft.put(
                allocation,
                state=State.RUNNING if allocation.acknowledged else State.ASSIGNED,
                evicted=False,
                promise="",
                protected_until_ms=draft.now_ms + REFUSAL_PROTECTS_MS,
                message=report.message,
            )
        case Event.CONFIRMED if state is State.RESERVED:
            draft.put(allocation, state=State.ASSIGNED, lapse_ms=None)
        case Event.CONFIRMED if state in (State.ASSIGNED, State.RUNNING):
            pass
        case _:
            return WRONG_STATE.because(state.name)
    return None


def record_fact(draft: Draft, report: Report, manager: str) -> bool:
    """Record that work runs, whatever rule that breaks. Says whether anything changed."""
    allocation = draft.cluster.allocations.get(report.id)
    if report.assignment is not None:
        allocation = _as_assigned(draft, report, report.assignment, allocation, manager)
    assert allocation is not None
    was_stopping = allocation.state is State.STOPPING
    allocation = replace(
        allocation,
        state=State.STOPPING if was_stopping or report.event is Event.STOPPING else State.RUNNING,
        acknowledged=allocation.acknowledged or draft.revision,
        promise=allocation.promise if was_stopping else "",
        winding_down=allocation.winding_down if was_stopping else report.event is Event.STOPPING,
        lapse_ms=None,
        healthy=allocation.healthy if report.healthy is None else report.healthy,
        message=report.message or allocation.message,
    )
    return draft.put_if_changed(allocation)


def _as_assigned(
    draft: Draft, report: Report, fact: Assignment, known: Allocation | None, manager: str
) -> Allocation:
    """What the fact leaves out stays as it was known."""
    grants = _grants(draft, fact, known)
    _record_claims(draft, fact, grants)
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
            draft.now_ms if report.start_ms is None else report.start_ms,
        )
    if known.task.replica and known.task.replica.version:
        # Its job may have promoted or updated it since the manager took its copy.
        shape = known.task.shape.holding(fact.task.shape)
        task = replace(known.task, shape=shape, reference=fact.task.reference)
        return replace(known, task=task, node=fact.node, devices=grants)
    return replace(
        known,
        task=fact.task,
        node=fact.node,
        devices=grants,
        workload=fact.workload or known.workload,
        terms=known.terms if fact.terms == DEFAULT_TERMS else fact.terms,
    )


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


def _record_claims(draft: Draft, fact: Assignment, grants: Sequence[DeviceGrant]) -> None:
    """A running task shows that its claims are allocated, even if that was not reported."""
    for key in fact.task.shape.claim_keys:
        claim = draft.cluster.claims.get(key)
        if claim and not claim.node:
            held = tuple(grant for grant in grants if grant.claim == claim.name)
            if held:
                draft.put(claim, node=fact.node, devices=held, reported=True)
