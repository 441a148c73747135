"""Counts the tasks that ask for devices, and keeps the ledger's forecasts up to date."""

import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import cast

import numpy as np

from schedsvc.model.base import T
from schedsvc.model.device import Device, DeviceRequest
from schedsvc.model.forecast import (
    PAIRED_RESOURCES,
    Appetite,
    ArrivalCount,
    Forecast,
    Mix,
    Need,
    Outlook,
)
from schedsvc.model.memo import memo
from schedsvc.model.task import Shape
from schedsvc.placement.devices.asks import ask_of
from schedsvc.placement.plugins.resources import free_column
from schedsvc.placement.scorers.waste import fleet
from schedsvc.placement.scorers.waste.tables import FINE, TABLE_DEVICES, usable_table
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon
from schedsvc.state.table import NodeTable

MAX_NEEDS = 512
MAX_ARRIVALS = 16_384
"""At this many, all counts are halved, so the history follows a workload that changes."""
_MIX_GROWTH = 1.5
_PRICINGS_PER_FLEET = 100
_MIN_ARRIVALS_PER_PRICING = 8
_MAX_PIECES = 96
_MAX_CELLS = 256
_CELLS_PER_DEVICE = 12
_MAX_LARGE_NEEDS = 16
_SPARE_TASKS = 2
"""Large tasks come in bursts, so room is kept for this many more than are expected."""
_MAX_MODEL_SETS = 32

Counts = Mapping[Need, int]


def main_request(shape: Shape) -> tuple[DeviceRequest, int] | None:
    """The request that stands for a task, and how many devices its driver is asked for in all."""
    choices = [(each.first_available or (each,))[0] for each in shape.devices]
    lasting = [each for each in choices if each.keeps_running or not each.startup_step]
    if not choices:
        return None
    main = max(lasting or choices, key=lambda each: each.count or TABLE_DEVICES)
    alike = [each for each in lasting if (each.driver, each.share) == (main.driver, main.share)]
    return main, sum(each.count or TABLE_DEVICES for each in alike or (main,))


def note_arrivals(draft: Draft, shapes: Iterable[Shape]) -> None:
    """Count tasks that have just been placed or enqueued."""
    asking = [shape for shape in shapes if shape.devices]
    table, needs = draft.cluster.table(), Counter[tuple[str, Need]]()
    for shape, count in Counter(asking).items():
        main = main_request(shape)
        assert main is not None
        kinds = fleet.stock_of(table, main[0].driver).kinds
        if not main[0].profiles and (named := _need_of(shape, kinds)):
            needs[named] += count
    for (name, need), count in needs.items():
        known = draft.cluster.arrivals.get(name)
        draft.put(ArrivalCount(name, need, count + (known.count if known else 0)))
    if needs:
        _renew_forecasts(draft, {need.driver for _, need in needs})


@memo()
def _need_of(shape: Shape, kinds: tuple[tuple[str, Device], ...]) -> tuple[str, Need] | None:
    """The need with its name in the ledger, or None if no device of the fleet could meet it."""
    main = main_request(shape)
    assert main is not None
    request, count = main
    ask = ask_of(request, request.name)
    usable = [
        device
        for driver, device in kinds
        if ask.accepts_model(device.model) and ask.fitting(driver, device)
    ]
    if not usable:
        return None
    models = {device.model for device in usable}
    confined = models != {device.model for _, device in kinds}
    resources = dict(shape.resources)
    need = Need(
        request.driver,
        count,
        fleet.percent_of(request.share, usable[0]),
        tuple(_coarse(resources.get(name, 0)) for name in PAIRED_RESOURCES),
        tuple(sorted(models)) if confined else (),
    )
    models_mark = zlib.crc32("\n".join(need.models).encode())
    return f"{need.driver} {count}x{need.percent} {need.amounts} {models_mark:x}", need


def _coarse(amount: int) -> int:
    """Rounded down by at most 3%, so that tasks which differ by little count together."""
    spare_bits = max(amount.bit_length() - 6, 0)
    return amount >> spare_bits << spare_bits


def note_progress(draft: Draft) -> None:
    """As enqueued tasks are placed, what is scarce changes although nothing arrives."""
    cluster = draft.cluster
    served = {
        driver
        for driver, forecast in cluster.forecasts.items()
        if forecast.pending - len(cluster.pending) >= _pricing_interval(cluster.table(), driver)
    }
    if served:
        _renew_forecasts(draft, served)


