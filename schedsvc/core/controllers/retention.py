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
_LARGE_REPLY_BYTES = 2**20
_GRACE_MS = 600_000
"""No receipt expires this soon after a start: its caller may have waited for the server, whose
clock may also be ahead of the last one's."""


def _revision(record: Record) -> int:
    return record.revision


class _Receipts:
    """Some receipts, oldest first, and the limits on them."""

    def __init__(self, options: EngineOptions, start_ms: int) -> None:
        self._options = options
        self._kept_until_ms = start_ms + min(_GRACE_MS, options.receipt_retention_ms)
        self._kept: deque[Receipt] = deque()
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._kept)

    def add(self, receipt: Receipt) -> None:
        self._kept.append(receipt)
        self._bytes += len(receipt.reply)

    def pop(self) -> Receipt:
        receipt = self._kept.popleft()
        self._bytes -= len(receipt.reply)
        return receipt

    def are_too_many(self, slack: float) -> bool:
        """The newest is kept whatever its size: its caller may be about to retry."""
        return len(self._kept) > 1 and (
            len(self._kept) > slack * self._options.max_receipts
            or self._bytes > slack * self._options.max_receipt_bytes
        )

    @property
    def expiry_ms(self) -> int | None:
        """Of the oldest."""
        if not self._kept:
            return None
        return max(self._kept[0].time_ms + self._options.receipt_retention_ms, self._kept_until_ms)

    def must_drop_one(self, now_ms: int) -> bool:
        return self.are_too_many(1) or (self.expiry_ms is not None and self.expiry_ms <= now_ms)


class Retention(Controller):
    """Drops the oldest of each, once there are too many or they are too old."""

    minds_starts = False

    def __init__(self, options: EngineOptions) -> None:
        self._options = options

    def reset(self, cluster: Cluster, now_ms: int) -> None:
        # Apart, so that one large reply does not push out the request ids of all other callers.
        self._small, self._large = (_Receipts(self._options, now_ms) for _ in range(2))
        for receipt in sorted(cluster.receipts.values(), key=_revision):
            self._keep(receipt)
        self._tombstones = deque(sorted(cluster.tombstones.values(), key=_revision))
        self._set_alarm()

    def observe(self, cluster: Cluster, changes: Sequence[Change], now_ms: int) -> None:
        for _, new in changes:
            if type(new) is Tombstone:
                self._tombstones.append(new)
            elif type(new) is Receipt:
                receipts = self._keep(new)
                if len(receipts) == 1 or receipts.are_too_many(_SLACK):
                    self._set_alarm()
        if self._has_too_many_tombstones():
            self.alarms.ring()

    def _keep(self, receipt: Receipt) -> _Receipts:
        receipts = self._large if len(receipt.reply) > _LARGE_REPLY_BYTES else self._small
        receipts.add(receipt)
        return receipts

    def _has_too_many_tombstones(self) -> bool:
        return len(self._tombstones) > _SLACK * self._options.max_tombstones

    def _set_alarm(self) -> None:
        if self._has_too_many_tombstones():
            self.alarms.ring()
        for receipts in (self._small, self._large):
            if receipts.are_too_many(_SLACK):
                self.alarms.ring()
            elif (expiry_ms := receipts.expiry_ms) is not None:
                self.alarms.by(None, expiry_ms + _SLACK_MS)

    def run(self, draft: Draft) -> Steps[None]:
        self.alarms.set(None, None)
        for receipts in (self._small, self._large):
            while receipts.must_drop_one(draft.now_ms):
                draft.remove(receipts.pop())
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
