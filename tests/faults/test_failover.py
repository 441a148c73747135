"""Replicas on PostgreSQL, with the default lease."""

import itertools
import os
import random
import signal
import time
from contextlib import contextmanager

import psycopg
import pytest

from schedsvc_client import UnavailableError
from tests.faults.load import Load, wait_until
from tests.faults.support import LONG, answer_of, leader_among, replica, times
from tests.store.support import Proxy

NOTE_WHO_COMMITS = """
CREATE TABLE commits (last bigint, writer text DEFAULT current_setting('application_name'));
CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN INSERT INTO commits VALUES (NEW.last); RETURN NULL; END';
CREATE TRIGGER note AFTER INSERT ON schedsvc_log FOR EACH ROW EXECUTE FUNCTION note()
"""


@pytest.fixture
def url(postgres):
    return postgres.create_database()


@contextmanager
def pair(url, standby_url=None):
    """A leader and a standby."""
    with replica(url) as leader:
        leader_among([leader])
        with replica(standby_url or url) as standby:
            wait_until_follows(standby, leader)
            yield leader, standby


def wait_until_follows(standby, leader):
    def names_the_leader():
        answer = answer_of(standby)
        return isinstance(answer, UnavailableError) and answer.leader == leader.address

    wait_until(names_the_leader, "the standby names the leader")


def time_takeover(standby):
    began = time.monotonic()
    leader_among([standby])
    return time.monotonic() - began


def report(fault, takeovers, load):
    print(f"{fault}: {len(takeovers)} takeovers in {min(takeovers):.1f} to {max(takeovers):.1f} s")
    print(load.summary())
    # A busy CI machine is no place for a stopwatch.
    assert not LONG or max(takeovers) < 10


@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_the_leader_ends(url, ending):
    takeovers = []
    with pair(url) as (leader, standby), Load([leader.address, standby.address]) as load:
        for _ in range(times(1, 6)):
            load.progress(50)
            getattr(leader, ending)()
            takeovers.append(time_takeover(standby))
            leader.start(wait=False)
            leader, standby = standby, leader
            wait_until_follows(standby, leader)
        load.progress()
    report(ending, takeovers, load)


def test_the_leader_freezes_past_its_lease_and_resumes(url):
    takeovers = []
    with (
        pair(f"{url}?application_name=0", f"{url}?application_name=1") as (leader, standby),
        Load([leader.address, standby.address]) as load,
        psycopg.connect(url, autocommit=True) as database,
    ):
        database.execute(NOTE_WHO_COMMITS)
        for _ in range(times(1, 6)):
            load.progress(50)
            os.kill(leader.pid, signal.SIGSTOP)
            takeovers.append(time_takeover(standby))
            load.progress(50)
            os.kill(leader.pid, signal.SIGCONT)
            # Not even its first answer may come from what it remembers.
            assert isinstance(answer_of(leader), UnavailableError)
            leader, standby = standby, leader
            wait_until_follows(standby, leader)
        load.progress()
        writers = database.execute("SELECT writer FROM commits ORDER BY last").fetchall()
    # The writer changes once at each takeover, and never back to the one that was frozen.
    assert len(list(itertools.groupby(writers))) == len(takeovers) + 1
    report("freeze", takeovers, load)


def test_the_leader_is_cut_off_from_the_database(url, postgres):
    with Proxy(postgres.port) as proxy:
        proxied = url.replace(f":{postgres.port}/", f":{proxy.port}/")
        with (
            pair(proxied, url) as (leader, standby),
            Load([leader.address, standby.address]) as load,
        ):
            load.progress(50)
            proxy.flowing.clear()
            takeover = time_takeover(standby)
            assert isinstance(answer_of(leader), UnavailableError)
            load.progress(50)
            proxy.flowing.set()
            wait_until_follows(leader, standby)
            load.progress()
    report("partition", [takeover], load)


def test_postgres_restarts(url, postgres):
    with pair(url) as servers, Load([each.address for each in servers]) as load:
        for round_ in range(times(1, 6)):
            load.progress(50)
            postgres.stop(crash=round_ % 2 == 0)
            try:
                wait_until(
                    lambda: all(isinstance(answer_of(each), UnavailableError) for each in servers),
                    "no replica answers",
                )
            finally:
                postgres.start()
        load.progress()
    print(load.summary())


def test_the_connection_is_cut_during_a_commit(url, postgres):
    rng = random.Random(3)
    with Proxy(postgres.port) as proxy:
        proxied = url.replace(f":{postgres.port}/", f":{proxy.port}/")
        with replica(proxied) as server, Load(server.address) as load:
            for cut in ["before", "after"] * times(2, 20):
                load.progress(rng.randint(10, 30))
                proxy.cut_next_commit(cut)
                wait_until(proxy.sprung.is_set, "a commit is cut")
            load.progress()
            # This statement reaches the database only after the server has recovered.
            proxy.held_answered.clear()
            proxy.cut_next_commit("late")
            load.progress(50)
            proxy.deliver_held.set()
            wait_until(proxy.sprung.is_set, "the late commit is answered")
            load.progress()
            assert "store failed" in server.log()
            assert postgres.password not in server.log()
    print(load.summary())
