"""What an engine can be told."""

from collections.abc import Callable
from dataclasses import dataclass, field

import structlog

from schedsvc.core.clock import Clock
from schedsvc.placement.rules import DEFAULT_POLICY
from schedsvc.planning.proposal import SEARCH_UNITS


def _log_fault(culprit: str, error: Exception) -> None:
    structlog.get_logger().error("background work failed", culprit=culprit, exc_info=error)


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
    history_days: float = 90
    hold_after_seconds: float = 10
    min_hold_seconds: float = 600
    gang_grace_seconds: float = 60
    exit_deadline_seconds: float = 300
    owns_process: bool = False
    """It may take charge of the garbage collector."""
    search_units: int = SEARCH_UNITS
    forecast_steps: int = 200_000
    """The most work that is spent on the start forecasts of one state."""
    clock: Clock = field(default_factory=Clock)
    on_fault: Callable[[str, Exception], None] = _log_fault
    """Is told of each exception that no caller will see, and what raised it."""

    @property
    def history_ms(self) -> int:
        return round(self.history_days * 86_400_000)
