"""Every way in which an allocation stops or ends.

    WAITING --> ASSIGNED --> RUNNING --> STOPPING --> ENDED
    RESERVED ---^

Room is freed only by `end`. Work that may have been launched ends only on its manager's word, or
with its node.
"""

from schedsvc.model.allocation import Allocation, EndReason, State
from schedsvc.model.task import Task
from schedsvc.model.workload import PendingTask
from schedsvc.state.draft import Draft

NOT_LAUNCHED = (State.WAITING, State.RESERVED)
_REPORTED = (EndReason.EXITED, EndReason.FAILED)
"""A report of running can be older than these. It cannot be older than a decline."""
_NEVER_STARTED = (EndReason.DECLINED, EndReason.WITHDRAWN, EndReason.LAPSED)
FIRST_BACKOFF_MS = 1000
MAX_BACKOFF_MS = 60_000
_MAX_DECLINES_REMEMBERED = 16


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
    if allocation.state in NOT_LAUNCHED:
        reason = EndReason.WITHDRAWN if evict else EndReason.CANCELLED
        return end(draft, allocation, reason, message)
    if allocation.state is not State.STOPPING:
        return draft.put(
            allocation, state=State.STOPPING, evicted=evict, nomination=nomination, message=message
        )
    if allocation.evicted and not evict:
        return draft.put(allocation, evicted=False, message=message)  # No longer refusable.
    return allocation


def end(draft: Draft, allocation: Allocation, reason: EndReason, message: str = "") -> Allocation:
    """Free an allocation's room, and that of the claims which it was the last to use."""
    ended = draft.put(
        allocation, state=State.ENDED, end_reason=reason, message=message or allocation.message
    )
    draft.bury(Allocation, allocation.id, reported=reason in _REPORTED)
    for key in allocation.task.shape.claim_keys:
        release_claim(draft, key, allocation)
    never_started = reason in _NEVER_STARTED or (
        reason is EndReason.LOST and not allocation.acknowledged
    )
    if never_started and allocation.state is not State.STOPPING:
        _wait_again(draft, allocation, declined=reason is EndReason.DECLINED)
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


def _wait_again(draft: Draft, allocation: Allocation, declined: bool) -> None:
    """An enqueued task that never started goes back to its queue."""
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
    draft.put(PendingTask(task, workload.name, not_before_ms, declined_on, workload.terms.queue))
