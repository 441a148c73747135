"""HistoryService."""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager
from typing import Annotated, Any, TypeAlias

import msgspec

from schedsvc.codec import fields
from schedsvc.codec.events import opaque, read_opaque
from schedsvc.codec.history import (
    Account,
    decode_event,
    name_hash,
    queue_tag,
    user_tag,
    write_history_event,
)
from schedsvc.engine.accounting import Periods, PeriodUse
from schedsvc.engine.history import live_usage, use_by_account
from schedsvc.engine.pacing import drive
from schedsvc.model import limits
from schedsvc.model.allocation import Allocation, State
from schedsvc.model.base import Steps
from schedsvc.model.errors import InvalidArgumentError, UnavailableError
from schedsvc.server.servicers.base import BaseServicer, Shared, stamped
from schedsvc.state.cluster import Cluster
from schedsvc.store import StoreError
from schedsvc.store.history import HOUR_MS, EventFilter, EventRow, HistoryTables
from schedsvc.v1 import history_service_pb2 as pb

_Dimension = pb.ListUsageRequest.Dimension
_Group: TypeAlias = tuple[str, str, str, str]
"""A queue, user, model and day."""
_Use: TypeAlias = tuple[Account, PeriodUse]
_Natural: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
_MILLI_HOUR_MS = 1000 * HOUR_MS
_ONE_PERIOD_HOURS = 2**40
_MAX_READS_AT_ONCE = 4


