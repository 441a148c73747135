"""Keeps a cluster's totals and indexes in step with its ledger. Only `Cluster.apply` calls this."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeAlias

from immutables import Map

from schedsvc.model.allocation import Allocation, Presence, State
from schedsvc.model.base import Record, Steps
from schedsvc.model.device import Claim
from schedsvc.model.gang import SucceededTask
from schedsvc.model.job import Exit, ReplicaName
from schedsvc.model.node import Node
from schedsvc.model.nomination import Nomination, age
from schedsvc.model.task import AffinityTerm, Shape
from schedsvc.model.workload import Hold, PendingTask, Queue
from schedsvc.state import gangs, volumes
from schedsvc.state.coverage import count_covered
from schedsvc.state.ledger import Ledger
from schedsvc.state.load import Footprint, allocation_footprint, claim_footprint, payer_rank
from schedsvc.state.maps import EMPTY, Index, link, set_or_drop, unlink
from schedsvc.state.node_state import NodeState
from schedsvc.state.queue_use import NO_USE, QueueUse
from schedsvc.state.sorted_set import NO_ITEMS
from schedsvc.state.trail import extend_trail

if TYPE_CHECKING:
    from immutables import MapMutation

_ID = attrgetter("id")
_NODE = attrgetter("node")
_CHARGE = attrgetter("task.shape", "devices", "terms", "state", "overdue")
"""All that an allocation's footprint depends on, apart from its node."""
_Charge: TypeAlias = tuple[Any, ...]
_ALLOCATIONS_PER_STEP = 500
_INDEXED_STATES = frozenset({State.WAITING, State.RESERVED, State.STOPPING})


def from_node(cluster: Ledger, old: Node | None, new: Node | None) -> None:
    if new is not None:
        name = new.name
        cluster.nodes = cluster.nodes.set(name, NodeState.of(new, cluster.node_state(name)))
        if name in cluster.absent_nodes:
            cluster.absent_nodes = cluster.absent_nodes.delete(name)
    else:
        assert old is not None
        name = old.name
        left_behind = NodeState.of(Node(name), cluster.nodes[name])
        cluster.nodes = cluster.nodes.delete(name)
        if not left_behind.is_idle:
            cluster.absent_nodes = cluster.absent_nodes.set(name, left_behind)
    cluster.trail = extend_trail(cluster.trail, name)


def from_definition(cluster: Ledger, _old: Record | None, _new: Record | None) -> None:
    """A namespace, device class or forecast changes no node, but views may have read it."""
    cluster.edition = object()


def from_allocation(cluster: Ledger, old: Allocation | None, new: Allocation | None) -> None:
    is_renamed = old is None or new is None or old.task is not new.task
    if old is not None:
        _count_allocation(cluster, old, -1, is_renamed)
    if new is not None:
        _count_allocation(cluster, new, 1, is_renamed)
    if (old and old.workload) or (new and new.workload):
        cluster.cohorts = gangs.recount_member(cluster.cohorts, old, new)
    for allocation in (old, new):
        if allocation is not None and allocation.task.shape.claims:
            for key in allocation.task.shape.claim_keys:
                _recharge_claim(cluster, key)


def charge_node(cluster: Ledger, new: Allocation) -> None:
    """The part of `from_allocation` that changes a registered node."""
    state = cluster.nodes[new.node]
    state = state.charged(allocation_footprint(new), 1, state.allocations.set(new.id, new))
    cluster.nodes = cluster.nodes.set(new.node, state)
    cluster.trail = extend_trail(cluster.trail, new.node)


def from_charged_allocations(cluster: Ledger, by_name: Mapping[str, Allocation]) -> None:
    """The rest of `from_allocation` after `charge_node`, for new allocations that have no claims
    and no namesakes. Equal ones are summed once."""
    alike: defaultdict[_Charge, list[Allocation]] = defaultdict(list)
    for key, each in by_name.items():
        alike[_CHARGE(each)].append(each)
        _index_where_it_applies(cluster, each, 1)
        _count_replica_name(cluster, key, 1)
        if each.workload:
            cluster.cohorts = gangs.recount_member(cluster.cohorts, None, each)
    cluster.names = cluster.names.update({key: (each,) for key, each in by_name.items()})
    for group in alike.values():
        footprint, shape = allocation_footprint(group[0]), group[0].task.shape
        _charge_payer(cluster, footprint, len(group))
        for node, count in Counter(map(_NODE, group)).items():
            _count_resident(cluster, shape, (node, footprint.presence), count)


