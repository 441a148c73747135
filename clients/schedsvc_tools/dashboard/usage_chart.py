"""GPU-hours by day, stacked by queue."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from schedsvc.v1.history_service_pb2 import UsageSums
from schedsvc_tools.dashboard.palette import OTHERS, Palette

_DAYS = 14
_DAY_MS = 86_400_000


class Segment(NamedTuple):
    """One queue's part of a day's column, in percent of the chart's height."""

    series: str
    title: str
    top: float
    height: float


class Chart(NamedTuple):
    """It has no days if no GPU was used."""

    legend: list[tuple[str, str]]
    """Each series, with its queue's name."""
    days: list[tuple[str, list[Segment]]]
    top: float
    """The GPU-hours of its full height."""


def first_day_ms(now_ms: int) -> int:
    return (now_ms // _DAY_MS - _DAYS + 1) * _DAY_MS


def usage_chart(sums: Iterable[UsageSums], now_ms: int, palette: Palette) -> Chart:
    """From sums by queue and day."""
    hours = defaultdict[str, defaultdict[str, float]](lambda: defaultdict(float))
    for each in sums:
        if each.gpu_hours > 0:
            hours[each.day][palette.series(each.queue)] += each.gpu_hours
    if not hours:
        return Chart([], [], 0)
    names = {palette.series(name): name for name in palette.names} | {OTHERS: OTHERS}
    legend = [item for item in names.items() if any(item[0] in day for day in hours.values())]
    top, days = _round_up(max(sum(day.values()) for day in hours.values())), []
    for start_ms in range(first_day_ms(now_ms), now_ms + 1, _DAY_MS):
        date = time.gmtime(start_ms / 1000)
        day, edge, segments = time.strftime("%Y-%m-%d", date), 100.0, []
        for series, name in legend:
            if amount := hours[day][series]:
                edge -= (height := 100 * amount / top)
                title = f"{day}, {name}: {amount:,.1f} GPU-hours"
                segments.append(Segment(series, title, edge, height))
        days.append((time.strftime("%b %d", date), segments))
    return Chart(legend, days, top)


def _round_up(amount: float) -> float:
    """To an even number of one digit, or 1, times a power of ten: its half is round too."""
    unit = 10.0 ** math.floor(math.log10(max(amount, 1)))
    return next(digit * unit for digit in (1, 2, 4, 6, 8, 10) if digit * unit >= amount)
