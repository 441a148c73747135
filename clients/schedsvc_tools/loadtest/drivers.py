"""Places tasks as fast as a server answers, and keeps count."""

import asyncio
import itertools
import math
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from schedsvc.v1.allocation_pb2 import Placement
from schedsvc.v1.cluster_service_pb2 import KIND_ALLOCATION
from schedsvc.v1.queue_service_pb2 import EnqueueRequest, EnqueueResponse
from schedsvc.v1.scheduler_service_pb2 import FilterRequest, ScheduleRequest, ScheduleResponse
from schedsvc.v1.task_pb2 import Task, Terms, Workload
from schedsvc_client import AsyncClient, AsyncWatch, place

T = TypeVar("T")

_WATCH_SECONDS = 600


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


async def enqueue_and_watch(
    client: AsyncClient, tasks: Sequence[Task], queues: Sequence[str], batch: int, in_flight: int
) -> Tally:
    """The queues take the tasks in turn. It ends when a watch has shown every task's allocation."""
    workloads = [
        Workload(name=task.name, tasks=[task], terms=Terms(queue=queue))
        for task, queue in zip(tasks, itertools.cycle(queues))
    ]
    requests = [
        EnqueueRequest(
            request_id=secrets.token_hex(16),
            caller=client.caller,
            workloads=workloads[start : start + batch],
        )
        for start in range(0, len(workloads), batch)
    ]
    tally = Tally()

    async def enqueue(request: EnqueueRequest) -> None:
        await client.call(request, EnqueueResponse)

    async def follow(watch: AsyncWatch) -> None:
        async for message in watch:
            seen = [event.allocation for event in message.events if not event.removed]
            tally.batches.append([Placement(allocation_id=a.id, node=a.node) for a in seen])
            if tally.placed >= len(tasks):
                return

    async with client.watch(kinds=[KIND_ALLOCATION], timeout=_WATCH_SECONDS) as watch:
        started = time.perf_counter()
        await asyncio.gather(_drive(client, enqueue, requests, in_flight, tally), follow(watch))
        tally.seconds = time.perf_counter() - started
    await client.get_status()  # gRPC finishes cancelling the watch while this loop still runs.
    return tally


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
