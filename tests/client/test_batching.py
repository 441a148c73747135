"""Calls that overlap share a stream, and each fares as it would alone."""

import asyncio
import queue as queues
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from schedsvc.v1 import batch_service_pb2 as pb
from schedsvc.v1.batch_service_pb2_grpc import BatchServiceStub
from schedsvc.v1.scheduler_service_pb2 import FilterRequest, ScheduleRequest
from schedsvc_client import (
    DeadlineExceededError,
    InvalidArgumentError,
    PermissionDeniedError,
    node,
    place,
    queue,
    task,
    workload,
)
from schedsvc_client.batching import BaseBatchStream
from tests.core.test_plans import Stall
from tests.support.loop import wait_until

SCHEDULE = "schedsvc.v1.SchedulerService/Schedule"
READER, BATCH = "reader-0123456789abcdef", "batch-0123456789abcdef"


@pytest.fixture
def batched(monkeypatch):
    """The calls that clients have put on a stream, by method."""
    counts, add = Counter(), BaseBatchStream._add

    def counting(self, call, *rest):
        counts[call.rpc.name.rpartition("/")[2]] += 1
        return add(self, call, *rest)

    monkeypatch.setattr(BaseBatchStream, "_add", counting)
    return counts


def at_once(action, count=60):
    """The result or the exception of each."""
    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(action, index) for index in range(count)]
    return [future.exception() or future.result() for future in futures]


def test_each_caller_gets_its_own_answer(server, connect, batched):
    client = connect(server.address)
    client.register_nodes(node("n"))
    answers = at_once(lambda index: client.schedule(task(f"t{index}" if index % 3 else "")))
    for index, answer in enumerate(answers):
        if index % 3:
            assert answer.placements[0].name == f"t{index}"
        else:
            assert (type(answer), answer.field) == (
                InvalidArgumentError,
                "workloads[0].tasks[0].name",
            )
    assert batched["Schedule"] > 10


def test_lone_calls_and_those_of_a_client_that_says_so_are_not_batched(server, connect, batched):
    client, plain = connect(server.address), connect(server.address, batch_calls=False)
    for index in range(5):
        client.schedule(task(f"t{index}"))
    at_once(lambda index: plain.schedule(task(f"t{index}")))
    assert not batched


def test_a_restart_under_way_places_every_task_once(server, connect, batched):
    client = connect(server.address)
    client.register_nodes(node("n"))

    def schedule(index):
        if index == 40:
            server.restart()
        return len(client.schedule(task(f"t{index}")).placements)

    assert at_once(schedule, 120) == [1] * 120
    assert len(client.list_allocations()) == 120
    assert batched


def test_a_credential_has_the_same_rights_on_a_stream(start_server, connect, batched, tmp_path):
    (tmp_path / "tokens").write_text(f"{READER} role=read-only\n{BATCH} manager=batch\n")
    server = start_server(auth_token_file=tmp_path / "tokens")
    reader, bound = (connect(server.address, token=token) for token in (READER, BATCH))
    answers = at_once(lambda index: reader.schedule(task(f"t{index}")))
    assert {type(each) for each in answers} == {PermissionDeniedError}
    assert batched.pop("Schedule")
    bound.register_nodes(node("n"))
    at_once(lambda index: bound.schedule(task(f"t{index}")))
    assert {each.manager for each in bound.list_allocations()} == {"batch"}
    assert batched


async def test_a_batched_call_that_expires_in_the_queue_is_not_worked_on(server, client, batched):
    client.register_nodes(node("n"))
    async with server.async_client(timeout=0.5) as hasty:
        while not batched:
            await asyncio.gather(*(hasty.end_cycle("none") for _ in range(4)))
        with Stall(server):
            calls = (hasty.schedule(task(f"t{index}")) for index in range(4))
            answers = await asyncio.gather(*calls, return_exceptions=True)
            await asyncio.to_thread(wait_until, lambda: server.engine.writer.calls == 1)
    assert {type(each) for each in answers} == {DeadlineExceededError}
    assert batched["Schedule"] >= 3
    server.settle()
    assert client.list_allocations() == []


def exchange(server, *messages):
    """Sends these, ends the stream, and returns the replies by id."""
    with grpc.insecure_channel(server.address) as channel:
        answers = BatchServiceStub(channel).BatchCalls(iter(messages), timeout=30)
        return {reply.id: reply for message in answers for reply in message.replies}


def scheduling(number, **fields):
    request = ScheduleRequest(workloads=[workload("", task(f"t{number}"))]).SerializeToString()
    return pb.BatchedCall(**{"id": number, "method": SCHEDULE, "request": request} | fields)


@pytest.mark.server(max_calls=2)
def test_each_call_of_a_stream_is_admitted_and_judged_by_itself(server):
    calls = [
        scheduling(1, method="schedsvc.v1.ClusterService/Watch"),
        scheduling(2, request=b"\xff"),
        scheduling(3, timeout_ms=-1),
        *map(scheduling, (4, 5, 6)),
    ]
    replies = exchange(server, pb.BatchCallsRequest(calls=calls))
    names = {code.value[0]: code.name for code in grpc.StatusCode}
    assert [names[replies[call.id].code] for call in calls] == [
        *("UNIMPLEMENTED", "INVALID_ARGUMENT", "DEADLINE_EXCEEDED"),
        *("OK", "OK", "RESOURCE_EXHAUSTED"),
    ]


