"""A month of queued work with evictions, against the books that its manager keeps."""

import time
from collections import Counter
from random import Random

import pytest

from schedsvc.v1.allocation_pb2 import ALLOCATION_STATE_STOPPING, ALLOCATION_STATE_WAITING
from schedsvc_client import GPU, node, queue, report, task, workload
from tests.history.support import DAY_MS, HOUR_MS

TICK_MS = HOUR_MS // 6
FIELDS = ("gpu_hours", "core_hours", "started_count", "evicted_count", "lost_gpu_hours")


class Bookkeeper:
    """A manager that counts by the tick, from what it asked for and what it is told to run."""

    def __init__(self, fleet, since_ms, until_ms):
        self.fleet, self.period = fleet, range(since_ms, until_ms)
        self.books, self.asked, self.enqueued_ms = Counter(), {}, {}
        self.running = {}
        """By id: the workload, and the hours that it has run."""

    def write(self, name, field, amount, now_ms=None):
        if (now_ms := now_ms or self.fleet.clock.wall_ms()) in self.period:
            day = time.strftime("%Y-%m-%d", time.gmtime(now_ms / 1000))
            self.books[*self.asked[name]["account"], day, field] += amount

    def submit(self, name, pick):
        account = pick.choice("ab"), pick.choice(["", "u"]), pick.choice(["A10", "H100"])
        gpus, resume_cost_ms = pick.choice([0.25, 1, 2]), pick.choice([None, None, 1000])
        self.asked[name] = {"account": account, "gpus": gpus, "resumes": bool(resume_cost_ms)}
        self.enqueued_ms[name] = self.fleet.clock.wall_ms()
        tasks = [
            task(f"{name}-{index}", cpu=3, gpus=gpus, gpu_models=account[2])
            for index in range(pick.choice([1, 2]))
        ]
        terms = {"priority": pick.randrange(3), "requeue": True, "resume_cost_ms": resume_cost_ms}
        self.fleet.client.enqueue(workload(name, tasks, queue=account[0], user=account[1], **terms))

    def finish(self, name):
        self.exit([key for key, (owner, _) in self.running.items() if owner == name])

    def exit(self, ids):
        self.fleet.client.report_allocations(report(each, "exited") for each in ids)
        for each in ids:
            del self.running[each]

    def obey(self):
        """Starts what is assigned and stops what is evicted, until nothing is left to do."""
        while True:
            self.fleet.server.settle()
            listed = self.fleet.client.list_allocations()
            for each in listed:
                if each.state != ALLOCATION_STATE_WAITING and each.id not in self.running:
                    self.start(each.id, each.workload)
            evicted = [each.id for each in listed if each.state == ALLOCATION_STATE_STOPPING]
            if not evicted:
                return
            for name, hours in map(self.running.get, evicted):
                asked = self.asked[name]
                self.write(name, "evicted_count", 1)
                self.write(name, "lost_gpu_hours", 0 if asked["resumes"] else hours * asked["gpus"])
            self.exit(evicted)

    def start(self, allocation_id, name):
        self.running[allocation_id] = [name, 0]
        if name in self.enqueued_ms:
            self.write(name, "started_count", 1)
            self.write(name, "wait", self.fleet.clock.wall_ms() - self.enqueued_ms.pop(name))

    def pass_ticks(self, count):
        """The service sees them as one step, so that nothing starts unseen."""
        start_ms = self.fleet.clock.wall_ms()
        for now_ms in range(start_ms, start_ms + count * TICK_MS, TICK_MS):
            for run in self.running.values():
                self.write(run[0], "gpu_hours", self.asked[run[0]]["gpus"] / 6, now_ms)
                self.write(run[0], "core_hours", 3 / 6, now_ms)
                run[1] += 1 / 6
        self.fleet.clock.advance(count * TICK_MS)


def test_usage_equals_a_recount_of_a_simulated_month(fleet):
    client, pick, start_ms = fleet.client, Random(0), fleet.clock.wall_ms()
    client.register_nodes(node(m, cpu=99, gpus=6, gpu_model=m) for m in ("A10", "H100"))
    client.put_queues([queue("a", quota={GPU: 4}), queue("b")])
    since_ms, until_ms = start_ms + 53 * HOUR_MS, start_ms + 29 * DAY_MS + 5 * HOUR_MS
    manager = Bookkeeper(fleet, since_ms, until_ms)
    while fleet.clock.wall_ms() < start_ms + 31 * DAY_MS:
        manager.submit(f"w{len(manager.asked)}", pick)
        manager.obey()
        manager.pass_ticks(pick.randrange(200))
        manager.obey()
        if len(manager.asked) > 8 and pick.random() < 0.9:
            manager.finish(pick.choice(sorted(name for name, _ in manager.running.values())))

    by, counted = ["queue", "user", "model", "day"], {}
    for row in client.list_usage(by, since_time_unix_ms=since_ms, until_time_unix_ms=until_ms):
        key = row.queue, row.user, row.model, row.day
        counted |= {(*key, field): getattr(row, field) for field in FIELDS}
        counted[*key, "wait"] = 1000 * row.mean_wait_seconds * row.started_count
    expected = {key: amount for key, amount in manager.books.items() if amount}
    assert manager.running
    assert {key[-1] for key in expected} == {*FIELDS, "wait"}
    assert {k: v for k, v in counted.items() if v > 1e-4} == pytest.approx(expected, abs=1e-4)
