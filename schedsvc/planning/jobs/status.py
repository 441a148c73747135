"""How a job's replicas stand, for callers."""

from collections import Counter
from typing import NamedTuple

from schedsvc.model.base import Steps
from schedsvc.model.job import Job, Progress
from schedsvc.model.workload import CANARY_SUFFIX
from schedsvc.planning.jobs.reconcile import has_budget
from schedsvc.planning.jobs.replica_index import GroupIndex, ReplicaIndex
from schedsvc.planning.jobs.verdict import ReplicaStatus, StepPriority
from schedsvc.state.cluster import Cluster


class GroupStatus(NamedTuple):
    """One group's counts, and why it is held up."""

    desired: int
    counts: Counter[ReplicaStatus]
    reason: str
    deadline_ms: int | None


def job_status(cluster: Cluster, job: Job, now_ms: int) -> Steps[list[GroupStatus]]:
    replicas, groups = (yield from ReplicaIndex.build(cluster, job, now_ms)), []
    for group in replicas.declared:
        blank = Progress(job.key, group.desired.spec.name)
        progress = cluster.progress.get(blank.key, blank)
        reason = progress.blocked or (yield from _pending_reason(cluster, group))
        reason = reason or _drain_reason(group) or _surge_reason(group)
        groups.append(GroupStatus(group.desired.count, group.counts, reason, progress.deadline_ms))
    return groups


def _pending_reason(cluster: Cluster, group: GroupIndex) -> Steps[str]:
    counts = group.counts
    if counts[ReplicaStatus.PENDING] or counts[ReplicaStatus.SUCCESSOR] or group.canaries:
        for index in group.desired.indexes():
            key = group.desired.name(index).key
            for pending in map(cluster.pending.get, (key, key + CANARY_SUFFIX)):
                if pending and (reason := cluster.workloads[pending.workload].reason):
                    return reason.message
            yield
    return ""


def _drain_reason(group: GroupIndex) -> str:
    if has_budget(group, StepPriority.MOVE) or not group.first(StepPriority.MOVE):
        return ""
    down, most = group.counts[ReplicaStatus.DOWN], group.desired.spec.update.max_parallel
    return f"replicas wait on draining nodes: {down} not healthy, and max_parallel is {most}"


def _surge_reason(group: GroupIndex) -> str:
    counts, most = group.counts, group.desired.spec.update.max_surge
    if failed := counts[ReplicaStatus.FAILED_SUCCESSOR]:
        return f"replicas keep running because their successors failed: {failed}"
    if behind := counts[ReplicaStatus.BEHIND_CANARY]:
        return f"replicas wait on draining nodes: {behind} for a canary of the same name"
    if group.first(StepPriority.SURGE_MOVE) and not has_budget(group, StepPriority.SURGE_MOVE):
        starting = f"{counts[ReplicaStatus.SUCCESSOR]} successors not yet healthy"
        return f"replicas wait on draining nodes: {starting}, and max_surge is {most}"
    return ""
