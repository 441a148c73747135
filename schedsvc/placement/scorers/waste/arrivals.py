"""Counts the tasks that ask for devices, and keeps the ledger's forecasts up to date."""

import zlib
from collections import Counter
from collections.abc import Iterable
from typing import cast

from schedsvc.model.base import T
from schedsvc.model.device import Device, DeviceRequest
from schedsvc.model.forecast import (
    PAIRED_RESOURCES,
    ArrivalCount,
    Forecast,
    Need,
)
from schedsvc.model.memo import memo
from schedsvc.model.task import Shape
from schedsvc.placement.devices.asks import ask_of
from schedsvc.placement.scorers.waste import fleet
from schedsvc.placement.scorers.waste.outlook import coarse, mix_of, outlook_of
from schedsvc.placement.scorers.waste.tables import TABLE_DEVICES
from schedsvc.state.draft import Draft
from schedsvc.state.table import NodeTable

MAX_NEEDS = 512
MAX_ARRIVALS = 16_384
"""At this many, all counts are halved, so the history follows a workload that changes."""
_MIX_GROWTH = 1.5
_PRICINGS_PER_FLEET = 100
_MIN_ARRIVALS_PER_PRICING = 8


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
        tuple(coarse(resources.get(name, 0)) for name in PAIRED_RESOURCES),
        tuple(sorted(models)) if confined else (),
    )
    models_mark = zlib.crc32("\n".join(need.models).encode())
    return f"{need.driver} {count}x{need.percent} {need.amounts} {models_mark:x}", need


def note_progress(draft: Draft) -> None:
    """As enqueued tasks are placed, what is scarce changes although nothing arrives."""
    cluster = draft.cluster
    served = {
        driver
        for driver, forecast in cluster.forecasts.items()
        if forecast.pending - len(cluster.pending) >= pricing_interval(cluster.table(), driver)
    }
    if served:
        _renew_forecasts(draft, served)


def pricing_interval(table: NodeTable, driver: str) -> int:
    """After so many arrivals, the scarcities are worked out again."""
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
    interval = pricing_interval(table, driver)
    same_mix = old and old.mixed_at <= total < old.mixed_at * _MIX_GROWTH
    pending = len(draft.cluster.pending)
    if old and same_mix and abs(total - old.priced_at) + max(old.pending - pending, 0) < interval:
        return
    counts = {each.need: each.count for each in sorted(records, key=lambda each: each.name)}
    mix = old.outlook.mix if old and same_mix else _interned(mix_of(table, driver, counts))
    outlook = _interned(outlook_of(table, driver, counts, mix))
    draft.put(Forecast(outlook, old.mixed_at if old and same_mix else total, total, pending))


def _interned(value: T) -> T:
    """Equal values become one object, so that caches need not compare their contents."""
    return cast(T, _first_seen(value))


@memo()
def _first_seen(value: object) -> object:
    return value
