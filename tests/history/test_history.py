"""Stories and accounts, on both stores."""

import asyncio

import pytest

from schedsvc.store.backup import back_up, restore
from schedsvc.v1 import history_service_pb2 as pb
from schedsvc.v1.device_pb2 import Claim, Device, DeviceList, DeviceRequest
from schedsvc_client import (
    GPU,
    InvalidArgumentError,
    mig_cards,
    node,
    queue,
    report,
    task,
    workload,
)
from tests.history.support import DAY_MS, HOUR_MS, Fleet
from tests.support.loop import wait_until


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


def test_a_removed_or_moved_queue_stays_in_the_past_of_its_parent(fleet):
    client = fleet.client
    client.register_nodes(node("n", gpus=3))
    client.put_queues([queue("org"), queue("gone", parent="org"), queue("moved", parent="org")])
    client.enqueue(workload(name, task(name, gpus=1), queue=name) for name in ("gone", "moved"))
    client.enqueue(workload("apart", task("apart", gpus=1)))
    fleet.wait(HOUR_MS)
    fleet.report("gone", "exited")
    fleet.report("moved", "exited")
    client.remove_queues("gone")
    client.put_queues(queue("moved"))
    used = {each.queue: each.gpu_hours for each in client.list_usage(queue="org")}
    assert used == {"gone": 1, "moved": 1}
    assert {each.workload for each in client.list_history(queue="org")} == {"gone", "moved"}


def test_a_partition_counts_as_its_part_and_other_devices_apart(fleet):
    nics = DeviceList(driver="rdma/nic", devices=[Device(id="x"), Device(id="y")])
    fleet.client.register_nodes(node("n", device_lists=[mig_cards("A100-80GB", 1), nics]))
    wanted = task("t", gpu_profiles="3g.40gb")
    wanted.spec.devices.add(name="nics", driver="rdma/nic", count=2)
    fleet.client.enqueue(workload("t", wanted))
    fleet.wait(HOUR_MS)
    for _ in ("live", "finished"):
        rows = fleet.client.list_usage("model")
        assert [(e.model, e.gpu_hours, e.other_device_hours, e.started_count) for e in rows] == [
            ("A100-80GB", 0.428, 0, 1),
            ("rdma/nic", 0, 2, 0),
        ]
        fleet.report("t", "exited")


def test_work_that_is_declined_and_placed_again_has_one_start(fleet):
    fleet.client.register_nodes(node("n", gpus=1))
    fleet.client.enqueue(workload("t", task("t", gpus=1)))
    fleet.report("t", "declined")
    fleet.wait(HOUR_MS)
    fleet.report("t", "running")
    assert fleet.story("t").count("placed") == 2
    assert [each.started_count for each in fleet.client.list_usage([])] == [1]


def test_a_shared_claim_is_counted_once(fleet):
    client = fleet.client
    client.register_nodes(node("n", gpus=1))
    client.put_claims(Claim(name="c", requests=[DeviceRequest(name="g", driver=GPU, count=1)]))
    client.schedule(workload("pair", [task(name, claims=["c"]) for name in "xy"]))
    fleet.wait(HOUR_MS)
    assert [each.gpu_hours for each in client.list_usage([])] == [1]
    fleet.report("pair", "exited")
    assert [each.gpu_hours for each in client.list_usage([])] == [1]


@pytest.mark.parametrize(
    ("exits", "hours"),
    [(["a", "b"], {"a": 3, "b": 2}), (["b", "a"], {"a": 5}), (["ba"], {"a": 4})],
)
def test_a_claim_counts_for_all_its_time_as_users_come_and_go(fleet, exits, hours):
    client, placed = fleet.client, {}
    client.register_nodes(node("n", gpus=1))
    client.put_claims(Claim(name="c", requests=[DeviceRequest(driver=GPU)]))
    for name, wait_hours in [("a", 3), ("b", 0)]:
        reply = client.schedule(workload(name, task(name, claims=["c"]), user=name))
        [placed[name]] = reply.placements
        fleet.wait(wait_hours * HOUR_MS)
    for names in exits:
        fleet.wait(HOUR_MS)
        client.report_allocations(report(placed[name], "exited") for name in names)
    assert {e.user: e.gpu_hours for e in client.list_usage("user") if e.gpu_hours} == hours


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
