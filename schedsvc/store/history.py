"""The history tables, which are alike in SQLite and PostgreSQL.

Rows are added with the log record of their commit, and never loaded into memory. To the store
they are numbers and ASCII text: `codec/history.py` gives them their meaning.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import msgspec

HOUR_MS = 3_600_000
_ROWS_PER_COPY = 5000
_ROWS_PER_DELETE = 2000

Fetch: TypeAlias = Callable[..., Awaitable[Sequence[tuple[Any, ...]]]]
"""Runs a statement with `:named` values, and returns its rows."""


class EventRow(NamedTuple):
    """One event. It is searched for by the hash of its workload, and by parts of its `tags`."""

    time_ms: int
    kind: int
    workload: int
    tags: str
    data: str


class UsageRow(NamedTuple):
    """Sums for one hour and one account. Rows with the same hour and account are added up.

    A run of some amount is two entries, whatever its length: the amount is taken from the `rate`
    of the hour in which it starts, and added to that of the hour in which it ends. A `moment` sums
    each entry times its milliseconds into the hour. The use after any hour then follows from the
    rows after it alone, so old rows can simply be dropped.
    """

    hour: int
    account: int
    label: str
    device_rate: float
    device_moment: float
    cpu_rate: float
    cpu_moment: float
    lost_device_ms: float
    lost_cpu_ms: float
    evictions: float
    starts: float
    wait_ms: float


class HistoryRows(NamedTuple):
    """Rows to add. No two of `usage` have the same hour and account."""

    events: Sequence[EventRow] = ()
    usage: Sequence[UsageRow] = ()

    def as_json(self) -> dict[str, str]:
        """The values of the statements that add them."""
        return {name: msgspec.json.encode(rows).decode() for name, rows in self._asdict().items()}


SUMS = UsageRow._fields[3:]
EVENT_COLUMNS, USAGE_COLUMNS = ", ".join(EventRow._fields), ", ".join(UsageRow._fields)
ADD_TO_SUMS = "ON CONFLICT (cell, hour, account) DO UPDATE SET " + ", ".join(
    f"{name} = schedsvc_usage.{name} + excluded.{name}" for name in SUMS
)


def create_tables(number_column: str) -> str:
    """Harmless when it is run again."""
    return f"""
CREATE TABLE IF NOT EXISTS schedsvc_events (
    number {number_column}, cell text NOT NULL, time_ms bigint NOT NULL, kind integer NOT NULL,
    workload bigint NOT NULL, tags text NOT NULL, data text NOT NULL
);
CREATE INDEX IF NOT EXISTS schedsvc_events_by_time ON schedsvc_events (cell, time_ms, number);
CREATE INDEX IF NOT EXISTS schedsvc_events_by_workload ON schedsvc_events (workload, number);
CREATE TABLE IF NOT EXISTS schedsvc_usage (
    cell text, hour bigint, account bigint, label text NOT NULL,
    {", ".join(f"{name} double precision NOT NULL" for name in SUMS)},
    PRIMARY KEY (cell, hour, account)
);
"""


class EventFilter(NamedTuple):
    """Which events are wanted. None means any."""

    since_ms: int = 0
    until_ms: int = 2**62
    kind: int | None = None
    workload: int | None = None
    tags: Sequence[str] = ()
    """Each must be a part of the event's."""


class HistoryTables:
    """One cell's history, through one connection."""

    def __init__(self, fetch: Fetch, cell: str = "") -> None:
        self._fetch, self._cell = fetch, cell

    async def events(
        self, wanted: EventFilter, after: tuple[int, int], limit: int
    ) -> list[tuple[int, EventRow]]:
        """Each with its number, in the order of time and number, after such a pair."""
        asked = {"kind": wanted.kind, "workload": wanted.workload}
        equal = {name: value for name, value in asked.items() if value is not None}
        patterns = {f"tag{index}": f"%{tag}%" for index, tag in enumerate(wanted.tags)}
        time_ms, number = max(after, (wanted.since_ms, -1))
        # An expression hides the index by time, which would be the slower for one workload.
        time = "time_ms + 0" if "workload" in equal else "time_ms"
        rows = await self._fetch(
            f"SELECT number, {EVENT_COLUMNS} FROM schedsvc_events WHERE cell = :cell"
            f" AND ({time}, number) > (:time_ms, :number) AND {time} < :until_ms"
            + "".join(f" AND {name} = :{name}" for name in equal)
            + "".join(f" AND tags LIKE :{name}" for name in patterns)
            + f" ORDER BY {time}, number LIMIT :most",
            **equal,
            **patterns,
            cell=self._cell,
            time_ms=time_ms,
            number=number,
            until_ms=wanted.until_ms,
            most=limit,
        )
        return [(row[0], EventRow(*row[1:])) for row in rows]

    async def usage(self, since_hour: int, until_hour: int, hours: int) -> list[UsageRow]:
        """The sums of each period of so many hours, under its first hour. All that is later than
        `until_hour` is one more period. Periods begin at multiples of their length."""
        start = (
            "CASE WHEN hour >= :until THEN :until WHEN hour / :hours * :hours < :since THEN :since"
            " ELSE hour / :hours * :hours END"
        )
        sums = [
            f"sum({name} + {name.replace('moment', 'rate')} * (hour - start) * {HOUR_MS})"
            if name.endswith("moment")
            else f"sum({name})"
            for name in SUMS
        ]
        rows = await self._fetch(
            f"SELECT start, account, min(label), {', '.join(sums)} FROM ("
            f"SELECT {start} AS start, * FROM schedsvc_usage WHERE cell = :cell AND hour >= :since"
            ") AS hours GROUP BY start, account",
            cell=self._cell,
            since=since_hour,
            until=until_hour,
            hours=hours,
        )
        return [UsageRow(*row) for row in rows]

    async def copy(self) -> AsyncGenerator[HistoryRows]:
        """All its rows, a few at a time."""
        after = 0, -1
        while events := await self.events(EventFilter(), after, _ROWS_PER_COPY):
            yield HistoryRows(events=[row for _, row in events])
            after = events[-1][1].time_ms, events[-1][0]
        hour, account = -1, 0
        while rows := await self._fetch(
            f"SELECT {USAGE_COLUMNS} FROM schedsvc_usage WHERE cell = :cell"
            " AND (hour, account) > (:hour, :account) ORDER BY hour, account LIMIT :most",
            cell=self._cell,
            hour=hour,
            account=account,
            most=_ROWS_PER_COPY,
        ):
            yield HistoryRows(usage=[UsageRow(*row) for row in rows])
            hour, account = rows[-1][:2]

    async def drop_before(self, time_ms: int) -> None:
        """In slices, between which other statements can run."""
        for table, key, is_old in (
            ("schedsvc_events", "number", "time_ms < :time_ms"),
            ("schedsvc_usage", "cell, hour, account", f"hour < :time_ms / {HOUR_MS}"),
        ):
            while await self._fetch(
                f"DELETE FROM {table} WHERE ({key}) IN (SELECT {key} FROM {table}"
                f" WHERE cell = :cell AND {is_old} LIMIT {_ROWS_PER_DELETE}) RETURNING 1",
                cell=self._cell,
                time_ms=time_ms,
            ):
                pass
