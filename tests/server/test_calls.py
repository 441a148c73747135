"""What the wrapper around every RPC promises, whatever the servicer does."""

import io
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import structlog
from google.rpc import error_details_pb2 as details
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse, HealthListRequest
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_status import rpc_status

from schedsvc.model import errors
from schedsvc.server import load_shedding, transport
from schedsvc.server.logs import configure_logs
from schedsvc.v1.allocation_service_pb2 import ReportAllocationsRequest
from schedsvc.v1.allocation_service_pb2_grpc import AllocationServiceStub
from schedsvc.v1.cluster_service_pb2 import SyncRequest, WatchRequest
from schedsvc.v1.cluster_service_pb2_grpc import ClusterServiceStub
from schedsvc.v1.node_service_pb2 import GetNodeRequest, HeartbeatRequest, RegisterNodesRequest
from schedsvc.v1.node_service_pb2_grpc import NodeServiceStub
from schedsvc_client import Client, node
from tests.support.loop import wait_until

REGISTER = "/schedsvc.v1.NodeService/RegisterNodes"
FIELD_99 = b"\x98\x06\x01"
TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"


def failure(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **options)
    return caught.value


def detail(error, kind):
    message = kind()
    assert rpc_status.from_call(error).details[0].Unpack(message)
    return message


def field_of(error):
    assert error.code() == StatusCode.INVALID_ARGUMENT
    return detail(error, details.BadRequest).field_violations[0].field


@pytest.mark.parametrize("data", [b"\xff", b"\x1a\x05ab", b"\x0a\x01\xff"])
def test_malformed_bytes_are_an_invalid_argument(scripted, data):
    server = scripted()
    error = failure(server.channel.unary_unary(REGISTER), data)
    assert error.code() == StatusCode.INVALID_ARGUMENT
    assert "RegisterNodesRequest" in error.details()
    assert not server.script.requests


@pytest.mark.parametrize(
    ("path", "part"),
    [
        ("", lambda request: request),
        ("caller", lambda request: request.caller),
        ("nodes[1]", lambda request: request.nodes[1]),
        (
            "nodes[1].device_lists[0].devices[1].attributes['k']",
            lambda request: request.nodes[1].device_lists[0].devices[1].attributes["k"],
        ),
    ],
)
def test_an_unknown_field_is_refused_by_its_path(scripted, path, part):
    server = scripted()
    request = RegisterNodesRequest(nodes=[node("a", gpus=2), node("b", gpus=2)])
    part(request).MergeFromString(FIELD_99)
    error = failure(NodeServiceStub(server.channel).RegisterNodes, request)
    assert field_of(error) == path
    assert "no field number 99" in error.details()
    assert not server.script.requests


def test_a_field_of_the_wrong_type_is_named(scripted):
    assert field_of(failure(scripted().channel.unary_unary(REGISTER), b"\x18\x01")) == "nodes"


def test_an_encoder_that_leaves_out_defaults_hides_no_unknown_field(scripted):
    call = scripted().channel.unary_unary(REGISTER)
    label_without_value = b"\x12\x03\x0a\x01k"  # Two bytes shorter than we would write it.
    call(b"\x1a\x05" + label_without_value)
    assert field_of(failure(call, b"\x1a\x07" + label_without_value + b"\x78\x01")) == "nodes[0]"


def test_every_message_of_a_stream_is_checked(scripted):
    messages = [SyncRequest(), SyncRequest.FromString(FIELD_99)]
    error = failure(ClusterServiceStub(scripted().channel).Sync, iter(messages))
    assert error.code() == StatusCode.INVALID_ARGUMENT


def test_a_message_far_above_grpcs_default_limit_is_taken(scripted):
    server = scripted()
    NodeServiceStub(server.channel).GetNode(GetNodeRequest(name="n" * 20_000_000))
    assert len(server.script.requests[0].name) == 20_000_000


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (errors.NotFoundError("why"), StatusCode.NOT_FOUND),
        (errors.FailedPreconditionError("why"), StatusCode.FAILED_PRECONDITION),
        (errors.PermissionDeniedError("why"), StatusCode.PERMISSION_DENIED),
        (errors.OutOfRangeError("why"), StatusCode.OUT_OF_RANGE),
        (errors.UnavailableError("why"), StatusCode.UNAVAILABLE),
        (type("Special", (errors.NotFoundError,), {})("why"), StatusCode.NOT_FOUND),
    ],
)
def test_errors_keep_their_code_and_text(scripted, error, code):
    server = scripted()
    server.script.error = error
    seen = failure(NodeServiceStub(server.channel).GetNode, GetNodeRequest())
    assert (seen.code(), seen.details()) == (code, "why")


