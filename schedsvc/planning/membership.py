"""Keeps the records of workloads and gangs in step with what becomes of their members."""

from collections.abc import Sequence

from msgspec.structs import replace

from schedsvc.model.allocation import Allocation, EndReason, State
from schedsvc.model.base import Steps
from schedsvc.model.bookkeeping import Tombstone
from schedsvc.model.change import Change
from schedsvc.model.gang import ScheduledGang, SucceededTask
from schedsvc.model.workload import PendingTask, Workload
from schedsvc.placement import lifecycle
from schedsvc.placement.gangs import forget_success, is_alive, note_success, record_of
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.gangs import GangKey
from schedsvc.state.maps import EMPTY

_HAS_RUN = (EndReason.EXITED, EndReason.FAILED, EndReason.LOST)


def follow_members(draft: Draft, changes: Sequence[Change]) -> Steps[None]:
    """Counts successes, requeues evicted tasks, and drops the records of gangs that are over."""
    affected: dict[GangKey, bool] = {}  # Each with whether a member that ran has left it.
    for old, new in changes:
        if type(new) is Allocation:
            if type(old) is Allocation and old.workload:
                if new.state is State.ENDED:
                    _member_ended(draft, old, new)
                if new.state is State.ENDED or new.workload != old.workload:
                    gang = old.workload, old.manager
                    affected[gang] = affected.get(gang, False) or new.end_reason in _HAS_RUN
                    yield
            elif new.workload and new.id in draft.cluster.allocations:
                _member_came(draft, new, affected)
        elif type(old) is PendingTask:
            if new is None and (workload := draft.cluster.workloads.get(old.workload)):
                affected.setdefault((workload.name, workload.manager), False)
        elif type(new) is SucceededTask:
            affected.setdefault((new.workload, new.manager), False)
        elif type(new) is ScheduledGang:
            affected.setdefault((new.name, new.manager), False)
    for gang, has_run in affected.items():
        yield from _tidy(draft, *gang, has_run)


def is_in_gang(cluster: Cluster, member: Allocation) -> bool:
    """Whether its workload has a minimum that its leaving could break."""
    if not member.workload:
        return False
    if (member.terms.min_tasks or 1) > 1:
        return True
    record = record_of(cluster, member.workload, member.manager)
    return record is not None and bool(record.subgroups or (record.terms.min_tasks or 1) > 1)


def _member_came(draft: Draft, new: Allocation, affected: dict[GangKey, bool]) -> None:
    """Its gang lives. If that never had to wait, there is nothing to tidy."""
    cluster, gang = draft.cluster, (new.workload, new.manager)
    if cluster.succeeded:
        forget_success(draft, new.task.key, *gang)
    if affected.get(gang) is False and new.workload not in cluster.holds:
        workload = cluster.workloads.get(new.workload)
        if workload and workload.reason is None:
            del affected[gang]


def _member_ended(draft: Draft, old: Allocation, ended: Allocation) -> None:
    cluster, name, manager = draft.cluster, old.workload, old.manager
    if old.evicted:
        _requeue(draft, old)
    elif _ran_its_course(old) and is_in_gang(cluster, old) and is_alive(cluster, name, manager):
        success = SucceededTask(old.task.key, old.task.subgroup, name, manager)
        if ended.end_reason is EndReason.EXITED:
            note_success(draft, success)
        elif ended.end_reason is EndReason.LOST:
            draft.put(Tombstone(Allocation.__name__, old.id, if_exited=success))


def _ran_its_course(allocation: Allocation) -> bool:
    launched = allocation.state in (State.ASSIGNED, State.RUNNING)
    return launched or allocation.winding_down


def _requeue(draft: Draft, evicted: Allocation) -> None:
    workload = record_of(draft.cluster, evicted.workload, evicted.manager)
    if not (isinstance(workload, Workload) and workload.terms.requeue):
        return
    minimum = evicted.terms.min_tasks or 1
    if workload.terms.min_tasks is None and minimum > 1:
        # "All its tasks" would let the first to exit start again alone.
        draft.put(workload, terms=replace(workload.terms, min_tasks=minimum))
    lifecycle.wait_again(draft, evicted)


def _tidy(draft: Draft, name: str, manager: str, has_run: bool) -> Steps[None]:
    cluster = draft.cluster
    record = record_of(cluster, name, manager)
    if isinstance(record, Workload):
        if name in cluster.pending_by_workload:
            if has_run and not record.restarting and name not in cluster.members:
                draft.put(record, restarting=True)
            return
        if hold := cluster.holds.get(name):
            draft.remove(hold)
    if is_alive(cluster, name, manager):
        if isinstance(record, Workload) and record.reason is not None:
            draft.put(record, reason=None, preemption=None)
        return
    if record is not None:
        draft.remove(record)
    for _, success in sorted(cluster.succeeded_by_gang.get((name, manager), EMPTY).items()):
        draft.remove(success)
        yield
    yield
