"""Judges start forecasts by the starts that a trace's jobs then get."""

from contextlib import closing

from schedsvc.core.core import Core
from schedsvc.core.options import EngineOptions
from schedsvc.core.searches import TablePool
from schedsvc.core.simulation.forecaster import Forecaster
from schedsvc.model.base import finish
from schedsvc.placement.rules import Rules
from schedsvc_tools.job_traces.schedule import Timetable
from schedsvc_tools.job_traces.trace import TraceJob

_FACTOR = 2
_NEAR_S = 300


class ForecastSample:
    """Forecasts the start of one in `every` of the jobs that have to wait, as it is submitted."""

    def __init__(self, core: Core, every: int) -> None:
        self._core, self._every, self._seen = core, every, 0
        self._rules, self._tables = Rules(), TablePool()
        self._waits_s: dict[TraceJob, float | None] = {}
        """None is a forecast of "unknown"."""

    def note(self, job: TraceJob, workload: str) -> None:
        self._seen += 1
        if self._seen % self._every:
            return
        head, now_ms = self._core.head, self._core.now_ms()
        with closing(Forecaster(head, now_ms, self._rules, EngineOptions(), self._tables)) as ahead:
            start = finish(ahead.of([workload]))[workload].start
        self._waits_s[job] = (start - now_ms) / 1000 if isinstance(start, int) else None

    def figures(self, timetable: Timetable) -> dict[str, int]:
        """A close forecast is within a factor of 2, or 5 minutes, of the real wait."""
        known = [
            sorted((wait_s, timetable[job][0].start_s - job.submit_s))
            for job, wait_s in self._waits_s.items()
            if wait_s is not None
        ]
        close = sum(high <= max(_FACTOR * low, low + _NEAR_S) for low, high in known)
        made = len(self._waits_s)
        return {"waiting": self._seen, "made": made, "close": close, "unknown": made - len(known)}
