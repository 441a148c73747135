"""Whether work is within its queue's quota, as seen from another queue.

Two queues are compared by their *sides*: their ancestors just below the point where their paths
from the root part. The work of a queue that has queues below it is one more side beside those, and
has no quota.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from schedsvc.model.base import Amounts
from schedsvc.model.quota_key import amount_of, amount_outside, parts_of
from schedsvc.placement.supply import device_supply
from schedsvc.state.cluster import Cluster
from schedsvc.state.queue_use import NO_USE

OWN_WORK = "\nown"
"""After a queue's name: the work that names this very queue, and none below it."""


def path_of(cluster: Cluster, queue: str) -> tuple[str, ...]:
    """The sides that a queue's work belongs to, from the top down."""
    return (*reversed(cluster.lineage(queue)), queue + OWN_WORK)


def sides_of(cluster: Cluster, queue: str, other: str) -> tuple[str, str]:
    """Of two different queues."""
    pairs = zip(path_of(cluster, queue), path_of(cluster, other), strict=False)
    return next(pair for pair in pairs if pair[0] != pair[1])


def quota_of(cluster: Cluster, side: str) -> Amounts:
    return queue.quota if (queue := cluster.queues.get(side)) else ()


class Guarantee(NamedTuple):
    """What one side's quota is worth against another side, in one state."""

    quota: Amounts
    used: Mapping[str, int]
    reserved_devices: tuple[str, ...] = ()
    """The other side's keys for devices. Those do not ride along on this side's quota."""

    def keys_covering(self, charge: Mapping[str, int]) -> tuple[str, ...]:
        """The keys that decide whether such work is entitled. Without any, it is borrowed."""
        if any(amount_outside(key, self.quota, charge) for key in self.reserved_devices):
            return ()
        return tuple(key for key, _ in self.quota if amount_of(key, charge))

    def excess(self) -> dict[str, int]:
        """How far the side is over its quota, by key. Below 0 is under it."""
        return {key: amount_of(key, self.used) - most for key, most in self.quota}

    def leaves_borrowed(self, charge: Mapping[str, int]) -> bool:
        """Whether work that runs with such a charge is borrowed."""
        keys, excess = self.keys_covering(charge), self.excess()
        return not keys or any(excess[key] > 0 for key in keys)

    def entitles(self, charge: Mapping[str, int], freed: Mapping[str, int] | None = None) -> bool:
        """Whether new work stays within the quota, once own victims have `freed` some."""
        keys, excess = self.keys_covering(charge), self.excess()
        return bool(keys) and all(
            excess[key] + amount_of(key, charge) - amount_of(key, freed or {}) <= 0 for key in keys
        )


def guarantee_of(cluster: Cluster, side: str, against: str) -> Guarantee:
    quota = quota_of(cluster, side)
    foreign = dict(quota_of(cluster, against)).keys() - dict(quota).keys() if quota else ()
    used = cluster.queue_use.get(side, NO_USE).used
    return Guarantee(quota, used, device_keys(cluster, foreign) if foreign else ())


def device_keys(cluster: Cluster, keys: Iterable[str]) -> tuple[str, ...]:
    """Those of these keys that count devices."""
    devices = device_supply(cluster).keys()
    return tuple(sorted(key for key in keys if not devices.isdisjoint(parts_of(key))))


def is_entitled(cluster: Cluster, queue: str, charge: Mapping[str, int], against: str) -> bool:
    """Whether new work of one queue is entitled against another. The charge is by base name."""
    if queue == against:
        return False
    return guarantee_of(cluster, *sides_of(cluster, queue, against)).entitles(charge)
