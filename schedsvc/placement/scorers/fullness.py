"""The binpack and spread policies: how full a node would be with the task on it."""

import numpy as np

from schedsvc.model.cards import card_supply
from schedsvc.model.device import WHOLE
from schedsvc.model.task import Shape
from schedsvc.placement.devices.choice import (
    DeviceOrder,
    DeviceScore,
    emptiest_first,
    fullest_first,
)
from schedsvc.placement.plugin import Score
from schedsvc.placement.plugins.resources import free_column
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Floats, Mask, NodeTable

_DEVICE_WEIGHT = 0.75
"""The part of a device task's rating that comes from devices, and not other resources."""


def binpack(shape: Shape, horizon: Horizon) -> Score:
    return _Fullness(shape, horizon, base=1.0, sign=-1.0)


def spread(shape: Shape, horizon: Horizon) -> Score:
    return _Fullness(shape, horizon, base=0.0, sign=1.0)


def _per_unit(table: NodeTable, name: str) -> Floats:
    return table.column(
        ("per unit", name),
        lambda node: 1.0 / (node.capacity.get(name) or 1),
        np.float64,
        static=True,
        node_only=True,
    )


class _Fullness(DeviceScore):
    """Rates by the part of each resource that would be left free.

    `rate` and `rate_all` do the same sums in the same order, so that they agree to the last bit.
    """

    local = True
    may_look_node_up = False

    def __init__(self, shape: Shape, horizon: Horizon, base: float, sign: float) -> None:
        self._amounts, self._horizon, self._base = shape.resources, horizon, base
        self._device_weight = sign * _DEVICE_WEIGHT if shape.devices or shape.claims else 0.0
        self._weight = (sign - self._device_weight) / max(len(shape.resources), 1)
        self._device_order = fullest_first if sign < 0 else emptiest_first
        first = [(each.first_available or (each,))[0] for each in shape.devices]
        self._device_milli = sum(
            (each.count or 1)
            * (max(each.share.compute_milli, each.share.memory_milli) if each.share else WHOLE)
            for each in first
            if not each.profiles
        )

    def inputs(self, cluster: Cluster) -> object:
        return None

    def device_order(self, cluster: Cluster, node: NodeState) -> DeviceOrder:
        return self._device_order

    def rate(self, cluster: Cluster, node: NodeState) -> float:
        capacity, used = node.capacity, node.loads[self._horizon].resources
        free = 0.0
        for name, needed in self._amounts:
            size = capacity[name]
            free += (size - used.get(name, 0) - needed) * (1.0 / size)
        rating = free * self._weight + self._base
        if self._device_weight:
            left = max(_free_device_milli(node, self._horizon) - self._device_milli, 0)
            rating += left / _device_milli(node) * self._device_weight
        return rating

    def rate_all(self, cluster: Cluster, feasible: Mask) -> Floats:
        table, horizon = cluster.table(), self._horizon
        ratings = np.zeros(len(table))
        for name, needed in self._amounts:
            part = (free_column(table, name, horizon) - needed).astype(np.float64)
            part *= _per_unit(table, name)
            ratings += part
        ratings *= self._weight
        ratings += self._base
        if self._device_weight:
            idle = table.column(
                ("free device milli", horizon),
                lambda node: _free_device_milli(node, horizon),
                node_only=True,
            )
            size = table.column("device milli", _device_milli, static=True, node_only=True)
            ratings += np.maximum(idle - self._device_milli, 0) / size * self._device_weight
        return ratings


def _device_milli(node: NodeState) -> int:
    return sum(card_supply(each).total() for each in node.node.device_lists) or 1


def _free_device_milli(node: NodeState, horizon: Horizon) -> int:
    uses = node.loads[horizon].devices.values()
    return _device_milli(node) - sum(min(use.quota_milli, WHOLE) for use in uses)
