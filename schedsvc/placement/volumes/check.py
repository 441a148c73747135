"""Whether a node can reach, get storage for and attach a task's volumes.

The rule is a list of small checks, drawn up from the volumes as they are at the moment. Those that
no eviction can mend come first.
"""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from schedsvc.model.allocation import Allocation, Presence
from schedsvc.model.nomination import ANYTHING, Obstacle
from schedsvc.model.rejection import Rejection, Remedy
from schedsvc.model.selector import Selector
from schedsvc.model.task import NodeTerm, Shape
from schedsvc.model.volume import Access, StorageRequest, Volume
from schedsvc.placement.plugin import Check, Failures, RoomCheck, one_of
from schedsvc.placement.plugins.node_affinity import selected_nodes
from schedsvc.placement.traits import OF_NODE_FACTS, OF_ROOM, ClusterEvent, Traits
from schedsvc.placement.volumes.attachments import Attachment, AttachSlots, volumes_of
from schedsvc.placement.volumes.bindings import Unmade
from schedsvc.placement.volumes.matching import match
from schedsvc.placement.volumes.storage import Storage, reaches, times_met
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon
from schedsvc.state.maps import EMPTY
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Ints

_PLUGIN = "volumes"
_CONTESTED = Traits(reads_labels=False, relents_on=ClusterEvent.DEPARTURE)
_TIMES: dict[Horizon, tuple[Presence | None, ...]] = {
    Horizon.NOW: (Presence.NOW, Presence.LATER),
    Horizon.LATER: (Presence.LATER,),
    Horizon.EMPTY: (None,),
}
"""The times at which a task must fit beside the work that is present."""


def volumes(shape: Shape, horizon: Horizon) -> Check | None:
    return _Volumes(shape, horizon) if shape.volumes else None


class _Volumes(Check):
    """All that a task's volumes ask of a node."""

    def __init__(self, shape: Shape, horizon: Horizon) -> None:
        self._keys, self._horizon = shape.volume_keys, horizon

    def precheck(self, cluster: Cluster) -> Rejection | None:
        for key in self._keys:
            volume = cluster.volumes.get(key)
            if volume is None:
                phrase = f"volume {key} was not found"
                return Rejection(_PLUGIN, "volume_not_found", phrase, key, Remedy.TIME)
            if volume.unavailable_reason:
                phrase = f"volume {key} is unavailable: {volume.unavailable_reason}"
                return Rejection(_PLUGIN, "volume_unavailable", phrase, key, Remedy.TIME)
        return None

    def reject(self, cluster: Cluster, node: NodeState) -> Rejection | None:
        rejections = (part.reject(cluster, node) for part in self._parts(cluster))
        return self.precheck(cluster) or next(filter(None, rejections), None)

    def failures(self, cluster: Cluster) -> Failures:
        if cause := self.precheck(cluster):
            return [(cause, np.ones(len(cluster.table()), np.bool_))]
        return [failure for part in self._parts(cluster) for failure in part.failures(cluster)]

    def planning_traits(self, cluster: Cluster) -> Traits:
        if self._horizon is Horizon.EMPTY:
            return OF_NODE_FACTS
        known = [volume for key in self._keys if (volume := cluster.volumes.get(key))]
        if any(volume.request or volume.access is not Access.SHARED for volume in known):
            return _CONTESTED
        return OF_ROOM if any(volume.driver for volume in known) else OF_NODE_FACTS

    def names_used(self) -> Iterable[str]:
        return self._keys

    def anonymized(self, cluster: Cluster, shape: Shape, shared: Container[str]) -> Shape:
        own = {each.key: replace(each, name="", revision=0) for each in self._own(cluster, shared)}
        return replace(shape, volumes=tuple(sorted(repr(own.get(key, key)) for key in self._keys)))

    def most_per_node(self, cluster: Cluster, shared: Container[str]) -> Iterable[Ints]:
        own = self._own(cluster, shared)
        for requests in Unmade(cluster, own, self._horizon).unbound.values():
            yield times_met(cluster, tuple(requests.values()), self._horizon)
        for driver, count in Counter(volume.driver for volume in own if volume.driver).items():
            for when in _TIMES[self._horizon]:
                yield AttachSlots(driver, when).free_by_row(cluster.table()) // count

    def _own(self, cluster: Cluster, shared: Container[str]) -> list[Volume]:
        """The volumes that no other task has or could have. One with a handle may have an alias."""
        keys = (key for key in self._keys if key not in shared and key not in cluster.volume_users)
        return [
            volume for key in keys if (volume := cluster.volumes.get(key)) and not volume.handle
        ]

    def in_the_way(self, cluster: Cluster, node: NodeState) -> Iterable[Allocation]:
        if self.precheck(cluster):
            return ()
        failed = (part for part in self._parts(cluster) if part.reject(cluster, node))
        return {
            each.id: each for part in failed for each in part.in_the_way(cluster, node)
        }.values()

    def obstacle(self, cluster: Cluster, node: NodeState) -> Obstacle:
        if self.precheck(cluster):
            return ANYTHING
        failed = (part for part in self._parts(cluster) if part.reject(cluster, node))
        return next(failed).obstacle(cluster, node)

    def _parts(self, cluster: Cluster) -> Iterator[Check]:
        """Only for a task that has passed `precheck`."""
        mounted = [cluster.volumes[key] for key in self._keys]
        yield from (_Reach.of_volume(volume) for volume in mounted if volume.node_affinity)
        unmade = Unmade(cluster, mounted, self._horizon)
        yield from (_Reach.of_pool(cluster, pool) for pool in unmade.bound.values())
        for requests in unmade.unbound.values():
            yield _Requests(tuple(requests.values()), self._horizon)
        if self._horizon is not Horizon.EMPTY:
            for volume in mounted:
                if volume.access is not Access.SHARED and volume.key in cluster.volume_users:
                    yield _Exclusive(cluster, volume, self._horizon)
        for driver in sorted({volume.driver for volume in mounted if volume.driver}):
            wanted = frozenset(volume.attachment for volume in mounted if volume.driver == driver)
            for when in _TIMES[self._horizon]:
                yield _AttachLimit(AttachSlots(driver, when), wanted)


