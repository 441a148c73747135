"""Enqueues, cancels and reprioritises workloads. Nothing here places work."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from schedsvc.model.allocation import Allocation, EndReason, State
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.model.errors import InvalidArgumentError, NotFoundError, PermissionDeniedError
from schedsvc.model.task import Task
from schedsvc.model.workload import CANARY_SUFFIX, PendingTask, Workload, WorkloadSpec
from schedsvc.placement import lifecycle
from schedsvc.placement.scorers.waste.arrivals import note_arrivals
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.maps import EMPTY

_TICKETS_PER_REVISION = 2**22
_ARRIVALS_PER_STEP = 500
_CANCELLED = "cancelled"


def name_of(spec: WorkloadSpec) -> str:
    return spec.name or spec.tasks[0].key


def enqueue(draft: Draft, specs: Sequence[WorkloadSpec], manager: str) -> Steps[None]:
    arrived: list[Task] = []
    for index, spec in enumerate(specs):
        try:
            arrived += yield from _enqueue(draft, spec, manager)
        except InvalidArgumentError as error:
            raise error.within(f"workloads[{index}]") from None
    for start in range(0, len(arrived), _ARRIVALS_PER_STEP):
        note_arrivals(draft, [task.shape for task in arrived[start : start + _ARRIVALS_PER_STEP]])
        yield


def _enqueue(draft: Draft, spec: WorkloadSpec, manager: str) -> Steps[list[Task]]:
    """Returns the tasks that are new."""
    cluster, name, queue = draft.cluster, name_of(spec), spec.terms.queue
    if not cluster.has_queue(queue):
        raise InvalidArgumentError("terms.queue", f"queue {queue} does not exist")
    known = _owned(cluster, name, manager)
    arrived = []
    for index, task in enumerate(spec.tasks):
        pending = cluster.pending.get(PendingTask.key_of(task))
        if pending is None:
            if not _is_placed(cluster, task, name, manager):
                draft.put(PendingTask(task, name, queue=queue, revision=cluster.revision))
                arrived.append(task)
        elif pending.workload != name:
            problem = f"{task.key} already waits in workload {pending.workload}"
            raise InvalidArgumentError(f"tasks[{index}].name", problem)
        elif pending.task != task:
            draft.put(PendingTask(task, name, queue=queue))
        yield
    if known is not None:
        finished = 0 if arrived else known.finished
        changed = replace(known, terms=spec.terms, topology=spec.topology, finished=finished)
        draft.put_if_changed(changed)
        if known.terms.queue != queue:
            for _, pending in sorted(cluster.pending_by_workload.get(name, EMPTY).items()):
                draft.put(pending, queue=queue)
                yield
    elif arrived or members_of(cluster, name, manager):
        ticket = cluster.revision * _TICKETS_PER_REVISION + len(draft.changes)
        draft.put(Workload(name, spec.terms, spec.topology, manager, draft.now_ms, ticket))
    return arrived


def _is_placed(cluster: Cluster, task: Task, workload: str, manager: str) -> bool:
    """If other work holds the name, the task waits for it."""
    return task.key in cluster.names and any(
        holder.manager == manager and holder.workload in ("", workload)
        for holder in cluster.holders(task.key, task.canary)
    )


def _owned(cluster: Cluster, name: str, manager: str) -> Workload | None:
    workload = cluster.workloads.get(name)
    if workload is not None and workload.manager != manager:
        raise PermissionDeniedError(
            f"Workload {name} belongs to manager {workload.manager}, not {manager}"
        )
    return workload


def members_of(cluster: Cluster, workload: str, manager: str) -> list[Allocation]:
    """A workload's allocations that are not stopping, in no particular order."""
    return [
        member
        for member in cluster.members.get(workload, EMPTY).values()
        if member.state is not State.STOPPING and member.manager == manager
    ]


