"""Indexes of each gang's members and pending tasks, so that no event has to walk them."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from operator import itemgetter
from typing import TypeAlias, TypeVar

import msgspec
from immutables import Map

from schedsvc.model.allocation import Allocation, State
from schedsvc.model.base import Amounts
from schedsvc.model.device import DeviceRequest
from schedsvc.model.gang import RankKey, SucceededTask, rank_order
from schedsvc.model.task import Shape, Task
from schedsvc.model.workload import PendingTask
from schedsvc.state.maps import EMPTY, Index, added, link, unlink

K = TypeVar("K")

GangKey: TypeAlias = tuple[str, str]
"""A workload's name and its manager."""

SimilarKey: TypeAlias = tuple[str, Amounts, tuple[DeviceRequest, ...]]
"""A subgroup, and the resources and devices that its tasks ask for."""

MIN_PENDING_INDEXED = 16
"""A workload with fewer pending tasks has no entry in `Cluster.similar_pending`."""

_MAX_CHUNK = 512
_WAITING, _STOPPING = State.WAITING, State.STOPPING


class Cohort(msgspec.Struct, frozen=True, gc=False):
    """The members of one subgroup, or of a gang without any. Stopping ones are left out."""

    live: int = 0
    waiting: int = 0
    """Those of the live ones that are WAITING."""
    succeeded: int = 0
    nodes: "Map[str, int]" = EMPTY
    """How many live ones each node has."""
    minimums: Mapping[int | None, int] = EMPTY
    """How many live ones have each value of `min_tasks` in their terms."""


NOBODY = Cohort()
Cohorts: TypeAlias = "Index[GangKey, str, Cohort]"


def recount_member(cohorts: Cohorts, old: Allocation | None, new: Allocation | None) -> Cohorts:
    before, after = _membership(old), _membership(new)
    if before == after:
        return cohorts
    for membership, sign in ((before, -1), (after, 1)):
        if membership is not None:
            gang, subgroup, node, waiting, minimum = membership
            of_gang = cohorts.get(gang, EMPTY)
            cohort = of_gang.get(subgroup, NOBODY)
            if sign < 0 and cohort.live == len(of_gang) == 1 and not cohort.succeeded:
                cohorts = cohorts.delete(gang)
                continue
            cohort = Cohort(
                cohort.live + sign,
                cohort.waiting + sign * waiting,
                cohort.succeeded,
                _counted(cohort.nodes, node, sign),
                added(cohort.minimums, ((minimum, 1),), sign),
            )
            cohorts = _with_cohort(cohorts, gang, subgroup, cohort)
    return cohorts


def count_success(cohorts: Cohorts, task: SucceededTask, sign: int) -> Cohorts:
    gang = task.workload, task.manager
    cohort = cohorts.get(gang, EMPTY).get(task.subgroup, NOBODY)
    cohort = msgspec.structs.replace(cohort, succeeded=cohort.succeeded + sign)
    return _with_cohort(cohorts, gang, task.subgroup, cohort)


def _membership(member: Allocation | None) -> tuple[GangKey, str, str, bool, int | None] | None:
    if member is None or not member.workload or member.state is _STOPPING:
        return None
    gang, waiting = (member.workload, member.manager), member.state is _WAITING
    return gang, member.task.subgroup, member.node, waiting, member.terms.min_tasks


def _with_cohort(cohorts: Cohorts, gang: GangKey, subgroup: str, cohort: Cohort) -> Cohorts:
    if cohort.live or cohort.succeeded:
        return link(cohorts, gang, subgroup, cohort)
    return unlink(cohorts, gang, subgroup)


def _counted(counts: "Map[K, int]", key: K, sign: int) -> "Map[K, int]":
    count = counts.get(key, 0) + sign
    return counts.set(key, count) if count else counts.delete(key)


class SimilarTasks(msgspec.Struct, frozen=True, gc=False):
    """Pending tasks of one workload with one `SimilarKey`: where one lacks room, all do.

    They are kept in rank order, in chunks, so that a change copies one chunk and the list of them.
    """

    count: int = 0
    shapes: "Map[Shape, int]" = EMPTY
    declined: "Map[str, PendingTask]" = EMPTY
    """Those whose placement was declined, and which may be backing off."""
    chunks: tuple[tuple[tuple[RankKey, PendingTask], ...], ...] = ()

    def __iter__(self) -> Iterator[PendingTask]:
        return map(itemgetter(1), chain.from_iterable(self.chunks))

    @property
    def first_rank(self) -> RankKey:
        return self.chunks[0][0][0]

    def changed(self, pending: PendingTask, sign: int) -> "SimilarTasks":
        """With the task added, or taken out."""
        key, chunks = rank_order(pending.task), self.chunks or ((),)
        at = bisect_left(chunks, key, hi=len(chunks) - 1, key=lambda chunk: chunk[-1][0])
        chunk = chunks[at]
        place = bisect_left(chunk, key, key=itemgetter(0))
        rest = ((key, pending), *chunk[place:]) if sign > 0 else chunk[place + 1 :]
        chunk = chunk[:place] + rest
        cut = len(chunk) // 2 if len(chunk) > _MAX_CHUNK else 0
        chunks = (*chunks[:at], *filter(None, (chunk[:cut], chunk[cut:])), *chunks[at + 1 :])
        declined, name = self.declined, pending.key
        if pending.declined_on:
            declined = declined.set(name, pending) if sign > 0 else declined.delete(name)
        shapes = _counted(self.shapes, pending.task.shape, sign)
        return SimilarTasks(self.count + sign, shapes, declined, chunks)


Similar: TypeAlias = "Map[SimilarKey, SimilarTasks]"


def similar_key(task: Task) -> SimilarKey:
    return task.subgroup, task.shape.resources, task.shape.devices


def group_similar(tasks: Iterable[PendingTask]) -> Similar:
    groups: Similar = EMPTY
    for pending in tasks:
        groups = _regrouped(groups, pending, 1)
    return groups


def regroup_pending(
    index: "Map[str, Similar]", pending: PendingTask, sign: int, after: Mapping[str, PendingTask]
) -> "Map[str, Similar]":
    """`after` is all that its workload has pending, once the task is added or taken out."""
    name = pending.workload
    if len(after) < MIN_PENDING_INDEXED:
        return index.delete(name) if name in index else index
    if name not in index:
        return index.set(name, group_similar(after.values()))
    return index.set(name, _regrouped(index[name], pending, sign))


def _regrouped(groups: Similar, pending: PendingTask, sign: int) -> Similar:
    key = similar_key(pending.task)
    similar = groups.get(key, SimilarTasks()).changed(pending, sign)
    return groups.set(key, similar) if similar.count else groups.delete(key)
