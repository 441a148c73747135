"""Puts and removes booked windows."""

from collections.abc import Sequence

from msgspec.structs import replace

from schedsvc.model import limits
from schedsvc.model.base import Steps
from schedsvc.model.errors import FailedPreconditionError, InvalidArgumentError
from schedsvc.model.window import Window
from schedsvc.state.draft import Draft


def put_windows(draft: Draft, windows: Sequence[Window]) -> Steps[None]:
    """Their times are wall time, as callers give them."""
    cluster, to_service = draft.cluster, draft.cluster.wall_time.to_service
    for index, window in enumerate(windows):
        start_ms, end_ms = to_service(window.start_ms), to_service(window.end_ms)
        if end_ms <= draft.now_ms:
            problem = "is in the past; it counts milliseconds since 1970"
            raise InvalidArgumentError(f"windows[{index}].end_time_unix_ms", problem)
        if window.queue and not cluster.has_queue(window.queue):
            problem = f"queue {window.queue} does not exist"
            raise InvalidArgumentError(f"windows[{index}].queue", problem)
        draft.put_if_changed(replace(window, start_ms=start_ms, end_ms=end_ms))
        if len(cluster.windows) > limits.MAX_WINDOWS:
            raise FailedPreconditionError(f"there would be over {limits.MAX_WINDOWS} windows")
        yield


def remove_windows(draft: Draft, names: Sequence[str]) -> Steps[None]:
    for name in names:
        if window := draft.cluster.windows.get(name):
            draft.remove(window)
        yield
