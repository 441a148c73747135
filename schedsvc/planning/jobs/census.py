"""How a job's replicas stand, for callers."""

from collections import Counter
from typing import NamedTuple

from schedsvc.model.base import Steps
from schedsvc.model.job import Job, Progress
from schedsvc.model.workload import CANARY_SUFFIX
from schedsvc.planning.jobs.reconcile import has_budget
from schedsvc.planning.jobs.roster import GroupRoster, Roster
from schedsvc.planning.jobs.seats import Line, Mark
from schedsvc.state.cluster import Cluster


class GroupCensus(NamedTuple):
    desired: int
    counts: Counter[Mark]
    reason: str
    deadline_ms: int | None


def census(cluster: Cluster, job: Job, now_ms: int) -> Steps[list[GroupCensus]]:
    roster, groups = (yield from Roster.build(cluster, job, now_ms)), []
    for group in roster.declared:
        blank = Progress(job.key, group.goal.spec.name)
        progress = cluster.progress.get(blank.key, blank)
        reason = progress.blocked or (yield from _pending_reason(cluster, group))
        reason = reason or _drain_reason(group)
        groups.append(GroupCensus(group.goal.count, group.counts, reason, progress.deadline_ms))
    return groups


def _pending_reason(cluster: Cluster, group: GroupRoster) -> Steps[str]:
    if group.counts[Mark.PENDING] or group.canaries:
        for index in range(group.goal.count):
            key = group.goal.name(index).key
            for pending in map(cluster.pending.get, (key, key + CANARY_SUFFIX)):
                if pending and (reason := cluster.workloads[pending.workload].reason):
                    return reason.message
            yield
    return ""


def _drain_reason(group: GroupRoster) -> str:
    if has_budget(group, Line.MOVE) or not group.first(Line.MOVE):
        return ""
    down, most = group.counts[Mark.DOWN], group.goal.spec.update.max_parallel
    return f"replicas wait on draining nodes: {down} not healthy, and max_parallel is {most}"
