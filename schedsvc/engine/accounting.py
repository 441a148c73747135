"""Use by queue, user, model and day, kept as `store.history.UsageRow` describes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from schedsvc.codec.history import Account, label_of, name_hash
from schedsvc.model.history import FinishedAllocation, HistoryEvent
from schedsvc.store.history import HOUR_MS, SUMS, UsageRow

_DEVICES, _CPU, _LOST_DEVICES, _LOST_CPU, _EVICTIONS, _STARTS, _WAIT = map(
    SUMS.index,
    ("device_rate", "cpu_rate", "lost_device_ms", "lost_cpu_ms", "evictions", "starts", "wait_ms"),
)


class HourlySums:
    """Usage rows in the making."""

    def __init__(self) -> None:
        self._sums: defaultdict[tuple[int, Account], list[float]] = defaultdict(
            lambda: [0.0] * len(SUMS)
        )

    def add(self, event: HistoryEvent) -> None:
        owner = Account(event.queue, event.user, event.model, event.queues_above)
        if event.allocation:
            self.add_run(owner, event.allocation, event.time_ms)
        elif event.wait_ms is not None:
            sums = self._sums[event.time_ms // HOUR_MS, owner]
            sums[_STARTS] += 1
            sums[_WAIT] += event.wait_ms

    def add_run(self, owner: Account, run: FinishedAllocation, end_ms: int) -> None:
        """Its cores, and its eviction, count under its first model."""
        if run.start_ms is None:
            return
        start_ms, cpu, evictions = min(run.start_ms, end_ms), run.cpu_milli, int(run.evicted)
        lost_ms = end_ms - start_ms if run.lost_its_work else 0
        for account, devices in _accounts(owner, run) or [(owner, 0)]:
            for time_ms, sign in ((start_ms, -1), (end_ms, 1)):
                hour, into_ms = divmod(time_ms, HOUR_MS)
                sums = self._sums[hour, account]
                sums[_DEVICES] += sign * devices
                sums[_DEVICES + 1] += sign * devices * into_ms
                sums[_CPU] += sign * cpu
                sums[_CPU + 1] += sign * cpu * into_ms
            sums[_LOST_DEVICES] += devices * lost_ms
            sums[_LOST_CPU] += cpu * lost_ms
            sums[_EVICTIONS] += evictions
            cpu = evictions = 0

    def rows(self) -> list[UsageRow]:
        return [
            UsageRow(hour, name_hash(label := label_of(account)), label, *sums)
            for (hour, account), sums in self._sums.items()
        ]


def _accounts(owner: Account, run: FinishedAllocation) -> list[tuple[Account, int]]:
    """One for each model of its devices, with their amount."""
    return [
        (Account(owner.queue, owner.user, model, owner.queues_above, is_gpu), amount)
        for is_gpu, amounts in ((True, run.gpu_milli), (False, run.other_device_milli))
        for model, amount in amounts
    ]


class Periods(NamedTuple):
    """From one hour to another, cut at the multiples of `hours`."""

    since: int
    until: int
    hours: int

    def start_of(self, hour: int) -> int:
        return (
            self.until if hour >= self.until else max(hour // self.hours * self.hours, self.since)
        )


class PeriodUse(NamedTuple):
    """One account's use in one period. Amounts are thousandths, times milliseconds."""

    start_hour: int
    device_ms: float
    cpu_ms: float
    lost_device_ms: float
    lost_cpu_ms: float
    evictions: float
    starts: float
    wait_ms: float


def use_by_period(rows: Iterable[UsageRow], periods: Periods) -> Iterator[PeriodUse]:
    """From one account's rows, which must include all that are later than the periods."""
    by_start: defaultdict[int, list[UsageRow]] = defaultdict(list)
    for row in rows:
        if row.hour >= periods.since:
            by_start[periods.start_of(row.hour)].append(row)
    # Backwards in time. A rate is what was in use at the end of the period, among these runs.
    later = by_start.pop(periods.until, [])
    devices, cpu = sum(row.device_rate for row in later), sum(row.cpu_rate for row in later)
    end = periods.until
    while end > periods.since:
        start = periods.start_of(end - 1)
        own = by_start.get(start, [])
        offsets = [(row, (row.hour - start) * HOUR_MS) for row in own]
        length_ms = (end - start) * HOUR_MS
        use = PeriodUse(
            start,
            devices * length_ms + sum(r.device_moment + r.device_rate * ms for r, ms in offsets),
            cpu * length_ms + sum(r.cpu_moment + r.cpu_rate * ms for r, ms in offsets),
            *(sum(getattr(row, name) for row in own) for name in PeriodUse._fields[3:]),
        )
        if any(use[1:]):
            yield use
        devices += sum(row.device_rate for row in own)
        cpu += sum(row.cpu_rate for row in own)
        end = start
