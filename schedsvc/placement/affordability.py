"""Keeps a task within its queue's bounds when its charge depends on which devices it gets.

A queue at its limit of H100s may still use an A10. So nodes are ruled out by what their devices
would cost, and on a node with several kinds of device those that cost too much are passed over.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace

from schedsvc.model.base import Amounts
from schedsvc.model.cards import DeviceLists
from schedsvc.model.device import WHOLE, DeviceGrant, DeviceKey, DeviceList
from schedsvc.model.memo import memo
from schedsvc.model.quota_key import device_amounts
from schedsvc.model.rejection import Rejection
from schedsvc.model.task import Shape, Terms
from schedsvc.placement.compiled_task import UNFIT, CompiledTask
from schedsvc.placement.devices.asks import Offer, offer_of
from schedsvc.placement.devices.claims import needs_of
from schedsvc.placement.devices.demand import Demand, Option
from schedsvc.placement.plugin import Check, Failures
from schedsvc.placement.quota import Bound, bounds_of, first_passed, quota_charge
from schedsvc.placement.traits import ClusterEvent, Traits
from schedsvc.state.cluster import Cluster
from schedsvc.state.device_room import inventory
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Classes, Mask


def grants_within(
    cluster: Cluster,
    compiled: CompiledTask,
    node: NodeState,
    bounds: Sequence[Bound],
    grants: tuple[DeviceGrant, ...],
) -> tuple[DeviceGrant, ...] | Rejection:
    """These grants if the bounds allow them, or else others on the same node that they do."""
    charge = quota_charge(cluster, compiled.shape, grants)
    refusal = first_passed(cluster, bounds, charge)
    if refusal is None:
        return grants
    hidden: set[DeviceKey] = set()
    while bound := next((each for each in bounds if each.is_passed_by(charge)), None):
        dear = _too_dear(node, bound, grants, charge) - hidden
        if not dear:
            return refusal
        hidden |= dear
        others = compiled.fit(cluster, _without(node, hidden))
        if isinstance(others, Rejection):
            return refusal
        grants, charge = others, quota_charge(cluster, compiled.shape, others)
    return grants


def _too_dear(
    node: NodeState, bound: Bound, grants: Sequence[DeviceGrant], charge: Mapping[str, int]
) -> set[DeviceKey]:
    """The costliest of the granted devices, enough of them to meet the bound, and the node's
    others of the same kind. Nothing if the node has no other kind to offer."""
    devices = inventory(node.node.device_lists)
    kinds = {key: (key[0], each.model, each.memory_bytes) for key, each in devices.items()}
    if len(set(kinds.values())) < 2:
        return set()
    costs = Counter[DeviceKey]()
    for grant in grants:
        costs[grant.key] += bound.needed(dict(device_amounts([grant])))
    excess, dropped = bound.needed(charge) - max(bound.left, 0), set()
    for key, cost in costs.most_common():
        if cost and excess > 0:
            dropped.add(key)
            excess -= cost
    kept, dear_kinds = costs.keys() - dropped, {kinds.get(key) for key in dropped}
    return {key for key, kind in kinds.items() if kind in dear_kinds and key not in kept}


def _without(node: NodeState, devices: set[DeviceKey]) -> NodeState:
    """The node as if these devices were unhealthy. If they were taken, so would be counters."""

    def masked(listed: DeviceList) -> DeviceList:
        return replace(
            listed,
            devices=tuple(
                replace(each, unhealthy=True) if (listed.driver, each.id) in devices else each
                for each in listed.devices
            ),
        )

    lists = tuple(map(masked, node.node.device_lists))
    return replace(node, node=replace(node.node, device_lists=lists))


def bound_checks(cluster: Cluster, compiled: CompiledTask, terms: Terms) -> tuple[Check, ...]:
    """Not a plugin, because it depends on who asks. Where every node would get the same verdict
    there is no check: the applier gives that verdict, as the one cause."""
    shape = compiled.shape
    if not (cluster.queues and (shape.devices or shape.claims)):
        return ()
    bounds = bounds_of(cluster, terms)
    if not bounds or (demand := unmet_demand(cluster, shape)) is None:
        return ()
    most = _most_devices(demand)
    if most is not None and all(bound.left >= most * WHOLE for bound in bounds):
        return ()
    prices = prices_of(cluster, demand)
    present = [prices.distinct[code] for code in np.flatnonzero(np.bincount(prices.values))]
    if None not in present:
        verdicts = (first_passed(cluster, bounds, dict(price)) for price in present if price)
        if len({verdict and verdict.general() for verdict in verdicts}) < 2:
            return ()
    return (Affordable(compiled, demand, partial(bounds_of, terms=terms)),)


def unmet_demand(cluster: Cluster, shape: Shape) -> Demand | None:
    """None if the task asks for no devices, cannot have them, or is tied to a claim's node."""
    needs = needs_of(cluster, shape) if shape.devices or shape.claims else None
    return None if needs is None or isinstance(needs, Rejection) or needs.held else needs.demand


