import math
import time

import pytest
from google.protobuf.duration_pb2 import Duration
from google.rpc.error_details_pb2 import BadRequest, RetryInfo
from grpc import StatusCode

import schedsvc_client as sc
from schedsvc.v1.cluster_service_pb2 import (
    GetStatusResponse,
    SyncRequest,
    SyncResponse,
    WatchRequest,
    WatchResponse,
)
from schedsvc.v1.common_pb2 import Revision
from schedsvc.v1.scheduler_service_pb2 import ScheduleRequest, ScheduleResponse
from schedsvc_client.channels import channel_options
from tests.client.scripted import HANG, failure, not_leader

AWAY = failure(StatusCode.UNAVAILABLE)
STATUS = GetStatusResponse(version="leader")


def overloaded(milliseconds):
    delay = Duration()
    delay.FromMilliseconds(milliseconds)
    return failure(StatusCode.RESOURCE_EXHAUSTED, RetryInfo(retry_delay=delay))


def test_retries_repeat_the_request_and_the_next_write_has_a_new_id(connect, scripted):
    server = scripted(AWAY, overloaded(1), ScheduleResponse())
    client = connect(server.address, manager="m", generation=3)
    client.schedule(sc.task(name) for name in "ab")
    client.schedule(sc.task(name) for name in "ab")
    first, second, third, other = (ScheduleRequest.FromString(c.requests[0]) for c in server.calls)
    assert first == second == third
    assert (first.caller.manager, first.caller.generation, len(first.workloads)) == ("m", 3, 2)
    assert "" != first.request_id != other.request_id


def test_a_request_of_ones_own_is_fenced_and_safe_to_retry(connect, scripted):
    server, request = scripted(AWAY, ScheduleResponse()), ScheduleRequest(preempt=True)
    client = connect(server.address, manager="m", generation=3)
    client.call(request, ScheduleResponse)
    whole = ScheduleRequest(request_id="mine", caller={"manager": "other"})
    client.call(whole, ScheduleResponse)
    first, again, other = (ScheduleRequest.FromString(c.requests[0]) for c in server.calls)
    assert (first, other) == (again, whole)
    assert (bool(first.request_id), first.caller.generation, first.preempt) == (True, 3, True)
    assert request == ScheduleRequest(preempt=True)


def test_one_record_stands_for_a_list_in_a_sync(connect, scripted):
    server = scripted(SyncResponse())
    connect(server.address).sync(nodes=sc.node("n"))
    assert list(SyncRequest.FromString(server.calls[0].requests[1]).nodes) == [sc.node("n")]


@pytest.mark.parametrize("seconds", [1e10, math.inf])
def test_a_timeout_may_be_endless(connect, scripted, seconds):
    server = scripted(STATUS, [part(1, "c1"), HANG])
    client = connect(server.address, timeout=seconds)
    assert client.get_status() == STATUS
    with client.watch(timeout=seconds) as watch:
        assert next(watch).cursor == "c1"


@pytest.mark.parametrize(
    "option",
    [{"timeout": None}, {"timeout": 0}, {"attempt_timeout": math.nan}, {"tls": True}],
    ids=str,
)
def test_a_bad_option_is_named_at_once(option):
    with pytest.raises((ValueError, TypeError), match=f"^{next(iter(option))} is"):
        sc.Client(**option)


def test_a_sync_is_chunked_and_sent_whole_again(connect, scripted):
    server = scripted(AWAY, SyncResponse())
    connect(server.address).sync(nodes=(sc.node(f"n{i}") for i in range(2500)))
    assert server.calls[0].requests == server.calls[1].requests
    messages = [SyncRequest.FromString(each) for each in server.calls[1].requests]
    assert [len(each.nodes) for each in messages] == [0, 1000, 1000, 500, 0]
    assert messages[0].header.request_id
    assert [each.complete for each in messages] == [False] * 4 + [True]


def test_the_retry_delay_is_waited_out(connect, scripted):
    server = scripted(overloaded(300), STATUS)
    started = time.monotonic()
    connect(server.address).get_status()
    assert time.monotonic() - started >= 0.3


def test_a_retry_delay_past_the_deadline_fails_at_once(connect, scripted):
    server = scripted(overloaded(3_600_000))
    with pytest.raises(sc.ResourceExhaustedError) as caught:
        connect(server.address).get_status()
    assert (caught.value.retry_after, len(server.calls)) == (3600, 1)


