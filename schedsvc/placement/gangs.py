"""What is on record of a gang, whichever call began it, and what a later call inherits from it."""

from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

from msgspec.structs import asdict, replace

from schedsvc.model import limits
from schedsvc.model.allocation import Allocation, State
from schedsvc.model.base import Steps
from schedsvc.model.errors import InvalidArgumentError
from schedsvc.model.gang import ROOT, ScheduledGang, Subgroups, SucceededTask, tree_of
from schedsvc.model.memo import memo
from schedsvc.model.task import DEFAULT_TERMS, Task, Terms
from schedsvc.model.workload import PendingTask, Workload, WorkloadSpec
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.gangs import NOBODY, Similar, group_similar
from schedsvc.state.maps import EMPTY

GangRecord: TypeAlias = Workload | ScheduledGang

_TICKETS_PER_REVISION = 2**22


def record_of(cluster: Cluster, name: str, manager: str) -> GangRecord | None:
    """A gang that was only reported has none."""
    workload = cluster.workloads.get(name)
    if workload is not None and workload.manager == manager:
        return workload
    scheduled = cluster.scheduled_gangs
    return scheduled.get(ScheduledGang.key_of(name, manager)) if scheduled else None


def members_of(cluster: Cluster, workload: str, manager: str) -> list[Allocation]:
    """A workload's allocations that are not stopping, in no particular order."""
    return [
        member
        for member in cluster.members.get(workload, EMPTY).values()
        if member.state is not State.STOPPING and member.manager == manager
    ]


def has_allocations(cluster: Cluster, name: str, manager: str) -> bool:
    """Stopping ones count."""
    return any(each.manager == manager for each in cluster.members.get(name, EMPTY).values())


def is_alive(cluster: Cluster, name: str, manager: str) -> bool:
    """A gang lives while it has an allocation or a pending task."""
    waits = name in cluster.pending_by_workload and cluster.workloads[name].manager == manager
    return waits or has_allocations(cluster, name, manager)


def waits_in(cluster: Cluster, task: Task) -> str:
    """The workload in which a task is pending, if any."""
    pending = cluster.pending.get(PendingTask.key_of(task)) if cluster.pending else None
    return pending.workload if pending else ""


def similar_pending(cluster: Cluster, name: str) -> Similar:
    """A workload's pending tasks, grouped by what they ask for, each group in rank order."""
    indexed = cluster.similar_pending.get(name)
    return indexed or group_similar(cluster.pending_by_workload.get(name, EMPTY).values())


def next_ticket(draft: Draft) -> int:
    """Rises in the order of arrival."""
    return draft.revision * _TICKETS_PER_REVISION + len(draft.changes)


def completed(cluster: Cluster, spec: WorkloadSpec, manager: str) -> WorkloadSpec:
    """The workload with what it inherits, and with a number for each subgroup's minimum."""
    known = _started(cluster, spec.name, manager)
    if known is not None:
        spec = replace(
            spec,
            terms=_inherited_terms(cluster, spec, known),
            topology=spec.topology or known.topology,
            subgroups=spec.subgroups or known.subgroups,
        )
    _check_subgroups(spec)
    if spec.subgroups is None:
        return spec
    return replace(spec, subgroups=_with_minimums(cluster, spec, manager, known))


def _started(cluster: Cluster, name: str, manager: str) -> GangRecord | None:
    """What binds a workload that has had members. One that was only reported has their terms."""
    record = record_of(cluster, name, manager)
    if (name, manager) in cluster.cohorts and record is None:
        oldest = min(members_of(cluster, name, manager), key=_age, default=None)
        return ScheduledGang(name, to_place(oldest.terms), manager=manager) if oldest else None
    restarting = isinstance(record, Workload) and record.restarting
    return record if restarting or has_allocations(cluster, name, manager) else None


def to_place(terms: Terms) -> Terms:
    """The terms for new work that follows an allocation, less what only a report may say."""
    return replace(terms, never_reclaimed=False) if terms.never_reclaimed else terms


def _age(member: Allocation) -> tuple[int, str]:
    return member.start_ms, member.id


def _inherited_terms(cluster: Cluster, spec: WorkloadSpec, known: GangRecord) -> Terms:
    """A gang keeps each term that the call leaves at its default. Tasks that need not run together
    keep their minimum, and their other terms only if the call has none."""
    if spec.terms == DEFAULT_TERMS and not spec.resets_terms:
        return known.terms
    cohorts = cluster.cohorts.get((known.name, known.manager), EMPTY).values()
    minimums = [known.terms.min_tasks, *(each for cohort in cohorts for each in cohort.minimums)]
    if not (known.topology or known.subgroups or any((each or 1) > 1 for each in minimums)):
        return replace(spec.terms, min_tasks=spec.terms.min_tasks or known.terms.min_tasks)
    return with_stated(known.terms, spec.terms)


@memo()
def with_stated(inherited: Terms, own: Terms) -> Terms:
    """The inherited terms, but for those that `own` does not leave at their defaults."""
    defaults = asdict(DEFAULT_TERMS)
    stated = {key: value for key, value in asdict(own).items() if value != defaults[key]}
    return replace(inherited, **stated)


