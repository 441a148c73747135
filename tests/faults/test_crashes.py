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


def has_unfinished_snapshot(server):
    with closing(sqlite3.connect(f"file:{server.directory}/s.db?mode=ro", uri=True)) as store:
        query = "SELECT count(*) FROM chunks, head WHERE chunks.snapshot != head.snapshot"
        return store.execute(query).fetchone()[0] > 0


def test_kill_9_at_random_moments():
    rng = random.Random(9)
    kills, in_snapshots, in_starts = 0, 0, 0
    with LocalServer(BUSY_SNAPSHOTS) as server, Load(server.address) as load:
        while kills < times(4, 200):
            load.progress(rng.randint(1, 40))
            if kills % 3 == 0:
                wait_until(lambda: has_unfinished_snapshot(server), "a snapshot is being written")
            else:
                time.sleep(rng.uniform(0, 0.05))
            server.kill()
            kills += 1
            in_snapshots += has_unfinished_snapshot(server)
            began = time.monotonic()
            server.start()
            if kills % 4 == 0:
                # Once more, at about the time when it recovers.
                start_seconds = time.monotonic() - began
                server.kill()
                server.start(wait=False)
                time.sleep(start_seconds * rng.uniform(0.8, 1))
                server.restart()
                in_starts += 1
        load.progress()
    print(f"{kills} kills under load, {in_snapshots} in snapshots; {in_starts} more while starting")
    print(load.summary())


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
