"""Shares start forecasts among those who ask for them."""

import asyncio
from collections.abc import Callable, Iterable

from schedsvc.core.options import EngineOptions
from schedsvc.core.searches import TablePool
from schedsvc.core.simulation.forecaster import Forecaster
from schedsvc.engine.pacing import drive
from schedsvc.model.start_forecast import StartForecast
from schedsvc.placement.rules import Rules
from schedsvc.state.cluster import Cluster

_KEPT_MS = 10_000


class StartForecasts:
    """One future is played at a time, so any number of askers slow the server as much as one.
    It serves all who asked before its state was read, and later ones until the state changes."""

    def __init__(
        self,
        rules: Rules,
        options: EngineOptions,
        read: Callable[[], Cluster],
        now_ms: Callable[[], int],
    ) -> None:
        self._rules, self._options, self._read, self._now_ms = rules, options, read, now_ms
        self._turn, self._tables = asyncio.Lock(), TablePool()
        self._shared: Forecaster | None = None
        self._expiry: asyncio.TimerHandle | None = None

    def forecaster(self, cluster: Cluster, now_ms: int) -> Forecaster:
        """A new one, which its caller must close."""
        return Forecaster(cluster, now_ms, self._rules, self._options, self._tables)

    async def of(self, cluster: Cluster, names: Iterable[str]) -> dict[str, StartForecast]:
        """As of this state or a later one. A workload that does not wait there has none."""
        pending = [name for name in names if name in cluster.pending_by_workload]
        if not pending:
            return {}
        asked_ms = self._now_ms()
        async with self._turn:
            if self._expiry:
                self._expiry.cancel()
            if self._shared is None or _is_outdated(self._shared, cluster, asked_ms):
                self._drop()
                self._shared = self.forecaster(self._read(), self._now_ms())
            try:
                return await drive(self._shared.of(pending))
            except Exception:
                self._drop()
                raise
            finally:
                self._expiry = asyncio.get_running_loop().call_later(_KEPT_MS / 1000, self._drop)

    def _drop(self) -> None:
        if self._shared:
            self._shared.close()
        self._shared = None


def _is_outdated(forecaster: Forecaster, cluster: Cluster, asked_ms: int) -> bool:
    played = forecaster.cluster
    is_behind = played.epoch != cluster.epoch or played.revision < cluster.revision
    return is_behind or forecaster.now_ms + _KEPT_MS < asked_ms
