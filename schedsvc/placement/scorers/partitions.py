"""Rates a node for a task that asks for partitions, by how few others they would rule out there."""

from functools import partial

import numpy as np

from schedsvc.model.cards import partitions_of
from schedsvc.model.device import WHOLE, DeviceRequest
from schedsvc.model.task import Shape
from schedsvc.placement.devices.asks import Ask, ask_of, offer_of
from schedsvc.placement.plugin import Score
from schedsvc.placement.scorers.fullness import binpack
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Floats, Mask

_TIE_BREAK = 0.001


class LeastLoss(Score):
    """It looks at one partition of the task's main request. Of equal nodes, the fullest wins."""

    local = True
    may_look_node_up = False

    def __init__(self, shape: Shape, horizon: Horizon, request: DeviceRequest) -> None:
        self._key = ("least loss", ask := ask_of(request, ""), horizon)
        self._fit, self._binpack = partial(_fit, ask, horizon), binpack(shape, horizon)

    def inputs(self, cluster: Cluster) -> object:
        return None

    def rate(self, cluster: Cluster, node: NodeState) -> float:
        return self._fit(node) + _TIE_BREAK * self._binpack.rate(cluster, node)

    def rate_all(self, cluster: Cluster, feasible: Mask) -> Floats:
        fits = cluster.table().column(self._key, self._fit, np.float64, node_only=True)
        ratings: Floats = fits + _TIE_BREAK * self._binpack.rate_all(cluster, feasible)
        return ratings


def _fit(ask: Ask, horizon: Horizon, node: NodeState) -> float:
    lists, uses = node.node.device_lists, node.loads[horizon].devices
    partitions = partitions_of(lists)
    used = partitions.used(uses)
    losses = [
        partitions.loss(used, key)
        for key, candidate in offer_of(ask, lists).candidates.items()
        if key not in uses and not candidate.device.unhealthy and partitions.allows(used, key)
    ]
    return (1 - _TIE_BREAK) * WHOLE / (WHOLE + min(losses)) if losses else 0.0
