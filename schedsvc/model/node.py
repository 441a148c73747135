"""Nodes and namespaces."""

from schedsvc.model.base import DEFAULT, Amounts, Labels, Record
from schedsvc.model.device import DeviceList
from schedsvc.model.taint import Taint as Taint
from schedsvc.model.taint import TaintEffect as TaintEffect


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
