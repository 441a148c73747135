"""Writes log lines from a thread, so that a stalled pipe or a full disk never stops the server."""

import io
import os
import queue
import threading
from contextlib import suppress

_MAX_WAITING_LINES = 10_000
_FLUSH_SECONDS = 1.0


class LogSink(io.TextIOBase):
    """A text stream that never blocks and never fails. What cannot be written is dropped."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._lines: queue.Queue[str | None] = queue.Queue(_MAX_WAITING_LINES)
        self._thread = threading.Thread(target=self._drain, name="log", daemon=True)
        self._thread.start()

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, text: str) -> int:
        with suppress(queue.Full):
            self._lines.put_nowait(text)
        return len(text)

    def finish(self) -> None:
        """Gives the waiting lines a moment to be written."""
        with suppress(queue.Full):
            self._lines.put(None, timeout=_FLUSH_SECONDS)
            self._thread.join(_FLUSH_SECONDS)

    def _drain(self) -> None:
        while (line := self._lines.get()) is not None:
            data = line.encode(errors="backslashreplace")
            with suppress(OSError):
                while data:
                    data = data[os.write(self._descriptor, data) :]
