"""The least that it could cost to clear room on a node, from the sizes of its residents alone."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate

import numpy as np

from schedsvc.model.allocation import Allocation
from schedsvc.model.base import Amounts, Steps
from schedsvc.placement.devices.asks import inventory
from schedsvc.planning.capacity_bounds import WHOLE_DEVICES
from schedsvc.planning.preemption.policies import Tier, can_be_evicted
from schedsvc.planning.preemption.pool import NEVER, weight
from schedsvc.state.cluster import Cluster
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import NodeTable, View

_MAX_TASKS_PER_NODE = 128
_PARTS = 720_720


def _costs(node: NodeState, size: Amounts, tiers: frozenset[Tier]) -> list[int]:
    """For one task, two and so on, as far as there could be room."""
    victims = [
        each
        for each in node.allocations.values()
        if (each.terms.queue, each.terms.priority) in tiers and can_be_evicted(each)
    ]
    weights = [0, *accumulate(sorted(map(weight, victims)))]
    rooms = [(needed, _rooms(node, name, victims)) for name, needed in size]
    most = min([_MAX_TASKS_PER_NODE, *(room[-1] // needed for needed, room in rooms)])
    return [
        weights[max([bisect_left(room, needed * count) for needed, room in rooms], default=0)]
        for count in range(1, most + 1)
    ]


def _rooms(node: NodeState, name: str, victims: Sequence[Allocation]) -> list[int]:
    """The most that could be free after no eviction, after one, and so on."""
    if name == WHOLE_DEVICES:
        devices = inventory(node.node.device_lists)
        idle, most = len(devices.keys() - node.later.devices.keys()), len(devices)
        parts = [most * _PARTS if v.task.shape.claims else _device_parts(node, v) for v in victims]
        freed = accumulate(sorted(parts, reverse=True), initial=idle * _PARTS)
        return [min(total // _PARTS, most) for total in freed]
    most = node.capacity.get(name, 0)
    free = most - node.later.resources.get(name, 0)
    sizes = [n for each in victims for key, n in each.task.shape.resources if key == name]
    return [min(room, most) for room in accumulate(sorted(sizes, reverse=True), initial=free)]


def _device_parts(node: NodeState, victim: Allocation) -> int:
    """Each of the grants on a device frees an equal part of it, rounded up."""
    uses = node.later.devices
    return sum(-(-_PARTS // uses[g.key].grants) for g in victim.devices if g.key in uses)


class _Estimates(View):
    """Filled in as rows are asked about."""

    def build(self, table: NodeTable) -> None:
        self.values = np.zeros(0)
        self.known: dict[int, list[int]] = {}

    def update(self, table: NodeTable, rows: Collection[int]) -> None:
        for row in rows:
            self.known.pop(row, None)


def estimate(
    cluster: Cluster, rows: Iterable[int], size: Amounts, tiers: frozenset[Tier]
) -> Steps[dict[int, list[int]]]:
    """By row, the least costs of room for one task, two and so on. Hopeless rows are left out."""
    found: dict[int, list[int]] = {}
    known = None
    for row in rows:
        if known is None:
            table = cluster.table()
            known = table.view(("eviction estimates", size, tiers), _Estimates).known
        costs = known.get(row)
        if costs is None:
            costs = known[row] = _costs(table.states[row], size, tiers)
            known = None
            yield
        if costs:
            found[row] = costs
    return found


def least_total(estimates: Iterable[list[int]], count: int) -> int:
    """The least that room for so many tasks could cost, over all these nodes."""
    least = [0] + [NEVER] * count
    for costs in estimates:
        for total in range(count, 0, -1):
            for here, cost in enumerate(costs[:total], 1):
                least[total] = min(least[total], least[total - here] + cost)
    return least[count]
