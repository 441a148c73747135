"""Nodes and namespaces."""

import enum

from schedsvc.model.base import DEFAULT, Amounts, Labels, Record, Value
from schedsvc.model.device import DeviceList


class TaintEffect(enum.IntEnum):
    """What a taint does to tasks that do not tolerate it."""

    NO_SCHEDULE = 1
    PREFER_NO_SCHEDULE = 2
    NO_EXECUTE = 3


class Taint(Value, frozen=True):
    """A mark on a node that keeps tasks away."""

    key: str
    effect: TaintEffect
    value: str = ""


class Node(Record, frozen=True):
    """A machine, as its manager reports it."""

    name: str
    labels: Labels = ()
    resources: Amounts = ()
    device_lists: tuple[DeviceList, ...] = ()
    """Sorted by driver."""
    taints: tuple[Taint, ...] = ()
    cordoned: bool | None = None
    """None, in a registration, leaves the setting as it is."""
    heartbeat_timeout_ms: int | None = None
    uid: str = ""
    manager: str = DEFAULT
    draining: bool = False
    unreachable: bool = False
    create_revision: int = 0
    volume_limits: Amounts = ()
    """By driver."""
    drain_deadline_ms: int | None = None
    """When the work that is left on it is told to stop. Only while it is draining."""

    @property
    def key(self) -> str:
        return self.name


class Namespace(Record, frozen=True):
    """The labels of a namespace, which affinity terms can select by."""

    name: str
    labels: Labels = ()
    manager: str = DEFAULT

    @property
    def key(self) -> str:
        return self.name
