"""The applier's test of new work. All is placed through `place`, or its bulk form, `TaskRun`."""

from collections.abc import Sequence

from msgspec.structs import replace

from schedsvc.model.allocation import Allocation, Assignment, State
from schedsvc.model.base import Steps
from schedsvc.model.device import DeviceGrant
from schedsvc.model.errors import InvalidArgumentError
from schedsvc.model.plan import Group, Refusal, Stop
from schedsvc.model.rejection import APPLIER, Rejection, Remedy
from schedsvc.model.task import Shape, Task
from schedsvc.placement import disruption, gangs, lifecycle
from schedsvc.placement.affordability import grants_within
from schedsvc.placement.devices.network import home_of
from schedsvc.placement.gang_domains import domain_checks
from schedsvc.placement.model_choice import preferred_grants
from schedsvc.placement.quota import bounds_of, first_passed, queue_refusal, quota_charge
from schedsvc.placement.rules import Rules
from schedsvc.placement.runtimes import recorded_stay_ms, time_limit_ms
from schedsvc.placement.time_checks import time_checks
from schedsvc.placement.volumes import bind_volumes
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon

NODE_NOT_FOUND = Rejection(APPLIER, "node_not_found", "not registered")
NAME_TAKEN = Rejection(APPLIER, "name_taken", "the name is taken", remedy=Remedy.TIME)
UNWANTED_DEVICES = Rejection(APPLIER, "devices_not_requested", "the task asks for no devices")
NO_SUCH_ALLOCATION = Rejection(APPLIER, "allocation_not_found", "no such allocation")
NOT_OWNER = Rejection(APPLIER, "not_owner", "the allocation belongs to another manager")
NOT_PREEMPTIBLE = Rejection(APPLIER, "not_preemptible", "the allocation is not preemptible")

_LONGEST_TURN_MS = 24 * 3_600_000


def name_taken(cluster: Cluster, task: Task) -> Rejection | None:
    key = task.key
    if key in cluster.names and (holders := cluster.holders(key, task.canary)):
        return NAME_TAKEN.because(f"{key} is held by allocation {holders[0].id}")
    return None


def place(
    draft: Draft,
    rules: Rules,
    assignment: Assignment,
    manager: str,
    state: State = State.ASSIGNED,
    nomination: str = "",
    lapse_ms: int | None = None,
) -> Allocation | Rejection:
    """Check one assignment against the draft, and add it. A rejection leaves the draft as it was.

    WAITING work needs a `nomination`, the same for its whole group.
    """
    cluster, task, terms = draft.cluster, assignment.task, assignment.terms
    grants = _admit(draft, rules, assignment, manager, state)
    if isinstance(grants, Rejection):
        return grants
    pending = lifecycle.take_pending(draft, task, manager) if cluster.pending else None
    served_ms = pending.served_ms if pending else 0
    if task.shape.claims:
        _allocate_claims(draft, task.shape, assignment.node, grants)
    workload = assignment.workload or (pending.workload if pending else "")
    expected_ms = recorded_stay_ms(cluster, task, terms, served_ms)
    return draft.put(
        Allocation(
            unused_id(draft),
            task,
            assignment.node,
            state,
            grants,
            workload,
            terms,
            manager,
            draft.now_ms,
            nomination=nomination,
            lapse_ms=lapse_ms,
            declined_on=pending.declined_on if pending else (),
            volumes=bind_volumes(cluster, task.shape, assignment.node)
            if task.shape.volumes
            else (),
            expected_ms=expected_ms,
            served_ms=served_ms,
            time_limit_ms=time_limit_ms(cluster, task, terms),
            moved=bool(nomination) and _is_evicted_by(cluster, task, nomination),
            turn_until_ms=_turn_until_ms(draft, workload, terms.queue, expected_ms),
            revision=cluster.revision,
        )
    )


def _turn_until_ms(draft: Draft, workload: str, queue: str, expected_ms: int) -> int:
    """A hold may start work that is larger than its queue's share. The queues that it kept out
    would evict that at once, and it would get a hold again, for ever. So it has a turn first."""
    cluster = draft.cluster
    if workload not in cluster.holds or all(each == queue for each in cluster.pending_shapes):
        return 0
    waited_ms = draft.now_ms - cluster.workloads[workload].enqueue_ms
    return draft.now_ms + max(waited_ms, min(expected_ms, _LONGEST_TURN_MS))


def _is_evicted_by(cluster: Cluster, task: Task, nomination: str) -> bool:
    return any(e.evicted and e.nomination == nomination for e in cluster.names.get(task.key, ()))


def unused_id(draft: Draft) -> str:
    """The draft's next id, lengthened if a manager has reported work under that very id."""
    identifier = draft.next_id()
    while identifier in draft.cluster.allocations:
        identifier += "x"
    return identifier


