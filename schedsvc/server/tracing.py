"""Exports spans as the standard `OTEL_*` variables say. With none set, no span is made."""

import logging
import os
import sys
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import grpc
from opentelemetry import trace

from schedsvc.model.text import without_passwords
from schedsvc.server.errors import StartupError

if TYPE_CHECKING:
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter

_OTLP_HTTP_PORT = ":4318"


def configure_tracing() -> "TracerProvider | None":
    """Installs the process's tracer provider, if anything would export its spans."""
    logging.getLogger("opentelemetry.util.re").addFilter(_without_the_header)
    try:
        provider = _provider()
    except StartupError:
        raise
    except Exception as error:  # The SDK's complaints share no other class.
        problem = without_passwords(str(error))
        raise StartupError(f"an OTEL_* variable is not usable: {problem}") from None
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


def service_resource() -> "Resource":
    """Describes this process. The environment overrides the defaults."""
    from importlib.metadata import version

    from opentelemetry.sdk.resources import OTELResourceDetector, Resource

    defaults = {"service.name": "schedsvc", "service.version": version("schedsvc")}
    return Resource.create(defaults).merge(OTELResourceDetector().detect())


def _exporter_names() -> list[str]:
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    names = os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if _otlp("ENDPOINT") else "none")
    return [name for name in names.lower().replace(",", " ").split() if name != "none"]


def _exporter(name: str) -> "SpanExporter":
    if name == "console":
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter

        return ConsoleSpanExporter(out=sys.stdout)
    if name != "otlp":
        raise StartupError(f"OTEL_TRACES_EXPORTER: expected otlp, console or none, not {name!r}")
    protocol = _otlp("PROTOCOL") or _usual_protocol(_otlp("ENDPOINT"))
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        # "none" is a standard value, but this exporter refuses to read it.
        plain = grpc.Compression.NoCompression if _otlp("COMPRESSION").lower() == "none" else None
        return over_grpc.OTLPSpanExporter(compression=plain)
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter()
    raise StartupError(
        f"OTEL_EXPORTER_OTLP_PROTOCOL: expected grpc or http/protobuf, not {protocol!r}"
    )


def _usual_protocol(endpoint: str) -> str:
    """SDKs disagree on the default protocol, so the endpoint decides."""
    url = urlsplit(endpoint)
    is_http = url.netloc.endswith(_OTLP_HTTP_PORT) or url.path.endswith("/v1/traces")
    return "http/protobuf" if is_http else "grpc"


def _otlp(option: str) -> str:
    specific = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{option}")
    return (specific or os.environ.get(f"OTEL_EXPORTER_OTLP_{option}", "")).strip()