class HistoryServicer(BaseServicer):
    """Reads the store on connections of its own."""

    service = pb.DESCRIPTOR.services_by_name["HistoryService"]

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared)
        self._turns = asyncio.Semaphore(_MAX_READS_AT_ONCE)

    async def list_history(self, request: pb.ListHistoryRequest) -> pb.ListHistoryResponse:
        cluster, size = self.engine.read(), _page_size(request.page_size)
        if request.kind not in pb.HistoryEvent.Kind.values():
            raise InvalidArgumentError("kind", f"has the unknown value {request.kind}")
        workload = name_hash(request.workload) if request.workload else None
        names = (queue_tag, request.queue), (user_tag, request.user)
        tags = [tag_of(name) for tag_of, name in names if name]
        wanted = EventFilter(*self._span(request, cluster), request.kind or None, workload, tags)
        after = _read_token(request.page_token, tuple[_Natural, _Natural]) or (0, -1)
        async with self._tables() as (tables, _):
            rows = await tables.events(wanted, after, size)
        reply = stamped(pb.ListHistoryResponse, cluster)
        taken = await drive(_write_events(reply, request, (row for _, row in rows)))
        if taken < len(rows) or taken == size:
            number, row = rows[taken - 1]
            reply.next_page_token = opaque(json.dumps([row.time_ms, number]))
        return reply

    async def list_usage(self, request: pb.ListUsageRequest) -> pb.ListUsageResponse:
        cluster, size = self.engine.read(), _page_size(request.page_size)
        dimensions = fields.each(request.group_by, "group_by", _read_dimension, limits.MAX_RULES)
        after = _read_token(request.page_token, _Group)
        (since_ms, until_ms), now_ms = self._span(request, cluster), self.engine.now_ms()
        hours = 24 if _Dimension.DIMENSION_DAY in dimensions else _ONE_PERIOD_HOURS
        periods = Periods(since_ms // HOUR_MS, -(-min(until_ms, now_ms + 1) // HOUR_MS), hours)
        async with self._tables() as (tables, revision):
            stored = await tables.usage(*periods)
        ended = await self._ended_between(cluster.revision, revision)
        live = await drive(live_usage(cluster, ended, now_ms))
        uses = await drive(use_by_account([*stored, *live], periods))
        groups = await drive(_grouped(uses, dimensions, request.queue))
        keys = sorted(key for key in groups if after is None or key > after)
        reply = stamped(pb.ListUsageResponse, cluster)
        for key in keys[:size]:
            _write_sums(reply.sums.add(), key, groups[key])
        if len(keys) > size:
            reply.next_page_token = opaque(json.dumps(keys[size - 1], ensure_ascii=False))
        return reply

    def _span(
        self, request: pb.ListHistoryRequest | pb.ListUsageRequest, cluster: Cluster
    ) -> tuple[int, int]:
        """In service time, and within the retention."""
        most, to_service = limits.MAX_TIME_UNIX_MS, cluster.wall_time.to_service
        since_ms = fields.number(request.since_time_unix_ms, "since_time_unix_ms", 0, most)
        until_ms = fields.number(request.until_time_unix_ms, "until_time_unix_ms", 0, most)
        oldest_ms = self.engine.now_ms() - self.engine.options.history_ms
        return max(to_service(since_ms), oldest_ms, 0), to_service(until_ms or most)

    @asynccontextmanager
    async def _tables(self) -> AsyncIterator[tuple[HistoryTables, int]]:
        try:
            async with self._turns, self.engine.store.history() as opened:
                yield opened
        except StoreError as error:
            raise UnavailableError(f"the history cannot be read: {error}") from None

    async def _ended_between(self, first: int, last: int) -> set[str]:
        """The allocations that were live at one revision, and are in the history at another."""
        feed, ended = self.engine.journal.feed, set()
        while self.engine.read().revision < last:
            await feed.wait()
        while (entry := feed.next_after(first)) and entry.revision <= last:
            allocations = (each for each in entry.events if isinstance(each, Allocation))
            ended |= {each.id for each in allocations if each.state is State.ENDED}
            first = entry.revision
        return ended


def _page_size(asked: int) -> int:
    size = fields.number(asked, "page_size", 0, fields.INT32_MAX)
    return min(size or limits.DEFAULT_PAGE_SIZE, limits.MAX_PAGE_SIZE)


def _read_token(token: str, kind: Any) -> Any:
    try:
        return msgspec.json.decode(read_opaque(token, "page_token"), type=kind) if token else None
    except msgspec.DecodeError:
        raise InvalidArgumentError("page_token", "is not one that this service gave out") from None


def _read_dimension(value: int) -> int:
    if value not in _Dimension.values() or not value:
        raise InvalidArgumentError("", f"has the unknown value {value}")
    return value


def _write_events(
    reply: pb.ListHistoryResponse, request: pb.ListHistoryRequest, rows: Iterable[EventRow]
) -> Steps[int]:
    """Returns how many rows it has dealt with before the page was full."""
    room, taken = limits.MAX_PAGE_BYTES // 2, 0
    for taken, row in enumerate(rows, 1):
        event = decode_event(row.data)
        if (  # The store has compared only hashes.
            request.workload in ("", event.workload)
            and request.user in ("", event.user)
            and request.queue in ("", event.queue, *event.queues_above)
        ):
            write_history_event(reply.events.add(), event)
            if (room := room - len(row.data)) < 0:
                return taken
        yield
    return taken


def _grouped(
    uses: Iterable[_Use], dimensions: Collection[int], queue: str
) -> Steps[dict[_Group, list[_Use]]]:
    groups: defaultdict[_Group, list[_Use]] = defaultdict(list)
    for account, use in uses:
        if queue in ("", account.queue, *account.queues_above):
            day = time.strftime("%Y-%m-%d", time.gmtime(use.start_hour * 3600))
            group = (
                account.queue if _Dimension.DIMENSION_QUEUE in dimensions else "",
                account.user if _Dimension.DIMENSION_USER in dimensions else "",
                account.model if _Dimension.DIMENSION_MODEL in dimensions else "",
                day if _Dimension.DIMENSION_DAY in dimensions else "",
            )
            groups[group].append((account, use))
        yield
    return groups


def _write_sums(out: pb.UsageSums, group: _Group, uses: Iterable[_Use]) -> None:
    out.queue, out.user, out.model, out.day = group
    wait_ms = 0.0
    for account, use in uses:
        if account.is_gpu:
            out.gpu_hours += use.device_ms / _MILLI_HOUR_MS
            out.lost_gpu_hours += use.lost_device_ms / _MILLI_HOUR_MS
        else:
            out.other_device_hours += use.device_ms / _MILLI_HOUR_MS
        out.core_hours += use.cpu_ms / _MILLI_HOUR_MS
        out.lost_core_hours += use.lost_cpu_ms / _MILLI_HOUR_MS
        out.started_count += round(use.starts)
        out.evicted_count += round(use.evictions)
        wait_ms += use.wait_ms
    out.mean_wait_seconds = wait_ms / 1000 / (out.started_count or 1)
