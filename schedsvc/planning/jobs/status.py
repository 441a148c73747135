"""How a job's replicas stand, for callers."""

from collections import Counter
from typing import NamedTuple

from schedsvc.model.base import Steps
from schedsvc.model.job import Job, Progress
from schedsvc.model.workload import CANARY_SUFFIX
from schedsvc.planning.jobs.reconcile import has_budget
from schedsvc.planning.jobs.replica_diff import ReplicaStatus, StepPriority
from schedsvc.planning.jobs.replica_index import GroupIndex, ReplicaIndex
from schedsvc.state.cluster import Cluster


class GroupStatus(NamedTuple):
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
        reason = reason or _drain_reason(group)
        groups.append(GroupStatus(group.desired.count, group.counts, reason, progress.deadline_ms))
    return groups


def _pending_reason(cluster: Cluster, group: GroupIndex) -> Steps[str]:
    if group.counts[ReplicaStatus.PENDING] or group.canaries:
        for index in range(group.desired.count):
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