@pytest.mark.parametrize(
    ("code", "error"),
    [
        (StatusCode.INVALID_ARGUMENT, sc.InvalidArgumentError),
        (StatusCode.NOT_FOUND, sc.NotFoundError),
        (StatusCode.FAILED_PRECONDITION, sc.FailedPreconditionError),
        (StatusCode.PERMISSION_DENIED, sc.PermissionDeniedError),
        (StatusCode.UNAUTHENTICATED, sc.UnauthenticatedError),
        (StatusCode.OUT_OF_RANGE, sc.OutOfRangeError),
        (StatusCode.RESOURCE_EXHAUSTED, sc.ResourceExhaustedError),
        (StatusCode.INTERNAL, sc.SchedsvcError),
    ],
)
def test_other_failures_are_typed_and_final(connect, scripted, code, error):
    violation = BadRequest(field_violations=[{"field": "nodes[0].name"}])
    server = scripted(failure(code, violation), STATUS)
    with pytest.raises(error) as caught:
        connect(server.address).get_status()
    assert (type(caught.value), caught.value.code) == (error, code)
    assert (caught.value.field, len(server.calls)) == ("nodes[0].name", 1)


def test_retries_end_at_the_deadline(connect, scripted):
    with pytest.raises((sc.UnavailableError, sc.DeadlineExceededError)):
        connect(scripted(AWAY).address, timeout=0.4).get_status()


def test_no_server_is_named_as_the_cause(connect, socket_folder):
    address = f"unix://{socket_folder}/none.sock"
    with pytest.raises(sc.UnavailableError, match=f"no server answers at {address}"):
        connect(address, connect_timeout=0.2).get_status()


def test_the_leader_is_followed_and_remembered(connect, scripted):
    leader = scripted(STATUS)
    standby = scripted(not_leader(leader.address))
    client = connect(standby.address)
    assert [client.get_status().version for _ in range(2)] == ["leader"] * 2
    assert (len(standby.calls), client.address) == (1, leader.address)


def test_a_stale_pointer_does_not_hide_the_rest_of_the_list(connect, scripted, socket_folder):
    dead = f"unix://{socket_folder}/dead.sock"
    addresses = [scripted(not_leader(dead)).address, dead, scripted(STATUS).address]
    assert connect(addresses).get_status().version == "leader"


def test_a_server_that_never_replies_is_left(connect, scripted):
    addresses = f"{scripted(HANG).address}, {scripted(STATUS).address}"
    assert connect(addresses, attempt_timeout=0.5).get_status().version == "leader"


def test_a_token_is_not_sent_in_the_clear_to_an_unlisted_leader(connect, scripted):
    leader = scripted(STATUS)
    standby = scripted(not_leader(leader.address), not_leader(leader.address), overloaded(10**7))
    with pytest.raises(sc.ResourceExhaustedError):
        connect(standby.address, token="secret").get_status()
    assert (len(standby.calls), leader.calls) == (3, [])

    standby = scripted(not_leader(leader.address))
    connect([standby.address, leader.address], token="secret").get_status()
    assert leader.calls[0].metadata["authorization"] == "Bearer secret"


def test_loopback_does_not_go_through_a_proxy(connect, scripted, monkeypatch):
    proxy = scripted(AWAY)
    monkeypatch.setenv("grpc_proxy", f"http://{proxy.address}")
    for name in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    assert connect(scripted(STATUS).address).get_status().version == "leader"
    for address, direct in (("localhost:1", True), ("[::1]:1", True), ("db.example:1", False)):
        assert (("grpc.enable_http_proxy", 0) in channel_options(address)) == direct


def part(number, cursor=""):
    return WatchResponse(revision=Revision(number=number), cursor=cursor)


def test_a_watch_resumes_and_hides_a_broken_initial_state(connect, scripted):
    server = scripted(
        [part(1), AWAY],
        [part(2), part(3, "c3"), AWAY],
        AWAY,
        [part(4, "c4")],
        [part(5, "c5"), failure(StatusCode.OUT_OF_RANGE)],
    )
    with connect(server.address).watch(initial_state=True) as watch:
        assert [next(watch).revision.number for _ in range(4)] == [2, 3, 4, 5]
        with pytest.raises(sc.OutOfRangeError):
            next(watch)
        assert watch.cursor == "c5"
    requests = [WatchRequest.FromString(call.requests[0]) for call in server.calls]
    assert [each.cursor for each in requests] == ["", "", "c3", "c3", "c4"]
    assert [each.send_initial_state for each in requests] == [True, True, False, False, False]


def test_a_watch_ends_at_its_timeout(connect, scripted):
    client = connect(scripted([part(1, "c1"), HANG]).address)
    with pytest.raises(TimeoutError), client.watch(timeout=0.3) as watch:
        list(watch)


def test_a_closed_client_does_not_reconnect(connect, scripted):
    client = connect(scripted(STATUS).address)
    client.close()
    with pytest.raises(sc.SchedsvcError, match="closed"):
        client.get_status()


@pytest.mark.parametrize(
    "address",
    ["", ",", "localhost", "host:0", "host:65536", "http://host:1", "unix:/x", "unix:///"],
)
def test_a_bad_address_is_refused(address):
    with pytest.raises(ValueError, match="HOST:PORT"):
        sc.Client(address)
