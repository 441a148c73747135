"""Jobs, their status and their differences."""

from collections.abc import Sequence

from schedsvc.codec import fields
from schedsvc.codec.shapes import shape_bytes
from schedsvc.codec.tasks import TaskReader, read_payload, read_terms, terms_bytes
from schedsvc.model import limits
from schedsvc.model.errors import InvalidArgumentError
from schedsvc.model.job import (
    GroupSpec,
    Job,
    JobSpec,
    JobVersion,
    ReschedulePolicy,
    Template,
    UpdatePolicy,
)
from schedsvc.model.task import Shape
from schedsvc.planning.jobs.difference import GroupDifference
from schedsvc.planning.jobs.status import GroupStatus
from schedsvc.planning.jobs.verdict import ReplicaStatus
from schedsvc.v1 import job_pb2 as pb
from schedsvc.v1 import task_pb2

_DEADLINE_FOR_REVERT_MS = 600_000
_COUNTS = {
    ReplicaStatus.PLACED: "placed",
    ReplicaStatus.CURRENT: "up_to_date",
    ReplicaStatus.HEALTHY: "healthy",
    ReplicaStatus.ROLLED_OUT: "rolled_out",
    ReplicaStatus.PENDING: "pending",
    ReplicaStatus.BACKING_OFF: "backing_off",
    ReplicaStatus.FAILED: "failed",
    ReplicaStatus.FINISHED: "finished",
    ReplicaStatus.CANARY: "canaries",
    ReplicaStatus.HEALTHY_CANARY: "healthy_canaries",
    ReplicaStatus.SUCCESSOR: "successors",
}


def read_job(message: pb.Job, tasks: TaskReader) -> JobSpec:
    name = fields.name(message.name, "name", limits.MAX_JOB_NAME_LENGTH)
    if "/" in name:
        raise InvalidArgumentError("name", 'must not contain "/"')
    namespace = fields.namespace(message.namespace)
    if message.type not in pb.JobType.values():
        raise InvalidArgumentError("type", f"has the unknown value {message.type}")
    batch = message.type == pb.JOB_TYPE_BATCH

    def read_group(group: pb.JobGroup) -> GroupSpec:
        return _read_group(group, _read_shape(group.spec, namespace, tasks), batch)

    groups = fields.each(message.groups, "groups", read_group, limits.MAX_JOB_GROUPS)
    if not groups:
        raise InvalidArgumentError("groups", "needs at least one")
    fields.unique([group.name for group in groups], "groups")
    if (total := sum(group.count for group in groups)) > limits.MAX_JOB_REPLICAS:
        problem = f"have {total} replicas in all; the limit is {limits.MAX_JOB_REPLICAS}"
        raise InvalidArgumentError("groups", problem)
    return fields.sized(JobSpec(namespace, name, groups, batch))


def _read_shape(spec: task_pb2.TaskSpec, namespace: str, tasks: TaskReader) -> Shape:
    if spec.namespace not in ("", namespace):
        raise InvalidArgumentError("spec.namespace", "must be empty, or the job's")
    own = task_pb2.TaskSpec()
    own.CopyFrom(spec)
    own.namespace = namespace
    return fields.inside("spec", tasks.shape, own)


def _read_group(message: pb.JobGroup, shape: Shape, batch: bool) -> GroupSpec:
    name = fields.name(message.name, "name", limits.MAX_JOB_NAME_LENGTH)
    if "." in name:
        raise InvalidArgumentError("name", 'must not contain "."')
    terms = fields.inside("terms", read_terms, message.terms)
    for field in ("min_tasks", "gang_grace_ms"):
        if getattr(terms, field) is not None:
            raise InvalidArgumentError(f"terms.{field}", "must be absent: replicas are not a gang")
    if terms.requeue:
        field = "requeue" if terms.resume_cost_ms is None else "resume_cost_ms"
        raise InvalidArgumentError(f"terms.{field}", "must be absent: a job replaces its replicas")
    update = fields.inside("update", _read_update, message.update)
    if batch and update != UpdatePolicy():
        raise InvalidArgumentError("update", "is for services: a batch job has no rollouts")
    return GroupSpec(
        name,
        fields.number(message.count, "count", 0, limits.MAX_JOB_REPLICAS),
        Template(shape, terms, read_payload(message.payload)),
        update,
        fields.inside("reschedule", _read_reschedule, message.reschedule),
    )


