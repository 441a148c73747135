"""The bounds that queues set on new work. They bind every path that places it.

A limit caps a queue's use, and a user limit that of each of its users. Preemptible work may pass
a quota, because it can be evicted again. Non-preemptible work may not, and where its own quota is
silent about a device, or less specific than another queue's, it must leave enough for that queue.
"""

import enum
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from immutables import Map

from schedsvc.model.base import Amounts
from schedsvc.model.device import DeviceGrant
from schedsvc.model.quota_key import (
    amount_of,
    amount_outside,
    device_amounts,
    includes,
    is_model,
    parts_of,
    promised,
)
from schedsvc.model.rejection import APPLIER, Rejection, Remedy
from schedsvc.model.task import Shape, Terms
from schedsvc.model.workload import Queue
from schedsvc.placement.supply import device_supply, unit_of
from schedsvc.state.cluster import Cluster
from schedsvc.state.queue_use import NO_USE


class BoundKind(enum.Enum):
    """What sets a bound. The value is the code of its rejection."""

    LIMIT = "queue_limit_exceeded"
    USER_LIMIT = "user_limit_exceeded"
    QUOTA = "queue_quota_exceeded"
    GUARANTEE = "guaranteed_to_others"


class Bound(NamedTuple):
    """How much of one key some work may have, and how much of that is left."""

    kind: BoundKind
    queue: str
    key: str
    most: int
    left: int
    """Below 0 if reported work has passed the bound, or it was lowered."""
    user: str = ""
    exempt: Amounts = ()
    """A quota: what its keys count is not counted here."""

    def needed(self, charge: Mapping[str, int]) -> int:
        if self.exempt:
            return amount_outside(self.key, self.exempt, charge)
        return amount_of(self.key, charge)

    def is_passed_by(self, charge: Mapping[str, int]) -> bool:
        return self.needed(charge) > max(self.left, 0)

    @property
    def yields_to_eviction(self) -> bool:
        """The other kinds count only work that cannot be evicted."""
        return self.kind in (BoundKind.LIMIT, BoundKind.USER_LIMIT)

    def is_eased_by(self, cluster: Cluster, victim: Terms) -> bool:
        """Whether evicting work on these terms gives back what the key counts of it."""
        return (
            self.yields_to_eviction
            and self.user in ("", victim.user)
            and self.queue in cluster.lineage(victim.queue)
        )

    def rejection(self, cluster: Cluster, charge: Mapping[str, int]) -> Rejection:
        key, queue, needed = self.key, self.queue, self.needed(charge)
        phrase = {
            BoundKind.LIMIT: f"over the {key} limit of queue {queue}",
            BoundKind.USER_LIMIT: f"over the {key} limit of user {self.user} in queue {queue}",
            BoundKind.QUOTA: f"over the {key} quota of queue {queue}",
            BoundKind.GUARANTEE: f"non-preemptible, and other queues are guaranteed the {key}",
        }[self.kind]
        remedy = Remedy.EVICTION if self.yields_to_eviction else Remedy.TIME
        return Rejection(
            APPLIER,
            self.kind.value,
            phrase,
            key,
            remedy if needed <= self.most else Remedy.NONE,
            unit=unit_of(cluster, key),
        ).short(needed, self.left)


def queue_refusal(cluster: Cluster, terms: Terms) -> Rejection | None:
    """Why its queue takes no such work, however much room there is."""
    if not cluster.has_queue(terms.queue):
        phrase = f"queue {terms.queue} does not exist"
        return Rejection(APPLIER, "queue_not_found", phrase, terms.queue, Remedy.TIME)
    for name in cluster.lineage(terms.queue) if terms.max_runtime_ms else ():
        most_ms = cluster.queues[name].max_runtime_ms if name in cluster.queues else None
        if most_ms is not None and most_ms < (terms.max_runtime_ms or 0):
            phrase = f"it states a longer runtime than the {most_ms / 1000:,.10g} s of queue {name}"
            return Rejection(APPLIER, "max_runtime_exceeded", phrase, name)
    return None


def effective_priority(cluster: Cluster, terms: Terms) -> int:
    """The priority that work counts as having: its own, capped by its queue and those above."""
    priority, queue = terms.priority, cluster.queues.get(terms.queue)
    while queue is not None:
        if queue.max_priority is not None:
            priority = min(priority, queue.max_priority)
        queue = cluster.queues.get(queue.parent)
    return priority


def over_quota(cluster: Cluster, terms: Terms, charge: Mapping[str, int]) -> Rejection | None:
    """Why work on these terms cannot have this much more. The charge is by base name."""
    return first_passed(cluster, bounds_of(cluster, terms), charge)


def first_passed(
    cluster: Cluster, bounds: Sequence[Bound], charge: Mapping[str, int]
) -> Rejection | None:
    """Of the bounds that a charge passes, the one about which least can be done."""
    passed = [bound.rejection(cluster, charge) for bound in bounds if bound.is_passed_by(charge)]
    return min(passed, key=lambda rejection: rejection.remedy, default=None)


