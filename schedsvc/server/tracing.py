"""Exports spans as the standard `OTEL_*` variables say. With none set, no span is made.

These variables are often set for a whole cluster, so none of them can stop the server.
"""

import logging
import os
import sys
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import grpc
import structlog
from opentelemetry import trace
from opentelemetry.propagators.composite import CompositePropagator
from opentelemetry.propagators.textmap import TextMapPropagator

from schedsvc.model.text import without_passwords

if TYPE_CHECKING:
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter

log = structlog.get_logger()

_OTLP_HTTP_PORT = ":4318"


def configure_tracing() -> "TracerProvider | None":
    """Installs the process's tracer provider, if anything would export its spans."""
    logging.getLogger("opentelemetry.util.re").addFilter(_without_the_header)
    try:
        provider = _provider()
    except Exception as error:  # The SDK's complaints share no other class.
        why = without_passwords(str(error))
        log.warning("an OTEL_* variable is not usable, so no spans are exported", why=why)
        return None
    if provider:
        trace.set_tracer_provider(provider)
    return provider


def _without_the_header(record: logging.LogRecord) -> bool:
    """The SDK quotes a header that it cannot parse, and headers hold the collector's key."""
    record.msg, record.args = "an OTLP header is left out: write NAME=VALUE, percent-encoded", ()
    return True


def _provider() -> "TracerProvider | None":
    exporters = [_exporter(name) for name in _exporter_names()]
    if not exporters:
        return None
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider(resource=service_resource(), shutdown_on_exit=False)
    for exporter in exporters:
        provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider


def installed_tracer() -> trace.Tracer | None:
    """A tracer, unless the process has no provider that could export."""
    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return None
    return provider.get_tracer("schedsvc")


def configured_propagator() -> TextMapPropagator:
    """Reads callers' trace headers. The API's own fails on import if a name is not installed."""
    from importlib.metadata import entry_points

    installed = entry_points(group="opentelemetry_propagator")
    names = _known("OTEL_PROPAGATORS", {*installed.names, "none"}) or ["tracecontext", "baggage"]
    return CompositePropagator([installed[name].load()() for name in names if name != "none"])


def service_resource() -> "Resource":
    """Describes this process. The environment overrides the defaults."""
    from importlib.metadata import version

    from opentelemetry.sdk.resources import OTELResourceDetector, Resource

    defaults = {"service.name": "schedsvc", "service.version": version("schedsvc")}
    return Resource.create(defaults).merge(OTELResourceDetector().detect())


def _exporter_names() -> list[str]:
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    names = _known("OTEL_TRACES_EXPORTER", {"otlp", "console", "none"})
    return [name for name in names or ["otlp" if _endpoint() else "none"] if name != "none"]


def _exporter(name: str) -> "SpanExporter":
    if name == "console":
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter

        return ConsoleSpanExporter(out=sys.stdout)
    protocols = _known(_otlp_variable("PROTOCOL"), {"grpc", "http/protobuf"})
    if (protocols[0] if protocols else _usual_protocol(_endpoint())) == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        # This exporter refuses every value but "gzip", even the standard "none".
        gzip = "gzip" in _known(_otlp_variable("COMPRESSION"), {"gzip", "none"})
        compression = grpc.Compression.Gzip if gzip else grpc.Compression.NoCompression
        return over_grpc.OTLPSpanExporter(compression=compression)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()


def _usual_protocol(endpoint: str) -> str:
    """SDKs disagree on the default protocol, so the endpoint decides."""
    url = urlsplit(endpoint)
    is_http = url.netloc.endswith(_OTLP_HTTP_PORT) or url.path.endswith("/v1/traces")
    return "http/protobuf" if is_http else "grpc"


def _endpoint() -> str:
    return os.environ.get(_otlp_variable("ENDPOINT"), "").strip()


def _otlp_variable(option: str) -> str:
    """The one for traces if it is set, or else the one for all signals."""
    specific = f"OTEL_EXPORTER_OTLP_TRACES_{option}"
    return specific if os.environ.get(specific) else f"OTEL_EXPORTER_OTLP_{option}"


def _known(variable: str, choices: set[str]) -> list[str]:
    """The variable's values that are among the choices. The others are warned of."""
    values = dict.fromkeys(os.environ.get(variable, "").lower().replace(",", " ").split())
    for value in values:
        if value not in choices:
            expected = ", ".join(sorted(choices))
            log.warning("unknown value ignored", variable=variable, value=value, expected=expected)
    return [value for value in values if value in choices]
