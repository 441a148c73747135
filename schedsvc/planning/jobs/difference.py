"""What a put changes, by the end of its rollout."""

from collections.abc import Iterator
from functools import partial

import msgspec

from schedsvc.model.base import Steps
from schedsvc.model.job import GroupSpec, Job
from schedsvc.placement.rules import Rules
from schedsvc.planning.jobs.desired import DesiredGroup
from schedsvc.planning.jobs.replica_diff import ReplicaSlot
from schedsvc.planning.jobs.steps import preempt_now, stop_and_place, take
from schedsvc.planning.jobs.verdict import Refit, ReplicaStatus
from schedsvc.state.draft import Draft
from schedsvc.state.maps import EMPTY


class GroupDifference(msgspec.Struct):
    """How many of one group's replicas meet each fate."""

    name: str
    changed_fields: list[str]
    create: int = 0
    stop: int = 0
    replace: int = 0
    in_place: int = 0
    unchanged: int = 0
    canaries: int = 0
    unplaced: int = 0
    unplaced_reason: str = ""


def difference(
    draft: Draft, rules: Rules, old: Job | None, new: Job, try_placing: bool
) -> Steps[list[GroupDifference]]:
    """The draft holds the new job, and is left as it is."""
    trial, differences = draft.trial(), []
    groups = (*new.spec.groups, *(old.spec.groups if old else ()))
    for name in dict.fromkeys(group.name for group in groups):
        desired, before = DesiredGroup.of(new, name), DesiredGroup.of(old, name) if old else None
        alike = before and not (before.removed or desired.removed)
        changed = list(_changed_fields(before.spec, desired.spec)) if before and alike else []
        differences.append((desired, GroupDifference(name, changed, canaries=desired.canaries)))
    for desired, found in differences:  # First, as others may need the room.
        yield from _count_stops(trial, rules, desired, found)
    for desired, found in differences:
        for index in desired.indexes():
            yield from _count_replica(trial, rules, desired, index, found, try_placing)
            yield
    return [found for _, found in differences]


def _changed_fields(old: GroupSpec, new: GroupSpec) -> Iterator[str]:
    if old.count != new.count:
        yield "count"
    if old.template.payload != new.template.payload:
        yield "payload"
    parts: dict[str, tuple[msgspec.Struct, msgspec.Struct]] = {
        "spec": (old.template.shape, new.template.shape),
        "terms": (old.template.terms, new.template.terms),
        "update": (old.update, new.update),
        "reschedule": (old.reschedule, new.reschedule),
    }
    for part, (before, after) in parts.items():
        for field in before.__struct_fields__:
            if getattr(before, field) != getattr(after, field):
                yield f"{part}.{field}"


def _count_stops(
    trial: Draft, rules: Rules, desired: DesiredGroup, found: GroupDifference
) -> Steps[None]:
    for group, index in sorted(trial.cluster.replica_names.get(desired.job.key, EMPTY)):
        if group == desired.spec.name and not desired.wants(index):
            name = ReplicaSlot(trial.cluster, desired, index, trial.now_ms)
            if name.holders(False) and (step := name.regular().step):
                found.stop += 1
                yield from take(trial, rules, step, desired.job.manager)
            yield


def _count_replica(
    trial: Draft,
    rules: Rules,
    desired: DesiredGroup,
    index: int,
    found: GroupDifference,
    try_placing: bool,
) -> Steps[None]:
    name, manager = ReplicaSlot(trial.cluster, desired, index, trial.now_ms), desired.job.manager
    holder = next(iter(name.holders(False)), None)
    task, terms = desired.task(index, desired.release), desired.release.template.terms
    if ReplicaStatus.FINISHED in name.regular().statuses or (
        holder and desired.is_current(holder.task)
    ):
        found.unchanged += 1
        return
    if holder is None:
        found.create += 1
    elif desired.needs_restart(holder.task) or (
        yield from take(trial, rules, Refit(holder, task, terms), manager)
    ):
        found.replace += 1
    else:
        found.in_place += 1
        return
    if not try_placing:
        return
    preemptor, why = partial(preempt_now, rules), ""
    if holder and name.surges(holder) and not trial.cluster.holders(task.key, True):
        successor = desired.task(index, desired.release, canary=True)
        beside = trial.trial()
        why = yield from stop_and_place(beside, rules, None, successor, terms, manager, preemptor)
    why = why or (yield from stop_and_place(trial, rules, holder, task, terms, manager, preemptor))
    if why:
        found.unplaced += 1
        found.unplaced_reason = found.unplaced_reason or why
