"""Rates a node by the waste that a task is expected to add there, counted in devices:

- the part of a shared device that no later task will fill;
- devices that will stay idle because the node has run out of CPU or memory;
- an idle node lost to tasks that need several devices;
- a scarce model spent on a task that could use another.
"""

import numpy as np
from msgspec.structs import replace

from schedsvc.model.device import DeviceRequest
from schedsvc.model.forecast import PAIRED_RESOURCES, Outlook
from schedsvc.model.memo import memo
from schedsvc.model.task import Shape
from schedsvc.placement.devices.asks import ask_of
from schedsvc.placement.devices.choice import DeviceOrder, DeviceScore, fullest_first
from schedsvc.placement.devices.columns import device_layout, device_room
from schedsvc.placement.devices.counting import supply_of
from schedsvc.placement.devices.states import ROOM_AT
from schedsvc.placement.plugin import Score
from schedsvc.placement.plugins.resources import free_column
from schedsvc.placement.scorers.fullness import binpack
from schedsvc.placement.scorers.partitions import LeastLoss
from schedsvc.placement.scorers.waste import fleet
from schedsvc.placement.scorers.waste.arrivals import main_request
from schedsvc.placement.scorers.waste.formula import IDLE_SEAT, Formula, Number, formula_of
from schedsvc.placement.scorers.waste.rooms import (
    NOTHING,
    least_waste_first,
    waste_with_devices,
    waste_without_devices,
)
from schedsvc.placement.scorers.waste.tables import FINE
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Floats, Ints, Mask, NodeTable

_OPENING_WEIGHT = 0.2
_FULLER_FIRST = 1e-5
_FULLER_FIRST_WITH_TURNOVER = 0.03
_TIE_BREAK = 1e-7


def expected_waste(shape: Shape, horizon: Horizon) -> Score:
    """Until devices have been asked for, and for tasks that get them by claims, it is binpack."""
    if main := main_request(shape):
        request = main[0]
        return (
            LeastLoss(shape, horizon, request) if request.profiles else _DeviceTask(shape, horizon)
        )
    return binpack(shape, horizon) if shape.claims else _PlainTask(shape, horizon)


def _room_cost(outlook: Outlook) -> float:
    """Where work comes and goes, filling the fuller nodes lets the others empty for large tasks."""
    return (_FULLER_FIRST_WITH_TURNOVER if outlook.turnover else _FULLER_FIRST) / FINE


def _rating(cost: Number) -> Number:
    return 0.5 - 0.5 * cost / (1 + abs(cost))


@memo()
def _opening(
    outlook: Outlook, node: fleet.IdleNode | None, beside: tuple[int, ...] | None
) -> float:
    """The worth of an idle node that is lost: all, or what no longer fits `beside` some amounts."""
    if node is None:
        return 0.0
    lost = sum(
        scarcity * (node.capacity_for(need) - (node.capacity_for(need, beside) if beside else 0))
        for need, scarcity in outlook.large_needs
    )
    return lost * _OPENING_WEIGHT / 1000


class _Task(DeviceScore):
    """What the ratings of tasks with and without devices have in common."""

    local = True
    may_look_node_up = False

    def __init__(self, shape: Shape, horizon: Horizon) -> None:
        self._horizon, self._binpack = horizon, binpack(shape, horizon)
        self._room_of = ROOM_AT[horizon]
        resources = dict(shape.resources)
        self._asked = tuple(resources.get(name, 0) for name in PAIRED_RESOURCES)

    def device_order(self, cluster: Cluster, node: NodeState) -> DeviceOrder:
        return fullest_first

    def _free_columns(self, table: NodeTable) -> list[Ints]:
        return [free_column(table, name, self._horizon) for name in PAIRED_RESOURCES]

    def _opening(self, outlook: Outlook, node: NodeState, beside: tuple[int, ...] | None) -> float:
        if not outlook.large_needs:
            return 0.0
        return _opening(outlook, fleet.idle_node(outlook.driver, self._horizon, node), beside)

    def _openings(
        self, outlook: Outlook, table: NodeTable, beside: tuple[int, ...] | None
    ) -> Floats | float:
        if not outlook.large_needs:
            return 0.0
        idle = fleet.idle_nodes(table, outlook.driver, self._horizon)
        costs = np.zeros(len(idle.distinct))
        for code in np.flatnonzero(np.bincount(idle.values)).tolist():
            costs[code] = _opening(outlook, idle.distinct[code], beside)
        return costs[idle.values]