def _check_subgroups(spec: WorkloadSpec) -> None:
    children = tree_of(None, spec.subgroups).children
    lists: dict[str, Sequence[Task | SucceededTask]]
    lists = {"tasks": spec.tasks, "succeeded_tasks": spec.succeeded}
    for field, tasks in lists.items():
        for index, task in enumerate(tasks):
            name = task.subgroup
            if name not in children:
                problem = f"the workload has no subgroup {name}"
            elif not children[name]:
                continue
            elif name == ROOT:
                problem = "is required, as the workload has subgroups"
            else:
                problem = f"{name} holds other subgroups: name one of those"
            raise InvalidArgumentError(f"{field}[{index}].subgroup", problem)


def _with_minimums(
    cluster: Cluster, spec: WorkloadSpec, manager: str, known: GangRecord | None
) -> Subgroups:
    """A subgroup that states none needs all the tasks that it has, or had when the gang began."""
    assert spec.subgroups is not None
    tree = tree_of(None, spec.subgroups)
    unstated = {name for name in tree.leaves(ROOT) if tree.groups[name].min_tasks is None}
    if not unstated:
        return spec.subgroups
    sizes = _subgroup_sizes(cluster, spec, manager)
    minimums = {name: sizes[name] or 1 for name in unstated}
    for earlier in known.subgroups.groups if known and known.subgroups else ():
        if earlier.min_tasks is not None:
            minimums[earlier.name] = earlier.min_tasks
    groups = (
        replace(group, min_tasks=minimums[group.name]) if group.name in unstated else group
        for group in spec.subgroups.groups
    )
    return replace(spec.subgroups, groups=tuple(groups))


def _subgroup_sizes(cluster: Cluster, spec: WorkloadSpec, manager: str) -> Counter[str]:
    """How many tasks each subgroup has, with those that the call brings."""
    name = spec.name
    sizes: Counter[str] = Counter()
    for subgroup, cohort in cluster.cohorts.get((name, manager), EMPTY).items():
        sizes[subgroup] += cohort.live + cohort.succeeded
    for (subgroup, *_), similar in similar_pending(cluster, name).items():
        sizes[subgroup] += similar.count
    waiting = cluster.pending_by_workload.get(name, EMPTY)
    brought = [(PendingTask.key_of(task), task.subgroup) for task in spec.tasks]
    for key, subgroup in brought + [(each.task_key, each.subgroup) for each in spec.succeeded]:
        placed = any(each.workload == name for each in cluster.holders(key, canary=False))
        succeeded = SucceededTask.key_of(key, name, manager) in cluster.succeeded
        sizes[subgroup] += not (placed or succeeded or key in waiting)
    return sizes


def is_plain(cluster: Cluster, spec: WorkloadSpec) -> bool:
    """Whether it is one task that joins nothing, and so has nothing to inherit or to record."""
    name = spec.name
    known = name and (name in cluster.members or name in cluster.workloads)
    return spec.is_lone_task and not known and not spec.tasks[0].subgroup


def begin(draft: Draft, spec: WorkloadSpec, manager: str) -> Steps[WorkloadSpec]:
    """Puts a gang that is placed at once on record, and returns it `completed`.

    If the gang then gets no allocation, the caller drops the draft.
    """
    spec, name = completed(draft.cluster, spec, manager), spec.name
    known = record_of(draft.cluster, name, manager)
    if name and not isinstance(known, Workload):
        ticket = next_ticket(draft)
        known = known or ScheduledGang(
            name, manager=manager, enqueue_ms=draft.now_ms, ticket=ticket
        )
        draft.put_if_changed(
            replace(known, terms=spec.terms, topology=spec.topology, subgroups=spec.subgroups)
        )
    for task in spec.tasks if draft.cluster.succeeded else ():
        forget_success(draft, task.key, name, manager)
        yield
    yield from note_stated_successes(draft, spec, manager)
    return spec


def note_stated_successes(draft: Draft, spec: WorkloadSpec, manager: str) -> Steps[None]:
    """Those that the call names."""
    for stated in spec.succeeded:
        note_success(draft, replace(stated, workload=spec.name, manager=manager))
        yield


def note_success(draft: Draft, task: SucceededTask) -> None:
    """A name counts once: not while it waits or is placed, and not past any possible minimum."""
    cluster, gang = draft.cluster, (task.workload, task.manager)
    if task.task_key in cluster.pending_by_workload.get(task.workload, EMPTY):
        return
    if any((e.workload, e.manager) == gang for e in cluster.holders(task.task_key, canary=False)):
        return
    if cluster.cohorts.get(gang, EMPTY).get(task.subgroup, NOBODY).succeeded < limits.MAX_BATCH:
        draft.put_if_changed(task)


def forget_success(draft: Draft, task_key: str, workload: str, manager: str) -> None:
    """A task that runs again has to succeed again."""
    if record := draft.cluster.succeeded.get(SucceededTask.key_of(task_key, workload, manager)):
        draft.remove(record)