def _pricing_interval(table: NodeTable, driver: str) -> int:
    devices = fleet.stock_of(table, driver).size
    return max(devices // _PRICINGS_PER_FLEET, _MIN_ARRIVALS_PER_PRICING)


def _renew_forecasts(draft: Draft, drivers: set[str]) -> None:
    records = draft.cluster.arrivals
    if len(records) > MAX_NEEDS or sum([each.count for each in records.values()]) > MAX_ARRIVALS:
        _forget(draft)
    for driver in sorted(drivers):
        ours = [each for each in draft.cluster.arrivals.values() if each.need.driver == driver]
        if ours:
            _renew_forecast(draft, driver, ours)


def _forget(draft: Draft) -> None:
    records = sorted(draft.cluster.arrivals.values(), key=lambda each: (-each.count, each.name))
    total = sum(each.count for each in records)
    divisor = 1 << (total // (MAX_ARRIVALS + 1)).bit_length()
    for rank, record in enumerate(records):
        if rank >= MAX_NEEDS * 7 // 8 or record.count < divisor:
            draft.remove(record)
        elif divisor > 1:
            draft.put(record, count=record.count // divisor)
    remembered = {each.need.driver for each in draft.cluster.arrivals.values()}
    for driver in sorted(set(draft.cluster.forecasts) - remembered):
        draft.remove(draft.cluster.forecasts[driver])


def _renew_forecast(draft: Draft, driver: str, records: list[ArrivalCount]) -> None:
    table, old = draft.cluster.table(), draft.cluster.forecasts.get(driver)
    total = sum([each.count for each in records])
    interval = _pricing_interval(table, driver)
    same_mix = old and old.mixed_at <= total < old.mixed_at * _MIX_GROWTH
    pending = len(draft.cluster.pending)
    if old and same_mix and abs(total - old.priced_at) + max(old.pending - pending, 0) < interval:
        return
    counts = {each.need: each.count for each in sorted(records, key=lambda each: each.name)}
    mix = old.outlook.mix if old and same_mix else _interned(_mix(table, driver, counts))
    outlook = _interned(_outlook(table, driver, counts, mix))
    draft.put(Forecast(outlook, old.mixed_at if old and same_mix else total, total, pending))


def _outlook(table: NodeTable, driver: str, counts: Counts, mix: Mix) -> Outlook:
    usable = fleet.usable_column(table, driver, Horizon.LATER, usable_table(mix.fractions))
    models = fleet.nodes_by_model(table, driver)
    by_model = np.bincount(models.values, usable, len(models.distinct)).tolist()
    free = {m: u / FINE for m, u in zip(models.distinct, by_model, strict=True) if m is not None}
    all_free = int(usable.sum()) / FINE
    arrived = sum(need.demand * count for need, count in counts.items())
    waiting = arrived * len(table.cluster.pending) / sum(counts.values())
    present = waiting + 100 * (fleet.stock_of(table, driver).size - all_free)
    # Free devices are expected to go to each need as its demand has arrived.
    scale = all_free / arrived
    large_needs, prices = _large_needs(table, driver, counts, scale), _prices(counts, free, scale)
    return Outlook(driver, mix, large_needs, prices, bool(large_needs) and present < arrived / 2)


def _interned(value: T) -> T:
    """Equal values become one object, so that caches need not compare their contents."""
    return cast(T, _first_seen(value))


@memo()
def _first_seen(value: object) -> object:
    return value


def _mix(table: NodeTable, driver: str, counts: Counts) -> Mix:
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


def _scarcity(expected: float, supply: float) -> int:
    """Demand over supply, squared, in thousandths. Coarse steps keep the outlook stable."""
    return 1000 if expected >= supply else round(40 * expected / supply) ** 2 * 1000 // 40**2


def _large_needs(
    table: NodeTable, driver: str, counts: Counts, scale: float
) -> tuple[tuple[Need, int], ...]:
    """How tight the supply of idle nodes is for each need of several devices."""
    large = Counter({need: need.demand * n for need, n in counts.items() if need.count > 1})
    if not large:
        return ()
    idle = fleet.idle_nodes(table, driver, Horizon.LATER)
    numbers = np.bincount(idle.values, minlength=len(idle.distinct)).tolist()
    nodes = [(node, n) for node, n in zip(idle.distinct, numbers, strict=True) if node and n]
    scarcities = []
    for need, demand in large.most_common(_MAX_LARGE_NEEDS):
        supply = sum(node.capacity_for(need) * number for node, number in nodes)
        scarcities.append((need, _scarcity(demand * scale + _SPARE_TASKS * need.count, supply)))
    return tuple(sorted(pair for pair in scarcities if pair[1]))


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
