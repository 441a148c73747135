"""The devices that the fleet has, in the terms of quotas."""

from collections import Counter
from functools import lru_cache

import numpy as np

from schedsvc.model.base import Amounts
from schedsvc.model.device import WHOLE, DeviceList
from schedsvc.model.quota_key import device_names, parts_of
from schedsvc.model.rejection import Unit
from schedsvc.placement.plugins.availability import closure
from schedsvc.state.cluster import Cluster
from schedsvc.state.node_state import NodeState


def device_supply(cluster: Cluster) -> Counter[str]:
    """Thousandths of devices that can take work, by base name. Every driver and model that a node
    reports has an entry, which is 0 if all such devices are unhealthy or on closed nodes."""
    nodes = cluster.table().classes("device supply", _supply_of, static=True)
    supply: Counter[str] = Counter()
    for amounts, count in zip(nodes.distinct, np.bincount(nodes.values).tolist(), strict=False):
        for name, amount in amounts if count else ():
            supply[name] += amount * count
    return supply


def _supply_of(node: NodeState) -> Amounts:
    return _totals(node.node.device_lists, closure(node) is None)


@lru_cache(maxsize=1024)
def _totals(lists: tuple[DeviceList, ...], is_open: bool) -> Amounts:
    totals: Counter[str] = Counter()
    for each in lists:
        for device in each.devices:
            for name in device_names(each.driver, device.model):
                totals[name] += WHOLE * (is_open and not device.unhealthy)
    return tuple(sorted(totals.items()))


def unit_of(cluster: Cluster, key: str) -> Unit:
    """How amounts of a queue's key are shown to people."""
    is_device = not device_supply(cluster).keys().isdisjoint(parts_of(key))
    return Unit.DEVICES if is_device else Unit.of_resource(key)
