"""The one source of time."""

import time

from schedsvc.model.wall_time import WallTime
from schedsvc.state.cluster import Cluster

_LEAST_STEP_MS = 1000


class Clock:
    """The system's two clocks."""

    def wall_ms(self) -> int:
        """Unix time, which may be stepped either way."""
        return time.time_ns() // 1_000_000

    def steady_ms(self) -> int:
        """Time since some moment, which is never stepped."""
        return time.monotonic_ns() // 1_000_000


class SteppedClock(Clock):
    """Stands still until it is moved: for simulations and tests."""

    def __init__(self, wall_ms: int = 1_800_000_000_000) -> None:
        self._steady_ms, self._lead_ms = 0, wall_ms

    def wall_ms(self) -> int:
        return self._steady_ms + self._lead_ms

    def steady_ms(self) -> int:
        return self._steady_ms

    def advance(self, ms: int) -> None:
        """Lets time pass."""
        self._steady_ms += ms

    def step_wall(self, ms: int) -> None:
        """Sets the wall clock forward or back, though no time passes."""
        self._lead_ms += ms


class ServiceClock:
    """Service time, as `model.wall_time` defines it, for one term of serving."""

    def __init__(self, clock: Clock, cluster: Cluster) -> None:
        self._clock = clock
        start_ms = max(clock.wall_ms() - cluster.wall_time.lead_ms, _last_seen_ms(cluster) + 1)
        self._offset_ms = start_ms - clock.steady_ms()

    def now_ms(self) -> int:
        return self._clock.steady_ms() + self._offset_ms

    def wall_step(self, known: WallTime, now_ms: int) -> WallTime | None:
        """The record to store, if the wall clock has been stepped since the known one."""
        wall_ms = self._clock.wall_ms()
        if abs(wall_ms - known.lead_ms - now_ms) < _LEAST_STEP_MS:
            return None
        return known.stepped(now_ms, wall_ms)


def _last_seen_ms(cluster: Cluster) -> int:
    """Service time never runs backwards, even if the next server's wall clock is behind."""
    return max(
        max((each.time_ms for each in cluster.receipts.values()), default=0),
        max((each.enqueue_ms for each in cluster.workloads.values()), default=0),
        max((since_ms for since_ms, _ in cluster.wall_time.steps), default=0),
    )
