"""An allocation's life: every change of its state is a row of `TRANSITIONS`.

    WAITING ---+
               +--> ASSIGNED --> RUNNING --> STOPPING --> ENDED
    RESERVED --+

Two parties move an allocation. The service *decides*: it promotes a waiting group, tells work to
stop, and lets a reservation lapse. The manager *reports*: the work runs, is stopping, or has gone.
Four rules give the table its form.

1. Work is launched only from ASSIGNED. Before that nothing can be running, so the service may end
   it alone. From then on the service can only ask, and the room stays taken until the manager
   reports the exit or the node is gone. That is why evicted is not free.
2. A fact is never refused. Running, stopping, exited, failed and lost have a row for every state,
   even those in which the manager should not have launched the work.
3. A late report does not undo a decision. Work that is STOPPING stays so when it is seen running.
   The one way back is the manager's refusal of an eviction.
4. Only work that was never seen running can be said not to have started. `acknowledged` remembers
   that, because STOPPING alone does not tell.

A trigger with no row does not apply: a report is then ignored as `wrong_state`, and a decision is
a fault in the service. `placement.verify.place` and the first report of unknown work create
allocations; ENDED takes one out of the ledger, and only `end` frees its room.
"""

import enum
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from schedsvc.model.allocation import Allocation, EndReason, State
from schedsvc.model.task import Task
from schedsvc.model.workload import PendingTask
from schedsvc.placement.runtimes import served_ms
from schedsvc.state.draft import Draft


class Trigger(enum.Enum):
    """What moves an allocation that goes on living. An `EndReason` is the trigger that ends it."""

    PROMOTED = enum.auto()
    TOLD_TO_STOP = enum.auto()
    CONFIRMED = enum.auto()
    SEEN_RUNNING = enum.auto()
    SEEN_STOPPING = enum.auto()
    EVICTION_REFUSED = enum.auto()


class Transition(NamedTuple):
    """A row of the table. Of a trigger's rows, the first that applies is taken."""

    sources: Collection[State]
    target: State
    only_if: Callable[[Allocation], bool] = lambda _: True


def _never_ran(allocation: Allocation) -> bool:
    return not allocation.acknowledged


NOT_LAUNCHED = (State.WAITING, State.RESERVED)
_LAUNCHED = (State.ASSIGNED, State.RUNNING, State.STOPPING)
_LIVE = NOT_LAUNCHED + _LAUNCHED

TRANSITIONS: Mapping[Trigger | EndReason, list[Transition]] = {
    # The service decides.
    Trigger.PROMOTED: [Transition([State.WAITING], State.ASSIGNED)],
    Trigger.TOLD_TO_STOP: [Transition(_LAUNCHED, State.STOPPING)],
    EndReason.WITHDRAWN: [Transition(NOT_LAUNCHED, State.ENDED)],
    EndReason.LAPSED: [Transition([State.RESERVED], State.ENDED)],
    # The manager asks. It may cancel launchable work outright only by saying that it never started.
    EndReason.CANCELLED: [Transition(_LIVE, State.ENDED, _never_ran)],
    EndReason.DECLINED: [Transition(_LIVE, State.ENDED, _never_ran)],
    Trigger.CONFIRMED: [
        Transition([State.RESERVED, State.ASSIGNED], State.ASSIGNED),
        Transition([State.RUNNING], State.RUNNING),
    ],
    Trigger.EVICTION_REFUSED: [
        Transition([State.STOPPING], State.ASSIGNED, lambda it: it.evicted and _never_ran(it)),
        Transition([State.STOPPING], State.RUNNING, lambda it: it.evicted),
    ],
    # Facts.
    Trigger.SEEN_RUNNING: [
        Transition([State.STOPPING], State.STOPPING),
        Transition(_LIVE, State.RUNNING),
    ],
    Trigger.SEEN_STOPPING: [Transition(_LIVE, State.STOPPING)],
    EndReason.EXITED: [Transition(_LIVE, State.ENDED)],
    EndReason.FAILED: [Transition(_LIVE, State.ENDED)],
    EndReason.LOST: [Transition(_LIVE, State.ENDED)],
}

_REPORTED = (EndReason.EXITED, EndReason.FAILED)
"""Ends that are final: a later report that the work runs was overtaken, and is ignored."""
_NEVER_STARTED = (EndReason.DECLINED, EndReason.WITHDRAWN, EndReason.LAPSED)
FIRST_BACKOFF_MS = 1000
MAX_BACKOFF_MS = 60_000
_MAX_DECLINES_REMEMBERED = 16


