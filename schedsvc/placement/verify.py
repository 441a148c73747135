"""The applier's test of new work. All is placed through `place`, or its bulk form, `TaskRun`."""

from collections.abc import Sequence

from schedsvc.model.allocation import Allocation, Assignment, State
from schedsvc.model.device import DeviceGrant
from schedsvc.model.rejection import APPLIER, Rejection, Remedy
from schedsvc.model.task import Shape, Task
from schedsvc.placement import gangs, lifecycle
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
    nomination: str = "",
    lapse_ms: int | None = None,
) -> Allocation | Rejection:
    """Check one assignment against the draft, and add it. A rejection leaves the draft as it was.

    With a `nomination`, the same for its whole group, it waits. With `lapse_ms` it is reserved.
    """
    cluster, task, terms = draft.cluster, assignment.task, assignment.terms
    grants = _admit(draft, rules, assignment, manager, state := first_state(nomination, lapse_ms))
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


def first_state(nomination: str, lapse_ms: int | None = None) -> State:
    if lapse_ms is not None:
        return State.RESERVED
    return State.WAITING if nomination else State.ASSIGNED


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
