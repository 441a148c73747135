"""Whatever is accepted can be stored and answered. Most tests lower a limit to stay quick."""

import grpc
import pytest

from schedsvc.model import limits
from schedsvc.v1 import cluster_service_pb2
from schedsvc.v1.allocation_service_pb2 import ListAllocationsRequest
from schedsvc.v1.allocation_service_pb2_grpc import AllocationServiceStub
from schedsvc.v1.cluster_service_pb2 import KIND_ALLOCATION, SyncHeader, SyncRequest
from schedsvc.v1.cluster_service_pb2_grpc import ClusterServiceStub
from schedsvc.v1.device_pb2 import Claim, DeviceList
from schedsvc.v1.job_service_pb2 import GetJobHistoryRequest, GetJobHistoryResponse
from schedsvc.v1.node_service_pb2 import DeviceUpdate
from schedsvc_client import (
    FailedPreconditionError,
    InvalidArgumentError,
    ResourceExhaustedError,
    assignment_of,
    job,
    job_group,
    node,
    report,
    stop,
    task,
    workload,
)

REPLY_BYTES = 200_000


@pytest.fixture
def small_replies(monkeypatch):
    monkeypatch.setattr(limits, "MAX_REPLY_BYTES", REPLY_BYTES)
    monkeypatch.setattr(limits, "MAX_PAGE_BYTES", REPLY_BYTES // 2)


@pytest.fixture
def channel(server):
    """With gRPC's default limit of 4 MiB, as a client in another language has."""
    with grpc.insecure_channel(server.address) as channel:
        yield channel


def names(count):
    return [f"{n}".ljust(500, "x") for n in range(count)]


def spec_of(kilobytes, name=""):
    return task(name, node_affinity=[{"excluded_names": names(2 * kilobytes)}])


def test_the_replicas_of_a_large_spec_are_stored_listed_and_watched(
    server, client, channel, tmp_path
):
    client.register_nodes(node("a"))
    cursor = client.sync(nodes=node("a")).cursor
    client.put_job(job("web", job_group("app", 70, spec_of(1000))))
    server.settle()
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 4_000_000
    server.restart()

    request, listed = ListAllocationsRequest(), []
    while request.page_token or not listed:
        page = AllocationServiceStub(channel).ListAllocations(request, wait_for_ready=True)
        listed += [each.id for each in page.allocations]
        request.page_token = page.next_page_token
    assert len(listed) == len(set(listed)) == 70
    watched = set()
    watch = cluster_service_pb2.WatchRequest(cursor=cursor, kinds=[KIND_ALLOCATION])
    messages = ClusterServiceStub(channel).Watch(watch, timeout=60)
    while watched != set(listed):
        watched |= {event.allocation.id for event in next(messages).events}
    messages.cancel()


def test_a_record_that_is_larger_than_a_page_has_one_of_its_own(client):
    client.register_nodes(node("a"))
    client.schedule([task("first"), spec_of(4500, "large"), task("last")])
    assert {each.task.name for each in client.list_allocations()} == {"first", "large", "last"}


def test_a_sync_succeeds_whatever_its_reply_leaves_out(client, channel, small_replies):
    client.register_nodes(node("a"))
    placed = client.schedule([spec_of(10, f"t{n}") for n in range(60)]).placements
    client.submit_plan([stop(each) for each in placed[:30]])
    live = {each.id: each for each in client.list_allocations()}
    stopping = sorted(each.allocation_id for each in placed[:30])
    facts = [report(live[key], "running", assignment_of(live[key])) for key in stopping]
    truth = SyncRequest(header=SyncHeader(), nodes=[node("a")], allocations=facts, complete=True)

    cut = ClusterServiceStub(channel).Sync(iter([truth]))
    assert REPLY_BYTES / 2 < cut.ByteSize() <= REPLY_BYTES
    assert [*(each.id for each in cut.stopping), *cut.omitted_stopping_ids] == stopping
    assert set(cut.omitted_unacknowledged_ids) == set(live) - set(stopping)

    whole = client.sync(nodes=[node("a"), *map(node, names(400))], allocations=facts)
    assert sorted(each.id for each in whole.stopping) == stopping
    assert {each.id: each for each in whole.unacknowledged} == {
        key: each for key, each in live.items() if key not in stopping
    }
    [nodes] = whole.differences
    assert 0 < nodes.omitted_count == 400 - len(nodes.added)
    assert client.get_status().node_count == 401


def test_a_call_whose_reply_is_too_large_changes_nothing(client, small_replies):
    client.register_nodes(node("a", cpu=1))
    before = client.get_status().revision
    placeable, unplaceable = list(map(task, names(400))), [task(n, cpu=2) for n in names(400)]
    for call in (client.schedule, client.simulate):
        for tasks in (placeable, [task("fits"), *unplaceable]):
            with pytest.raises(ResourceExhaustedError, match="nothing was changed") as refusal:
                call(tasks)
            assert refusal.value.retry_after is None
    assert client.get_status().revision == before
    assert len(client.schedule(placeable[:200]).placements) == 200


def test_a_long_history_and_a_long_workload_can_be_read(client, small_replies):
    for version in range(4):
        client.put_job(job("web", job_group("app", 0, spec_of(60 + version))))
    first = client.call(GetJobHistoryRequest(job={"name": "web"}), GetJobHistoryResponse)
    assert [each.version for each in first.versions] == [4, 3]
    assert [each.version for each in client.get_job_history("web")] == [4, 3, 2, 1]

    client.enqueue(workload("w", list(map(task, names(500)))))
    status = client.get_workload("w")
    assert 0 < status.omitted_task_count == 500 - len(status.pending_tasks)
    assert [each.name for each in client.list_workloads()] == ["w"]


def test_records_and_syncs_have_a_limit_in_bytes(client, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 50_000)
    monkeypatch.setattr(limits, "MAX_SYNC_BYTES", 100_000)
    groups = [job_group(name, 1, spec_of(30)) for name in "ab"]
    claim = Claim(name="c", requests=[{"name": "r", "driver": "d", "device_ids": names(120)}])
    for call, argument, field in (
        (client.schedule, spec_of(60, "t"), "workloads[0].tasks[0].spec"),
        (client.put_job, job("web", groups), "job"),
        (client.put_claims, claim, "claims[0]"),
        (lambda claims: client.sync(claims=claims), claim, "claims[0]"),
    ):
        with pytest.raises(InvalidArgumentError, match="the limit is 50000") as refusal:
            call(argument)
        assert refusal.value.field == field

    def add_driver(driver):
        devices = DeviceList(driver=driver, devices=[{"id": name} for name in names(60)])
        client.update_devices(DeviceUpdate(node="a", device_list=devices))

    client.register_nodes(node("a"))
    add_driver("first")
    with pytest.raises(FailedPreconditionError, match="devices of node a would pass"):
        add_driver("second")
    with pytest.raises(ResourceExhaustedError, match="the sync"):
        client.sync(nodes=map(node, names(240)))
    assert client.get_status().node_count == 1


@pytest.mark.server(max_receipt_bytes=2**20)
def test_a_large_reply_does_not_push_out_small_ones(server, client):
    client.register_nodes(node("a"))
    small = client.schedule(task("t"), request_id="small")
    tasks = list(map(task, names(2200)))
    large = client.schedule(tasks, request_id="large")
    client.register_nodes(node("b"))
    server.settle()
    assert client.schedule(task("t"), request_id="small") == small
    assert client.schedule(tasks, request_id="large") == large
