"""Tasks, and the messages that hold them: workloads, assignments, plans and reports."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import TypeAlias

from schedsvc.codec import common, fields, gangs
from schedsvc.codec.devices import read_grants, write_grants
from schedsvc.codec.shapes import read_shape, shape_bytes
from schedsvc.model import limits
from schedsvc.model.allocation import Assignment, Event, Report
from schedsvc.model.base import DEFAULT, Labels, Steps
from schedsvc.model.errors import InvalidArgumentError
from schedsvc.model.memo import memo
from schedsvc.model.plan import Group, Plan, Stop
from schedsvc.model.task import DEFAULT_TERMS, Replica, Shape, Task, Terms
from schedsvc.model.workload import WorkloadSpec
from schedsvc.v1 import allocation_pb2, scheduler_service_pb2
from schedsvc.v1 import task_pb2 as pb

_TermsHolder: TypeAlias = (
    pb.Workload | allocation_pb2.Assignment | scheduler_service_pb2.PreFilterRequest
)

_PARSED_SPECS_MIB = 24


class TaskReader:
    """Knows the server's policies, and reads each distinct spec only once."""

    def __init__(self, node_policies: Collection[str]) -> None:
        self._policies = node_policies
        self._cached_shape = memo(_PARSED_SPECS_MIB)(self._parse_shape)

    def _parse_shape(self, data: bytes) -> Shape:
        shape = fields.sized(read_shape(pb.TaskSpec.FromString(data)))
        if shape.node_policy and shape.node_policy not in self._policies:
            known = ", ".join(sorted(self._policies))
            raise InvalidArgumentError("node_policy", f"must be one of {known}")
        return shape

    def shape(self, spec: pb.TaskSpec) -> Shape:
        return self._cached_shape(spec.SerializeToString())

    def task(self, message: pb.Task) -> Task:
        return Task(
            fields.name(message.name, "name"),
            fields.inside("spec", self.shape, message.spec),
            message.canary,
            fields.text(message.reference, "reference"),
            fields.inside("replica", _read_replica, message.replica)
            if message.HasField("replica")
            else None,
            fields.optional_name(message.subgroup, "subgroup"),
            fields.number(message.rank, "rank", 0, fields.INT32_MAX)
            if message.HasField("rank")
            else None,
        )

    def workload(self, message: pb.Workload) -> WorkloadSpec:
        tasks = fields.each(message.tasks, "tasks", self.task, limits.MAX_BATCH)
        if not (tasks or message.succeeded_tasks):
            raise InvalidArgumentError("tasks", "needs at least one")
        if len(tasks) > 1:
            fields.unique([task.key for task in tasks], "tasks")
        return _workload(message, tasks)

    def assignment(self, message: allocation_pb2.Assignment, reported: bool = False) -> Assignment:
        return Assignment(
            fields.inside("task", self.task, message.task),
            fields.optional_name(fields.name(message.node, "node"), "node"),
            read_grants(message.devices),
            message.workload and workload_name(message.workload, "workload"),
            terms_of(message, reported),
        )

    def report(self, message: allocation_pb2.AllocationReport) -> Report:
        identifier = fields.name(message.id, "id")
        event = fields.member(Event, message.event, "event")
        assignment = start_ms = None
        if message.HasField("assignment"):
            if event not in (Event.RUNNING, Event.STOPPING):
                raise InvalidArgumentError("assignment", "goes only with RUNNING or STOPPING")
            read = partial(self.assignment, reported=True)
            assignment = fields.inside("assignment", read, message.assignment)
        if message.HasField("start_time_unix_ms"):
            start_ms = fields.number(
                message.start_time_unix_ms, "start_time_unix_ms", 0, limits.MAX_TIME_UNIX_MS
            )
        healthy = message.healthy if message.HasField("healthy") else None
        text = fields.text(message.message, "message")
        return Report(identifier, event, assignment, healthy, text, start_ms)

    def fact(self, message: allocation_pb2.AllocationReport) -> Report:
        """A report that says in full what runs where."""
        if not message.HasField("assignment"):
            raise InvalidArgumentError("assignment", "is required")
        return self.report(message)

    def _operation(self, message: scheduler_service_pb2.Operation) -> Assignment | Stop:
        action = message.WhichOneof("action")
        if action is None:
            raise InvalidArgumentError("", "needs place, stop or evict")
        if action == "place":
            return fields.inside("place", self.assignment, message.place)
        stop = message.evict if action == "evict" else message.stop
        return Stop(
            fields.name(stop.allocation_id, f"{action}.allocation_id"),
            action == "evict",
            fields.text(stop.message, f"{action}.message"),
        )

    def _group(self, message: scheduler_service_pb2.Group) -> Group:
        if not message.operations:
            raise InvalidArgumentError("operations", "needs at least one")
        reserve_ms = None
        if message.HasField("reserve_ms"):
            if message.may_wait:
                raise InvalidArgumentError("may_wait", "cannot be set beside reserve_ms")
            reserve_ms = fields.duration(message.reserve_ms, "reserve_ms")
        steps = fields.each(message.operations, "operations", self._operation, limits.MAX_BATCH)
        begun = fields.each(message.gangs, "gangs", _read_gang, limits.MAX_BATCH)
        if begun:
            fields.unique((gang.name for gang in begun), "gangs")
        return Group(steps, message.may_wait, reserve_ms, begun)

    def plan(self, message: scheduler_service_pb2.Plan) -> Steps[Plan]:
        groups = yield from fields.batch(message.groups, "plan.groups", self._group)
        based_on = None
        if message.HasField("based_on"):
            based_on = fields.inside("plan.based_on", common.read_revision, message.based_on)
        return Plan(tuple(groups), message.all_at_once, message.priority, based_on)


