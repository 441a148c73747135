"""Child spans for the phases of a call."""

from contextlib import AbstractContextManager, nullcontext

from opentelemetry import trace

_tracer = trace.get_tracer("schedsvc")
_NO_SPAN = nullcontext()


def recording_span() -> trace.Span | None:
    span = trace.get_current_span()
    return span if span.is_recording() else None


def phase(name: str) -> AbstractContextManager[object]:
    return _tracer.start_as_current_span(name) if recording_span() else _NO_SPAN


def past_phase(name: str, start_ns: int, end_ns: int) -> None:
    """A phase that ran in another task, as a child of the current span."""
    _tracer.start_span(name, start_time=start_ns).end(end_ns)