def _admit(
    draft: Draft, rules: Rules, assignment: Assignment, manager: str, state: State
) -> tuple[DeviceGrant, ...] | Rejection:
    cluster, shape, terms = draft.cluster, assignment.task.shape, assignment.terms
    node = cluster.nodes.get(assignment.node)
    if node is None:
        return NODE_NOT_FOUND.because(assignment.node)
    if rejection := name_taken(cluster, assignment.task) or queue_refusal(cluster, terms):
        return rejection
    if assignment.devices and not (shape.devices or shape.claims):
        return UNWANTED_DEVICES
    compiled = rules.compiled(shape, Horizon.LATER if state is State.WAITING else Horizon.NOW)
    timed = time_checks(cluster, rules, compiled.horizon, assignment, draft.now_ms)
    workload = assignment.workload or gangs.waits_in(cluster, assignment.task)
    domains = domain_checks(cluster, workload, manager, assignment.task.subgroup)
    grants = compiled.fit(cluster, node, assignment.devices, domains + timed)
    if isinstance(grants, Rejection) or not cluster.queues:
        return grants
    if grants and not assignment.devices:
        grants = preferred_grants(cluster, compiled, terms, node, grants)
    if not (bounds := bounds_of(cluster, terms)):
        return grants
    if assignment.devices:
        return first_passed(cluster, bounds, quota_charge(cluster, shape, grants)) or grants
    return grants_within(cluster, compiled, node, bounds, grants)


def _allocate_claims(draft: Draft, shape: Shape, node: str, grants: Sequence[DeviceGrant]) -> None:
    for key in shape.claim_keys:
        claim = draft.cluster.claims[key]
        if not claim.node:
            held = tuple(grant for grant in grants if grant.claim == claim.name)
            draft.put(claim, node=home_of(draft.cluster.nodes[node], held), devices=held)


def apply_group(
    draft: Draft, rules: Rules, group: Group, manager: str, joining: str = ""
) -> Steps[list[Allocation] | Refusal]:
    """Apply a group whole and return its placements, or leave the draft as it was.

    With `joining`, its placements wait as part of that nomination.
    """
    stops = Stop in map(type, group.operations)
    if group.reserve_ms is not None:
        states = [State.RESERVED]
    elif joining:
        states = [State.WAITING]
    else:
        states = [State.ASSIGNED, State.WAITING] if stops or group.may_wait else [State.ASSIGNED]
    nomination, stopped = joining or draft.next_id(), draft.trial() if stops else draft
    for index, operation in enumerate(group.operations if stops else ()):
        if isinstance(operation, Stop):
            if rejection := _stop(stopped, operation, manager, nomination):
                return Refusal(index, rejection)
            yield
    for state in states:
        trial, own_nomination = stopped.trial(), nomination if state is State.WAITING else ""
        result = yield from _place_all(trial, rules, group, manager, state, own_nomination)
        if not isinstance(result, Refusal):
            stopped.adopt(trial)
            if stops:
                draft.adopt(stopped)
            break
    return result


def _place_all(
    trial: Draft, rules: Rules, group: Group, manager: str, state: State, nomination: str
) -> Steps[list[Allocation] | Refusal]:
    lapse_ms = None if group.reserve_ms is None else trial.now_ms + group.reserve_ms
    if group.gangs:
        yield from _begin_gangs(trial, group, manager)
    placed = []
    for index, operation in enumerate(group.operations):
        if isinstance(operation, Assignment):
            result = place(trial, rules, operation, manager, state, nomination, lapse_ms)
            if isinstance(result, Rejection):
                return Refusal(index, result)
            placed.append(result)
            yield
    return placed


def _begin_gangs(trial: Draft, group: Group, manager: str) -> Steps[None]:
    tasks: dict[str, list[Task]] = {gang.name: [] for gang in group.gangs}
    for operation in group.operations:
        if isinstance(operation, Assignment) and operation.workload in tasks:
            tasks[operation.workload].append(operation.task)
    for index, gang in enumerate(group.gangs):
        try:
            yield from gangs.begin(trial, replace(gang, tasks=tuple(tasks[gang.name])), manager)
        except InvalidArgumentError as error:
            raise error.within(f"gangs[{index}]") from None


def _stop(draft: Draft, stop: Stop, manager: str, nomination: str) -> Rejection | None:
    allocation = draft.cluster.allocations.get(stop.allocation_id)
    if allocation is None:
        # One that has already left is what the plan wanted.
        ended = draft.cluster.deleted_at(Allocation, stop.allocation_id) is not None
        return None if ended else NO_SUCH_ALLOCATION.because(stop.allocation_id)
    if stop.evict and allocation.terms.non_preemptible:
        return NOT_PREEMPTIBLE.because(allocation.id)
    if not stop.evict and allocation.manager != manager:
        return NOT_OWNER.because(allocation.id)
    if stop.evict and (rejection := disruption.refusal(draft.cluster, [allocation])):
        return rejection
    lifecycle.stop(draft, allocation, stop.message, stop.evict, nomination)
    return None
