"""Keeps totals and indexes in step with records other than allocations, for `Cluster.apply`."""

from schedsvc.model.base import Record
from schedsvc.model.device import Claim
from schedsvc.model.gang import SucceededTask
from schedsvc.model.job import Exit
from schedsvc.model.node import Node
from schedsvc.model.nomination import Nomination, age
from schedsvc.model.workload import Hold, PendingTask, Queue
from schedsvc.state import gangs
from schedsvc.state.allocation_indexes import count_replica_name
from schedsvc.state.charges import put_queue_use, recharge_claim
from schedsvc.state.coverage import count_covered
from schedsvc.state.ledger import Ledger
from schedsvc.state.maps import EMPTY, link, unlink
from schedsvc.state.node_state import NodeState
from schedsvc.state.queue_use import NO_USE
from schedsvc.state.sorted_set import NO_ITEMS
from schedsvc.state.trail import extend_trail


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


def from_claim(cluster: Ledger, old: Claim | None, new: Claim | None) -> None:
    claim = new or old
    assert claim is not None
    recharge_claim(cluster, claim.key)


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
                put_queue_use(cluster, name, cluster.queue_use.get(name, NO_USE).plus(use, sign))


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
    count_replica_name(cluster, pending.task.key, sign)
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
            count_replica_name(cluster, record.task_key, sign)


def from_hold(cluster: Ledger, old: Hold | None, new: Hold | None) -> None:
    if old is not None:
        for node in old.nodes:
            cluster.held_nodes = unlink(cluster.held_nodes, node, old.workload)
    if new is not None:
        for node in new.nodes:
            cluster.held_nodes = link(cluster.held_nodes, node, new.workload, new)