def from_first_allocations(cluster: Ledger, allocations: Collection[Allocation]) -> Steps[None]:
    """As `from_allocation` for each, on a ledger that had none, but equal ones are summed once.

    It visits each allocation only once: at this size, fetching one from memory is most of the cost.
    """
    held: defaultdict[str, MapMutation[str, Allocation]] = defaultdict(EMPTY.mutate)
    alike: dict[_Charge, tuple[Allocation, list[str]]] = {}
    names = EMPTY.mutate()
    for count, each in enumerate(allocations):
        held[each.node][each.id] = each
        if (group := alike.get(charge := _CHARGE(each))) is None:
            group = alike[charge] = each, []
        group[1].append(each.node)
        key = each.task.key
        names[key] = tuple(sorted((*names[key], each), key=_ID)) if key in names else (each,)
        _index_where_it_applies(cluster, each, 1)
        _count_replica_name(cluster, key, 1)
        if each.workload:
            cluster.cohorts = gangs.recount_member(cluster.cohorts, None, each)
        if not count % _ALLOCATIONS_PER_STEP:
            yield
    cluster.names = names.finish()
    yield from _charge_first(cluster, alike.values(), held)
    for key in cluster.claim_users:
        _recharge_claim(cluster, key)
        yield


def _charge_first(
    cluster: Ledger,
    alike: Iterable[tuple[Allocation, list[str]]],
    held: "Mapping[str, MapMutation[str, Allocation]]",
) -> Steps[None]:
    """`alike` has one of each set of equally charged allocations, and the nodes of them all."""
    charges: defaultdict[str, list[tuple[Footprint, int]]] = defaultdict(list)
    residents: defaultdict[Shape, Counter[tuple[str, Presence]]] = defaultdict(Counter)
    for example, nodes in alike:
        footprint, places = allocation_footprint(example), residents[example.task.shape]
        _charge_payer(cluster, footprint, len(nodes))
        for name, count in Counter(nodes).items():
            charges[name].append((footprint, count))
            places[name, footprint.presence] += count
        yield
    for name, counted in charges.items():
        state, everyone = cluster.node_state(name) or NodeState.of(Node(name)), held[name].finish()
        for footprint, count in counted:
            state = state.charged(footprint, count, everyone)
        _put_node_state(cluster, name, state)
        yield
    for shape, places in residents.items():
        cluster.residents = cluster.residents.set(shape, Map(places))
        _tag_shape(cluster, shape, 1)
        yield


def from_claim(cluster: Ledger, old: Claim | None, new: Claim | None) -> None:
    claim = new or old
    assert claim is not None
    _recharge_claim(cluster, claim.key)


def from_nomination(cluster: Ledger, old: Nomination | None, new: Nomination | None) -> None:
    for record, sign in ((old, -1), (new, 1)):
        if record is not None:
            index, obstacle, place = cluster.obstacles, record.obstacle, record.obstacle.place
            line = index.get(place, EMPTY).get(obstacle, NO_ITEMS)
            line = line.changed((age(record.id), record.id), sign)
            cluster.obstacles = (
                link(index, place, obstacle, line) if line else unlink(index, place, obstacle)
            )
            if place.domain:
                domains = cluster.watched_domains
                cluster.watched_domains = (
                    domains.set(place, None) if line else domains.delete(place)
                )


def from_queue(cluster: Ledger, old: Queue | None, new: Queue | None) -> None:
    """A queue that moves takes its use from its old ancestors to its new ones."""
    for queue, sign in ((old, -1), (new, 1)):
        if queue is not None and queue.parent:
            use = cluster.queue_use.get(queue.name, NO_USE)
            for name in cluster.lineage(queue.parent):
                _put_queue_use(cluster, name, cluster.queue_use.get(name, NO_USE).plus(use, sign))


def from_pending_task(cluster: Ledger, old: PendingTask | None, new: PendingTask | None) -> None:
    if old is not None:
        cluster.pending_by_workload = unlink(cluster.pending_by_workload, old.workload, old.key)
        _count_pending(cluster, old, -1)
    if new is not None:
        cluster.pending_by_workload = link(cluster.pending_by_workload, new.workload, new.key, new)
        _count_pending(cluster, new, 1)


def _count_pending(cluster: Ledger, pending: PendingTask, sign: int) -> None:
    index, queue, shape = cluster.pending_shapes, pending.queue, pending.task.shape
    count = index.get(queue, EMPTY).get(shape, 0) + sign
    cluster.pending_shapes = (
        link(index, queue, shape, count) if count else unlink(index, queue, shape)
    )
    _count_replica_name(cluster, pending.task.key, sign)
    if cluster.coverage:
        count_covered(cluster, pending, sign)
    siblings = cluster.pending_by_workload.get(pending.workload, EMPTY)
    cluster.similar_pending = gangs.regroup_pending(
        cluster.similar_pending, pending, sign, siblings
    )


def from_success(cluster: Ledger, old: SucceededTask | None, new: SucceededTask | None) -> None:
    index = cluster.succeeded_by_gang
    if old is not None:
        index = unlink(index, (old.workload, old.manager), old.key)
        cluster.cohorts = gangs.count_success(cluster.cohorts, old, -1)
    if new is not None:
        index = link(index, (new.workload, new.manager), new.key, new)
        cluster.cohorts = gangs.count_success(cluster.cohorts, new, 1)
    cluster.succeeded_by_gang = index


def from_exit(cluster: Ledger, old: Exit | None, new: Exit | None) -> None:
    for record, sign in ((old, -1), (new, 1)):
        if record is not None:
            _count_replica_name(cluster, record.task_key, sign)


