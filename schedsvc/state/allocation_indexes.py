"""The indexes by which allocations are found, for `Cluster.apply`."""

from bisect import bisect_left
from collections.abc import Iterable
from operator import attrgetter
from typing import TYPE_CHECKING, TypeAlias

from schedsvc.model.allocation import Allocation, Presence, State
from schedsvc.model.job import ReplicaName
from schedsvc.model.task import AffinityTerm, Shape
from schedsvc.state import gangs, volumes
from schedsvc.state.coverage import count_covered
from schedsvc.state.ledger import Ledger
from schedsvc.state.load import payer_rank
from schedsvc.state.maps import EMPTY, Index, link, set_or_drop, unlink
from schedsvc.state.sorted_set import NO_ITEMS

if TYPE_CHECKING:
    from immutables import MapMutation

Names: TypeAlias = "MapMutation[str, tuple[Allocation, ...]]"
Place: TypeAlias = tuple[str, Presence]
"""A node, and when a resident is there."""

_ID = attrgetter("id")
_INDEXED_STATES = frozenset({State.WAITING, State.RESERVED, State.STOPPING})


def reindex(cluster: Ledger, names: Names, old: Allocation | None, new: Allocation | None) -> None:
    """All the indexes but that of residents. `names` stands in for the cluster's own."""
    is_renamed = old is None or new is None or old.task is not new.task
    if old is not None:
        if is_renamed:
            _drop_name(cluster, names, old)
        if old.workload and (new is None or new.workload != old.workload):
            cluster.members = unlink(cluster.members, old.workload, old.id)
        _index_where_it_applies(cluster, old, -1)
    if new is not None:
        key = new.task.key
        names[key] = (new,) if key not in names else _among_namesakes(names[key], new)
        if is_renamed and key[-1] == "]":
            count_replica_name(cluster, key, 1)
        if new.workload:
            cluster.members = link(cluster.members, new.workload, new.id, new)
        _index_where_it_applies(cluster, new, 1)
    if (old and old.workload) or (new and new.workload):
        cluster.cohorts = gangs.recount_member(cluster.cohorts, old, new)


def _among_namesakes(namesakes: tuple[Allocation, ...], new: Allocation) -> tuple[Allocation, ...]:
    """In the order of ids, in place of its earlier self."""
    at = bisect_left(namesakes, new.id, key=_ID)
    is_there = at < len(namesakes) and namesakes[at].id == new.id
    return (*namesakes[:at], new, *namesakes[at + is_there :])


def _drop_name(cluster: Ledger, names: Names, old: Allocation) -> None:
    key = old.task.key
    if len(namesakes := names[key]) == 1:
        del names[key]
    else:
        at = bisect_left(namesakes, old.id, key=_ID)
        names[key] = namesakes[:at] + namesakes[at + 1 :]
    count_replica_name(cluster, key, -1)


def _index_where_it_applies(cluster: Ledger, allocation: Allocation, sign: int) -> None:
    shape = allocation.task.shape
    if cluster.coverage:
        count_covered(cluster, allocation, sign)
    if allocation.state in _INDEXED_STATES:
        _index_state(cluster, allocation, sign)
    if shape.claims:
        for key in shape.claim_keys:
            _count_claim_user(cluster, key, allocation, sign)
    if shape.volumes:
        volumes.count_user(cluster, allocation, sign)


def _count_claim_user(cluster: Ledger, key: str, user: Allocation, sign: int) -> None:
    cluster.claim_users = _index(cluster.claim_users, key, user, sign)
    if user.state is not State.WAITING:
        count = cluster.claim_users_now.get(key, 0) + sign
        cluster.claim_users_now = set_or_drop(cluster.claim_users_now, key, count)
    if rank := payer_rank(user):
        payers = cluster.claim_payers.get(key, NO_ITEMS).changed(rank, sign)
        cluster.claim_payers = set_or_drop(cluster.claim_payers, key, payers)


def _index(
    index: "Index[str, str, Allocation]", key: str, allocation: Allocation, sign: int
) -> "Index[str, str, Allocation]":
    if sign > 0:
        return link(index, key, allocation.id, allocation)
    return unlink(index, key, allocation.id)


def _index_state(cluster: Ledger, allocation: Allocation, sign: int) -> None:
    if allocation.state is State.WAITING:
        cluster.nominations = _index(cluster.nominations, allocation.nomination, allocation, sign)
        cluster.waiting_on = _index(cluster.waiting_on, allocation.node, allocation, sign)
        return
    field = "reserved" if allocation.state is State.RESERVED else "stopping"
    index = getattr(cluster, field)
    index = index.set(allocation.id, allocation) if sign > 0 else index.delete(allocation.id)
    setattr(cluster, field, index)


def count_replica_name(cluster: Ledger, task_key: str, sign: int) -> None:
    """Index any task that is named like a replica, so that a job also finds reported work."""
    if task_key[-1] == "]" and (name := ReplicaName.parse(task_key)):
        index, seat = cluster.replica_names, (name.group, name.number)
        count = index.get(name.job, EMPTY).get(seat, 0) + sign
        cluster.replica_names = (
            link(index, name.job, seat, count) if count else unlink(index, name.job, seat)
        )


def count_residents(cluster: Ledger, shape: Shape, steps: Iterable[tuple[Place, int]]) -> None:
    before = cluster.residents.get(shape, EMPTY)
    counts = before.mutate()
    for place, step in steps:
        if count := counts.get(place, 0) + step:
            counts[place] = count
        elif step:
            del counts[place]
    after = counts.finish()
    cluster.residents = set_or_drop(cluster.residents, shape, after)
    if not (before and after):
        _tag_shape(cluster, shape, 1 if after else -1)


def _tag_shape(cluster: Ledger, shape: Shape, sign: int) -> None:
    """Index a shape that has gained its first allocation, or drop one that has lost its last."""
    tags = cluster.shapes_by_tag
    own: set[tuple[str, str] | AffinityTerm] = {*shape.labels, *shape.anti_affinity}
    for tag in own:
        was_known = tag in tags
        tags = link(tags, tag, shape, None) if sign > 0 else unlink(tags, tag, shape)
        if isinstance(tag, AffinityTerm) and tag.selector and was_known != (tag in tags):
            for anchor in tag.selector.anchors() or (None,):
                terms = cluster.repelling_terms
                cluster.repelling_terms = (
                    link(terms, anchor, tag, None) if sign > 0 else unlink(terms, anchor, tag)
                )
    cluster.shapes_by_tag = tags
