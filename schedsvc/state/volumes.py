"""The indexes of volumes and storage pools. Only `Cluster.apply` changes them.

Nothing here has to be released. A binding is a field of its allocation, and draws on its pool for
as long as that allocation lives and the volume still has a request.
"""

from collections.abc import Hashable, Iterator
from typing import TypeAlias, TypeVar

from msgspec.structs import replace

from schedsvc.model.allocation import Allocation
from schedsvc.model.volume import StoragePool, Volume
from schedsvc.state.ledger import Ledger
from schedsvc.state.maps import EMPTY, Index, link, unlink
from schedsvc.state.trail import extend_trail

K = TypeVar("K", bound=Hashable)
J = TypeVar("J", bound=Hashable)

Anchor: TypeAlias = tuple[str, str, str]
"""A storage class, and the key and value of a node label. See `anchors_of`."""
Draw: TypeAlias = tuple[str, int]
"""A volume's key, and the bytes that it is to take from a pool."""

NODE_NAME = ""
"""Stands for a node's name among the keys of its labels, none of which is empty."""
ANY_NODE = (NODE_NAME, "")


def anchors_of(pool: StoragePool) -> set[Anchor]:
    """Labels of which every node that reaches the pool has one, or else `ANY_NODE`."""
    labels: set[tuple[str, str]] = set() if pool.node_affinity else {ANY_NODE}
    for term in pool.node_affinity:
        names = [(NODE_NAME, name) for name in term.names]
        labels.update(names or term.selector.anchors() or [ANY_NODE])
    return {(pool.storage_class, *label) for label in labels}


def label_keys_of(pool: StoragePool) -> set[str]:
    """All that decides whether a node reaches the pool."""
    keys = {each.key for term in pool.node_affinity for each in term.selector.requirements}
    by_name = any(term.names or term.excluded_names for term in pool.node_affinity)
    return keys | {NODE_NAME} if by_name else keys


def draws_of(allocation: Allocation, volume: Volume | None) -> Iterator[tuple[str, Draw]]:
    """What one of an allocation's volumes draws, if anything, and from which pool."""
    if volume is not None and volume.request is not None:
        for binding in allocation.volumes:
            if binding.volume == volume.name:
                yield binding.pool, (volume.key, volume.request.size_bytes)


def count_user(cluster: Ledger, allocation: Allocation, sign: int) -> None:
    """Adds an allocation that has volumes to the indexes, or takes it out."""
    for key in allocation.task.shape.volume_keys:
        if sign > 0:
            cluster.volume_users = link(cluster.volume_users, key, allocation.id, allocation)
        else:
            cluster.volume_users = unlink(cluster.volume_users, key, allocation.id)
        _count_draws(cluster, allocation, cluster.volumes.get(key), sign)


def from_volume(cluster: Ledger, old: Volume | None, new: Volume | None) -> None:
    volume = new or old
    assert volume is not None
    nodes = set()
    for user in cluster.volume_users.get(volume.key, EMPTY).values():
        _count_draws(cluster, user, old, -1)
        _count_draws(cluster, user, new, 1)
        nodes.add(user.node)
    # The table counts attachments by node, and looks again only at a node with a new state.
    for name in nodes:
        if state := cluster.nodes.get(name):
            cluster.nodes = cluster.nodes.set(name, replace(state))
            cluster.trail = extend_trail(cluster.trail, name)


def from_storage_pool(cluster: Ledger, old: StoragePool | None, new: StoragePool | None) -> None:
    if old is not None:
        for anchor in anchors_of(old):
            cluster.pools_by_anchor = unlink(cluster.pools_by_anchor, anchor, old.name)
        _count_label_keys(cluster, old, -1)
    if new is not None:
        for anchor in anchors_of(new):
            cluster.pools_by_anchor = link(cluster.pools_by_anchor, anchor, new.name, new)
        _count_label_keys(cluster, new, 1)


def _count_label_keys(cluster: Ledger, pool: StoragePool, sign: int) -> None:
    for key in label_keys_of(pool):
        cluster.pool_label_keys = _counted(cluster.pool_label_keys, pool.storage_class, key, sign)


def _count_draws(cluster: Ledger, user: Allocation, volume: Volume | None, sign: int) -> None:
    for pool, draw in draws_of(user, volume):
        cluster.pool_draws = _counted(cluster.pool_draws, pool, draw, sign)


def _counted(index: "Index[K, J, int]", outer: K, inner: J, sign: int) -> "Index[K, J, int]":
    count = index.get(outer, EMPTY).get(inner, 0) + sign
    return link(index, outer, inner, count) if count else unlink(index, outer, inner)