class Affordable(Check):
    """Rules out the nodes on which a task's devices would pass one of its queue's bounds."""

    def __init__(
        self, compiled: CompiledTask, demand: Demand, bounds: Callable[[Cluster], Sequence[Bound]]
    ) -> None:
        self._compiled, self._demand, self._bounds = compiled, demand, bounds

    def planning_traits(self, cluster: Cluster) -> Traits:
        return Traits(False, True, ClusterEvent.DEPARTURE)

    def reject(self, cluster: Cluster, node: NodeState) -> Rejection | None:
        bounds, price = self._bounds(cluster), _price_on(self._demand, node)
        if price is None:
            return self._try(cluster, node, bounds)
        return first_passed(cluster, bounds, dict(price))

    def failures(self, cluster: Cluster) -> Failures:
        bounds, prices = self._bounds(cluster), prices_of(cluster, self._demand)
        for code, price in enumerate(prices.distinct):
            if price is None:
                yield from self._try_each(cluster, prices.values == code, bounds)
            elif rejection := first_passed(cluster, bounds, dict(price)):
                yield rejection.general(), prices.values == code

    def _try_each(self, cluster: Cluster, rows: Mask, bounds: Sequence[Bound]) -> Failures:
        table, refused = cluster.table(), dict[Rejection, list[str]]()
        for row in np.flatnonzero(rows & (self._compiled.ranking(cluster) > UNFIT)).tolist():
            if rejection := self._try(cluster, table.states[row], bounds):
                refused.setdefault(rejection.general(), []).append(table.states[row].name)
        return [(rejection, table.named(names)) for rejection, names in refused.items()]

    def _try(self, cluster: Cluster, node: NodeState, bounds: Sequence[Bound]) -> Rejection | None:
        grants = self._compiled.fit(cluster, node)
        if isinstance(grants, Rejection):
            return None  # Another check says why.
        result = grants_within(cluster, self._compiled, node, bounds, grants)
        return result if isinstance(result, Rejection) else None


def _most_devices(demand: Demand) -> int | None:
    """None if a request takes every device that matches."""
    counts = [option.ask.request.count for option in demand.options]
    return None if None in counts else sum(filter(None, counts))


def prices_of(cluster: Cluster, demand: Demand) -> Classes[Amounts | None]:
    return cluster.table().classes(("prices", demand), partial(_price_on, demand), static=True)


def _price_on(demand: Demand, node: NodeState) -> Amounts | None:
    """What the demand costs on a node: nothing if the node cannot meet it, and None if that
    depends on which devices are free."""
    lists = node.node.device_lists
    asks = [option.ask for option in demand.options]
    if any(e.selectors or e.request.device_ids or e.request.excluded_device_ids for e in asks):
        return _price(demand, lists)
    return _price(demand, _anonymous(lists))


@memo(16)
def _price(demand: Demand, lists: DeviceLists) -> Amounts | None:
    total, depends = Counter[str](), len(demand.steps) > 1
    for options in demand.requests:
        ways = {way for option in options for way in _ways(offer_of(option.ask, lists), option)}
        if not ways:
            return ()
        depends |= len(ways) > 1
        total.update(dict(ways.pop()))
    return None if depends else tuple(sorted(total.items()))


def _ways(offer: Offer, option: Option) -> Iterator[Amounts]:
    """What the option would cost if it took only devices like each one that is on offer."""
    count = option.ask.request.count or len(offer.candidates)
    for candidate in offer.candidates.values() if len(offer.candidates) >= count else ():
        yield tuple((name, amount * count) for name, amount in device_amounts([candidate.grant]))


def _anonymous(lists: DeviceLists) -> DeviceLists:
    """Without what tells one node's devices from those of another node of the same make."""
    plain = partial(replace, unhealthy=False, numa_node=None, link_scores=(), attributes=())
    return tuple(
        replace(each, devices=tuple(plain(d, id=str(n)) for n, d in enumerate(each.devices)))
        for each in lists
    )
