"""How the service's own time relates to the wall clock.

Every time in a record, and `Draft.now_ms`, is service time. It starts as Unix time and then runs
steadily, so no wait changes when the wall clock is stepped. Callers only ever see wall time.
"""

import bisect
import sys

from schedsvc.model.base import Record

_MAX_STEPS = 1000


class WallTime(Record, frozen=True):
    """The steps that the wall clock has made. There is no such record until it makes one."""

    steps: tuple[tuple[int, int], ...] = ()
    """Oldest first: from which service time on the wall clock was how far ahead of it."""

    @property
    def key(self) -> str:
        return ""

    @property
    def lead_ms(self) -> int:
        """How far the wall clock is ahead now."""
        return self.steps[-1][1] if self.steps else 0

    def of(self, service_ms: int) -> int:
        """What the wall clock showed, or will show, at a service time."""
        passed = bisect.bisect_right(self.steps, service_ms, key=lambda step: step[0])
        return service_ms + (self.steps[passed - 1][1] if passed else 0)

    def to_service(self, wall_ms: int) -> int:
        """The latest service time at which the wall clock showed this, or skipped it."""
        until_ms = sys.maxsize
        for since_ms, lead_ms in reversed(self.steps):
            if wall_ms - lead_ms >= since_ms:
                return min(wall_ms - lead_ms, until_ms)
            until_ms = since_ms
        return min(wall_ms, until_ms)

    def stepped(self, service_ms: int, wall_ms: int) -> "WallTime":
        return WallTime((*self.steps, (service_ms, wall_ms - service_ms))[-_MAX_STEPS:])


NEVER_STEPPED = WallTime()