def bounds_of(cluster: Cluster, terms: Terms) -> list[Bound]:
    """All that binds new work on these terms, from its own queue upwards."""
    if not cluster.queues:
        return []
    bounds: list[Bound] = []
    lineage = cluster.lineage(terms.queue)
    within_quota = terms.non_preemptible and not terms.critical
    for queue in filter(None, map(cluster.queues.get, lineage)):
        use = cluster.queue_use.get(queue.name, NO_USE)
        if queue.limit:
            bounds += _caps(BoundKind.LIMIT, queue, queue.limit, use.used)
        if queue.user_limit and terms.user:
            used = use.by_user.get(terms.user, {})
            bounds += _caps(BoundKind.USER_LIMIT, queue, queue.user_limit, used, terms.user)
        if within_quota:
            bounds += _caps(BoundKind.QUOTA, queue, queue.quota, use.non_preemptible)
    if within_quota:
        # A queue's own work stands beside the queues below it, as one more without a quota.
        for own, parent in zip(("", *lineage), (*lineage, ""), strict=True):
            bounds += _guarantees(cluster, own, parent)
    return bounds


def _caps(
    kind: BoundKind, queue: Queue, caps: Amounts, used: Mapping[str, int], user: str = ""
) -> list[Bound]:
    return [Bound(kind, queue.name, key, n, n - amount_of(key, used), user) for key, n in caps]


def _guarantees(cluster: Cluster, own: str, parent: str) -> Iterator[Bound]:
    """The devices that non-preemptible work may take outside the quota of `own`, so that every
    queue under the same parent can still have its quota. A quota of any GPUs is no claim to the
    H100s that another queue is guaranteed."""
    holders = _quota_holders(cluster.queues).get(parent, ())
    keys = {key for each in holders if each.name != own for key, amount in each.quota if amount}
    if not keys:
        return
    supply, quota = device_supply(cluster), _quota_of(cluster, own)
    for key in sorted(keys):
        covering = [k for k, _ in quota if includes(k, key)]
        if supply.keys().isdisjoint(parts_of(key)) or any(includes(key, k) for k in covering):
            continue
        exempt = tuple(each for each in quota if each[0] not in covering)
        most = amount_of(key, supply)
        rooms = [most - _pinned_in_all(cluster, key)]
        rooms += (
            amount - amount_of(wider, _pinned(cluster, parent))
            for wider, amount in _quota_of(cluster, parent)
            if includes(wider, key)
        )
        left = min(rooms) - sum(_still_owed(cluster, each, key) for each in holders)
        yield Bound(BoundKind.GUARANTEE, own or parent, key, most, left, exempt=exempt)


@lru_cache(maxsize=4)
def _quota_holders(queues: "Map[str, Queue]") -> Mapping[str, Sequence[Queue]]:
    """The queues that have a quota, by parent."""
    holders = defaultdict(list)
    for queue in queues.values():
        if queue.quota:
            holders[queue.parent].append(queue)
    return dict(holders)


def _quota_of(cluster: Cluster, name: str) -> Amounts:
    return queue.quota if (queue := cluster.queues.get(name)) else ()


def _pinned(cluster: Cluster, queue: str) -> Mapping[str, int]:
    return cluster.queue_use.get(queue, NO_USE).non_preemptible


def _pinned_in_all(cluster: Cluster, key: str) -> int:
    return sum(
        amount_of(key, use.non_preemptible)
        for name, use in cluster.queue_use.items()
        if use.non_preemptible and len(cluster.lineage(name)) == 1
    )


def _still_owed(cluster: Cluster, queue: Queue, key: str) -> int:
    """The part of a queue's quota that its own non-preemptible work does not already hold."""
    pinned = _pinned(cluster, queue.name)
    within_quota = amount_of(key, pinned) - amount_outside(key, queue.quota, pinned)
    return max(promised(key, queue.quota) - within_quota, 0)


def quota_charge(cluster: Cluster, shape: Shape, grants: Sequence[DeviceGrant]) -> dict[str, int]:
    """What a task's queue would pay, by base name. A claim that is already paid for is free."""
    paid = set()
    for name, key in zip(shape.claims, shape.claim_keys, strict=True):
        footprint = cluster.claim_footprints.get(key)
        if footprint and footprint.queue is not None:
            paid.add(name)
    charge = Counter(dict(shape.resources))
    for name, amount in device_amounts([each for each in grants if each.claim not in paid]):
        charge[name] += amount
    return charge


def shown_use(cluster: Cluster, name: str, supply: Mapping[str, int]) -> dict[str, int]:
    used = cluster.queue_use.get(name, NO_USE).used
    return as_shown(used, cluster.queues.get(name) or Queue(name), supply)


def as_shown(amounts: Mapping[str, int], queue: Queue, supply: Mapping[str, int]) -> dict[str, int]:
    """Amounts by base name as a queue's status has them: by resource, by driver and by the queue's
    own keys. `supply` is the `device_supply`."""
    shown = {base: amount for base, amount in amounts.items() if not is_model(base, supply)}
    for key in queue.amount_keys:
        if amount := amount_of(key, amounts):
            shown[key] = amount
    return shown
