"""What an engine can be told."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from schedsvc.placement.rules import DEFAULT_POLICY


def wall_clock_ms() -> int:
    return time.time_ns() // 1_000_000


@dataclass(frozen=True)
class EngineOptions:
    default_node_policy: str = DEFAULT_POLICY
    advertise: str = ""
    """The address that standbys send callers to."""
    max_queued_writes: int = 1024
    snapshot_min_log_bytes: int = 16 * 2**20
    """A snapshot is taken once the log has outgrown both this and the last snapshot."""
    max_watch_events: int = 200_000
    receipt_retention_ms: int = 3_600_000
    max_receipts: int = 100_000
    max_receipt_bytes: int = 64 * 2**20
    max_tombstones: int = 100_000
    hold_after_seconds: float = 10
    min_hold_seconds: float = 600
    gang_grace_seconds: float = 60
    owns_process: bool = False
    """It may take charge of the garbage collector."""
    clock: Callable[[], int] = wall_clock_ms
