"""The audit's recount of the indexes in `gangs`."""

from collections import Counter, defaultdict
from typing import Any

from schedsvc.model.allocation import State
from schedsvc.model.base import Steps
from schedsvc.model.gang import rank_order
from schedsvc.state.cluster import Cluster
from schedsvc.state.gangs import MIN_PENDING_INDEXED


def gang_drift(cluster: Cluster) -> Steps[list[str]]:
    drift = yield from _cohort_drift(cluster)
    successes = {
        (gang, key): record
        for gang, records in cluster.succeeded_by_gang.items()
        for key, record in records.items()
    }
    if successes != {((e.workload, e.manager), key): e for key, e in cluster.succeeded.items()}:
        drift.append("succeeded_by_gang differs from its recount")
    for name in {*cluster.pending_by_workload, *cluster.similar_pending}:
        if not _similar_pending_holds(cluster, name):
            drift.append(f"similar_pending: the entry for {name} differs from its recount")
        yield
    return drift


def _cohort_drift(cluster: Cluster) -> Steps[list[str]]:
    recounted: defaultdict[Any, Counter[Any]] = defaultdict(Counter)
    for each in cluster.allocations.values():
        if each.workload and each.state is not State.STOPPING:
            counts = recounted[(each.workload, each.manager), each.task.subgroup]
            counts.update(["live", ("node", each.node), ("minimum", each.terms.min_tasks)])
            counts["waiting"] += each.state is State.WAITING
        yield
    for success in cluster.succeeded.values():
        recounted[(success.workload, success.manager), success.subgroup]["succeeded"] += 1
    drift = []
    for gang, cohorts in cluster.cohorts.items():
        for subgroup, cohort in cohorts.items():
            kept: Counter[Any] = Counter(live=cohort.live, waiting=cohort.waiting)
            kept["succeeded"] = cohort.succeeded
            kept.update({("node", node): count for node, count in cohort.nodes.items()})
            kept.update({("minimum", value): count for value, count in cohort.minimums.items()})
            if kept != recounted.pop((gang, subgroup), None):
                drift.append(f"cohorts: the entry for {gang} differs from its recount")
        yield
    return drift + [f"cohorts: there is no entry for {gang}" for gang, _ in recounted]


def _similar_pending_holds(cluster: Cluster, name: str) -> bool:
    waiting, kept = cluster.pending_by_workload.get(name), cluster.similar_pending.get(name)
    if waiting is None or len(waiting) < MIN_PENDING_INDEXED:
        return kept is None
    groups = defaultdict(list)
    for each in sorted(waiting.values(), key=lambda each: rank_order(each.task)):
        groups[each.task.subgroup, each.task.shape.resources, each.task.shape.devices].append(each)
    recounted = {
        key: (
            tasks,
            len(tasks),
            dict(Counter(each.task.shape for each in tasks)),
            {each.key: each for each in tasks if each.declined_on},
        )
        for key, tasks in groups.items()
    }
    return kept is not None and recounted == {
        key: (list(each), each.count, dict(each.shapes), dict(each.declined))
        for key, each in kept.items()
    }
