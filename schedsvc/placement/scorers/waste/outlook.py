"""Works out what to expect from the counted arrivals: their mix, and what is scarce."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from schedsvc.model.forecast import (
    PAIRED_RESOURCES,
    Appetite,
    Mix,
    Need,
    Outlook,
)
from schedsvc.placement.plugins.resources import free_column
from schedsvc.placement.scorers.waste import fleet
from schedsvc.placement.scorers.waste.tables import FINE, usable_table
from schedsvc.state.load import Horizon
from schedsvc.state.table import NodeTable

_MAX_PIECES = 96
_MAX_CELLS = 256
_CELLS_PER_DEVICE = 12
_MAX_LARGE_NEEDS = 16
_SPARE_TASKS = 2
"""Large tasks come in bursts, so room is kept for this many more than are expected."""
_MAX_UNSEEN_KINDS = 8
_ARRIVALS_TO_HALVE_BELIEF = 1000
_UNSEEN_NEED_PART = 0.75
"""The part of a node's CPU and memory that a task for all its devices is taken to need."""
_MAX_MODEL_SETS = 32

Counts = Mapping[Need, int]
IdleNodes = Mapping[fleet.IdleNode, int]


def coarse(amount: int) -> int:
    """Rounded down by at most 3%, so that tasks which differ by little count together."""
    spare_bits = max(amount.bit_length() - 6, 0)
    return amount >> spare_bits << spare_bits


def mix_of(table: NodeTable, driver: str, counts: Counts) -> Mix:
    fractions = Counter[int]()
    for need, count in counts.items():
        if need.percent < 100:
            fractions[need.percent] += count * need.count
    equipped = fleet.nodes_by_model(table, driver).where(lambda model: model is not None)
    appetites = [
        _appetite(counts, at, int(free_column(table, name, Horizon.EMPTY)[equipped].max(initial=0)))
        for at, name in enumerate(PAIRED_RESOURCES)
    ]
    return Mix(tuple(sorted(fractions.items())), tuple(appetites))


def _appetite(counts: Counts, resource: int, largest_node: int) -> Appetite:
    asked = sum(need.amounts[resource] * count for need, count in counts.items())
    per_device = 100 * asked // sum(need.demand * count for need, count in counts.items())
    cell = max(per_device // _CELLS_PER_DEVICE, 1)
    cells = min(largest_node // cell + 1, _MAX_CELLS)
    pieces = Counter[tuple[int, int]]()
    for need, count in counts.items():
        taken = min(round(need.amounts[resource] / need.count / cell), cells)
        pieces[5 * round(need.percent / 5), taken] += count * need.count
    commonest = pieces.most_common(_MAX_PIECES)
    return Appetite(cell, cells, tuple(sorted((*piece, count) for piece, count in commonest)))


def outlook_of(table: NodeTable, driver: str, counts: Counts, mix: Mix) -> Outlook:
    idle = fleet.count_idle_nodes(table, driver)
    unseen = _unseen_large_needs(driver, counts, idle)
    if not any(need.count > 1 or need.models for need in counts):
        return Outlook(driver, mix, _scarce(unseen))
    free = _usable_by_model(table, driver, mix)
    all_free = sum(free.values())
    arrived = sum(need.demand * count for need, count in counts.items())
    waiting = arrived * len(table.cluster.pending) / sum(counts.values())
    present = waiting + 100 * (fleet.stock_of(table, driver).size - all_free)
    # Free devices are expected to go to each need as its demand has arrived.
    scale = all_free / arrived
    seen = _seen_large_needs(counts, idle, scale)
    turnover = bool(_scarce(seen)) and present < arrived / 2
    return Outlook(driver, mix, _scarce(seen + unseen), _prices(counts, free, scale), turnover)


def _usable_by_model(table: NodeTable, driver: str, mix: Mix) -> dict[str, float]:
    """In devices. Sorted, so that their sum does not depend on the table's history."""
    usable = fleet.usable_column(table, driver, Horizon.LATER, usable_table(mix.fractions))
    models = fleet.nodes_by_model(table, driver)
    sums = np.bincount(models.values, usable, len(models.distinct)).tolist()
    pairs = zip(models.distinct, sums, strict=True)
    return dict(sorted((model, each / FINE) for model, each in pairs if model is not None))


def _scarce(needs: Iterable[tuple[Need, int]]) -> tuple[tuple[Need, int], ...]:
    return tuple(sorted(pair for pair in needs if pair[1]))


def _scarcity(expected: float, supply: float) -> int:
    """Demand over supply, squared, in thousandths. Coarse steps keep the outlook stable."""
    return 1000 if expected >= supply else round(40 * expected / supply) ** 2 * 1000 // 40**2


def _scarcity_of_room(need: Need, expected_devices: float, idle: IdleNodes) -> int:
    supply = sum(node.capacity_for(need) * number for node, number in idle.items())
    return _scarcity(expected_devices + _SPARE_TASKS * need.count, supply)


def _seen_large_needs(counts: Counts, idle: IdleNodes, scale: float) -> list[tuple[Need, int]]:
    """How tight the supply of idle nodes is for each need of several devices that has arrived."""
    large = Counter({need: need.demand * n for need, n in counts.items() if need.count > 1})
    return [
        (need, _scarcity_of_room(need, demand * scale, idle))
        for need, demand in large.most_common(_MAX_LARGE_NEEDS)
    ]


def _unseen_large_needs(driver: str, counts: Counts, idle: IdleNodes) -> list[tuple[Need, int]]:
    """The same for a task that would fill an idle node of each kind, naming its model or not.

    Large tasks are rare, so a small fleet has opened all its nodes by the time it sees the first.
    These needs keep the last idle nodes for that task, the largest above all. They weigh nothing
    while idle nodes are plentiful.
    """
    roomiest = {(node.devices, node.model): node for node in sorted(idle)}
    kinds = [roomiest[kind] for kind in sorted(roomiest, reverse=True)[:_MAX_UNSEEN_KINDS]]
    scarcities = []
    for node in kinds:
        amounts = tuple(coarse(int(free * _UNSEEN_NEED_PART)) for free in node.free)
        weight = _belief_in_unseen(counts, node.model) * node.devices / kinds[0].devices
        for models in ((), (node.model,)):
            need = Need(driver, node.devices, 100, amounts, models)
            scarcities.append((need, int(weight * _scarcity_of_room(need, 0, idle))))
    return scarcities


def _belief_in_unseen(counts: Counts, model: str) -> float:
    """The part of the arrivals that could use the model. It fades as the history grows, which then
    speaks for itself. Coarse steps keep the outlook stable."""
    total = sum(counts.values())
    accepting = sum(n for need, n in counts.items() if not need.models or model in need.models)
    return round(accepting / total / (1 + total / _ARRIVALS_TO_HALVE_BELIEF), 1)


def _prices(counts: Counts, free: Mapping[str, float], scale: float) -> tuple[tuple[str, int], ...]:
    """A model is as scarce as the tightest of the sets of models that it is asked for in."""
    confined = Counter[frozenset[str]]()
    for need, count in counts.items():
        if need.models:
            confined[frozenset(need.models)] += need.demand * count
    prices: dict[str, int] = {}
    for models, _ in confined.most_common(_MAX_MODEL_SETS):
        demand = sum(amount for subset, amount in confined.items() if subset <= models)
        price = _scarcity(demand * scale, sum(free.get(model, 0) for model in sorted(models)))
        prices |= {model: max(price, prices.get(model, 0)) for model in models}
    return tuple(sorted(prices.items()))
