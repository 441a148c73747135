"""Enqueues, cancels and reprioritises workloads. Nothing here places work."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from schedsvc.model.allocation import Allocation, EndReason, State
from schedsvc.model.base import Steps
from schedsvc.model.errors import InvalidArgumentError, NotFoundError, PermissionDeniedError
from schedsvc.model.gang import tree_of
from schedsvc.model.task import Task
from schedsvc.model.workload import CANARY_SUFFIX, PendingTask, Workload, WorkloadSpec
from schedsvc.placement import gangs, lifecycle
from schedsvc.placement.quota import effective_priority
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.maps import EMPTY

_CANCELLED = "cancelled"


def name_of(spec: WorkloadSpec) -> str:
    return spec.name or spec.tasks[0].key


def enqueue(draft: Draft, specs: Sequence[WorkloadSpec], manager: str) -> Steps[None]:
    for index, spec in enumerate(specs):
        try:
            yield from _enqueue(draft, spec, manager)
        except InvalidArgumentError as error:
            raise error.within(f"workloads[{index}]") from None


def _enqueue(draft: Draft, spec: WorkloadSpec, manager: str) -> Steps[None]:
    cluster, name = draft.cluster, name_of(spec)
    known = _owned(cluster, name, manager)
    spec = gangs.completed(cluster, spec if spec.name else replace(spec, name=name), manager)
    queue = spec.terms.queue
    if not cluster.has_queue(queue):
        raise InvalidArgumentError("terms.queue", f"queue {queue} does not exist")
    arrived = False
    for index, task in enumerate(spec.tasks):
        pending = cluster.pending.get(PendingTask.key_of(task))
        if pending is None:
            if not _is_placed(cluster, task, name, manager):
                draft.put(PendingTask(task, name, queue=queue, revision=cluster.revision))
                gangs.forget_success(draft, task.key, name, manager)
                arrived = True
        elif pending.workload != name:
            problem = f"{task.key} already waits in workload {pending.workload}"
            raise InvalidArgumentError(f"tasks[{index}].name", problem)
        elif pending.task != task:
            draft.put(PendingTask(task, name, queue=queue))
        yield
    if known is not None:
        yield from _restate(draft, known, spec)
    elif arrived or (name, manager) in cluster.cohorts:
        _create(draft, spec, manager)
    yield from gangs.note_stated_successes(draft, spec, manager)


def _create(draft: Draft, spec: WorkloadSpec, manager: str) -> None:
    """A gang that another call began keeps its age."""
    enqueue_ms, ticket = draft.now_ms, gangs.next_ticket(draft)
    if begun := gangs.record_of(draft.cluster, spec.name, manager):
        enqueue_ms, ticket = begun.enqueue_ms, begun.ticket
        draft.remove(begun)
    name, terms, subgroups = spec.name, spec.terms, spec.subgroups
    draft.put(
        Workload(name, terms, spec.topology, manager, enqueue_ms, ticket, subgroups=subgroups)
    )


def _restate(draft: Draft, known: Workload, spec: WorkloadSpec) -> Steps[None]:
    cluster, queue = draft.cluster, spec.terms.queue
    if spec.subgroups != known.subgroups:
        children = tree_of(None, spec.subgroups).children
        for subgroup in sorted({key[0] for key in gangs.similar_pending(cluster, known.name)}):
            if subgroup not in children or children[subgroup]:
                where = f"in subgroup {subgroup}" if subgroup else "in no subgroup"
                raise InvalidArgumentError("subgroups", f"leave out the tasks that wait {where}")
    draft.put_if_changed(
        replace(known, terms=spec.terms, topology=spec.topology, subgroups=spec.subgroups)
    )
    if known.terms.queue != queue:
        for _, pending in sorted(cluster.pending_by_workload.get(known.name, EMPTY).items()):
            draft.put(pending, queue=queue)
            yield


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
    if workload is None or workload.manager != cancelled.manager or workload.terms.min_tasks:
        return
    if cancelled.state is not State.STOPPING and (cancelled.terms.min_tasks or 1) > 1:
        draft.put(workload, finished=workload.finished + 1)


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
        members = sorted(gangs.members_of(cluster, name, manager), key=lambda member: member.id)
        records: list[Workload | Allocation] = [workload, *members]
        for record in records:
            if record.terms.priority != priority:
                draft.put(record, terms=replace(record.terms, priority=priority))
            yield
        if hold := cluster.holds.get(name):
            terms = replace(workload.terms, priority=priority)
            draft.put_if_changed(replace(hold, priority=effective_priority(cluster, terms)))
