"""Runs clients/examples/manager.py, whose fleet is two nodes of 4 GPUs."""

import contextlib
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from schedsvc.v1.allocation_pb2 import ALLOCATION_STATE_RUNNING
from tests.support.loop import wait_until

EXAMPLE = Path(__file__).parents[2] / "clients" / "examples" / "manager.py"


class Example:
    def __init__(self, server, database, stack):
        self.server, self.database, self.stack = server, database, stack
        self.client = server.client()

    def start(self):
        command = [sys.executable, EXAMPLE, self.database, "run", "--server", self.server.address]
        process = self.stack.enter_context(subprocess.Popen(command))
        self.stack.callback(process.kill)
        return process

    def submit(self, name, priority=0):
        options = ["--gpus=4", "--seconds=3600", f"--priority={priority}"]
        subprocess.run(
            [sys.executable, EXAMPLE, self.database, "submit", name, *options], check=True
        )

    def sql(self, statement, *values):
        with contextlib.closing(sqlite3.connect(self.database, 60, isolation_level=None)) as db:
            return db.execute(statement, values).fetchall()

    def finish(self, name):
        self.sql("UPDATE jobs SET ends_at = 0 WHERE name = ?", name)

    def settle(self, *names):
        """Waits until both sides agree that just these jobs run. Returns their allocation ids."""

        def agreed():
            ours = dict(self.sql("SELECT name, allocation_id FROM jobs WHERE state = 'running'"))
            theirs = {(a.task.name, a.id, a.state) for a in self.client.list_allocations()}
            expected = {(name, ours.get(name), ALLOCATION_STATE_RUNNING) for name in names}
            return theirs == expected and len(ours) == len(names) and ours

        return wait_until(agreed, f"{names} to run")


@pytest.fixture
def example(server, tmp_path):
    with contextlib.ExitStack() as stack:
        example = Example(server, tmp_path / "jobs.db", stack)
        example.submit("low", priority=1)
        example.submit("middle", priority=2)
        yield example


def test_an_evicted_job_stops_and_runs_again_later(example):
    example.start()
    before = example.settle("low", "middle")
    example.submit("high", priority=3)
    example.settle("middle", "high")
    example.finish("high")
    after = example.settle("low", "middle")
    assert (after["middle"], after["low"] != before["low"]) == (before["middle"], True)


def test_it_catches_up_after_its_own_death(example):
    process = example.start()
    before = example.settle("low", "middle")
    example.submit("last")
    wait_until(lambda: example.client.list_workloads(pending_only=True))
    process.kill()
    process.wait()
    # It died between noting that a job had finished and reporting it.
    example.sql("UPDATE jobs SET state = 'done' WHERE name = 'low'")
    example.start()
    assert example.settle("middle", "last")["middle"] == before["middle"]


def test_it_outlives_the_service_and_even_its_store(example, tmp_path):
    process = example.start()
    example.settle("low", "middle")
    example.server.stop()
    example.finish("low")
    example.submit("next")
    example.server.start()
    before = example.settle("middle", "next")
    example.server.restart(store=f"sqlite:///{tmp_path}/new.db")
    assert example.settle("middle", "next") == before
    assert process.poll() is None
