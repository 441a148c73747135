"""Work that is to be placed, from whatever source, and why it could not be."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from schedsvc.model.allocation import Assignment
from schedsvc.model.base import Steps, Value
from schedsvc.model.gang import ROOT, GangTree, Subgroups, Topology, rank_order, tree_of
from schedsvc.model.rejection import Rejection, Remedy, Summary
from schedsvc.model.task import Shape, Terms
from schedsvc.model.workload import PendingTask, Workload, WorkloadSpec
from schedsvc.placement.gangs import is_plain, similar_pending
from schedsvc.placement.minimum import Standing, Tally, by_subgroup
from schedsvc.state.cluster import Cluster
from schedsvc.state.gangs import SimilarKey, similar_key

_MEMBERS_PER_PAUSE = 200

TOO_FEW = Rejection(
    "gang", "gang_incomplete", "the gang has fewer tasks than its minimum", remedy=Remedy.TIME
)


class Run(NamedTuple):
    """Tasks of one subgroup that ask for the same resources and devices."""

    members: Callable[[], Iterator[Assignment]]
    """Reads them in rank order."""
    shapes: int
    """How many different shapes they have, at most."""


@dataclass(slots=True)
class Work:
    """What one attempt is to place."""

    members: list[Assignment]
    """The tasks to choose from, with no node yet. All have the same queue and priority."""
    needed: int
    """This many of them are placed together or none. Subgroups' minimums may add up to more."""
    terms: Terms
    manager: str
    name: str = ""
    topology: Topology | None = None
    subgroups: Subgroups | None = None
    tally: Tally | None = None
    """What its gang has already."""
    goal: str = ROOT
    """The subgroup that the members are in or below, and that they must bring to its minimum."""
    is_extra: bool = False
    """Its workload has its minimum already."""
    live: int = 0
    """How many members were placed before."""
    waits_for_room: bool = False
    """Its minimum is placed, but cannot start yet."""
    runs: Sequence[Run] | None = None
    """All the tasks of an enqueued workload, of which `members` may hold only enough."""
    avoided: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """By task key: nodes to use only if no other fits."""
    spared: frozenset[str] = frozenset()
    """The ids of allocations that are not to be evicted for it."""
    suspendable: frozenset[str] = frozenset()
    """The ids of allocations of its own queue and priority that it may suspend."""
    gang: WorkloadSpec | None = None
    """What a plan must say of its gang, if that is not enqueued. It has no tasks."""

    @property
    def tree(self) -> GangTree:
        return tree_of(self.topology, self.subgroups)

    def levels_of(self, subgroup: str) -> tuple[str, ...]:
        """The node labels that its topologies list for a task of a subgroup, widest first."""
        groups = (self.tree.groups[name] for name in reversed(self.tree.path(subgroup)))
        return tuple(dict.fromkeys(k for g in groups if g.topology for k in g.topology.levels))

    def shortage(self, members: Sequence[Assignment] | None = None) -> Summary | None:
        """Says so if its members, or these, are too few to reach the minimum."""
        members = self.members if members is None else members
        if self.subgroups is None or self.tally is None:
            lacking, minimum = self.needed - len(members), self.terms.min_tasks or self.needed
            detail = f"{minimum - lacking} of {minimum} are here" if lacking > 0 else ""
        else:
            detail = self.tally.plus_all(by_subgroup(members)).shortage(self.goal)
        return Summary(cause=TOO_FEW.because(detail)) if detail else None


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
    work = _without_members(cluster, spec, len(spec.tasks), manager)
    work.members = [Assignment(task, "", (), spec.name, work.terms) for task in spec.tasks]
    if spec.name and not is_plain(cluster, spec):
        work.gang = replace(spec, tasks=())
    return work


def pending_work(cluster: Cluster, workload: Workload, now_ms: int) -> tuple[Work, int | None]:
    """The tasks that are not backing off, and when the next of the others will be ready."""
    name, waiting = workload.name, cluster.pending_by_workload[workload.name]
    work = _without_members(cluster, workload, len(waiting), workload.manager)

    def ready(tasks: Iterable[PendingTask]) -> Iterator[Assignment]:
        tasks = (each for each in tasks if each.not_before_ms <= now_ms)
        return (Assignment(each.task, "", (), name, work.terms) for each in tasks)

    if len(waiting) == 1:
        declined = [each for each in waiting.values() if each.declined_on]
        work.members = list(ready(waiting.values()))
    else:
        groups = sorted(similar_pending(cluster, name).values(), key=lambda each: each.first_rank)
        declined = [each for similar in groups for each in similar.declined.values()]
        work.runs = [Run(partial(ready, similar), len(similar.shapes)) for similar in groups]
        for similar in groups:
            work.members += _enough(cluster, work, ready(similar), similar.shapes)
    work.avoided = {each.task.key: each.declined_on for each in declined}
    later = (each.not_before_ms for each in declined if each.not_before_ms > now_ms)
    return work, min(later, default=None)


def _enough(
    cluster: Cluster, work: Work, members: Iterator[Assignment], shapes: Mapping[Shape, int]
) -> Iterator[Assignment]:
    """As many of each shape as the minimum could use. A domain is chosen for all the tasks."""
    if not work.needed:
        yield from islice(members, 1)
    elif work.topology or work.subgroups:
        yield from members
    else:
        wanted = {shape: min(count, work.needed) for shape, count in shapes.items()}
        left = sum(wanted.values())
        while left and (member := next(members, None)):
            task = member.task
            if wanted[task.shape]:
                yield member
                if not cluster.holders(task.key, task.canary):
                    wanted[task.shape], left = wanted[task.shape] - 1, left - 1


def runs_of(members: Iterable[Assignment]) -> Steps[list[Run]]:
    groups: dict[SimilarKey, list[Assignment]] = {}
    for member in (yield from by_rank(members)):
        groups.setdefault(similar_key(member.task), []).append(member)
    return [Run(each.__iter__, len({m.task.shape for m in each})) for each in groups.values()]


def by_rank(members: Iterable[Assignment]) -> Steps[list[Assignment]]:
    keyed = []
    for index, member in enumerate(members, 1):
        keyed.append((rank_order(member.task), index, member))
        if not index % _MEMBERS_PER_PAUSE:
            yield
    return [member for _, _, member in sorted(keyed)]


def _without_members(
    cluster: Cluster, source: Workload | WorkloadSpec, unplaced: int, manager: str
) -> Work:
    name, terms = source.name, source.terms
    is_new = (name, manager) not in cluster.cohorts and not (
        isinstance(source, Workload) and source.finished
    )
    if (
        is_new and unplaced == 1 and not source.subgroups
    ):  # The commonest case has nothing to count.
        return Work([], terms.min_tasks or 1, terms, manager, name, source.topology)
    standing = Standing(cluster, name, manager)
    tally = standing.tally_for(source, unplaced)
    if terms.min_tasks is None and tally.minimum > 1:
        terms = replace(terms, min_tasks=tally.minimum)
    work = Work([], tally.needed(), terms, manager, name, source.topology, source.subgroups, tally)
    work.live, work.waits_for_room = standing.live, standing.waits_for_room(tally)
    return work
