"""Work that is to be placed, from whatever source, and why it could not be."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from schedsvc.model.allocation import Allocation, Assignment
from schedsvc.model.base import Value
from schedsvc.model.gang import Topology
from schedsvc.model.rejection import Rejection, Summary
from schedsvc.model.task import Task, Terms
from schedsvc.model.workload import Workload, WorkloadSpec
from schedsvc.placement.gangs import is_plain, members_of
from schedsvc.planning.minimum import Standing
from schedsvc.state.cluster import Cluster


@dataclass(slots=True)
class Work:
    members: list[Assignment]
    """The tasks to place, with no node yet. All have the same queue and priority."""
    needed: int
    """This many of them are placed together or none."""
    terms: Terms
    manager: str
    name: str = ""
    topology: Topology | None = None
    live: Sequence[Allocation] = ()
    """Members that were placed before."""
    avoided: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """By task key: nodes to use only if no other fits."""
    spared: frozenset[str] = frozenset()
    """The ids of allocations that are not to be evicted for it."""
    gang: WorkloadSpec | None = None
    """What a plan must say of its gang, if that is not enqueued. It has no tasks."""


class Failure(Value, frozen=True):
    reason: Summary
    """From the real attempt."""
    preemption: Rejection | None = None
    retry_ms: int | None = None
    """A time at which the answer may change although the state has not."""

    def or_retry_at(self, time_ms: int | None) -> "Failure":
        if time_ms is None or (self.retry_ms is not None and self.retry_ms < time_ms):
            return self
        return replace(self, retry_ms=time_ms)


def work_of(cluster: Cluster, spec: WorkloadSpec, manager: str) -> Work:
    """The spec must be `completed`."""
    work = _work(cluster, spec, spec.tasks, len(spec.tasks), manager)
    if spec.name and not is_plain(cluster, spec):
        work.gang = replace(spec, tasks=())
    return work


def pending_work(cluster: Cluster, workload: Workload, now_ms: int) -> tuple[Work, int | None]:
    """The tasks that are not backing off, and when the next of the others will be ready."""
    waiting = [each for _, each in sorted(cluster.pending_by_workload[workload.name].items())]
    tasks = [each.task for each in waiting if each.not_before_ms <= now_ms]
    work = _work(cluster, workload, tasks, len(waiting), workload.manager)
    work.avoided = {each.task.key: each.declined_on for each in waiting if each.declined_on}
    later = (each.not_before_ms for each in waiting if each.not_before_ms > now_ms)
    return work, min(later, default=None)


def _work(
    cluster: Cluster,
    source: Workload | WorkloadSpec,
    tasks: Sequence[Task],
    unplaced: int,
    manager: str,
) -> Work:
    name, terms = source.name, source.terms
    live = members_of(cluster, name, manager) if name in cluster.members else []
    tally = Standing(cluster, name, manager).tally_for(source, unplaced)
    if terms.min_tasks is None and tally.minimum > 1:
        terms = replace(terms, min_tasks=tally.minimum)
    members = [Assignment(task, "", (), name, terms) for task in tasks]
    return Work(members, tally.needed(), terms, manager, name, source.topology, live)
