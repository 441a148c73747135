"""Log lines: JSON when piped, readable on a terminal, with the trace id of the call at hand."""

import logging
import re
import secrets
from contextvars import ContextVar
from typing import Any

import structlog
from opentelemetry import trace
from structlog.typing import EventDict, Processor

from schedsvc.model.text import inert, without_passwords

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")

# The gRPC context of the call that this task serves. Nothing is read from it unless a line is
# written, which keeps the calls that write none cheap.
current_call: ContextVar[Any] = ContextVar("current_call", default=None)
_invented_trace_id: ContextVar[str] = ContextVar("invented_trace_id", default="")


def configure_logs(level: str, style: str = "auto", *, stream: Any) -> None:
    """Sends structlog's lines, and the warnings of libraries, to a text stream."""
    enrich: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        _add_trace_id,
        structlog.processors.format_exc_info,
        _hide_passwords,
    ]
    render: list[Processor] = [structlog.processors.JSONRenderer()]
    if style == "text" or (style == "auto" and stream.isatty()):
        console = structlog.dev.ConsoleRenderer(
            colors=stream.isatty(), exception_formatter=structlog.dev.plain_traceback
        )
        render = [_make_inert, console]
    threshold = logging.getLevelNamesMapping()[level.upper()]
    structlog.configure(
        processors=enrich + render,
        wrapper_class=structlog.make_filtering_bound_logger(threshold),
        logger_factory=structlog.WriteLoggerFactory(stream),
    )
    handler = logging.StreamHandler(stream)
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[structlog.stdlib.add_logger_name, *enrich],
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *render],
        )
    )
    # Libraries' debug lines may quote headers, so they stay off whatever the level.
    logging.basicConfig(handlers=[handler], level=max(threshold, logging.WARNING), force=True)
    logging.captureWarnings(True)


def trace_id() -> str:
    """The id of the present span's trace, or the caller's, or else one made for this call."""
    span = trace.get_current_span().get_span_context()
    if span.is_valid:
        return trace.format_trace_id(span.trace_id)
    call = current_call.get()
    if call is None:
        return ""
    for key, value in call.invocation_metadata() or ():
        if key == "traceparent" and (match := _TRACEPARENT.match(value)):
            return match[1]
    if not _invented_trace_id.get():
        _invented_trace_id.set(secrets.token_hex(16))
    return _invented_trace_id.get()


def _add_trace_id(_logger: object, _level: str, event: EventDict) -> EventDict:
    if found := trace_id():
        event["trace_id"] = found
    return event


def _hide_passwords(_logger: object, _level: str, event: EventDict) -> EventDict:
    for key, value in event.items():
        if isinstance(value, str | BaseException) and not key.startswith("_"):
            event[key] = without_passwords(str(value))
    return event


def _make_inert(_logger: object, _level: str, event: EventDict) -> EventDict:
    """Escapes what could steer a terminal or forge a line."""
    for key, value in event.items():
        if key == "exception":
            event[key] = "\n".join(f"    {inert(line)}" for line in value.split("\n"))
        elif isinstance(value, str):
            event[key] = inert(value)
    return event