def _workload(message: pb.Workload, tasks: tuple[Task, ...]) -> WorkloadSpec:
    name, terms = message.name, terms_of(message)
    topology = gangs.read_topology(message)
    subgroups = gangs.read_subgroups(message, topology)
    succeeded = gangs.read_succeeded(message, tasks)
    if succeeded or not tasks:
        workload_name(name, "name")
    elif len(tasks) > 1 or subgroups:
        name = name or tasks[0].key
    name = name and workload_name(name, "name")
    resets_terms = terms == DEFAULT_TERMS and message.HasField("terms")
    return WorkloadSpec(name, tasks, terms, topology, subgroups, succeeded, resets_terms)


def _read_gang(message: pb.Workload) -> WorkloadSpec:
    if message.tasks:
        raise InvalidArgumentError("tasks", "must be empty: the group's placements are its tasks")
    return _workload(message, ())


def _read_replica(message: pb.Replica) -> Replica:
    """The version is left out: it may count the versions of a job in a store that is gone."""
    return Replica(
        fields.name(message.job, "job"),
        fields.name(message.group, "group"),
        fields.number(message.index, "index", 0, fields.INT32_MAX),
        payload=read_payload(message.payload),
    )


def read_payload(mapping: Mapping[str, str]) -> Labels:
    pairs = fields.entries(mapping, "payload", lambda key, text: (key, text), limits.MAX_LABELS)
    size = sum(len(key.encode()) + len(text.encode()) for key, text in pairs)
    if size > limits.MAX_PAYLOAD_BYTES:
        problem = f"has {size} bytes; the limit is {limits.MAX_PAYLOAD_BYTES}"
        raise InvalidArgumentError("payload", problem)
    return tuple(pairs)


def workload_name(value: str, field: str) -> str:
    """It may be a task's "namespace/name", and so longer than other names."""
    return fields.name(value, field, 2 * limits.MAX_NAME_LENGTH + 1)


def terms_of(holder: _TermsHolder, reported: bool = False) -> Terms:
    if not holder.HasField("terms"):
        return DEFAULT_TERMS
    return fields.inside("terms", _any_terms if reported else read_terms, holder.terms)


def read_terms(message: pb.Terms) -> Terms:
    """Of work that is to be placed."""
    if message.never_reclaimed:
        problem = "is only for reported work; use non_preemptible, which stays within the quota"
        raise InvalidArgumentError("never_reclaimed", problem)
    return _any_terms(message)