def test_a_stream_that_breaks_its_own_rules_is_ended(server):
    for calls, field in [
        ([scheduling(1)] * 2, r"calls\[1\].id"),
        (map(scheduling, range(1001)), "calls: "),
    ]:
        with pytest.raises(grpc.RpcError, match=field):
            exchange(server, pb.BatchCallsRequest(calls=calls))


def test_a_server_that_stops_answers_what_it_has_taken(server):
    requests = queues.SimpleQueue()
    with grpc.insecure_channel(server.address) as channel, ThreadPoolExecutor(1) as pool:
        answers = BatchServiceStub(channel).BatchCalls(iter(requests.get, None), timeout=30)
        next(answers)
        with Stall(server):
            requests.put(pb.BatchCallsRequest(calls=[scheduling(1)]))
            wait_until(lambda: server.engine.writer.calls == 2)
            server.call(server.transport.calls.close, "it is shutting down")
        assert [(each.id, each.code) for each in next(answers).replies] == [(1, 0)]
        assert pool.submit(next, answers).exception().code() == grpc.StatusCode.UNAVAILABLE
        requests.put(None)


def test_a_cycle_takes_two_calls(server, connect):
    client, wanted = connect(server.address), task("t", cpu=1)
    client.register_nodes([node("a", cpu=1), node("small")])
    asked = FilterRequest(max_fits=1, omit_feasible=True)
    with client.cycle(wanted, filter=asked) as cycle:
        first = cycle.first
        assert (first.feasible, first.feasible_count, first.HasField("summary")) == ([], 1, False)
        assert cycle.submit(place(wanted, "small")).rejected
        assert cycle.filter().feasible == ["a"]
        assert cycle.submit(place(wanted, first.fits[0].node)).placements
        with pytest.raises(Exception, match="has ended"):
            cycle.filter()


@pytest.mark.parametrize("count", [10, 100])
def test_competing_loops_spread_over_the_best_nodes_by_their_tasks_names(client, count):
    client.register_nodes(node(f"n{i:03}", cpu=8 if i < 4 else 16) for i in range(count))
    names = [f"n{i:03}" for i in range(count)]

    def choices(name, loops):
        with client.cycle(task(name, cpu=1)) as cycle:
            return [fit.node for fit in cycle.filter(names, max_fits=6, competing_loops=loops).fits]

    assert choices("t", 0) == names[:6]
    orders = [choices(f"t{index}", 1) for index in range(30)]
    assert {order[0] for order in orders} == set(names[:4])
    assert all(order[4:] == names[4:6] for order in orders)
    assert orders[7] == choices("t7", 1)
    assert len({choices(f"t{index}", 5)[0] for index in range(30)}) > 7


def test_competing_loops_see_each_change_to_the_nodes(client):
    def answer():
        asked = FilterRequest(max_fits=9, competing_loops=4)
        with client.cycle(task("t", cpu=1), filter=asked) as cycle:
            return cycle.first.feasible_count, sorted(each.node for each in cycle.first.fits)

    client.register_nodes([node("b", cpu=1), node("c", cpu=1)])
    assert answer() == (2, ["b", "c"])
    client.submit_plan(place(task("rival", cpu=1), "b"))
    assert answer() == (1, ["c"])
    client.register_nodes(node("a", cpu=1))
    assert answer() == (2, ["a", "c"])


def test_filter_says_when_the_queue_would_refuse_the_task(client):
    client.register_nodes(node("n", cpu=8, gpus=2))
    client.put_queues(queue("q", limit={"nvidia.com/gpu": 1}))

    def refusal(queue, gpus):
        with client.cycle(task("t", gpus=gpus), terms={"queue": queue}) as cycle:
            verdict = cycle.filter()
        assert (verdict.feasible, verdict.fits) == (["n"], [])
        return verdict.queue_rejection.code

    assert [refusal("q", 1), refusal("q", 2)] == ["", "queue_limit_exceeded"]
    assert refusal("nowhere", 1) == "queue_not_found"


def test_each_call_of_a_stream_expires_at_its_own_deadline(server):
    requests = queues.SimpleQueue()
    calls = [
        scheduling(1, timeout_ms=20_000),
        scheduling(2, timeout_ms=400),
        scheduling(3, timeout_ms=50),
    ]
    with grpc.insecure_channel(server.address) as channel:
        answers = BatchServiceStub(channel).BatchCalls(iter(requests.get, None), timeout=30)
        replies = ((each.id, each.code) for message in answers for each in message.replies)
        with Stall(server):
            requests.put(pb.BatchCallsRequest(calls=calls))
            expired = grpc.StatusCode.DEADLINE_EXCEEDED.value[0]
            assert {next(replies), next(replies)} == {(3, expired), (2, expired)}
        assert next(replies) == (1, 0)
        requests.put(None)
