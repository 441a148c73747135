"""What has happened to work, as it is kept once the ledger has forgotten it."""

import enum

from schedsvc.model.allocation import EndReason
from schedsvc.model.base import DEFAULT, Amounts, Value


class Happening(enum.IntEnum):
    """The kinds of event in a workload's story."""

    ENQUEUED = 1
    PENDING = 2
    NOMINATED = 3
    PLACED = 4
    EVICTED = 5
    EVICTION_REFUSED = 6
    TOLD_TO_STOP = 7
    CANCELLED = 8
    REPRIORITIZED = 9
    ALLOCATION_ENDED = 10
    ENDED = 11


class FinishedAllocation(Value, frozen=True):
    """One attempt to run a task, from its assignment to its end."""

    id: str
    namespace: str
    name: str
    node: str
    end_reason: EndReason
    start_ms: int | None = None
    """None if it was never assigned."""
    enqueue_ms: int | None = None
    max_runtime_ms: int | None = None
    cpu_milli: int = 0
    gpu_milli: Amounts = ()
    """By model, or by driver for those that have none."""
    other_device_milli: Amounts = ()
    served_ms: int = 0
    """The work done by its end, with that of the runs that it resumed."""
    ran_to_end: bool = False
    """It exited or failed, and had not been told to stop."""
    evicted: bool = False
    lost_its_work: bool = False
    """It was evicted, and could not resume."""


class HistoryEvent(Value, frozen=True):
    """What one commit did to some of one workload's tasks."""

    kind: Happening
    time_ms: int
    workload: str
    """For a task that belongs to none, the task's name."""
    queue: str = DEFAULT
    user: str = ""
    manager: str = DEFAULT
    message: str = ""
    task_count: int = 0
    nodes: tuple[str, ...] = ()
    """The first few."""
    wait_ms: int | None = None
    """Set when an enqueued workload is first placed."""
    allocation: FinishedAllocation | None = None
    queues_above: tuple[str, ...] = ()
    """Its queue's ancestors at that time."""
    model: str = ""
    """With a wait: the first model of the first task that has devices."""