def cancel(
    draft: Draft,
    manager: str,
    workloads: Iterable[str] = (),
    task_keys: Iterable[str] = (),
    never_launched: bool = False,
) -> Steps[list[str]]:
    """Returns the ids of the allocations that keep their room until their exit is reported."""
    cluster = draft.cluster
    waiting: list[PendingTask] = []
    placed: dict[str, Allocation] = {}
    for name in workloads:
        _owned(cluster, name, manager)
        waiting += (
            each for _, each in sorted(cluster.pending_by_workload.get(name, EMPTY).items())
        )
        placed.update(sorted(cluster.members.get(name, EMPTY).items()))
        yield
    for key in task_keys:
        waiting += filter(None, map(cluster.pending.get, (key, key + CANARY_SUFFIX)))
        for allocation in cluster.names.get(key, ()):
            if allocation.manager == manager and allocation.id not in placed:
                placed[allocation.id] = allocation
                _excuse(draft, allocation)
        yield
    for pending in waiting:
        _owned(cluster, pending.workload, manager)
        draft.remove(pending)
        yield
    stopping = []
    for allocation in placed.values():
        if allocation.manager == manager and _stop(draft, allocation, never_launched):
            stopping.append(allocation.id)
        yield
    return stopping


def _excuse(draft: Draft, cancelled: Allocation) -> None:
    """A gang whose minimum is all its tasks is still whole when one of them is called off."""
    workload = draft.cluster.workloads.get(cancelled.workload)
    if workload and workload.terms.min_tasks is None and cancelled.state is not State.STOPPING:
        _count_finished(draft, workload, cancelled)


def _stop(draft: Draft, allocation: Allocation, never_launched: bool) -> bool:
    """Says whether it still holds its room."""
    if never_launched and not allocation.acknowledged:
        lifecycle.end(draft, allocation, EndReason.CANCELLED, _CANCELLED)
        return False
    return lifecycle.stop(draft, allocation, _CANCELLED).state is State.STOPPING


def reprioritize(draft: Draft, names: Sequence[str], priority: int, manager: str) -> Steps[None]:
    cluster = draft.cluster
    for name in names:
        workload = _owned(cluster, name, manager)
        if workload is None:
            raise NotFoundError(f"there is no enqueued workload {name}")
        members = sorted(members_of(cluster, name, manager), key=lambda member: member.id)
        records: list[Workload | Allocation] = [workload, *members]
        for record in records:
            if record.terms.priority != priority:
                draft.put(record, terms=replace(record.terms, priority=priority))
            yield
        if (hold := cluster.holds.get(name)) and hold.priority != priority:
            draft.put(hold, priority=priority)


def tidy(draft: Draft, changes: Sequence[Change]) -> Steps[None]:
    """Keeps workloads' records in step with their tasks."""
    affected: dict[str, None] = {}
    for old, new in changes:
        if type(old) is PendingTask:
            if new is None:
                affected[old.workload] = None
        elif type(old) is Allocation and (workload := draft.cluster.workloads.get(old.workload)):
            assert isinstance(new, Allocation)
            if new.state is State.ENDED or new.workload != old.workload:
                affected[old.workload] = None
            if new.end_reason is EndReason.EXITED and _ran_its_course(old):
                _count_finished(draft, workload, old)
            yield
    for name in affected:
        _tidy(draft, name)
        yield


def _ran_its_course(allocation: Allocation) -> bool:
    launched = allocation.state in (State.ASSIGNED, State.RUNNING)
    return launched or allocation.winding_down


def _count_finished(draft: Draft, workload: Workload, member: Allocation) -> None:
    if (member.terms.min_tasks or 1) > 1 and member.manager == workload.manager:
        draft.put(workload, finished=workload.finished + 1)


def _tidy(draft: Draft, name: str) -> None:
    cluster = draft.cluster
    workload = cluster.workloads.get(name)
    if workload is None or name in cluster.pending_by_workload:
        return
    if hold := cluster.holds.get(name):
        draft.remove(hold)
    if not any(m.manager == workload.manager for m in cluster.members.get(name, EMPTY).values()):
        draft.remove(workload)
    elif workload.reason is not None:
        draft.put(workload, reason=None, preemption=None)
