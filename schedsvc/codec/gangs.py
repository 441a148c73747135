"""A workload's topology, its subgroups, and the members that have succeeded."""

from collections import Counter
from collections.abc import Iterable, Sequence

from schedsvc.codec import fields
from schedsvc.model import limits
from schedsvc.model.errors import InvalidArgumentError
from schedsvc.model.gang import ROOT, Subgroup, Subgroups, SucceededTask, Topology
from schedsvc.model.task import Task
from schedsvc.v1 import task_pb2 as pb
from schedsvc.v1.queue_pb2 import WorkloadStatus


def read_topology(
    holder: pb.Workload | pb.Subgroup, outer: Topology | None = None
) -> Topology | None:
    """`outer` lends its levels to a topology that lists none."""
    if not holder.HasField("topology"):
        return None
    return fields.inside("topology", lambda each: _read_topology(each, outer), holder.topology)


def _read_topology(message: pb.Topology, outer: Topology | None) -> Topology | None:
    required = fields.optional_name(message.required_level, "required_level")
    preferred = fields.optional_name(message.preferred_level, "preferred_level")
    named = tuple(dict.fromkeys(filter(None, (required, preferred))))
    most = limits.MAX_TOPOLOGY_LEVELS
    levels = fields.each(message.levels, "levels", lambda level: fields.name(level, ""), most)
    if not named:
        if levels:
            raise InvalidArgumentError("", "needs required_level or preferred_level")
        return None
    if len(set(levels)) != len(levels):
        raise InvalidArgumentError("levels", "names a level twice")
    if levels and not _holds_in_order(levels, named):
        problem = "must hold required_level and then preferred_level, where those are set"
        raise InvalidArgumentError("levels", problem)
    if not levels and outer and _holds_in_order(outer.levels, named):
        levels = outer.levels
    return Topology(levels or named, required, preferred)


def _holds_in_order(levels: tuple[str, ...], named: tuple[str, ...]) -> bool:
    return tuple(level for level in levels if level in named) == named


def read_subgroups(message: pb.Workload, topology: Topology | None) -> Subgroups | None:
    if not (message.subgroups or message.HasField("min_subgroups")):
        return None

    def read(group: pb.Subgroup) -> Subgroup:
        return Subgroup(
            fields.optional_name(fields.name(group.name, "name"), "name"),
            fields.optional_name(group.parent, "parent"),
            fields.number(group.min_tasks, "min_tasks", 0, limits.MAX_BATCH)
            if group.HasField("min_tasks")
            else None,
            group.min_subgroups if group.HasField("min_subgroups") else None,
            read_topology(group, topology),
        )

    groups = fields.each(message.subgroups, "subgroups", read, limits.MAX_SUBGROUPS)
    least = message.min_subgroups if message.HasField("min_subgroups") else None
    fields.unique((group.name for group in groups), "subgroups")
    parents = {group.name: group.parent for group in groups}
    children = Counter(parents.values())
    for index, group in enumerate(groups):
        try:
            _check_ancestors(group, parents)
            _check_min_subgroups(group.min_subgroups, children[group.name])
        except InvalidArgumentError as error:
            raise error.within(f"subgroups[{index}]") from None
    _check_min_subgroups(least, children[ROOT])
    return Subgroups(groups, least)


def _check_ancestors(group: Subgroup, parents: dict[str, str]) -> None:
    if group.parent != ROOT and group.parent not in parents:
        raise InvalidArgumentError("parent", f"there is no subgroup {group.parent}")
    name = group.name
    for _ in range(limits.MAX_SUBGROUP_DEPTH):
        name = parents.get(name, ROOT)
        if name == group.name:
            raise InvalidArgumentError("parent", f"makes {group.name} a part of itself")
    if name != ROOT:
        raise InvalidArgumentError("parent", f"nests more than {limits.MAX_SUBGROUP_DEPTH} deep")


def _check_min_subgroups(least: int | None, present: int) -> None:
    if least is not None:
        if not present:
            raise InvalidArgumentError("min_subgroups", "is set, but there are no subgroups in it")
        fields.number(least, "min_subgroups", 0, present)


def read_succeeded(message: pb.Workload, tasks: Sequence[Task]) -> tuple[SucceededTask, ...]:
    if not message.succeeded_tasks:
        return ()
    to_run = {task.key for task in tasks}

    def read(each: pb.SucceededTask) -> SucceededTask:
        key = f"{fields.namespace(each.namespace)}/{fields.name(each.name, 'name')}"
        if key in to_run:
            raise InvalidArgumentError("name", f"{key} is also among the tasks to run")
        return SucceededTask(key, fields.optional_name(each.subgroup, "subgroup"))

    succeeded = fields.each(message.succeeded_tasks, "succeeded_tasks", read, limits.MAX_BATCH)
    fields.unique((each.task_key for each in succeeded), "succeeded_tasks")
    return succeeded


def write_succeeded(out: pb.Workload, succeeded: Iterable[SucceededTask]) -> None:
    for each in succeeded:
        namespace, _, name = each.task_key.partition("/")
        out.succeeded_tasks.add(namespace=namespace, name=name, subgroup=each.subgroup)


def write_structure(
    out: pb.Workload | WorkloadStatus, topology: Topology | None, subgroups: Subgroups | None
) -> None:
    if topology:
        _write_topology(out.topology, topology)
    if subgroups is None:
        return
    if subgroups.min_subgroups is not None:
        out.min_subgroups = subgroups.min_subgroups
    for group in subgroups.groups:
        message = out.subgroups.add(
            name=group.name,
            parent=group.parent,
            min_tasks=group.min_tasks,
            min_subgroups=group.min_subgroups,
        )
        if group.topology:
            _write_topology(message.topology, group.topology)


def _write_topology(out: pb.Topology, topology: Topology) -> None:
    out.levels.extend(topology.levels)
    out.required_level, out.preferred_level = topology.required_level, topology.preferred_level