def _read_update(message: pb.UpdatePolicy) -> UpdatePolicy:
    most = limits.MAX_JOB_REPLICAS
    parallel = message.max_parallel if message.HasField("max_parallel") else 1
    deadline_ms = _DEADLINE_FOR_REVERT_MS if message.auto_revert else None
    if message.HasField("progress_deadline_ms"):
        deadline_ms = fields.duration(message.progress_deadline_ms, "progress_deadline_ms")
    return UpdatePolicy(
        fields.number(parallel, "max_parallel", 1, most),
        fields.number(message.canaries, "canaries", 0, most),
        message.auto_promote,
        deadline_ms,
        message.auto_revert,
        message.healthy_when_running,
        fields.number(message.max_surge, "max_surge", 0, most),
        message.stop_unhealthy_first,
    )


def _read_reschedule(message: pb.ReschedulePolicy) -> ReschedulePolicy:
    usual, has = ReschedulePolicy(), message.HasField
    delay_ms = (
        fields.duration(message.delay_ms, "delay_ms", 0) if has("delay_ms") else usual.delay_ms
    )
    return ReschedulePolicy(
        delay_ms,
        fields.duration(message.max_delay_ms, "max_delay_ms", delay_ms)
        if has("max_delay_ms")
        else max(usual.max_delay_ms, delay_ms),
        fields.number(message.max_failures, "max_failures", 1, fields.INT32_MAX)
        if has("max_failures")
        else None,
    )


def write_spec(out: pb.Job, spec: JobSpec) -> None:
    out.name, out.namespace = spec.name, spec.namespace
    out.type = pb.JOB_TYPE_BATCH if spec.batch else pb.JOB_TYPE_SERVICE
    for group in spec.groups:
        template, update, retry = group.template, group.update, group.reschedule
        message = out.groups.add(
            name=group.name,
            count=group.count,
            payload=dict(template.payload),
            update=pb.UpdatePolicy(
                max_parallel=update.max_parallel,
                canaries=update.canaries,
                auto_promote=update.auto_promote,
                progress_deadline_ms=update.progress_deadline_ms,
                auto_revert=update.auto_revert,
                healthy_when_running=update.healthy_when_running,
                max_surge=update.max_surge,
                stop_unhealthy_first=update.stop_unhealthy_first,
            ),
            reschedule=pb.ReschedulePolicy(
                delay_ms=retry.delay_ms,
                max_delay_ms=retry.max_delay_ms,
                max_failures=retry.max_failures,
            ),
        )
        message.spec.MergeFromString(shape_bytes(template.shape))
        message.terms.MergeFromString(terms_bytes(template.terms))


def write_job(out: pb.JobStatus, job: Job) -> None:
    write_spec(out.job, job.spec)
    out.version = job.version
    out.manager = job.manager
    out.stopped = job.stopped
    out.rollout = pb.RolloutState.ValueType(job.state)
    out.message = job.message
    for group, rollout in zip(job.spec.groups, job.rollouts, strict=True):
        out.groups.add(name=group.name, version=rollout.version, needs_promotion=rollout.gated)


def write_group_statuses(out: pb.JobStatus, groups: Sequence[GroupStatus]) -> None:
    for status, group in zip(out.groups, groups, strict=True):
        counts = {field: group.counts[mark] for mark, field in _COUNTS.items()}
        status.counts.CopyFrom(pb.ReplicaCounts(desired=group.desired, **counts))
        status.reason = group.reason
        if group.deadline_ms is not None:
            status.progress_deadline_unix_ms = group.deadline_ms


def write_version(out: pb.JobVersion, version: JobVersion) -> None:
    write_spec(out.job, version.spec)
    out.version = version.version
    out.stable = version.stable
    out.create_time_unix_ms = version.create_ms


def difference_message(group: GroupDifference) -> pb.JobGroupDifference:
    return pb.JobGroupDifference(
        name=group.name,
        changed_fields=group.changed_fields,
        create_count=group.create,
        stop_count=group.stop,
        replace_count=group.replace,
        in_place_count=group.in_place,
        unchanged_count=group.unchanged,
        canary_count=group.canaries,
        unplaced_count=group.unplaced,
        unplaced_reason=group.unplaced_reason,
    )
