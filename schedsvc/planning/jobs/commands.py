"""Changes to a job's record. They touch no replica: the reconciler follows."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from schedsvc.model.base import Steps, finish
from schedsvc.model.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from schedsvc.model.job import (
    Exit,
    GroupRollout,
    GroupSpec,
    Job,
    JobSpec,
    JobVersion,
    Progress,
    ReplicaName,
    RolloutState,
)
from schedsvc.planning.jobs.desired import DesiredGroup, launch_alike
from schedsvc.planning.jobs.replica_diff import ReplicaSlot
from schedsvc.planning.jobs.replica_index import ReplicaIndex
from schedsvc.planning.jobs.scaling import with_indexes
from schedsvc.planning.jobs.verdict import ReplicaStatus
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.maps import EMPTY

VERSIONS_KEPT = 10


def history(cluster: Cluster, job: Job) -> list[JobVersion]:
    """Newest first."""
    return [cluster.job_versions[JobVersion.key_of(job.key, each)] for each in job.history[::-1]]


def put(
    draft: Draft, spec: JobSpec, manager: str, proven: bool = False, message: str = ""
) -> Steps[Job]:
    """Make this spec the job's next version. One that is `proven` needs no canaries."""
    old = draft.cluster.jobs.get(spec.key)
    running = old if old and not old.stopped else None
    if running and running.spec == spec:
        return running
    if running and running.spec.batch != spec.batch:
        raise FailedPreconditionError(f"stop job {spec.key} before changing its type")
    version = old.version + 1 if old else 1
    rollouts = [_next_rollout(draft.cluster, running, group, version) for group in spec.groups]
    state = RolloutState.SUCCEEDED if spec.batch else RolloutState.RUNNING
    job = Job(spec, version, tuple(rollouts), state, manager=manager, message=message)
    if running and _continues(running, job):
        job = replace(job, state=running.state, message=message or running.message)
    elif old:
        _forget_progress(draft, old)
    if running:
        yield from _forget_removed_groups(draft, running, spec)
    job = yield from with_indexes(draft, job, running)
    if running and not (proven or spec.batch):
        job = yield from _with_gates(draft, job, running)
    stable = job.state is RolloutState.SUCCEEDED
    kept = _add_version(draft, old, JobVersion(spec, version, draft.now_ms, stable))
    return draft.put(job, history=kept)


def _continues(old: Job, new: Job) -> bool:
    """Scaling and policies leave a rollout as it is. So does taking a group away, unless the
    rollout has failed: that group may have been the cause."""
    if any(rollout.version == new.version for rollout in new.rollouts):
        return False
    return old.state is not RolloutState.FAILED or len(new.rollouts) == len(old.rollouts)


def _next_rollout(
    cluster: Cluster, old: Job | None, group: GroupSpec, version: int
) -> GroupRollout:
    before = DesiredGroup.of(old, group.name) if old else None
    if before is None or before.removed:
        return GroupRollout(version)
    if before.spec.template == group.template:
        return before.rollout
    if before.job.spec.batch:
        return GroupRollout(version)
    # A template that has not been rolled out is trusted only for want of a better one.
    fallback = before.rollout.fallback or before.release
    never_stable = not any(each.stable for each in history(cluster, before.job))
    if never_stable and before.rolling and not before.rollout.gated:
        fallback = before.release
    return GroupRollout(version, fallback)


def _with_gates(draft: Draft, job: Job, old: Job) -> Steps[Job]:
    """Canaries come first wherever something new would take a replica's place."""
    rollouts = []
    for group, rollout in zip(job.spec.groups, job.rollouts, strict=True):
        before, gated = DesiredGroup.of(old, group.name), rollout.gated
        if rollout.version == job.version and rollout.fallback and group.update.canaries:
            if launch_alike(group.template, before.spec.template):
                gated = before.rollout.gated
            elif not launch_alike(group.template, rollout.fallback.template):
                gated = yield from _replaces_any(draft, DesiredGroup.of(job, group.name))
        rollouts.append(replace(rollout, gated=gated))
    return replace(job, rollouts=tuple(rollouts))


def _replaces_any(draft: Draft, desired: DesiredGroup) -> Steps[bool]:
    for index in desired.indexes():
        holders = ReplicaSlot(draft.cluster, desired, index, draft.now_ms).holders(False)
        if any(desired.needs_restart(holder.task) for holder in holders):
            return True
        yield
    return False


def _add_version(draft: Draft, old: Job | None, new: JobVersion) -> tuple[int, ...]:
    versions = [draft.put(new), *(history(draft.cluster, old) if old else ())]
    latest_stable = next((each for each in versions if each.stable), None)
    kept = [v for at, v in enumerate(versions) if at < VERSIONS_KEPT or v is latest_stable]
    for version in versions[VERSIONS_KEPT:]:
        if version is not latest_stable:
            draft.remove(version)
    return tuple(each.version for each in reversed(kept))


def _forget_progress(draft: Draft, job: Job) -> None:
    """Each deadline starts again."""
    for group in job.spec.groups:
        draft.remove(Progress(job.key, group.name))