def _target(allocation: Allocation, trigger: Trigger | EndReason) -> State | None:
    for sources, target, only_if in TRANSITIONS[trigger]:
        if allocation.state in sources and only_if(allocation):
            return target
    return None


def allows(allocation: Allocation, trigger: Trigger | EndReason) -> bool:
    return _target(allocation, trigger) is not None


def next_state(allocation: Allocation, trigger: Trigger | EndReason) -> State:
    """Where a trigger takes an allocation. The table must allow it."""
    target = _target(allocation, trigger)
    if target is None:
        raise ValueError(f"{trigger.name} cannot move {allocation.id} from {allocation.state.name}")
    return target


def advance(draft: Draft, allocation: Allocation, trigger: Trigger, **fields: Any) -> Allocation:
    """Store an allocation in its next state, with these fields replaced."""
    return draft.put(allocation, state=next_state(allocation, trigger), **fields)


def take_pending(draft: Draft, task: Task, manager: str) -> PendingTask | None:
    """A task that gets an allocation, on whatever path, no longer waits for one."""
    pending = draft.cluster.pending.get(PendingTask.key_of(task))
    if pending is None:
        return None
    if draft.cluster.workloads[pending.workload].manager != manager:
        return None
    draft.remove(pending)
    return pending


def stop(
    draft: Draft,
    allocation: Allocation,
    message: str = "",
    evict: bool = False,
    nomination: str = "",
) -> Allocation:
    """Tell an allocation to stop. One that cannot have been launched ends at once."""
    if not allows(allocation, Trigger.TOLD_TO_STOP):
        reason = EndReason.WITHDRAWN if evict else EndReason.CANCELLED
        return end(draft, allocation, reason, message)
    if allocation.state is not State.STOPPING:
        return draft.put(told_to_stop(draft, allocation, message, evict, nomination))
    if allocation.evicted and not evict:
        return draft.put(allocation, evicted=False, message=message)  # No longer refusable.
    return allocation


def told_to_stop(
    draft: Draft, launched: Allocation, message: str, evict: bool, nomination: str
) -> Allocation:
    """Its next record, which is not stored yet."""
    return replace(
        launched,
        state=next_state(launched, Trigger.TOLD_TO_STOP),
        evicted=evict,
        nomination=nomination,
        message=message,
        revision=draft.revision,
    )


def end(draft: Draft, allocation: Allocation, reason: EndReason, message: str = "") -> Allocation:
    """Free an allocation's room, and that of the claims which it was the last to use."""
    state, message = next_state(allocation, reason), message or allocation.message
    ended = draft.put(allocation, state=state, end_reason=reason, message=message)
    draft.bury(Allocation, allocation.id, reported=reason in _REPORTED)
    for key in allocation.task.shape.claim_keys:
        release_claim(draft, key, allocation)
    never_started = reason in _NEVER_STARTED or (
        reason is EndReason.LOST and not allocation.acknowledged
    )
    if never_started and allocation.state is not State.STOPPING:
        wait_again(draft, allocation, declined=reason is EndReason.DECLINED)
    return ended


def release_claim(draft: Draft, key: str, last_user: Allocation) -> None:
    """Free a claim that an allocation has let go of, unless others use it."""
    claim = draft.cluster.claims.get(key)
    if claim is None or key in draft.cluster.claim_users:
        return
    if claim.removed:
        draft.remove(claim)
    # A reported allocation is a fact, and a user that never ran has not used it up.
    elif claim.node and (last_user.acknowledged or not claim.reported):
        draft.put(claim.unallocated())


def wait_again(draft: Draft, allocation: Allocation, declined: bool = False) -> None:
    """An enqueued task goes back to its queue, unless it waits or is placed again already."""
    cluster, task = draft.cluster, allocation.task
    workload = cluster.workloads.get(allocation.workload)
    if workload is None or workload.manager != allocation.manager:
        return
    if PendingTask.key_of(task) in cluster.pending or cluster.holders(task.key, task.canary):
        return
    declined_on, not_before_ms = allocation.declined_on, 0
    if declined:
        backoff_ms = min(FIRST_BACKOFF_MS << len(declined_on), MAX_BACKOFF_MS)
        declined_on = (*declined_on, allocation.node)[-_MAX_DECLINES_REMEMBERED:]
        not_before_ms = draft.now_ms + backoff_ms
    resumes = allocation.evicted and allocation.terms.resume_cost_ms is not None
    served = served_ms(allocation, draft.now_ms) if resumes else allocation.served_ms
    queue = workload.terms.queue
    draft.put(PendingTask(task, workload.name, not_before_ms, declined_on, queue, served))
