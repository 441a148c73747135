"""Spans of a client's process and a server's, as a collector receives them by OTLP."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from schedsvc.server.tracing import configure_tracing, configured_propagator

TOKEN = "secret-0123456789abcdef"
MANAGER = f"""
import sys
from schedsvc.server.tracing import configure_tracing
from schedsvc_client import Client, InvalidArgumentError, node, place, task

provider = configure_tracing()
with Client(sys.argv[1], token="{TOKEN}") as client:
    client.register_nodes(node("n", cpu=4))
    with provider.get_tracer("manager").start_as_current_span("one cycle"):
        with client.cycle(task("t", cpu=1)) as cycle:
            client.submit_plan(place(task("t", cpu=1), cycle.best().node))
        try:
            client.register_nodes(node(""))
        except InvalidArgumentError:
            pass
provider.shutdown()
"""


@contextmanager
def grpc_collector(received):
    class Collector(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):
            received.append(request)
            return otlp.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(2))
    otlp_grpc.add_TraceServiceServicer_to_server(Collector(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield port
    finally:
        server.stop(None)


@contextmanager
def http_collector(received):
    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.append(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def spans_of(service, received):
    return [
        span
        for request in received
        for group in request.resource_spans
        if attributes(group.resource)["service.name"] == service
        for scope in group.scope_spans
        for span in scope.spans
    ]


def attributes(holder):
    return {each.key: each.value.string_value for each in holder.attributes}


@pytest.mark.parametrize(
    ("protocol", "collector"), [("grpc", grpc_collector), ("http/protobuf", http_collector)]
)
def test_one_trace_holds_the_clients_spans_and_the_servers(
    spawn_server, tmp_path, protocol, collector
):
    received = []
    (tmp_path / "tokens").write_text(TOKEN)
    with collector(received) as port:
        otel = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "no_proxy": "127.0.0.1",
        }
        flags = ("--auth-token-file", str(tmp_path / "tokens"), "--log-level", "debug")
        server = spawn_server(*flags, env=otel)
        environment = os.environ | otel | {"OTEL_SERVICE_NAME": "manager"}
        subprocess.run([sys.executable, "-c", MANAGER, server.address], env=environment, check=True)
        assert server.stop() == 0

    clients = {span.span_id: span for span in spans_of("manager", received)}
    (root,) = [span for span in clients.values() if span.name == "one cycle"]
    ours = [span for span in spans_of("schedsvc", received) if span.trace_id == root.trace_id]
    calls = {s.name.split("/")[1]: s for s in ours if s.kind == Span.SPAN_KIND_SERVER}
    for span in calls.values():
        assert clients[span.parent_span_id].name == span.name
    children = {
        name: sorted(span.name for span in ours if span.parent_span_id == call.span_id)
        for name, call in calls.items()
    }
    assert children == {
        "PreFilter": ["prefilter"],
        "Filter": ["filter"],
        "SubmitPlan": ["commit", "plan queue", "verify"],
        "EndCycle": [],
        "RegisterNodes": [],
    }
    assert attributes(calls["Filter"])["rpc.response.status_code"] == "OK"
    assert attributes(calls["RegisterNodes"])["rpc.response.status_code"] == "INVALID_ARGUMENT"
    (refusal,) = [line for line in server.log().splitlines() if "call refused" in line]
    assert f'"trace_id": "{root.trace_id.hex()}"' in refusal
    assert TOKEN not in server.log() + str(received)


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"OTEL_SERVICE_NAME": "named"},
        {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1", "OTEL_SDK_DISABLED": "True"},
        {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1", "OTEL_TRACES_EXPORTER": "none"},
    ],
)
def test_no_provider_is_made_unless_something_would_export(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert configure_tracing() is None


@pytest.fixture
def configure(monkeypatch):
    """Configures an exporter with these variables, and leaves the process's provider alone."""
    monkeypatch.setattr("opentelemetry.trace.set_tracer_provider", lambda _: None)

    def run(**variables):
        for name, value in {"EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1", **variables}.items():
            monkeypatch.setenv(f"OTEL_{name}", value)
        provider = configure_tracing()
        if provider:
            provider.shutdown()
        return provider

    return run


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_malformed_header_is_not_quoted(configure, log, protocol):
    configure(
        EXPORTER_OTLP_HEADERS=f"Authorization: Bearer {TOKEN}",
        EXPORTER_OTLP_PROTOCOL=protocol,
        EXPORTER_OTLP_COMPRESSION="none",
    )
    assert "header is left out" in log.getvalue()
    assert TOKEN not in log.getvalue()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TRACES_EXPORTER", "zipkin"),
        ("TRACES_SAMPLER", "jaeger_remote"),
        ("EXPORTER_OTLP_PROTOCOL", "http/json"),
        ("EXPORTER_OTLP_TRACES_COMPRESSION", "zstd"),
    ],
)
def test_an_unknown_value_is_warned_of_and_ignored(configure, log, name, value):
    assert configure(**{name: value}) is not None
    assert value in log.getvalue()


@pytest.mark.parametrize(
    ("names", "headers", "is_warned_of"),
    [
        ("", {"traceparent", "tracestate", "baggage"}, False),
        ("xray", {"traceparent", "tracestate", "baggage"}, True),
        ("xray, TraceContext", {"traceparent", "tracestate"}, True),
        ("none", set(), False),
    ],
)
def test_the_propagators_that_are_installed_are_used(
    monkeypatch, log, names, headers, is_warned_of
):
    monkeypatch.setenv("OTEL_PROPAGATORS", names)
    assert configured_propagator().fields == headers
    assert ("OTEL_PROPAGATORS" in log.getvalue()) == is_warned_of


@pytest.mark.parametrize(
    "variables",
    [
        {"EXPORTER_OTLP_ENDPOINT": "http://[::1"},
        {"BSP_MAX_QUEUE_SIZE": "1"},
        {"SPAN_EVENT_COUNT_LIMIT": "many"},
    ],
)
def test_what_the_sdk_refuses_costs_only_the_spans(configure, log, variables):
    assert configure(**variables) is None
    assert "no spans are exported" in log.getvalue()
