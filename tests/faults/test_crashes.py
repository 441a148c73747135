"""One server on SQLite: killed, and out of disk."""

import random
import resource
import sqlite3
import time
from contextlib import closing

import pytest

from schedsvc_tools.local_server import LocalServer
from tests.faults.load import Load, wait_until
from tests.faults.support import BUSY_SNAPSHOTS, answer_of, times


def finds_unfinished_snapshot(server, within_seconds=0):
    query = "SELECT count(*) FROM chunks, head WHERE chunks.snapshot != head.snapshot"
    deadline = time.monotonic() + within_seconds
    with closing(sqlite3.connect(f"file:{server.directory}/s.db?mode=ro", uri=True)) as store:
        while not (found := store.execute(query).fetchone()[0]) and time.monotonic() < deadline:
            time.sleep(0.0005)
    return found > 0


# Each series has a new store, because snapshots get rarer as the state grows.
@pytest.mark.parametrize("series", range(times(1, 10)))
def test_kill_9_at_random_moments(series):
    rng = random.Random(series)
    at_least, in_snapshots, start_seconds = times(4, 20), 0, 0
    with LocalServer(BUSY_SNAPSHOTS) as server, Load(server.address) as load:
        for kill in range(at_least + 30):
            if kill >= at_least and in_snapshots:
                break
            load.progress(rng.randint(1, 40))
            if kill % 3 == 0:
                finds_unfinished_snapshot(server, within_seconds=3)
            else:
                time.sleep(rng.uniform(0, 0.05))
            server.kill()
            in_snapshots += finds_unfinished_snapshot(server)
            if kill % 10 == 1:
                # Once more, at about the time when it recovers.
                server.start(wait=False)
                time.sleep(start_seconds * rng.uniform(0.8, 1))
                server.kill()
            began = time.monotonic()
            server.start()
            start_seconds = time.monotonic() - began
        load.progress()
    assert in_snapshots, "no kill landed inside a snapshot"
    print(f"{kill} kills under load, {in_snapshots} in snapshots: {load.summary()}")


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")
def test_a_full_disk():
    with LocalServer(BUSY_SNAPSHOTS) as server, Load(server.address) as load:
        limits = resource.prlimit(server.pid, resource.RLIMIT_FSIZE)
        for round_ in range(times(3, 12)):
            load.progress()
            # No file can be written past this size, the server's log included. The larger size
            # lies ahead in the journal, and so tears a commit in two.
            journal = (server.directory / "s.db-wal").stat().st_size
            room = 1 if round_ % 2 else min(journal + 50_000, 3_000_000)
            resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (room, limits[1]))
            wait_until(lambda: "store has failed" in str(answer_of(server)), "a commit fails")
            time.sleep(1)  # It tries again and again meanwhile.
            if round_ % 3 == 2:
                server.restart()
            else:
                resource.prlimit(server.pid, resource.RLIMIT_FSIZE, limits)
        load.progress()
    print(load.summary())
