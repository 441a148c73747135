"""Which model of device work gets when it accepts several, and quotas name models.

It goes where its own quota covers it, and then where it leaves what other queues are guaranteed.
Each such *wish* is a list of bounds. Unlike a limit, it is given up if no room meets it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from immutables import Map

from schedsvc.model.device import DeviceGrant
from schedsvc.model.quota_key import amount_of, driver_of, parts_of, promised
from schedsvc.model.rejection import Rejection
from schedsvc.model.task import Terms
from schedsvc.model.workload import Queue
from schedsvc.placement.affordability import Affordable, grants_within, prices_of, unmet_demand
from schedsvc.placement.compiled_task import CompiledTask
from schedsvc.placement.devices.demand import Demand
from schedsvc.placement.entitlement import quota_of
from schedsvc.placement.plugin import Check
from schedsvc.placement.quota import Bound, BoundKind, bounds_of
from schedsvc.placement.supply import device_supply
from schedsvc.state.cluster import Cluster
from schedsvc.state.node_state import NodeState
from schedsvc.state.queue_use import NO_USE
from schedsvc.state.table import Mask


class Unwanted(NamedTuple):
    """The nodes whose model some work should do without."""

    rows: Mask
    is_entitled: bool
    """Its quota covers it on the others."""


def preferred_node(
    cluster: Cluster,
    compiled: CompiledTask,
    terms: Terms,
    best: Callable[[tuple[Check, ...]], NodeState | None],
) -> NodeState | None:
    """`best` gives the best node that also passes some more checks."""
    node = best(())
    if node is None or (demand := _open_demand(cluster, compiled, terms)) is None:
        return node
    kept = bounds_of(cluster, terms)
    for wish in _wishes(cluster, terms):
        check = Affordable(compiled, demand, _always([*kept, *wish]))
        if other := (best((check,)) if check.reject(cluster, node) else node):
            node, kept = other, [*kept, *wish]
    return node


def preferred_grants(
    cluster: Cluster,
    compiled: CompiledTask,
    terms: Terms,
    node: NodeState,
    grants: tuple[DeviceGrant, ...],
) -> tuple[DeviceGrant, ...]:
    """These grants, or on a node with several models, better ones within the same bounds."""
    if not _model_quotas(cluster.queues).by_parent:
        return grants
    if len({device.model for each in node.node.device_lists for device in each.devices}) < 2:
        return grants
    if _open_demand(cluster, compiled, terms) is None:
        return grants
    kept = bounds_of(cluster, terms)
    for wish in _wishes(cluster, terms):
        others = grants_within(cluster, compiled, node, [*kept, *wish], grants)
        if not isinstance(others, Rejection):
            grants, kept = others, [*kept, *wish]
    return grants


def unwanted_nodes(
    cluster: Cluster, compiled: CompiledTask, terms: Terms, count: int
) -> Unwanted | None:
    """For so many such tasks together, whatever runs there now. None if any node will do."""
    if (demand := _open_demand(cluster, compiled, terms)) is None:
        return None
    prices = prices_of(cluster, demand)
    offered = {
        code: p for code in np.unique(prices.values).tolist() if (p := prices.distinct[code])
    }
    charges = {code: {name: n * count for name, n in price} for code, price in offered.items()}
    wanted, is_entitled = set(charges), False
    for wish in _wishes(cluster, terms):
        if met := {c for c in wanted if not any(each.is_passed_by(charges[c]) for each in wish)}:
            wanted = met
            is_entitled |= wish[0].kind is BoundKind.QUOTA
    others = list(charges.keys() - wanted)
    return Unwanted(np.isin(prices.values, others), is_entitled) if others else None


def has_choice_of_models(cluster: Cluster, compiled: CompiledTask, terms: Terms) -> bool:
    """If not, quotas have no say in which node or devices the task gets."""
    return _open_demand(cluster, compiled, terms) is not None


def _always(bounds: Sequence[Bound]) -> Callable[[Cluster], Sequence[Bound]]:
    return lambda _: bounds


def _open_demand(cluster: Cluster, compiled: CompiledTask, terms: Terms) -> Demand | None:
    """What the task asks for, if there is a choice of models that some quota minds."""
    if terms.critical or not _model_quotas(cluster.queues).by_parent:
        return None
    if (demand := unmet_demand(cluster, compiled.shape)) is None:
        return None
    prices = prices_of(cluster, demand).distinct
    return demand if None in prices or sum(map(bool, prices)) > 1 else None


def _wishes(cluster: Cluster, terms: Terms) -> Iterator[list[Bound]]:
    """The weightiest first."""
    supply, lineage = device_supply(cluster), cluster.lineage(terms.queue)
    for queue in reversed(lineage):
        if bounds := _within_quota(cluster, queue, supply):
            yield bounds
    for key, owed in sorted(_owed_to_others(cluster, lineage).items()):
        most = amount_of(key, supply)
        left = most - _used_in_all(cluster, key) - owed
        yield [Bound(BoundKind.GUARANTEE, terms.queue, key, most, left)]


def _within_quota(cluster: Cluster, queue: str, supply: Mapping[str, int]) -> list[Bound]:
    """What is left of its quotas of devices, and none of the models that they leave out."""
    quota, used = quota_of(cluster, queue), cluster.queue_use.get(queue, NO_USE).used
    bounds = []
    for key, most in quota:
        if drivers := sorted({driver_of(part) for part in parts_of(key)} & supply.keys()):
            bounds.append(Bound(BoundKind.QUOTA, queue, key, most, most - amount_of(key, used)))
            bounds += (Bound(BoundKind.QUOTA, queue, each, 0, 0, exempt=quota) for each in drivers)
    return bounds


def _owed_to_others(cluster: Cluster, lineage: Sequence[str]) -> Mapping[str, int]:
    """By key: the unused quotas of models, of the queues that such work is compared with."""
    by_parent, owed = _model_quotas(cluster.queues).by_parent, Counter[str]()
    for own, parent in zip(("", *lineage), (*lineage, ""), strict=True):
        for queue, key, amount in by_parent.get(parent, ()):
            unused = amount - amount_of(key, cluster.queue_use.get(queue, NO_USE).used)
            if unused > 0 and queue != own:
                owed[key] += unused
    return owed


def _used_in_all(cluster: Cluster, key: str) -> int:
    nested = _model_quotas(cluster.queues).nested
    return sum(
        [amount_of(key, use.used) for name, use in cluster.queue_use.items() if name not in nested]
    )


class _ModelQuotas(NamedTuple):
    """What follows from the queues' definitions alone."""

    by_parent: Mapping[str, Sequence[tuple[str, str, int]]]
    """A queue, a key that names a model, and how much of that the queue is guaranteed."""
    nested: frozenset[str]
    """The queues that have a parent."""


@lru_cache(maxsize=4)
def _model_quotas(queues: "Map[str, Queue]") -> _ModelQuotas:
    keys = {key for each in queues.values() for key, _ in each.quota if driver_of(key) != key}
    by_parent = defaultdict(list)
    for queue in queues.values():
        for key in keys if queue.quota else ():
            if amount := promised(key, queue.quota):
                by_parent[queue.parent].append((queue.name, key, amount))
    nested = frozenset(name for name, queue in queues.items() if queue.parent)
    return _ModelQuotas(dict(by_parent), nested)
