"""Allocations, and what managers report of them."""

import enum

import msgspec

from schedsvc.model.base import DEFAULT, Record, Value
from schedsvc.model.device import DeviceGrant
from schedsvc.model.task import DEFAULT_TERMS, Task, Terms
from schedsvc.model.volume import VolumeBinding


class State(enum.IntEnum):
    """Where an allocation is in its life. `placement.lifecycle` has the transitions."""

    WAITING = 1
    RESERVED = 2
    ASSIGNED = 3
    RUNNING = 4
    STOPPING = 5
    ENDED = 6


class EndReason(enum.IntEnum):
    """Why an allocation ended."""

    EXITED = 1
    FAILED = 2
    DECLINED = 3
    LOST = 4
    LAPSED = 5
    WITHDRAWN = 6
    CANCELLED = 7


class Presence(enum.IntEnum):
    """When an allocation takes up room."""

    NOW = 1
    """STOPPING: until its exit is reported, unless that is overdue."""
    LATER = 2
    """WAITING: once its victims have left."""
    ALWAYS = 3


_PRESENCE = dict.fromkeys(State, Presence.ALWAYS) | {
    State.STOPPING: Presence.NOW,
    State.WAITING: Presence.LATER,
}


class Assignment(Value, frozen=True, tag=True):
    """A task on a node: a plan's request, or a manager's fact."""

    task: Task
    node: str
    devices: tuple[DeviceGrant, ...] = ()
    workload: str = ""
    terms: Terms = DEFAULT_TERMS


class Allocation(Record, frozen=True):
    """One attempt to run a task. Putting it as ENDED takes it out of the ledger."""

    id: str
    task: Task
    node: str
    state: State
    devices: tuple[DeviceGrant, ...] = ()
    """Grants that name a claim are a copy for the manager: the claim is what is charged."""
    workload: str = ""
    terms: Terms = DEFAULT_TERMS
    manager: str = DEFAULT
    start_ms: int = 0
    acknowledged: int = 0
    """The revision at which its manager first said that it runs, or 0."""
    nomination: str = msgspec.field(default="", name="promise")
    """WAITING: the group that it is promoted with. STOPPING: the group that it makes room for."""
    lapse_ms: int | None = None
    evicted: bool = False
    protected_until_ms: int = 0
    """Its eviction was refused, and planners do not ask again before this time."""
    healthy: bool | None = None
    message: str = ""
    end_reason: EndReason | None = None
    declined_on: tuple[str, ...] = ()
    """Carried over from its pending task, so that the next back-off is longer."""
    winding_down: bool = False
    """It is STOPPING of its own accord, and not because it was told to."""
    devices_guessed: bool = False
    """It was reported without its devices. Those on record were inferred, and may be moved."""
    overdue: bool = False
    """It is STOPPING and past its exit deadline, so no plan counts on its room."""
    volumes: tuple[VolumeBinding, ...] = ()
    """For those of its volumes that had a request when it was placed."""
    expected_ms: int | None = None
    """How long it was expected to stay when it was placed. See `placement.runtimes`."""
    served_ms: int = 0
    """How long the task had run before it resumed here."""
    time_limit_ms: int | None = None
    """How long its queue lets the task run, in all."""
    moved: bool = False
    """WAITING: it is the new place of a task that its own group evicts."""
    refusals: int = 0
    """How many evictions of it were refused. Each protects it twice as long as the last."""
    displaced: tuple[str, ...] = ()
    """If it has claims: workloads that were reclaimed for it, and may not borrow its room back."""
    turn_until_ms: int = 0
    """It started by a hold while other queues waited, and no borrower evicts it before this."""

    @property
    def key(self) -> str:
        return self.id

    @property
    def presence(self) -> Presence:
        return Presence.ALWAYS if self.overdue else _PRESENCE[self.state]


class Event(enum.IntEnum):
    """What a manager can report of an allocation."""

    RUNNING = 1
    STOPPING = 2
    EXITED = 3
    FAILED = 4
    DECLINED = 5
    EVICTION_REFUSED = 6
    CONFIRMED = 7


class Report(Value, frozen=True):
    """A manager's word on one allocation. With an `assignment`, it can introduce unknown work."""

    id: str
    event: Event
    assignment: Assignment | None = None
    healthy: bool | None = None
    message: str = ""
    start_ms: int | None = None