def _forget_removed_groups(draft: Draft, old: Job, spec: JobSpec) -> Steps[None]:
    """At once, so that a group which is added again does not count as finished."""
    removed = {group.name for group in old.spec.groups} - {group.name for group in spec.groups}
    if not removed:
        return
    for name in sorted(removed):
        draft.remove(Progress(old.key, name))
    for name, index in sorted(draft.cluster.replica_names.get(old.key, EMPTY)):
        key = Exit.key_of(ReplicaName(old.key, name, index).key, False)
        if name in removed and key in draft.cluster.exits:
            draft.remove(draft.cluster.exits[key])
        yield


def check_queues(cluster: Cluster, spec: JobSpec) -> None:
    for index, group in enumerate(spec.groups):
        if not cluster.has_queue(queue := group.template.terms.queue):
            field = f"job.groups[{index}].terms.queue"
            raise InvalidArgumentError(field, f"queue {queue} does not exist")


def stop(draft: Draft, job: Job) -> Job:
    if job.stopped:
        return job
    _forget_progress(draft, job)
    return draft.put(job, stopped=True, rollouts=_settled(job), message="")


def purge(draft: Draft, job: Job) -> None:
    for version in history(draft.cluster, job):
        draft.remove(version)
    draft.remove(job)


def revert(draft: Draft, job: Job, version: int | None) -> Steps[Job]:
    versions = history(draft.cluster, job)
    if version is None:
        others = [each for each in versions if each.spec != job.spec]
        if not others:
            raise FailedPreconditionError(f"job {job.key} has no earlier version that differs")
        target = next((each for each in others if each.stable), others[0])
    elif version in job.history:
        target = next(each for each in versions if each.version == version)
    else:
        kept = ", ".join(map(str, job.history))
        raise NotFoundError(f"job {job.key} has no version {version}; it has {kept}")
    message = f"reverted to version {target.version}"
    return (yield from put(draft, target.spec, job.manager, target.stable, message))


def promote(draft: Draft, job: Job, names: Sequence[str]) -> Steps[Job]:
    _require(job, "promoted", RolloutState.RUNNING, RolloutState.PAUSED)
    replicas = yield from ReplicaIndex.build(draft.cluster, job, draft.now_ms)
    gated = {
        each.desired.spec.name: each for each in replicas.declared if each.desired.rollout.gated
    }
    if not gated:
        raise FailedPreconditionError(f"job {job.key} has no canaries to promote")
    for name in names or gated:
        if name not in gated:
            raise FailedPreconditionError(f"job {job.key} has no group {name} with canaries")
        if not gated[name].canaries_are_healthy:
            healthy, wanted = (
                gated[name].counts[ReplicaStatus.HEALTHY_CANARY],
                gated[name].desired.canaries,
            )
            raise FailedPreconditionError(
                f"{healthy} of {wanted} canaries of group {name} are reported healthy"
            )
    return open_gates(draft, job, names or gated)


def open_gates(draft: Draft, job: Job, names: Collection[str]) -> Job:
    for name in sorted(names):
        draft.remove(Progress(job.key, name))
    rollouts = tuple(
        replace(rollout, gated=False) if group.name in names else rollout
        for group, rollout in zip(job.spec.groups, job.rollouts, strict=True)
    )
    return draft.put(job, rollouts=rollouts)


def pause(draft: Draft, job: Job) -> Job:
    _require(job, "paused", RolloutState.RUNNING, RolloutState.PAUSED)
    return _enter(draft, job, RolloutState.PAUSED, job.message)


def resume(draft: Draft, job: Job) -> Job:
    _require(job, "resumed", RolloutState.RUNNING, RolloutState.PAUSED, RolloutState.FAILED)
    message = "" if job.state is RolloutState.FAILED else job.message
    return _enter(draft, job, RolloutState.RUNNING, message)


def fail(draft: Draft, job: Job, why: str = "a caller failed it") -> Job:
    _require(job, "failed", RolloutState.RUNNING, RolloutState.PAUSED, RolloutState.FAILED)
    job = _enter(draft, job, RolloutState.FAILED, why)
    stable = next((each for each in history(draft.cluster, job) if each.stable), None)
    wanted = any(group.update.auto_revert for group in job.spec.groups)
    if (
        not (wanted and stable)
        or stable.spec.batch
        or _templates(stable.spec) == _templates(job.spec)
    ):
        return job
    message = f"reverted to version {stable.version}, as version {job.version} failed: {why}"
    return finish(put(draft, stable.spec, job.manager, proven=True, message=message))


def succeed(draft: Draft, job: Job) -> None:
    draft.put(history(draft.cluster, job)[0], stable=True)
    draft.put(job, state=RolloutState.SUCCEEDED, rollouts=_settled(job))


def _templates(spec: JobSpec) -> dict[str, object]:
    return {group.name: group.template for group in spec.groups}


def _settled(job: Job) -> tuple[GroupRollout, ...]:
    return tuple(replace(rollout, fallback=None, gated=False) for rollout in job.rollouts)


def _enter(draft: Draft, job: Job, state: RolloutState, message: str) -> Job:
    if job.state is state:
        return job
    _forget_progress(draft, job)
    return draft.put(job, state=state, message=message)


def _require(job: Job, done: str, *states: RolloutState) -> None:
    if job.stopped:
        raise FailedPreconditionError(f"job {job.key} is stopped")
    if job.spec.batch:
        raise FailedPreconditionError(f"job {job.key} is a batch job, which has no rollouts")
    if job.state not in states:
        raise FailedPreconditionError(
            f"the rollout of job {job.key} has {job.state.name.lower()}, and cannot be {done}"
        )
