import pytest
from grpc import StatusCode
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind

from schedsvc_client import Client, NotFoundError, base
from tests.client.scripted import failure


def test_one_client_span_covers_the_retries_and_reaches_the_server(scripted, monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(base, "_tracer", provider.get_tracer("client"))
    server = scripted(failure(StatusCode.UNAVAILABLE), failure(StatusCode.NOT_FOUND))
    with (
        Client(server.address) as client,
        provider.get_tracer("user").start_as_current_span("outer"),
        pytest.raises(NotFoundError),
    ):
        client.get_node("n")
    span, outer = exporter.get_finished_spans()
    assert (span.name, span.kind) == ("schedsvc.v1.NodeService/GetNode", SpanKind.CLIENT)
    assert (span.parent.span_id, span.status.description) == (outer.context.span_id, "NOT_FOUND")
    expected = f"00-{outer.context.trace_id:032x}-{span.context.span_id:016x}"
    assert [call.metadata["traceparent"][:-3] for call in server.calls] == [expected] * 2
