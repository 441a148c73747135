"""How the service's own time relates to the wall clock.

Every time in a record, and `Draft.now_ms`, is service time. It starts as Unix time and then runs
steadily, so no wait changes when the wall clock is stepped. Callers only ever see wall time.
"""

from schedsvc.model.base import Record

_MAX_STEPS = 32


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
        for since_ms, lead_ms in reversed(self.steps):
            if since_ms <= service_ms:
                return service_ms + lead_ms
        return service_ms

    def to_service(self, wall_ms: int) -> int:
        """The service time at which today's wall clock shows this."""
        return wall_ms - self.lead_ms

    def stepped(self, service_ms: int, wall_ms: int) -> "WallTime":
        return WallTime((*self.steps, (service_ms, wall_ms - service_ms))[-_MAX_STEPS:])


NEVER_STEPPED = WallTime()
