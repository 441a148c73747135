"""Which pool each of a task's volumes is made from."""

from collections.abc import Iterable

from schedsvc.model.allocation import Allocation
from schedsvc.model.rejection import Rejection, Remedy
from schedsvc.model.task import Shape
from schedsvc.model.volume import StorageRequest, Volume, VolumeBinding
from schedsvc.placement.volumes.matching import match
from schedsvc.placement.volumes.storage import Storage
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon
from schedsvc.state.maps import EMPTY
from schedsvc.state.volumes import draws_of

STORAGE_GONE = Rejection(
    "volumes", "storage_gone", "the storage that was chosen is gone", remedy=Remedy.TIME
)


class Unmade:
    """Those of a task's volumes that still have a request."""

    def __init__(self, cluster: Cluster, volumes: Iterable[Volume], horizon: Horizon) -> None:
        self.bound: dict[str, str] = {}
        """The pools of those that another allocation has had bound, by the volume's name."""
        self.unbound: dict[str, dict[str, StorageRequest]] = {}
        """The requests of the others, by storage class and then by the volume's name."""
        for volume in volumes:
            if (request := volume.request) is None:
                continue
            if horizon is not Horizon.EMPTY and (pool := _pool_of(cluster, volume)):
                self.bound[volume.name] = pool
            else:
                self.unbound.setdefault(request.storage_class, {})[volume.name] = request


def _pool_of(cluster: Cluster, volume: Volume) -> str | None:
    """Every user that has a binding has the same one."""
    users = cluster.volume_users.get(volume.key, EMPTY).values()
    return next((pool for user in users for pool, _ in draws_of(user, volume)), None)


def _unmade(cluster: Cluster, shape: Shape) -> Unmade:
    return Unmade(cluster, (cluster.volumes[key] for key in shape.volume_keys), Horizon.NOW)


def bind_volumes(cluster: Cluster, shape: Shape, node: str) -> tuple[VolumeBinding, ...]:
    """The bindings of a task that the volume rule has passed on this node."""
    unmade = _unmade(cluster, shape)
    pools = dict(unmade.bound)
    for storage_class, requests in unmade.unbound.items():
        offers = Storage.of(cluster, storage_class, Horizon.NOW).offers(cluster.nodes[node])
        chosen = match(list(requests.values()), offers)
        assert chosen is not None
        pools.update(zip(requests, chosen, strict=True))
    return tuple(VolumeBinding(*pair) for pair in sorted(pools.items()))


def broken_binding(cluster: Cluster, allocation: Allocation) -> Rejection | None:
    """Whether the pools that were chosen for waiting work no longer serve it. The allocation must
    be out of the cluster, and have passed the volume rule."""
    if not allocation.task.shape.volumes:
        return None
    unmade = _unmade(cluster, allocation.task.shape)
    chosen = {binding.volume: binding.pool for binding in allocation.volumes}
    if any(chosen.get(name) != pool for name, pool in unmade.bound.items()):
        return STORAGE_GONE
    for storage_class, requests in unmade.unbound.items():
        storage = Storage.of(cluster, storage_class, Horizon.NOW)
        offers = storage.offers(cluster.nodes[allocation.node])
        for pool in {chosen.get(name) for name in requests}:
            served = [request for name, request in requests.items() if chosen.get(name) == pool]
            if match(served, [offer for offer in offers if offer.pool.name == pool]) is None:
                return STORAGE_GONE
    return None
