"""A small resource manager on schedsvc's pending queue.

    python manager.py jobs.db submit train --gpus 4 --priority 10 --seconds 30
    python manager.py jobs.db run --server 127.0.0.1:50051

It owns the facts, in a SQLite file: which jobs exist, and which run where. schedsvc owns the
decisions. A fact is always written down before it is reported, so either side may die at any
moment, and one sync puts them back in step. To "launch" a job here is only to note when it ends.
"""

import argparse
import asyncio
import contextlib
import sqlite3
import time

from schedsvc.v1.allocation_pb2 import (
    ALLOCATION_STATE_ASSIGNED,
    ALLOCATION_STATE_ENDED,
    ALLOCATION_STATE_STOPPING,
    Allocation,
)
from schedsvc.v1.cluster_service_pb2 import KIND_ALLOCATION
from schedsvc_client import (
    DEFAULT_ADDRESS,
    AsyncClient,
    DeadlineExceededError,
    FailedPreconditionError,
    OutOfRangeError,
    UnavailableError,
    assignment_of,
    node,
    report,
    task,
    workload,
)

MANAGER = "example"
FLEET = [node(f"{MANAGER}-{i}", cpu=32, memory="256Gi", gpus=4) for i in range(2)]
SCHEMA = """
CREATE TABLE IF NOT EXISTS starts (generation INTEGER PRIMARY KEY);
CREATE TABLE IF NOT EXISTS jobs (
    name TEXT PRIMARY KEY, gpus REAL, priority INTEGER, seconds REAL,
    state TEXT DEFAULT 'waiting',  -- then 'running', then 'done'
    allocation_id TEXT, allocation BLOB, ends_at REAL
);
"""


class Manager:
    def __init__(self, db: sqlite3.Connection, client: AsyncClient) -> None:
        self.db = db
        self.client = client
        self.enqueued: set[str] = set()

    async def run(self) -> None:
        while True:
            try:
                cursor = await self.sync()  # fails for good if a newer process has taken over
                try:
                    async with asyncio.TaskGroup() as loops:
                        loops.create_task(self.follow_decisions(cursor))
                        loops.create_task(self.follow_jobs())
                except* (OutOfRangeError, FailedPreconditionError):
                    print("the history has a gap, or the service has a new store")
            except* (UnavailableError, DeadlineExceededError):
                print("the service is away; jobs keep running")

    async def sync(self) -> str:
        """Tells the service all that is true, and catches up on what it decided meanwhile."""
        rows = self.db.execute("SELECT allocation FROM jobs WHERE state = 'running'")
        running = [Allocation.FromString(blob) for (blob,) in rows]
        reply = await self.client.sync(
            nodes=FLEET, allocations=[report(a, "running", assignment_of(a)) for a in running]
        )
        for allocation in (*reply.stopping, *reply.unacknowledged):
            await self.obey(allocation)
        self.enqueued.clear()  # enqueueing a job again does no harm
        print("synced")
        return reply.cursor

    async def follow_decisions(self, cursor: str) -> None:
        async with self.client.watch(cursor, kinds=[KIND_ALLOCATION], manager=MANAGER) as watch:
            async for event in watch.events():
                await self.obey(event.allocation)

    async def obey(self, allocation: Allocation) -> None:
        name = allocation.task.name
        if allocation.state == ALLOCATION_STATE_ASSIGNED:
            event = "running" if self.launch(allocation) else "exited"
            await self.client.report_allocations(report(allocation, event))
        elif allocation.state in (ALLOCATION_STATE_STOPPING, ALLOCATION_STATE_ENDED):
            if self.end(allocation.id, "waiting"):
                print(f"{name} stopped: {allocation.message}")
            if allocation.state == ALLOCATION_STATE_STOPPING:  # its room is not free until then
                await self.client.report_allocations(report(allocation, "exited"))
            self.enqueued.discard(name)  # whether evicted work runs again is up to us

    async def follow_jobs(self) -> None:
        """Reports the jobs that have finished, and enqueues those that wait."""
        while True:
            due = "SELECT name, allocation_id FROM jobs WHERE state = 'running' AND ends_at <= ?"
            for name, allocation_id in self.db.execute(due, [time.time()]).fetchall():
                if self.end(allocation_id, "done"):
                    print(f"{name} finished")
                await self.client.report_allocations(report(allocation_id, "exited"))
            waiting = "SELECT name, gpus, priority FROM jobs WHERE state = 'waiting' ORDER BY rowid"
            new = [
                workload(f"{MANAGER}/{name}", task(name, cpu=1, gpus=gpus), priority=priority)
                for name, gpus, priority in self.db.execute(waiting).fetchall()
                if name not in self.enqueued
            ]
            if new:
                self.enqueued.update(each.tasks[0].name for each in new)
                await self.client.enqueue(new)
            await asyncio.sleep(0.1)

    def launch(self, allocation: Allocation) -> bool:
        """Starts the job if it waits. Returns whether it now runs under this allocation."""
        if self.db.execute(
            "UPDATE jobs SET state = 'running', allocation_id = ?, allocation = ?,"
            " ends_at = ? + seconds WHERE name = ? AND state = 'waiting'",
            [allocation.id, allocation.SerializeToString(), time.time(), allocation.task.name],
        ).rowcount:
            print(f"{allocation.task.name} launched on {allocation.node}")
        runs = "SELECT 1 FROM jobs WHERE allocation_id = ? AND state = 'running'"
        return bool(self.db.execute(runs, [allocation.id]).fetchall())

    def end(self, allocation_id: str, state: str) -> bool:
        update = "UPDATE jobs SET state = ? WHERE allocation_id = ? AND state = 'running'"
        return self.db.execute(update, [state, allocation_id]).rowcount > 0


async def serve(db: sqlite3.Connection, address: str) -> None:
    generation = db.execute("INSERT INTO starts DEFAULT VALUES").lastrowid
    async with AsyncClient(address, manager=MANAGER, generation=generation) as client:
        await Manager(db, client).run()


def main() -> None:
    parser = argparse.ArgumentParser(description="A small resource manager.")
    parser.add_argument("database")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("run").add_argument("--server", default=DEFAULT_ADDRESS)
    submit = commands.add_parser("submit")
    submit.add_argument("name")
    submit.add_argument("--gpus", type=float, default=1, choices=[0, 0.25, 0.5, 1, 2, 3, 4])
    submit.add_argument("--priority", type=int, default=0)
    submit.add_argument("--seconds", type=float, default=10)
    given = parser.parse_args()

    with contextlib.closing(sqlite3.connect(given.database, 60, isolation_level=None)) as db:
        db.executescript(SCHEMA)
        if given.command == "run":
            with contextlib.suppress(KeyboardInterrupt):
                asyncio.run(serve(db, given.server))
        elif not db.execute(
            "INSERT OR IGNORE INTO jobs (name, gpus, priority, seconds) VALUES (?, ?, ?, ?)",
            [given.name, given.gpus, given.priority, given.seconds],
        ).rowcount:
            parser.error(f"there is already a job {given.name!r}")


if __name__ == "__main__":
    main()