class _PlainTask(_Task):
    """Rates a task without devices, by the devices that it would leave short of CPU or memory."""

    def inputs(self, cluster: Cluster) -> object:
        return self._outlooks(cluster)

    def _outlooks(self, cluster: Cluster) -> list[Outlook]:
        return [cluster.forecasts[driver].outlook for driver in sorted(cluster.forecasts)]

    def rate(self, cluster: Cluster, node: NodeState) -> float:
        packed = self._binpack.rate(cluster, node)
        if not cluster.forecasts:
            return packed
        cost = -_TIE_BREAK * packed
        for outlook in self._outlooks(cluster):
            room = self._room_of(node)
            added, usable, _ = waste_without_devices(outlook.mix, outlook.driver, self._asked, room)
            if usable:
                cost += added
                cost += usable * _room_cost(outlook)
                cost += self._opening(outlook, node, self._asked)
        return float(_rating(cost))

    def rate_all(self, cluster: Cluster, feasible: Mask) -> Floats:
        packed, table = self._binpack.rate_all(cluster, feasible), cluster.table()
        if not cluster.forecasts:
            return packed
        cost = -_TIE_BREAK * packed
        for outlook in self._outlooks(cluster):
            formula = formula_of(outlook.mix)
            usable = fleet.usable_column(table, outlook.driver, self._horizon, formula.usable)
            free = self._free_columns(table)
            before = formula.all_stranded(usable, free, NOTHING)
            cost += formula.all_stranded(usable, free, self._asked) - before
            cost += usable * _room_cost(outlook)
            cost += self._openings(outlook, table, self._asked)
        ratings: Floats = _rating(cost)
        return ratings


class _DeviceTask(_Task):
    """Rates a task by its main request, as if each device were like the node's best one for it."""

    def __init__(self, shape: Shape, horizon: Horizon) -> None:
        super().__init__(shape, horizon)
        main = main_request(shape)
        assert main is not None
        request, self._count = main
        self._driver, self._share = request.driver, request.share
        self._ask = ask_of(_plain_form(request), "")

    def inputs(self, cluster: Cluster) -> object:
        return self._outlook(cluster)

    def _outlook(self, cluster: Cluster) -> Outlook | None:
        forecast = cluster.forecasts.get(self._driver)
        return forecast.outlook if forecast else None

    def device_order(self, cluster: Cluster, node: NodeState) -> DeviceOrder:
        outlook = self._outlook(cluster)
        return least_waste_first(outlook.mix, self._share) if outlook else fullest_first

    def _best_marks(self, formula: Formula, table: NodeTable) -> Ints | int:
        if self._share is None:
            return IDLE_SEAT
        layout, room, ask = device_layout(table), device_room(table, self._horizon), self._ask
        percents = np.array(
            [fleet.percent_of(self._share, device) for _, device in layout.kinds], np.int64
        )
        marks = formula.seat_mark(np.arange(101), percents.reshape(-1, 1)).astype(np.int64)
        supply = supply_of(table, ask)
        open_to_it = supply.values & room.admitting(self._share)
        if supply.healthy is not None:
            open_to_it &= supply.healthy
        each = marks.ravel()[layout.values * 101 + room.values[room.PERCENT]]
        return layout.per_node(np.where(open_to_it, each, IDLE_SEAT), np.minimum)

    def rate(self, cluster: Cluster, node: NodeState) -> float:
        outlook = self._outlook(cluster)
        if outlook is None:
            return self._binpack.rate(cluster, node)
        cost, rest, taken = waste_with_devices(
            outlook.mix, self._ask, self._count, self._asked, self._room_of(node)
        )
        cost += rest * _room_cost(outlook)
        if outlook.large_needs:
            cost += self._opening(outlook, node, None)
        if outlook.prices:
            cost += taken * _price(outlook, fleet.model_of(self._driver, node))
        return float(_rating(cost))

    def rate_all(self, cluster: Cluster, feasible: Mask) -> Floats:
        outlook, table = self._outlook(cluster), cluster.table()
        if not feasible.any():
            return np.zeros(len(table))
        if outlook is None:
            return self._binpack.rate_all(cluster, feasible)
        formula = formula_of(outlook.mix)
        usable = fleet.usable_column(table, self._driver, self._horizon, formula.usable)
        cost, lost, taken = formula.seating(self._best_marks(formula, table), self._count)
        rest, free = np.maximum(usable - lost, 0), self._free_columns(table)
        before = formula.all_stranded(usable, free, NOTHING)
        cost = cost + (formula.all_stranded(rest, free, self._asked) - before)
        cost += rest * _room_cost(outlook)
        cost += self._openings(outlook, table, None)
        if outlook.prices:
            models = fleet.nodes_by_model(table, self._driver)
            cost += taken * np.array([_price(outlook, m) for m in models.distinct])[models.values]
        ratings: Floats = _rating(cost)
        return ratings


def _plain_form(request: DeviceRequest) -> DeviceRequest:
    """The request without the tests that the device columns cannot answer."""
    return replace(
        request, count=1, device_ids=(), excluded_device_ids=(), selectors=(), capacities=()
    )


@memo()
def _price(outlook: Outlook, model: str | None) -> float:
    return dict(outlook.prices).get(model or "", 0) / 1000
