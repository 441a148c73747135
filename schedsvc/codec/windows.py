"""Booked windows."""

from schedsvc.codec import fields
from schedsvc.codec.common import read_selector, requirement_messages
from schedsvc.model import limits
from schedsvc.model.errors import InvalidArgumentError
from schedsvc.model.window import Window
from schedsvc.v1 import window_pb2 as pb


def read_window(message: pb.Window) -> Window:
    """Its times are still wall time: `planning.windows.put_windows` converts them."""
    name = fields.name(message.name, "name")
    start_ms, end_ms = (
        _instant(message, "start_time_unix_ms"),
        _instant(message, "end_time_unix_ms"),
    )
    if end_ms <= start_ms:
        raise InvalidArgumentError("end_time_unix_ms", "must be after start_time_unix_ms")
    has_selector = message.HasField("selector")
    if has_selector == bool(message.nodes):
        raise InvalidArgumentError("nodes", "give either these or a selector")
    has_notice = message.HasField("notice_ms")
    return Window(
        name,
        start_ms,
        end_ms,
        fields.names(message.nodes, "nodes"),
        fields.inside("selector", read_selector, message.selector) if has_selector else None,
        fields.optional_name(message.queue, "queue"),
        message.evict,
        message.require_max_runtime,
        fields.duration(message.notice_ms, "notice_ms", 0) if has_notice else None,
        fields.text(message.description, "description"),
    )


def _instant(message: pb.Window, field: str) -> int:
    unit = "milliseconds since 1970"
    return fields.number(getattr(message, field), field, 1, limits.MAX_TIME_UNIX_MS, unit)


def write_window(out: pb.Window, window: Window) -> None:
    out.name, out.queue, out.description = window.name, window.queue, window.description
    out.start_time_unix_ms, out.end_time_unix_ms = window.start_ms, window.end_ms
    out.nodes.extend(window.nodes)
    if window.selector is not None:
        out.selector.SetInParent()
        out.selector.requirements.extend(requirement_messages(window.selector))
    out.evict, out.require_max_runtime = window.evict, window.require_max_runtime
    if window.notice_ms is not None:
        out.notice_ms = window.notice_ms
