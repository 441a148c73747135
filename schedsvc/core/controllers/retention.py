"""Bounds what is kept only for retries and late reports: receipts and tombstones."""

from collections import deque
from collections.abc import Sequence

from schedsvc.core.controller import Controller
from schedsvc.core.options import EngineOptions
from schedsvc.model.base import Record, Steps
from schedsvc.model.bookkeeping import FORGOTTEN_DELETIONS, Receipt, Tombstone, Watermark
from schedsvc.model.change import Change
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft

# Trimming starts a little past each bound, so that it is done in batches.
_SLACK = 1.02
_SLACK_MS = 10_000


def _revision(record: Record) -> int:
    return record.revision


class Retention(Controller):
    """Drops the oldest of each, once there are too many or they are too old."""

    def __init__(self, options: EngineOptions) -> None:
        self._options = options

    def reset(self, cluster: Cluster, now_ms: int) -> None:
        self._receipts = deque(sorted(cluster.receipts.values(), key=_revision))
        self._tombstones = deque(sorted(cluster.tombstones.values(), key=_revision))
        self._receipt_bytes = sum(len(receipt.reply) for receipt in self._receipts)
        self._set_alarm()

    def observe(self, cluster: Cluster, changes: Sequence[Change], now_ms: int) -> None:
        for _, new in changes:
            if type(new) is Tombstone:
                self._tombstones.append(new)
            elif type(new) is Receipt:
                self._receipts.append(new)
                self._receipt_bytes += len(new.reply)
        self._set_alarm()

    def _too_many_receipts(self, slack: float) -> bool:
        """The newest is kept whatever its size: its caller may be about to retry."""
        return len(self._receipts) > 1 and (
            len(self._receipts) > slack * self._options.max_receipts
            or self._receipt_bytes > slack * self._options.max_receipt_bytes
        )

    def _expiry_ms(self) -> int:
        return self._receipts[0].time_ms + self._options.receipt_retention_ms

    def _set_alarm(self) -> None:
        is_crowded = len(self._tombstones) > _SLACK * self._options.max_tombstones
        if is_crowded or self._too_many_receipts(_SLACK):
            self.alarms.ring()
        elif self._receipts:
            self.alarms.by(None, self._expiry_ms() + _SLACK_MS)

    def run(self, draft: Draft) -> Steps[None]:
        self.alarms.set(None, None)
        while self._receipts and (self._too_many_receipts(1) or self._expiry_ms() <= draft.now_ms):
            receipt = self._receipts.popleft()
            self._receipt_bytes -= len(receipt.reply)
            draft.remove(receipt)
            yield
        forgotten = None
        while len(self._tombstones) > self._options.max_tombstones:
            tombstone = self._tombstones.popleft()
            if draft.cluster.tombstones.get(tombstone.key) is tombstone:
                draft.remove(tombstone)
                forgotten = tombstone.revision
            yield
        if forgotten is not None:
            draft.put(Watermark(FORGOTTEN_DELETIONS, forgotten))
        self._set_alarm()
