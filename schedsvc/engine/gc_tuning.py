"""Keeps the garbage collector from walking the whole state, which would pause every call."""

import gc
from collections.abc import Sequence

from schedsvc.core.controller import Controller
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft

_YOUNG_OBJECTS = 5000
_MOST_YOUNG = 20_000
_SWEEP_AFTER_MS = 3_600_000
_SWEEP_AT_LATEST_MS = 24 * 3_600_000
_QUIET_MS = 5000


def collect_and_freeze() -> None:
    """It takes as long as there are objects made since its last call."""
    gc.collect()
    gc.freeze()


class Collector(Controller):
    """Collects the young objects between two writes, and freezes those that survive.

    The state has no cycles, so reference counts still free it. A cycle that a call was using when
    it was frozen stays until the next sweep: hourly at a quiet moment, or daily if there is none.
    """

    def __init__(self) -> None:
        # Python's own turn comes only if no write does.
        gc.set_threshold(_MOST_YOUNG + _YOUNG_OBJECTS)

    def reset(self, cluster: Cluster, now_ms: int) -> None:
        self._swept_ms = self._collected_ms = now_ms
        self.alarms.set(None, self._sweep_ms())

    def _sweep_ms(self) -> int:
        quiet_ms = max(self._swept_ms + _SWEEP_AFTER_MS, self._collected_ms + _QUIET_MS)
        return min(quiet_ms, self._swept_ms + _SWEEP_AT_LATEST_MS)

    def observe(self, cluster: Cluster, changes: Sequence[Change], now_ms: int) -> None:
        young, *older = gc.get_count()
        # Any collection reads the upper levels of the ledger's maps, so large ones get fewer.
        if young > min(_YOUNG_OBJECTS + len(cluster.allocations) // 10, _MOST_YOUNG) or any(older):
            self.alarms.ring()

    def run(self, draft: Draft) -> Steps[None]:
        if draft.now_ms >= self._sweep_ms():
            self._swept_ms = draft.now_ms
            gc.unfreeze()
        self._collected_ms = draft.now_ms
        collect_and_freeze()
        self.alarms.set(None, self._sweep_ms())
        yield