def _any_terms(message: pb.Terms) -> Terms:
    return _parse_terms(message.SerializeToString())


@memo()
def _parse_terms(data: bytes) -> Terms:
    message = pb.Terms.FromString(data)
    has = message.HasField
    terms = Terms(
        fields.optional_name(message.queue, "queue", DEFAULT),
        message.priority,
        fields.number(message.min_tasks, "min_tasks", 1, limits.MAX_BATCH)
        if has("min_tasks")
        else None,
        message.non_preemptible,
        message.never_preempts,
        fields.duration(message.max_runtime_ms, "max_runtime_ms")
        if has("max_runtime_ms")
        else None,
        user=fields.optional_name(message.user, "user"),
        critical=message.critical,
        never_reclaimed=message.never_reclaimed,
        preemption_delay_ms=fields.duration(message.preemption_delay_ms, "preemption_delay_ms", 0),
        exit_deadline_ms=fields.duration(message.exit_deadline_ms, "exit_deadline_ms")
        if has("exit_deadline_ms")
        else None,
        gang_grace_ms=fields.duration(message.gang_grace_ms, "gang_grace_ms", 0)
        if has("gang_grace_ms")
        else None,
        requeue=message.requeue or has("resume_cost_ms"),
        resume_cost_ms=fields.duration(message.resume_cost_ms, "resume_cost_ms", 0)
        if has("resume_cost_ms")
        else None,
    )
    return fields.or_default(terms, DEFAULT_TERMS)


@memo()
def terms_bytes(terms: Terms) -> bytes:
    return pb.Terms(
        queue=terms.queue,
        priority=terms.priority,
        min_tasks=terms.min_tasks,
        non_preemptible=terms.non_preemptible,
        never_preempts=terms.never_preempts,
        max_runtime_ms=terms.max_runtime_ms,
        user=terms.user,
        critical=terms.critical,
        never_reclaimed=terms.never_reclaimed,
        preemption_delay_ms=terms.preemption_delay_ms,
        exit_deadline_ms=terms.exit_deadline_ms,
        gang_grace_ms=terms.gang_grace_ms,
        requeue=terms.requeue,
        resume_cost_ms=terms.resume_cost_ms,
    ).SerializeToString()


def write_task(out: pb.Task, task: Task) -> None:
    out.name = task.name
    out.canary = task.canary
    out.reference = task.reference
    out.subgroup = task.subgroup
    if task.rank is not None:
        out.rank = task.rank
    out.spec.MergeFromString(shape_bytes(task.shape))
    if replica := task.replica:
        out.replica.job, out.replica.group = replica.job, replica.group
        out.replica.index, out.replica.version = replica.index, replica.version
        out.replica.payload.update(replica.payload)


def write_plan(out: scheduler_service_pb2.Plan, plan: Plan) -> None:
    out.all_at_once = plan.all_at_once
    out.priority = plan.priority
    if plan.based_on:
        out.based_on.epoch, out.based_on.number = plan.based_on.epoch, plan.based_on.number
    for group in plan.groups:
        message = out.groups.add(may_wait=group.may_wait, reserve_ms=group.reserve_ms)
        for operation in group.operations:
            _write_operation(message.operations.add(), operation)
        for gang in group.gangs:
            begun = message.gangs.add(name=gang.name)
            begun.terms.MergeFromString(terms_bytes(gang.terms))
            gangs.write_structure(begun, gang.topology, gang.subgroups)
            gangs.write_succeeded(begun, gang.succeeded)


def _write_operation(out: scheduler_service_pb2.Operation, operation: Assignment | Stop) -> None:
    if isinstance(operation, Stop):
        stop = out.evict if operation.evict else out.stop
        stop.allocation_id, stop.message = operation.allocation_id, operation.message
        return
    write_task(out.place.task, operation.task)
    write_grants(out.place.devices, operation.devices)
    out.place.node = operation.node
    out.place.workload = operation.workload
    out.place.terms.MergeFromString(terms_bytes(operation.terms))
