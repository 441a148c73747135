"""What waiting work contests with other queues."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from schedsvc.model.base import Amounts, Steps
from schedsvc.model.cards import card_supply
from schedsvc.model.device import WHOLE, DeviceKey, peak_use
from schedsvc.model.quota_key import device_names
from schedsvc.model.task import Shape
from schedsvc.placement.rules import Rules
from schedsvc.planning import capacity_bounds
from schedsvc.planning.demand import ShapeReach, bits_of, reach_of, total_of
from schedsvc.planning.residents import Resident
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Mask


@dataclass(frozen=True, slots=True)
class ContestedPool:
    """One resource or driver, among the nodes and devices that some work can use."""

    name: str
    bits: int
    rows: Mask = field(compare=False)
    row_of: Mapping[str, int] = field(compare=False)
    unusable: frozenset[tuple[str, DeviceKey]] = frozenset()
    """Devices of those nodes that are not in the pool, each with its node."""
    is_devices: bool = False
    step: int = 1
    """Shares of it are multiples of this."""

    def held_by(self, resident: Resident) -> int:
        held, node = resident.charge.get(self.name, 0), resident.allocation.node
        if not (node in self.row_of and self.rows[self.row_of[node]]):
            return 0
        if self.unusable and held:
            uses = peak_use(resident.allocation.devices).items()
            outside = sum(use.quota_milli for key, use in uses if (node, key) in self.unusable)
            return max(held - outside, 0)
        return held

    def supply(self, cluster: Cluster) -> Counter[str]:
        """How much there is of it, under the narrowest base names."""
        table = cluster.table()
        if not self.is_devices:
            amounts = capacity_bounds.free(table, self.name, Horizon.EMPTY)[self.rows]
            return Counter({self.name: sum(amounts.tolist())})
        nodes = table.classes(("models", self.name), partial(_models, self.name), static=True)
        supply: Counter[str] = Counter()
        for code, count in enumerate(np.bincount(nodes.values[self.rows]).tolist()):
            for name, milli in nodes.distinct[code] if count else ():
                supply[name] += milli * count
        barred: dict[str, set[str]] = {}
        for node, (_, device_id) in self.unusable:
            barred.setdefault(node, set()).add(device_id)
        for node, ids in barred.items():
            supply.subtract(dict(_models(self.name, cluster.nodes[node])))
            supply.update(dict(_models(self.name, cluster.nodes[node], frozenset(ids))))
        return +supply

    def is_all_there_is(self, cluster: Cluster) -> bool:
        """Whether no work can hold any of the resource outside the pool."""
        holders = cluster.table().column(
            ("holds", self.name), partial(_holds, self.name), np.bool_, node_only=True
        )
        return not (self.unusable or cluster.absent_nodes or (holders & ~self.rows).any())


def _models(driver: str, node: NodeState, without: frozenset[str] | None = None) -> Amounts:
    lists = (each for each in node.node.device_lists if each.driver == driver)
    models = (pair for each in lists for pair in card_supply(each, without).items())
    return tuple(sorted((device_names(driver, model)[-1], milli) for model, milli in models))


def _holds(name: str, node: NodeState) -> bool:
    load = node.later
    if name in node.capacity or name in load.resources:
        return True
    return any(each.driver == name for each in node.node.device_lists) or any(
        driver == name for driver, _ in load.devices
    )


def pool_of(
    cluster: Cluster, rules: Rules, shapes: Iterable[Shape], name: str
) -> Steps[ContestedPool]:
    """For the shapes that use this resource or driver."""
    rows, unusable = np.zeros(len(cluster.nodes), np.bool_), dict[int, frozenset[DeviceKey]]()
    is_devices, in_whole_devices = False, True
    for shape in shapes:
        reach = reach_of(cluster, rules, shape)
        if name not in reach.price.names():
            continue
        if name in reach.price.drivers:
            is_devices = True
            in_whole_devices &= not total_of([(reach.price, 1)])[name] % WHOLE
            barred = _unusable(cluster, rules, shape, name, reach.rows)
            for row in np.flatnonzero(reach.rows & rows).tolist() if barred or unusable else ():
                barred[row] = barred.get(row, frozenset()) & unusable.get(row, frozenset())
            unusable |= barred
        rows |= reach.rows
        yield
    names = cluster.table().names
    devices = frozenset((names[row], key) for row, keys in unusable.items() for key in keys)
    step = WHOLE if is_devices and in_whole_devices else 1
    return ContestedPool(name, bits_of(rows), rows, cluster.table().rows, devices, is_devices, step)


def _unusable(
    cluster: Cluster, rules: Rules, shape: Shape, driver: str, rows: Mask
) -> dict[int, frozenset[DeviceKey]]:
    check = rules.compiled(shape, Horizon.EMPTY).devices
    assert check is not None
    nodes = check.unusable(cluster, driver)
    mixed = np.flatnonzero(rows & nodes.where(bool)).tolist()
    return {row: nodes.distinct[nodes.values[row]] for row in mixed}


def can_use(
    cluster: Cluster, rules: Rules, shape: Shape, reach: ShapeReach, pool: ContestedPool
) -> bool:
    """Whether tasks of a shape could take any of a pool."""
    if not reach.bits & pool.bits:
        return False
    if not (pool.unusable and pool.name in reach.price.drivers):
        return True
    shared, states = reach.rows & pool.rows, cluster.table().states
    barred = _unusable(cluster, rules, shape, pool.name, shared)
    return any(
        key[0] == pool.name
        and key not in barred.get(row, ())
        and (states[row].name, key) not in pool.unusable
        for row in np.flatnonzero(shared).tolist()
        for key in states[row].devices()
    )
