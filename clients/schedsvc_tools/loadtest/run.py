"""One load test, from registering the fleet to the audit."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import uvloop

from schedsvc_client import AsyncClient, Client
from schedsvc_tools.loadtest.drivers import Tally, compete, schedule_batches
from schedsvc_tools.loadtest.workload import ZONE, Load, node_labels, node_name
from schedsvc_tools.sandbox import register_fleet


@dataclass(frozen=True)
class Result:
    scenario: str
    nodes: int
    tasks: int
    shapes: int
    """The distinct shapes among the tasks."""
    batch: int
    in_flight: int
    loops: int
    placed: int
    unplaced: int
    conflicts: int
    seconds: float
    placements_per_second: float
    latency_ms: dict[str, float]
    """Of a Schedule call, or of one task in a loop, from PreFilter to its plan's reply."""
    max_tasks_per_node: int
    zone_skew: int
    server_rss_mib: float
    audit: dict[str, list[str]]


def run_loadtest(
    client: Client,
    connect: Callable[[], AsyncClient],
    load: Load,
    *,
    task_count: int,
    batch: int,
    in_flight: int,
    loops: int = 0,
) -> Result:
    """With `loops`, that many cycle loops compete, and `batch` and `in_flight` do not apply."""
    load = replace(load, common=register_fleet(client, "loadtest", load.fleet()))
    tasks = load.tasks(task_count)

    async def drive() -> Tally:
        async with connect() as driver:
            if loops:
                return await compete(driver, tasks, loops)
            return await schedule_batches(driver, tasks, batch, in_flight)

    tally = uvloop.run(drive())
    status = client.get_status()
    audit = client.audit()
    per_node = Counter(placement.node for placement in tally.placements)
    per_zone: Counter[str] = Counter()
    for index in range(load.nodes):
        per_zone[node_labels(index)[ZONE]] += per_node[node_name(index)]
    percentiles = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
    return Result(
        scenario=load.scenario,
        nodes=load.nodes,
        tasks=task_count,
        shapes=len({(t.spec.resources["cpu"], t.spec.resources["memory"]) for t in tasks}),
        batch=1 if loops else batch,
        in_flight=loops or in_flight,
        loops=loops,
        placed=tally.placed,
        unplaced=tally.unplaced,
        conflicts=tally.conflicts,
        seconds=round(tally.seconds, 4),
        placements_per_second=round(tally.rate, 1),
        latency_ms={name: tally.latency_ms(rank) for name, rank in percentiles.items()},
        max_tasks_per_node=max(per_node.values(), default=0),
        zone_skew=max(per_zone.values()) - min(per_zone.values()),
        server_rss_mib=round(status.resident_memory_bytes / 2**20, 1),
        audit={"drift": list(audit.drift), "flags": list(audit.flags)},
    )