def from_hold(cluster: Ledger, old: Hold | None, new: Hold | None) -> None:
    if old is not None:
        for node in old.nodes:
            cluster.held_nodes = unlink(cluster.held_nodes, node, old.workload)
    if new is not None:
        for node in new.nodes:
            cluster.held_nodes = link(cluster.held_nodes, node, new.workload, new)


def _count_allocation(cluster: Ledger, allocation: Allocation, sign: int, is_renamed: bool) -> None:
    footprint, task = allocation_footprint(allocation), allocation.task
    _charge(cluster, footprint, sign, allocation)
    _count_resident(cluster, task.shape, (allocation.node, footprint.presence), sign)
    _index_name(cluster, key := task.key, allocation, sign)
    _index_where_it_applies(cluster, allocation, sign)
    if is_renamed:
        _count_replica_name(cluster, key, sign)


def _index_where_it_applies(cluster: Ledger, allocation: Allocation, sign: int) -> None:
    shape = allocation.task.shape
    if cluster.coverage:
        count_covered(cluster, allocation, sign)
    if allocation.workload:
        cluster.members = _index(cluster.members, allocation.workload, allocation, sign)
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


def _index_name(cluster: Ledger, key: str, allocation: Allocation, sign: int) -> None:
    if (namesakes := cluster.names.get(key)) is None:
        cluster.names = cluster.names.set(key, (allocation,))
        return
    at = bisect_left(namesakes, allocation.id, key=_ID)
    if sign > 0:
        namesakes = (*namesakes[:at], allocation, *namesakes[at:])
    else:
        namesakes = namesakes[:at] + namesakes[at + 1 :]
    cluster.names = set_or_drop(cluster.names, key, namesakes)


def _count_replica_name(cluster: Ledger, task_key: str, sign: int) -> None:
    """Index any task that is named like a replica, so that a job also finds reported work."""
    if task_key[-1] == "]" and (name := ReplicaName.parse(task_key)):
        index, seat = cluster.replica_names, (name.group, name.number)
        count = index.get(name.job, EMPTY).get(seat, 0) + sign
        cluster.replica_names = (
            link(index, name.job, seat, count) if count else unlink(index, name.job, seat)
        )


def _recharge_claim(cluster: Ledger, key: str) -> None:
    claim, old, new = cluster.claims.get(key), cluster.claim_footprints.get(key), None
    if claim and claim.node:
        first = next(iter(cluster.claim_payers.get(key, ())), None)
        payer = cluster.allocations[first[1]] if first else None
        new = claim_footprint(claim, key in cluster.claim_users_now, payer)
    if new != old:
        footprints = cluster.claim_footprints
        cluster.claim_footprints = footprints.set(key, new) if new else footprints.delete(key)
        before, after = (set(each.devices if each else ()) for each in (old, new))
        for device in before - after:
            cluster.device_claims = unlink(cluster.device_claims, device, key)
        for device in after - before:
            cluster.device_claims = link(cluster.device_claims, device, key, None)
        for footprint, sign in ((old, -1), (new, 1)):
            if footprint:
                _charge(cluster, footprint, sign, None)


def _charge(cluster: Ledger, footprint: Footprint, sign: int, owner: Allocation | None) -> None:
    name = footprint.node
    state = cluster.nodes.get(name) or cluster.absent_nodes.get(name) or NodeState.of(Node(name))
    allocations = state.allocations
    if owner is not None:
        allocations = allocations.set(owner.id, owner) if sign > 0 else allocations.delete(owner.id)
    _put_node_state(cluster, name, state.charged(footprint, sign, allocations))
    _charge_payer(cluster, footprint, sign)


def _put_node_state(cluster: Ledger, name: str, state: NodeState) -> None:
    if name in cluster.nodes:
        cluster.nodes = cluster.nodes.set(name, state)
        cluster.trail = extend_trail(cluster.trail, name)
    else:
        absent = cluster.absent_nodes.set(name, state)
        cluster.absent_nodes = absent.delete(name) if state.is_idle else absent


def _charge_payer(cluster: Ledger, footprint: Footprint, times: int) -> None:
    if footprint.queue is not None and footprint.presence is not Presence.NOW:
        for name in cluster.lineage(footprint.queue):
            use = cluster.queue_use.get(name, NO_USE)
            _put_queue_use(cluster, name, use.charged(footprint, times))


def _put_queue_use(cluster: Ledger, name: str, use: QueueUse) -> None:
    uses = cluster.queue_use.set(name, use)
    cluster.queue_use = uses if use.used else uses.delete(name)


def _count_resident(cluster: Ledger, shape: Shape, place: tuple[str, Presence], sign: int) -> None:
    before = cluster.residents.get(shape, EMPTY)
    count = before.get(place, 0) + sign
    after = before.set(place, count) if count else before.delete(place)
    residents = cluster.residents
    cluster.residents = residents.set(shape, after) if after else residents.delete(shape)
    if not (before and after):
        _tag_shape(cluster, shape, sign)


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
