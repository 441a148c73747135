"""What the fleet has, in the terms of quotas."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from schedsvc.model.base import Amounts
from schedsvc.model.cards import card_supply, working_supply
from schedsvc.model.device import DeviceList
from schedsvc.model.quota_key import device_names, parts_of
from schedsvc.model.rejection import Unit
from schedsvc.placement.plugins.availability import closure
from schedsvc.state.cluster import Cluster
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Classes


def device_supply(cluster: Cluster) -> Counter[str]:
    """Thousandths of devices that can take work, by base name. Every driver and model that a node
    reports has an entry, which is 0 if all such devices are unhealthy or on closed nodes."""
    return _sum(cluster.table().classes("device supply", _usable_devices, static=True))


def fleet_totals(cluster: Cluster) -> Counter[str]:
    """All resources and devices that nodes report, in whatever condition, by base name."""
    return _sum(cluster.table().classes("fleet totals", _everything, static=True))


def fleet_total(cluster: Cluster, name: str) -> float:
    """All that nodes report of one resource or driver. It is 0 for a model."""

    def total_on(node: NodeState) -> int:
        lists = (each for each in node.node.device_lists if each.driver == name)
        return node.capacity.get(name, 0) + sum(card_supply(each).total() for each in lists)

    column = cluster.table().column(("fleet total", name), total_on, static=True, node_only=True)
    return float(column.sum(dtype=np.float64))


def _sum(nodes: Classes[Amounts]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for amounts, count in zip(nodes.distinct, np.bincount(nodes.values).tolist(), strict=False):
        for name, amount in amounts if count else ():
            totals[name] += amount * count
    return totals


def _usable_devices(node: NodeState) -> Amounts:
    usable = _devices(node, working_supply)
    return usable if closure(node) is None else tuple((name, 0) for name, _ in usable)


def _everything(node: NodeState) -> Amounts:
    return (*node.node.resources, *_devices(node, card_supply))


def _devices(node: NodeState, supply: Callable[[DeviceList], Counter[str]]) -> Amounts:
    totals: Counter[str] = Counter()
    for each in node.node.device_lists:
        for model, amount in supply(each).items():
            for name in device_names(each.driver, model):
                totals[name] += amount
    return tuple(sorted(totals.items()))


def unit_of(cluster: Cluster, key: str) -> Unit:
    """How amounts of a queue's key are shown to people."""
    is_device = not device_supply(cluster).keys().isdisjoint(parts_of(key))
    return Unit.DEVICES if is_device else Unit.of_resource(key)