def test_a_standby_names_the_leader(scripted):
    server = scripted()
    server.script.error = errors.UnavailableError("a standby", leader="127.0.0.1:7")
    info = detail(failure(server.channel.unary_unary(REGISTER), b""), details.ErrorInfo)
    assert (info.reason, dict(info.metadata)) == ("NOT_LEADER", {"leader": "127.0.0.1:7"})


def test_a_server_that_knows_no_leader_is_not_taken_for_a_wrong_address(scripted):
    server = scripted()
    server.script.error = errors.UnavailableError("its store has failed")
    with Client(server.address, connect_timeout=0) as client, ThreadPoolExecutor(1) as thread:
        call = thread.submit(client.get_node, "n")
        wait_until(lambda: len(server.script.requests) > 2 or call.done())
        server.script.error = None
        call.result()


def test_a_huge_error_keeps_its_code_and_both_its_ends(scripted):
    server = scripted()
    filler = "\N{SNOWMAN}\ud800" * 50_000
    server.script.error = errors.InvalidArgumentError(f"labels[{filler}]", f"{filler} is bad")
    for _ in range(20):  # gRPC drops large trailers at random.
        error = failure(server.channel.unary_unary(REGISTER), b"")
        assert field_of(error).startswith("labels[")
        assert error.details().endswith(" is bad")


def test_a_crash_is_hidden_from_the_caller_and_logged_under_its_trace(scripted, log):
    server = scripted()
    server.script.error = RuntimeError("postgresql://u:hunter2@h/db password=hunter2 is internal")
    traceparent = [("traceparent", f"00-{TRACE_ID}-00f067aa0ba902b7-01")]
    traced = failure(server.channel.unary_unary(REGISTER), b"", metadata=traceparent)
    untraced = failure(server.channel.unary_unary(REGISTER), b"")
    first, second = log.lines("call failed")
    assert traced.code() == untraced.code() == StatusCode.INTERNAL
    assert "is internal" not in traced.details()
    assert "is internal" in first["exception"]
    assert "hunter2" not in log.getvalue()
    assert first["trace_id"] == TRACE_ID != second["trace_id"]
    assert traced.details().endswith(TRACE_ID)
    assert untraced.details().endswith(second["trace_id"])


def test_a_terminal_gets_readable_lines_in_which_users_text_is_inert(log):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    configure_logs("info", stream=terminal)
    structlog.get_logger().info("refused", why="a\x1b]0;x\x07\nforged\u202e")
    (line,) = terminal.getvalue().splitlines()
    assert not line.startswith("{")
    assert "forged" in line
    assert not any(bad in line for bad in ("\x1b]", "\x07", "\u202e"))


def test_calls_wait_for_the_state_to_load_and_expired_ones_are_skipped(scripted):
    server = scripted(opened=False)
    nodes = NodeServiceStub(server.channel)
    patient = nodes.GetNode.future(GetNodeRequest(name="patient"))
    hasty = nodes.GetNode.future(GetNodeRequest(name="hasty"), timeout=1.5)
    wait_until(lambda: server.transport.admission.calls.used == 2 or hasty.done())

    def open_after_the_deadline():
        # The loop is held, so the call wakes before it can hear of its cancellation.
        wait_until(hasty.done)
        time.sleep(0.2)
        server.transport.calls.open()

    server.call(open_after_the_deadline)
    patient.result()
    assert [request.name for request in server.script.requests] == ["patient"]


def test_liveness_and_readiness_differ(scripted):
    server = scripted(opened=False, health_listen="127.0.0.1:0")
    with grpc.insecure_channel(str(server.transport.health_address)) as health_only:
        for health in (HealthStub(server.channel), HealthStub(health_only)):
            alive = health.Check(HealthCheckRequest(service="liveness"))
            assert alive.status == HealthCheckResponse.SERVING
            assert health.Check(HealthCheckRequest()).status == HealthCheckResponse.NOT_SERVING
            statuses = health.List(HealthListRequest()).statuses
            assert {"", "readiness", "schedsvc.v1.NodeService"} < set(statuses)
            assert [name for name in statuses if statuses[name] == alive] == ["liveness"]
        assert failure(health_only.unary_unary(REGISTER), b"").code() == StatusCode.UNIMPLEMENTED
    health = HealthStub(server.channel)
    assert failure(health.Check, HealthCheckRequest(service="x")).code() == StatusCode.NOT_FOUND
    changes = health.Watch(HealthCheckRequest(service="schedsvc.v1.NodeService"))
    assert next(changes).status == HealthCheckResponse.NOT_SERVING
    server.call(server.transport.health.set_ready, True)
    assert next(changes).status == HealthCheckResponse.SERVING


