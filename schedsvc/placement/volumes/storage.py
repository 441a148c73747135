"""The storage that nodes reach, and the nodes on which a task's requests can be met."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from immutables import Map

from schedsvc.model.task import NodeTerm
from schedsvc.model.volume import StoragePool, StorageRequest
from schedsvc.placement.plugins.node_affinity import term_mask
from schedsvc.placement.volumes.matching import StorageOffer, most_matches
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon
from schedsvc.state.maps import EMPTY, Index
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Ints, NodeTable, RowView
from schedsvc.state.volumes import ANY_NODE, NODE_NAME, Anchor, Draw

_MAX_POOLS_FOLLOWED = 256
"""When more pools than this have changed, it is cheaper to judge every node again."""


def reaches(node: NodeState, terms: tuple[NodeTerm, ...]) -> bool:
    return not terms or any(term.matches(node.name, node.labels) for term in terms)


class Storage(NamedTuple):
    """A snapshot of the pools of one class."""

    storage_class: str
    label_keys: tuple[str, ...]
    """Nodes that agree on these labels reach the same pools."""
    pools: "Map[str, StoragePool]"
    by_anchor: "Index[Anchor, str, StoragePool]"
    draws: "Index[str, Draw, int]"

    @staticmethod
    def of(cluster: Cluster, storage_class: str, horizon: Horizon) -> "Storage":
        """Work that is stopping keeps its draws, as its manager may have made the volumes."""
        keys = tuple(sorted(cluster.pool_label_keys.get(storage_class, EMPTY)))
        draws = EMPTY if horizon is Horizon.EMPTY else cluster.pool_draws
        return Storage(storage_class, keys, cluster.storage_pools, cluster.pools_by_anchor, draws)

    def offers(self, node: NodeState) -> list[StorageOffer]:
        """The pools that the node reaches, without indivisible ones that are taken."""
        nearby: dict[str, StoragePool] = {}
        for key, value in (ANY_NODE, *_site(self.label_keys, node)):
            nearby.update(self.by_anchor.get((self.storage_class, key, value), EMPTY).items())
        return [
            StorageOffer(pool, self._room(pool))
            for pool in nearby.values()
            if reaches(node, pool.node_affinity)
            and not (pool.indivisible and pool.name in self.draws)
        ]

    def _room(self, pool: StoragePool) -> float:
        if pool.free_bytes is None:
            return math.inf
        return pool.free_bytes - sum(size for _, size in self.draws.get(pool.name, EMPTY))

    def changed_since(self, earlier: "Storage") -> Iterator[StoragePool]:
        """The old and new versions of the pools whose offers may differ."""
        names = _differing(self.pools, earlier.pools) | _differing(self.draws, earlier.draws)
        for name in names:
            old, new = earlier.pools.get(name), self.pools.get(name)
            if old is not new or (new and (new.indivisible or new.free_bytes is not None)):
                yield from (p for p in {old, new} if p and p.storage_class == self.storage_class)


def _site(label_keys: Sequence[str], node: NodeState) -> tuple[tuple[str, str], ...]:
    labels = node.labels
    return tuple(
        (key, node.name if key == NODE_NAME else labels[key])
        for key in label_keys
        if key == NODE_NAME or key in labels
    )


def _differing(one: Mapping[str, Any], other: Mapping[str, Any]) -> set[str]:
    if one is other:
        return set()
    changed = {key for key, value in one.items() if other.get(key) is not value}
    return changed.union(key for key in other if key not in one)


def times_met(cluster: Cluster, requests: tuple[StorageRequest, ...], horizon: Horizon) -> Ints:
    """`most_matches` of some requests, all of one class, for each row."""
    storage, table = Storage.of(cluster, requests[0].storage_class, horizon), cluster.table()
    key = ("storage", requests, horizon is Horizon.EMPTY)
    view = table.view(key, lambda: _TimesMet(requests, storage))
    view.follow(table, storage)
    return view.values


class _TimesMet(RowView):
    """How often some requests could be met on each node. Tasks that ask for the same share it,
    whatever their volumes are named, and a change costs the nodes that reach its pool."""

    static = True

    def __init__(self, requests: tuple[StorageRequest, ...], storage: Storage) -> None:
        self._requests, self._storage = requests, storage

    def build(self, table: NodeTable) -> None:
        self.values = np.zeros(len(table), np.int64)
        self.update(table, range(len(table)))

    def update(self, table: NodeTable, rows: Collection[int]) -> None:
        storage, stale = self._storage, np.fromiter(rows, np.int64)
        keys = storage.label_keys
        sites = table.classes(("site", keys), lambda node: _site(keys, node), static=True).values
        _, firsts, positions = np.unique(sites[stale], return_index=True, return_inverse=True)
        counts = [
            most_matches(self._requests, storage.offers(table.states[row]))
            for row in stale[firsts].tolist()
        ]
        self.values[stale] = np.array(counts, np.int64)[positions]

    def follow(self, table: NodeTable, storage: Storage) -> None:
        """Catch up on the pools."""
        changed = list(storage.changed_since(self._storage))
        self._storage = storage
        if len(changed) > _MAX_POOLS_FOLLOWED or not all(pool.node_affinity for pool in changed):
            self.build(table)
        elif changed:
            masks = [term_mask(table, term) for pool in changed for term in pool.node_affinity]
            self.update(table, np.flatnonzero(np.logical_or.reduce(masks)).tolist())
