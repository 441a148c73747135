"""The answer to "when will it start?". It is worked out on request, and never stored."""

from typing import NamedTuple

from schedsvc.model.rejection import Rejection


class StartForecast(NamedTuple):
    """Of one pending workload."""

    position: int
    """Its place in its queue's line, from 1."""
    start: int | Rejection
    """The service time at which it is expected to start, or why that is unknown."""