def test_overload_gives_a_retry_delay_while_reports_and_health_get_through(scripted):
    server = scripted(max_calls=3)
    nodes = NodeServiceStub(server.channel)
    server.call(server.script.gate.clear)
    held = [nodes.RegisterNodes.future(RegisterNodesRequest()) for _ in range(3)]
    wait_until(lambda: len(server.script.requests) == 3)

    error = failure(nodes.GetNode, GetNodeRequest())
    assert error.code() == StatusCode.RESOURCE_EXHAUSTED
    assert detail(error, details.RetryInfo).retry_delay.ToMilliseconds() > 0
    nodes.Heartbeat(HeartbeatRequest())
    AllocationServiceStub(server.channel).ReportAllocations(ReportAllocationsRequest())
    status = HealthStub(server.channel).Check(HealthCheckRequest()).status
    assert status == HealthCheckResponse.SERVING

    held[0].cancel()
    wait_until(lambda: server.transport.admission.calls.used == 2)
    nodes.GetNode(GetNodeRequest())


def test_watchers_are_limited_and_one_that_leaves_frees_its_slot(scripted):
    server = scripted(max_watchers=1)
    watch = ClusterServiceStub(server.channel).Watch
    first = watch(WatchRequest())
    next(first)
    assert failure(next, watch(WatchRequest())).code() == StatusCode.RESOURCE_EXHAUSTED
    first.cancel()
    wait_until(lambda: server.transport.admission.watchers.used == 0)
    assert server.script.open_watches == 0
    assert next(watch(WatchRequest())).cursor == "first"


def test_a_stop_finishes_calls_and_waits_for_no_watch(scripted):
    server = scripted(shutdown_grace_seconds=3600)
    watch = ClusterServiceStub(server.channel).Watch
    idle = watch(WatchRequest())
    next(idle)
    stalled = watch(WatchRequest(send_initial_state=True))
    next(stalled)
    server.call(server.script.gate.clear)
    write = NodeServiceStub(server.channel).RegisterNodes.future(RegisterNodesRequest())
    wait_until(lambda: RegisterNodesRequest in map(type, server.script.requests))

    with ThreadPoolExecutor() as pool:
        stopped = pool.submit(server.stop)
        error = failure(next, idle)
        assert error.code() == StatusCode.UNAVAILABLE
        assert "shutting down" in error.details()
        assert not stopped.done()
        server.call(server.script.gate.set)
        assert write.result().revision.number == 7
        stopped.result()
    assert server.script.open_watches == 0


def test_a_stop_gives_up_on_a_call_after_the_grace_period(scripted, monkeypatch):
    # Many times, since a race between two timers of a stop can crash gRPC.
    for attempt in range(100):
        monkeypatch.setattr(transport, "_LINGER_SECONDS", 0.001 + attempt / 20_000)
        server = scripted(shutdown_grace_seconds=0)
        server.call(server.script.gate.clear)
        write = NodeServiceStub(server.channel).RegisterNodes.future(RegisterNodesRequest())
        wait_until(server.script.requests.__len__)
        server.stop()
        assert failure(write.result).code() == StatusCode.UNAVAILABLE


def test_a_long_slow_line_of_calls_is_shed_while_urgent_calls_pass_it(scripted):
    server = scripted()
    nodes = NodeServiceStub(server.channel)
    nodes.GetNode(GetNodeRequest())
    server.script.busy_seconds = 0.005

    def queue_up():
        flood = [nodes.GetNode.future(GetNodeRequest()) for _ in range(1500)]
        return flood, nodes.Heartbeat.future(HeartbeatRequest())

    # Each call is over before the next begins, so no count of calls in progress sees the line.
    flood, heartbeat = server.call(queue_up)
    refused = [error for call in flood if (error := call.exception())]
    heartbeat.result()
    assert isinstance(server.script.requests[-1], GetNodeRequest)
    assert 0 < len(refused) < len(flood)
    assert {error.code() for error in refused} == {StatusCode.RESOURCE_EXHAUSTED}
    assert detail(refused[0], details.RetryInfo).retry_delay.ToMilliseconds() > 0
    # The server hears a moment late that its last marker has passed.
    wait_until(lambda: nodes.GetNode.future(GetNodeRequest()).exception() is None)


def test_a_short_line_is_never_shed_however_slow(scripted, monkeypatch):
    monkeypatch.setattr(load_shedding, "MAX_WAIT_MS", 0)
    nodes = NodeServiceStub(scripted().channel)
    with ThreadPoolExecutor(32) as pool:
        assert len(list(pool.map(nodes.GetNode, [GetNodeRequest()] * 600))) == 600
