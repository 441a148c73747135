"""Stories and accounts, on both stores."""

import asyncio
import time
from collections import Counter
from random import Random

import pytest

from schedsvc.core.clock import SteppedClock
from schedsvc.store.backup import back_up, restore
from schedsvc.v1 import history_service_pb2 as pb
from schedsvc.v1.device_pb2 import Claim, DeviceRequest
from schedsvc_client import GPU, InvalidArgumentError, node, queue, report, task, workload
from tests.support.loop import wait_until

HOUR_MS, DAY_MS = 3_600_000, 86_400_000


class Fleet:
    def __init__(self, start_server, url, **options):
        self.clock = SteppedClock(20_000 * DAY_MS)
        self.server = start_server(store=url, clock=self.clock, **options)
        self.client = self.server.client()

    def wait(self, ms):
        self.server.settle()
        self.clock.advance(ms)

    def report(self, name, event):
        self.server.settle()
        members = self.client.list_allocations(workload=name)
        self.client.report_allocations(report(each, event) for each in members)
        self.server.settle()

    def story(self, name):
        events = self.client.list_history(workload=name)
        return [pb.HistoryEvent.Kind.Name(e.kind).removeprefix("KIND_").lower() for e in events]


@pytest.fixture
def fleet(start_server, url):
    return Fleet(start_server, url)


def evict_training(fleet):
    client = fleet.client
    client.register_nodes(node("n", cpu=8, gpus=2, gpu_model="H100"))
    tasks = [task(f"t{index}", cpu=2, gpus=1) for index in range(2)]
    client.enqueue(workload("training", tasks, user="Zoë <b>'\\"))
    fleet.report("training", "running")
    fleet.wait(3 * HOUR_MS)
    client.enqueue([workload(n, task(n, gpus=2), priority=p) for n, p in [("up", 9), ("late", 0)]])
    fleet.wait(60_000)
    [first, second] = client.list_allocations(workload="training")
    client.report_allocations([report(first, "exited", message="a\0b"), report(second, "exited")])
    client.cancel("late")


def test_a_story_says_who_was_evicted_for_whom_and_outlives_a_restart(fleet):
    evict_training(fleet)
    fleet.server.restart()
    ends = ["allocation_ended"] * 2
    assert fleet.story("training") == ["enqueued", "placed", "evicted", *ends, "ended"]
    assert fleet.story("up") == ["enqueued", "nominated", "placed"]
    assert fleet.story("late") == ["enqueued", "pending", "cancelled", "ended"]
    [eviction] = fleet.client.list_history(kind=pb.HistoryEvent.KIND_EVICTED)
    assert (eviction.message, eviction.task_count) == ("preempted for up", 2)
    assert fleet.client.list_history(user="Zoë <b>'\\", queue="default")[3].message == "a\0b"


def test_usage_counts_finished_and_live_work_and_what_was_lost(fleet):
    evict_training(fleet)
    fleet.wait(HOUR_MS // 2)
    urgent, evicted = fleet.client.list_usage("user")
    ran = pytest.approx(2 * (3 + 1 / 60))
    assert (evicted.gpu_hours, evicted.lost_gpu_hours, evicted.evicted_count) == (ran, ran, 2)
    assert (urgent.gpu_hours, urgent.lost_gpu_hours, urgent.mean_wait_seconds) == (1, 0, 60)


def test_history_is_in_a_backup(fleet, url, new_url, start_server, tmp_path):
    evict_training(fleet)
    fleet.wait(HOUR_MS)
    expected = fleet.client.list_history(), fleet.client.list_usage(["user", "model"])
    asyncio.run(back_up(url, "default", tmp_path / "backup.db"))
    asyncio.run(restore(tmp_path / "backup.db", other := new_url(url.partition(":")[0]), "default"))
    client = start_server(store=other, clock=fleet.clock).client()
    assert client.list_history() == expected[0]
    restored = client.list_usage(["user", "model"])
    assert [e.gpu_hours for e in restored] == pytest.approx(
        [e.gpu_hours for e in expected[1]], abs=1e-5
    )


def test_usage_equals_a_recount_of_a_simulated_month(fleet):
    client, pick, running, expected = fleet.client, Random(0), {}, Counter()
    client.register_nodes(node(m, cpu=999, gpus=64, gpu_model=m) for m in ("A10", "H100"))
    client.put_queues([queue("a"), queue("b")])
    since_ms, until_ms = (fleet.clock.wall_ms() + hours * HOUR_MS for hours in (53, 600))
    for step in range(120):
        key = pick.choice("ab"), pick.choice(["", "u"]), pick.choice(["A10", "H100"])
        gpus = pick.choice([0.25, 1, 2])
        wanted = task(f"t{step}", cpu=3, gpus=gpus, gpu_models=key[2])
        [placed] = client.schedule(workload("", wanted, queue=key[0], user=key[1])).placements
        running[placed.allocation_id] = key, gpus
        for _ in range(pick.randrange(72)):  # Ten minutes at a time.
            now_ms = fleet.clock.wall_ms()
            day = time.strftime("%Y-%m-%d", time.gmtime(now_ms / 1000))
            for key, gpus in running.values() if since_ms <= now_ms < until_ms else ():
                expected[*key, day, "gpu"] += gpus / 6
                expected[*key, day, "core"] += 3 / 6
            fleet.clock.advance(HOUR_MS // 6)
        if pick.random() < 0.85:
            ended = pick.choice(sorted(running))
            client.report_allocations(report(ended, "exited"))
            del running[ended]
    by, counted = ["queue", "user", "model", "day"], {}
    for row in client.list_usage(by, since_time_unix_ms=since_ms, until_time_unix_ms=until_ms):
        key = row.queue, row.user, row.model, row.day
        counted |= {(*key, "gpu"): row.gpu_hours, (*key, "core"): row.core_hours}
    assert len(running) > 5
    assert {k: v for k, v in counted.items() if v > 1e-4} == pytest.approx(dict(expected), abs=1e-4)


def test_a_shared_claim_is_counted_once(fleet):
    client = fleet.client
    client.register_nodes(node("n", gpus=1))
    client.put_claims(Claim(name="c", requests=[DeviceRequest(name="g", driver=GPU, count=1)]))
    client.schedule(workload("pair", [task(name, claims=["c"]) for name in "xy"]))
    fleet.wait(HOUR_MS)
    assert [each.gpu_hours for each in client.list_usage([])] == [1]
    fleet.report("pair", "exited")
    assert [each.gpu_hours for each in client.list_usage([])] == [1]


def test_what_is_older_than_the_retention_leaves_the_store(start_server, url):
    fleet = Fleet(start_server, url, history_days=2)
    evict_training(fleet)
    fleet.wait(3 * DAY_MS)
    fleet.client.enqueue(task("new", gpus=9))

    async def stored():
        async with fleet.server.engine.store.history() as (tables, _):
            return [len(part) async for rows in tables.copy() for part in rows]

    wait_until(lambda: fleet.server.call(stored) == [2, 0], "only the new events to be left")


def test_pages_miss_and_repeat_nothing(fleet):
    fleet.client.enqueue(task(f"t{index}") for index in range(7))
    fleet.server.settle()
    request, events = pb.ListHistoryRequest(page_size=3), []
    while (page := fleet.client.call(request, pb.ListHistoryResponse)).next_page_token:
        events += page.events
        request.page_token = page.next_page_token
    assert [*events, *page.events] == fleet.client.list_history()
    assert len(events) >= 12
    with pytest.raises(InvalidArgumentError, match="page_token"):
        fleet.client.call(pb.ListHistoryRequest(page_token="WzFd"), pb.ListHistoryResponse)
