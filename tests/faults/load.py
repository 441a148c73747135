"""Clients that compete for too few GPUs, and a watcher. They write down all that they are told."""

import functools
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

from schedsvc.v1.cluster_service_pb2 import KIND_ALLOCATION
from schedsvc_client import Client, OutOfRangeError, group, node, place, report, task, workload
from tests.faults.history import Exited, History, Placed, Watched

PATIENCE_SECONDS = 180
NODES = [f"node-{n}" for n in range(6)]
_GPUS = 4
_CORES = 16


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.01)
    return value


class Load:
    """Runs for the length of a `with` block, and then checks its history."""

    def __init__(self, addresses, clients=6):
        self._addresses = addresses
        self._clients = clients
        capacity = {"cpu": _CORES * 1000} | {f"gpu-{n}": 1000 for n in range(_GPUS)}
        self.history = History(dict.fromkeys(NODES, capacity))
        # A revision that some client has been told of. Racing threads may leave it a little low.
        self.acknowledged = 0
        self._writing = self._watching = True

    def client(self):
        return Client(self._addresses, timeout=PATIENCE_SECONDS, connect_timeout=PATIENCE_SECONDS)

    def __enter__(self):
        with self.client() as client:
            fleet = [node(name, cpu=_CORES, gpus=_GPUS, gpu_memory="80Gi") for name in NODES]
            self.acknowledged = client.register_nodes(fleet).revision.number
        self._threads = ThreadPoolExecutor(self._clients + 1)
        self._connections = [self.client() for _ in range(self._clients + 1)]
        self._watcher = self._threads.submit(self._follow, self._connections[-1])
        self._writers = [
            self._threads.submit(_Competitor(self, self._connections[n], n).run)
            for n in range(self._clients)
        ]
        return self

    def __exit__(self, failure, *_):
        self._writing = False
        try:
            if failure is None:
                self._check()
        finally:
            self._watching = False
            for connection in self._connections:
                connection.close()
            self._threads.shutdown()

    @property
    def writing(self):
        return self._writing

    def progress(self, commits=20):
        """Waits until that many more writes have been acknowledged."""
        goal = len(self.history.commits) + commits
        wait_until(lambda: self._healthy() and len(self.history.commits) >= goal, "writes commit")

    def _healthy(self):
        for thread in (self._watcher, *self._writers):
            if thread.done():
                thread.result()
        return True

    def _check(self):
        for writer in self._writers:
            writer.result()
        history = self.history
        last = max(history.commits)
        wait_until(
            lambda: self._healthy() and any(watch.end >= last for watch in history.watches),
            "the watch catches up",
        )
        with self.client() as client:
            history.final = {a.id: (a.task.name, a.node) for a in client.list_allocations()}
            audit = client.audit()
        assert history.problems()[:10] == []
        assert (list(audit.drift), list(audit.flags)) == ([], [])
        assert history.refusals, "the clients never had to compete"
        assert any(watch.events for watch in history.watches)

    def summary(self):
        history = self.history
        return (
            f"{len(history.commits)} writes, {len(history.placed)} placements, "
            f"{history.refusals} refusals, {len(history.replays)} replays, "
            f"{sum(len(watch.events) for watch in history.watches)} events "
            f"in {len(history.watches)} unbroken watches"
        )

    def ask(self, call):
        """Makes a call, noting what had been acknowledged before it."""
        known = self.acknowledged
        reply = call()
        self.history.reads.append((known, reply.revision.number))
        self.acknowledged = max(self.acknowledged, reply.revision.number)
        return reply

    def note_placements(self, reply, cpu_milli, gpu_milli):
        revision = reply.revision.number
        for each in reply.placements:
            assert len(each.devices) == -(-gpu_milli // 1000)
            uses = {"cpu": cpu_milli} | {g.device_id: min(gpu_milli, 1000) for g in each.devices}
            self.history.placed.append(
                Placed(revision, each.allocation_id, each.name, each.node, uses)
            )
        if reply.placements:
            self.history.commits.append(revision)

    def _follow(self, client):
        while self._watching:
            try:
                with client.watch(initial_state=True, kinds=[KIND_ALLOCATION]) as messages:
                    read_watch(messages, self.history)
            except OutOfRangeError:
                continue  # An explicit end is no gap. The next initial state is checked too.


def read_watch(messages, history):
    """Adds a watch that begins with an initial state to the history, as it arrives."""
    initial, pending, watched = set(), [], None
    for message in messages:
        revision = message.revision.number
        if watched is None:
            initial |= {event.allocation.id for event in message.events}
            if message.cursor:
                watched = Watched(revision, initial, revision)
                history.watches.append(watched)
            continue
        pending += [
            (revision, event.allocation.id, "exited" if event.removed else "placed")
            for event in message.events
        ]
        if message.end_of_commit or not (pending or message.events):
            watched.events += pending
            watched.end, pending = revision, []


class _Competitor:
    def __init__(self, load, client, number):
        self._load = load
        self._client = client
        self._rng = random.Random(number)
        self._names = (f"c{number}-{n}" for n in itertools.count())
        self._held = []
        self._earlier = None

    def run(self):
        while self._load.writing:
            roll = self._rng.random()
            if roll < 0.05:
                self._load.ask(self._client.get_status)
            elif roll < 0.1 and self._earlier:
                call, reply = self._earlier
                self._load.history.replays.append((reply, call()))
                self._earlier = None
            elif roll < 0.35 and self._held:
                self._exit()
            else:
                self._place()

    def _write(self, method, argument):
        call = functools.partial(method, argument, request_id=next(self._names))
        reply = self._load.ask(call)
        self._earlier = self._earlier or (call, reply)
        return reply

    def _place(self):
        rng = self._rng
        cores, gpu_milli = rng.choice([1, 2, 6]), rng.choice([250, 500, 1000, 2000])
        gpus = gpu_milli // 1000 or gpu_milli / 1000
        gang = [task(next(self._names), cpu=cores, gpus=gpus) for _ in range(rng.randint(1, 3))]
        if rng.random() < 0.5:
            operations = [place(each, rng.choice(NODES)) for each in gang]
            reply = self._write(self._client.submit_plan, group(*operations))
            assert len(reply.placements) in (0, len(gang))
        else:
            reply = self._write(self._client.schedule, workload(next(self._names), gang))
        self._load.note_placements(reply, cores * 1000, gpu_milli)
        self._load.history.refusals += not reply.placements
        self._held += [each.allocation_id for each in reply.placements]

    def _exit(self):
        leaving, self._held = self._held[:2], self._held[2:]
        reports = [report(each, "exited") for each in leaving]
        reply = self._write(self._client.report_allocations, reports)
        ignored = {each.id for each in reply.ignored}
        history, revision = self._load.history, reply.revision.number
        history.exited.extend([Exited(revision, each, each in ignored) for each in leaving])
        history.commits.append(revision)
