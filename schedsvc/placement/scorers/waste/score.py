"""Rates a node by the waste that a task is expected to add there, counted in devices:

- the part of a shared device that no later task will fill;
- devices that will stay idle because the node has run out of CPU or memory;
- an idle node lost to tasks that need several devices;
- a scarce model spent on a task that could use another.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from msgspec.structs import replace

from schedsvc.model.device import UNUSED, DeviceRequest, DeviceUse
from schedsvc.model.forecast import PAIRED_RESOURCES, Mix, Outlook
from schedsvc.model.task import Shape
from schedsvc.placement.devices.asks import Seat, ask_of, offer_of
from schedsvc.placement.devices.choice import DeviceOrder, DeviceScore, fullest_first
from schedsvc.placement.devices.columns import device_layout, device_room, free_percent
from schedsvc.placement.devices.counting import supply_of
from schedsvc.placement.plugin import Score
from schedsvc.placement.plugins.resources import free_column
from schedsvc.placement.scorers.fullness import binpack
from schedsvc.placement.scorers.waste import fleet
from schedsvc.placement.scorers.waste.arrivals import main_request
from schedsvc.placement.scorers.waste.tables import (
    FINE,
    ROW,
    TABLE_DEVICES,
    stranding_table,
    usable_table,
    waste_table,
)
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Floats, Ints, Mask, NodeTable

_STRANDING_WEIGHT = 0.7
_OPENING_WEIGHT = 0.2
_PRICE_WEIGHT = 1.0
_FULLER_FIRST = 1e-5
_TIE_BREAK = 1e-7
_NO_SEAT = 2**62 + 100 * 128 + 100


def expected_waste(shape: Shape, horizon: Horizon) -> Score:
    """Until devices have been asked for, and for tasks that get them by claims, it is binpack."""
    if shape.devices:
        return _DeviceTask(shape, horizon)
    return binpack(shape, horizon) if shape.claims else _PlainTask(shape, horizon)


class _Formula:
    """Written once, for one node's numbers and for columns alike, so both agree to the last bit."""

    def __init__(self, mix: Mix, columns: bool) -> None:
        hold: Callable[[Any], Any] = np.asarray if columns else memoryview
        self.least: Callable[[Any, Any], Any] = np.minimum if columns else min
        self.most: Callable[[Any, Any], Any] = np.maximum if columns else max
        self.usable, self.waste = (
            hold(usable_table(mix.fractions)),
            hold(waste_table(mix.fractions)),
        )
        self._stranding = []
        for appetite in mix.appetites:
            table = stranding_table(appetite)
            slope = np.diff(table, axis=0) / ROW
            self._stranding.append(
                (appetite.cell, appetite.cells, hold(table.ravel()), hold(slope.ravel()))
            )

    def seat_mark(self, free: Any, percent: Any) -> Any:
        """Orders seats by the waste that they add, then the tightest first. It holds both sizes."""
        added = self.waste[self.most(free - percent, 0)] - self.waste[free]
        return ((added * FINE // 1 + 8 * FINE) * 128 + free) * 128 + percent

    def with_seats(self, usable: Any, mark: Any, count: int) -> tuple[Any, Any, Any]:
        """The waste added on the devices, the node's usable rest, and the devices taken."""
        free, percent = mark >> 7 & 127, mark & 127
        left = self.most(free - percent, 0)
        rest = self.most(usable - count * (self.usable[free] - self.usable[left]), 0)
        waste = count * (self.waste[left] - self.waste[free]) * (percent < 100)
        return waste, rest, percent * (count / 100)

    def stranding(self, usable: Any, rest: Any, free: Sequence[Any], asked: Sequence[int]) -> Any:
        parts = self.most(usable, rest) // (TABLE_DEVICES * FINE + 1) + 1
        row, within = divmod(usable // parts, ROW)
        next_row, next_within = divmod(rest // parts, ROW)
        added: Any = 0.0
        for (cell, cells, base, slope), have, need in zip(
            self._stranding, free, asked, strict=True
        ):
            cell = cell * parts
            before = row * cells + self.least(have // cell, cells - 1)
            after = next_row * cells + self.least(self.most(have - need, 0) // cell, cells - 1)
            added += (base[after] + slope[after] * next_within) - (
                base[before] + slope[before] * within
            )
        return added * parts * _STRANDING_WEIGHT + rest * (_FULLER_FIRST / FINE)


_formula = lru_cache(maxsize=16)(_Formula)


def _rating(cost: Any) -> Any:
    return 0.5 - 0.5 * cost / (1 + abs(cost))


@lru_cache(maxsize=8192)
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
    local = True

    def __init__(self, shape: Shape, horizon: Horizon) -> None:
        self._horizon, self._binpack = horizon, binpack(shape, horizon)
        resources = dict(shape.resources)
        self._asked = tuple(resources.get(name, 0) for name in PAIRED_RESOURCES)

    def device_order(self, cluster: Cluster, node: NodeState) -> DeviceOrder:
        return fullest_first

    def _usable(self, formula: _Formula, driver: str, node: NodeState) -> int:
        uses, usable, total = node.loads[self._horizon].devices, formula.usable, 0
        for each in node.node.device_lists:
            if driver in ("", each.driver):
                for device in each.devices:
                    total += usable[
                        free_percent(device, uses.get((each.driver, device.id), UNUSED))
                    ]
        return total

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
    """It asks for no devices, and can only strand them."""

    def _outlooks(self, cluster: Cluster) -> list[Outlook]:
        return [cluster.forecasts[driver].outlook for driver in sorted(cluster.forecasts)]

    def rate(self, cluster: Cluster, node: NodeState) -> float:
        packed = self._binpack.rate(cluster, node)
        if not cluster.forecasts:
            return packed
        cost = -_TIE_BREAK * packed
        for outlook in self._outlooks(cluster):
            formula = _formula(outlook.mix, False)
            if usable := self._usable(formula, outlook.driver, node):
                free = fleet.free_amounts(node, self._horizon)
                cost += formula.stranding(usable, usable, free, self._asked)
                cost += self._opening(outlook, node, self._asked)
        return float(_rating(cost))

    def rate_all(self, cluster: Cluster, feasible: Mask) -> Floats:
        packed, table = self._binpack.rate_all(cluster, feasible), cluster.table()
        if not cluster.forecasts:
            return packed
        cost = -_TIE_BREAK * packed
        for outlook in self._outlooks(cluster):
            formula = _formula(outlook.mix, True)
            usable = fleet.usable_column(table, outlook.driver, self._horizon, formula.usable)
            cost += formula.stranding(usable, usable, self._free_columns(table), self._asked)
            cost += self._openings(outlook, table, self._asked)
        ratings: Floats = _rating(cost)
        return ratings


class _DeviceTask(_Task):
    """It is rated by its main request, as if each device were like the node's best one for it."""

    def __init__(self, shape: Shape, horizon: Horizon) -> None:
        super().__init__(shape, horizon)
        main = main_request(shape)
        assert main is not None
        request, self._count = main
        self._driver, self._share = request.driver, request.share
        self._ask = ask_of(plain_form(request), "")

    def _outlook(self, cluster: Cluster) -> Outlook | None:
        forecast = cluster.forecasts.get(self._driver)
        return forecast.outlook if forecast else None

    def device_order(self, cluster: Cluster, node: NodeState) -> DeviceOrder:
        outlook = self._outlook(cluster)
        if outlook is None:
            return fullest_first
        formula = _formula(outlook.mix, False)

        def order(seat: Seat, use: DeviceUse) -> float:
            percent = fleet.percent_of(self._share, seat.device)
            return float(formula.seat_mark(free_percent(seat.device, use), percent))

        return order

    def _best_mark(self, formula: _Formula, node: NodeState) -> int:
        if self._share is None:
            return _NO_SEAT
        uses, sizes = node.loads[self._horizon].devices, set()
        for key, seat in offer_of(self._ask, node.node.device_lists).seats.items():
            if seat.admits(use := uses.get(key)) and not seat.device.unhealthy:
                device = seat.device
                sizes.add(
                    (free_percent(device, use or UNUSED), fleet.percent_of(self._share, device))
                )
        return min([int(formula.seat_mark(*pair)) for pair in sizes], default=_NO_SEAT)

    def _best_marks(self, formula: _Formula, table: NodeTable) -> Ints | int:
        if self._share is None:
            return _NO_SEAT
        layout, room, ask = device_layout(table), device_room(table, self._horizon), self._ask
        percents = np.array([fleet.percent_of(self._share, device) for _, device in layout.kinds])
        marks = formula.seat_mark(np.arange(101), percents.reshape(-1, 1)).astype(np.int64)
        supply = supply_of(table, ask)
        open_to_it = supply.values & room.admitting(self._share)
        if supply.healthy is not None:
            open_to_it &= supply.healthy
        each = marks.ravel()[layout.values * 101 + room.values[room.PERCENT]]
        return layout.per_node(np.where(open_to_it, each, _NO_SEAT), np.minimum)

    def rate(self, cluster: Cluster, node: NodeState) -> float:
        outlook = self._outlook(cluster)
        if outlook is None:
            return self._binpack.rate(cluster, node)
        formula = _formula(outlook.mix, False)
        usable = self._usable(formula, self._driver, node)
        cost, rest, taken = formula.with_seats(usable, self._best_mark(formula, node), self._count)
        cost += formula.stranding(
            usable, rest, fleet.free_amounts(node, self._horizon), self._asked
        )
        cost += self._opening(outlook, node, None)
        if outlook.prices:
            cost += taken * _price(outlook, fleet.model_of(self._driver, node))
        return float(_rating(cost))

    def rate_all(self, cluster: Cluster, feasible: Mask) -> Floats:
        outlook, table = self._outlook(cluster), cluster.table()
        if outlook is None or not feasible.any():
            return self._binpack.rate_all(cluster, feasible)
        formula = _formula(outlook.mix, True)
        usable = fleet.usable_column(table, self._driver, self._horizon, formula.usable)
        cost, rest, taken = formula.with_seats(
            usable, self._best_marks(formula, table), self._count
        )
        cost = cost + formula.stranding(usable, rest, self._free_columns(table), self._asked)
        cost += self._openings(outlook, table, None)
        if outlook.prices:
            models = fleet.nodes_by_model(table, self._driver)
            cost += taken * np.array([_price(outlook, m) for m in models.distinct])[models.values]
        ratings: Floats = _rating(cost)
        return ratings


def plain_form(request: DeviceRequest) -> DeviceRequest:
    """The request without the tests that the device columns cannot answer."""
    return replace(request, count=1, device_ids=(), excluded_device_ids=(), selectors=())


@lru_cache(maxsize=256)
def _price(outlook: Outlook, model: str | None) -> float:
    return dict(outlook.prices).get(model or "", 0) * _PRICE_WEIGHT / 1000