class _Reach(Check):
    """The node must match one of some terms."""

    def __init__(self, terms: tuple[NodeTerm, ...], rejection: Rejection) -> None:
        self._terms, self._rejection = terms, rejection

    @staticmethod
    def of_volume(volume: Volume) -> "_Reach":
        phrase = f"out of reach of volume {volume.key}"
        rejection = Rejection(_PLUGIN, "volume_out_of_reach", phrase, volume.key)
        return _Reach(volume.node_affinity, rejection)

    @staticmethod
    def of_pool(cluster: Cluster, name: str) -> "_Reach":
        """If the pool is gone, no node passes until its manager says where the volume was made."""
        pool = cluster.storage_pools.get(name)
        phrase = f"out of reach of storage pool {name}"
        rejection = Rejection(_PLUGIN, "storage_out_of_reach", phrase, name, Remedy.TIME)
        return _Reach(pool.node_affinity if pool else (NodeTerm(),), rejection)

    def reject(self, cluster: Cluster, node: NodeState) -> Rejection | None:
        return None if reaches(node, self._terms) else self._rejection

    def failures(self, cluster: Cluster) -> Failures:
        yield self._rejection, ~selected_nodes(cluster.table(), Selector(), self._terms)

    def in_the_way(self, cluster: Cluster, node: NodeState) -> Iterable[Allocation]:
        return ()


class _Requests(Check):
    """The pools that the node reaches must meet these requests, which are of one class."""

    def __init__(self, requests: tuple[StorageRequest, ...], horizon: Horizon) -> None:
        self._requests, self._horizon = requests, horizon
        self._class = name = requests[0].storage_class
        phrase = f"insufficient storage of class {name}" if name else "insufficient storage"
        self._rejection = Rejection(_PLUGIN, "insufficient_storage", phrase, name, Remedy.TIME)

    def reject(self, cluster: Cluster, node: NodeState) -> Rejection | None:
        offers = Storage.of(cluster, self._class, self._horizon).offers(node)
        return self._rejection if match(self._requests, offers) is None else None

    def failures(self, cluster: Cluster) -> Failures:
        yield self._rejection, np.equal(times_met(cluster, self._requests, self._horizon), 0)

    def in_the_way(self, cluster: Cluster, node: NodeState) -> Iterable[Allocation]:
        return ()  # A volume outlives its task, so an eviction frees no storage.


class _Exclusive(Check):
    """A volume that serves one task or one node must have no user that rules this node out."""

    def __init__(self, cluster: Cluster, volume: Volume, horizon: Horizon) -> None:
        self._users: Sequence[Allocation] = [
            user
            for user in cluster.volume_users.get(volume.key, EMPTY).values()
            if horizon is Horizon.NOW or user.presence & Presence.LATER
        ]
        self._shared_on_node = volume.access is Access.ONE_NODE
        where = "on another node" if self._shared_on_node else "by another task"
        phrase = f"volume {volume.key} in use {where}"
        self._rejection = Rejection(_PLUGIN, "volume_in_use", phrase, volume.key, Remedy.EVICTION)

    def reject(self, cluster: Cluster, node: NodeState) -> Rejection | None:
        rivals = [user.task.key for user in self.in_the_way(cluster, node)]
        return self._rejection.because(min(rivals)) if rivals else None

    def failures(self, cluster: Cluster) -> Failures:
        if nodes := {user.node for user in self._users}:
            passing = nodes if self._shared_on_node and len(nodes) == 1 else ()
            yield self._rejection, ~cluster.table().named(passing)

    def in_the_way(self, cluster: Cluster, node: NodeState) -> Iterable[Allocation]:
        return [u for u in self._users if not (self._shared_on_node and u.node == node.name)]

    def obstacle(self, cluster: Cluster, node: NodeState) -> Obstacle:
        return one_of(self.in_the_way(cluster, node))


class _AttachLimit(RoomCheck):
    """The node must have a slot for each volume of one driver that is not attached yet."""

    def __init__(self, slots: AttachSlots, wanted: frozenset[Attachment]) -> None:
        self._slots, self._wanted = slots, wanted
        phrase = f"volume limit of {slots.driver} reached"
        remedy = Remedy.NONE if slots.when is None else Remedy.EVICTION
        self._rejection = Rejection(_PLUGIN, "volume_limit_reached", phrase, slots.driver, remedy)

    def reject(self, cluster: Cluster, node: NodeState) -> Rejection | None:
        shortage = self._slots.shortage(cluster, node, self._wanted)
        return self._rejection.short(*shortage) if shortage else None

    def failures(self, cluster: Cluster) -> Failures:
        yield self._rejection, self._slots.short_rows(cluster.table(), self._wanted)

    def in_the_way(self, cluster: Cluster, node: NodeState) -> Iterable[Allocation]:
        driver = self._slots.driver
        return [
            each for each in node.allocations.values() if any(volumes_of(cluster, each, driver))
        ]
