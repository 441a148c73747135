"""Places tasks as fast as a server answers, and keeps count."""

import asyncio
import math
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from schedsvc.v1.allocation_pb2 import Placement
from schedsvc.v1.scheduler_service_pb2 import FilterRequest, ScheduleRequest, ScheduleResponse
from schedsvc.v1.task_pb2 import Task
from schedsvc_client import AsyncClient, place

T = TypeVar("T")


@dataclass
class Tally:
    """A placement is counted from its reply, which the server sends once it is durable."""

    batches: list[Sequence[Placement]] = field(default_factory=list)
    unplaced: int = 0
    conflicts: int = 0
    latencies: list[float] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def placements(self) -> list[Placement]:
        return [placement for batch in self.batches for placement in batch]

    @property
    def placed(self) -> int:
        return sum(map(len, self.batches))

    @property
    def rate(self) -> float:
        return self.placed / self.seconds

    def latency_ms(self, percentile: float) -> float:
        """By nearest rank."""
        rank = math.ceil(len(self.latencies) * percentile / 100)
        return round(1000 * sorted(self.latencies)[rank - 1], 3)


async def schedule_batches(
    client: AsyncClient, tasks: Sequence[Task], batch: int, in_flight: int
) -> Tally:
    """Each task is a workload of its own. The requests are built before the clock starts."""
    requests = []
    for start in range(0, len(tasks), batch):
        request = ScheduleRequest(request_id=secrets.token_hex(16), caller=client.caller)
        for task in tasks[start : start + batch]:
            request.workloads.add(tasks=[task])
        requests.append(request)
    tally = Tally()

    async def schedule(request: ScheduleRequest) -> None:
        reply = await client.call(request, ScheduleResponse)
        tally.batches.append(reply.placements)
        tally.unplaced += len(reply.unplaced)

    return await _drive(client, schedule, requests, in_flight, tally)


async def compete(client: AsyncClient, tasks: Sequence[Task], loops: int) -> Tally:
    """Scheduling loops that know nothing of each other. One that loses a node filters again."""
    tally = Tally()
    asked: dict[str, Any] = {"max_fits": 1, "omit_feasible": True, "competing_loops": loops}
    first = FilterRequest(**asked)

    async def cycle_and_submit(task: Task) -> None:
        async with client.cycle(task, filter=first) as cycle:
            verdict = cycle.first
            while verdict.fits:
                chosen = place(task, verdict.fits[0].node)
                reply = await cycle.submit(chosen, based_on=verdict.revision)
                if reply.placements:
                    tally.batches.append(reply.placements)
                    return
                tally.conflicts += 1
                # With no commit in between, Filter would only give the same answer again.
                if reply.revision.number == verdict.revision.number:
                    break
                verdict = await cycle.filter(**asked)
        tally.unplaced += 1

    return await _drive(client, cycle_and_submit, tasks, loops, tally)


async def _drive(
    client: AsyncClient,
    work: Callable[[T], Awaitable[None]],
    items: Iterable[T],
    workers: int,
    tally: Tally,
) -> Tally:
    remaining = iter(items)

    async def worker() -> None:
        for item in remaining:
            sent = time.perf_counter()
            await work(item)
            tally.latencies.append(time.perf_counter() - sent)

    await client.get_status()  # connect first
    started = time.perf_counter()
    try:
        async with asyncio.TaskGroup() as running:
            for _ in range(workers):
                running.create_task(worker())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    tally.seconds = time.perf_counter() - started
    return tally
