"""Volumes, and the pools of storage that they are made from."""

import enum

from schedsvc.model.base import DEFAULT, Labels, Record, Value
from schedsvc.model.selector import Selector
from schedsvc.model.task import NodeTerm


class Access(enum.IntEnum):
    """Who may use a volume at one time."""

    SHARED = 0
    ONE_NODE = 1
    ONE_TASK = 2


class StorageRequest(Value, frozen=True, cache_hash=True):
    """The storage that a volume needs."""

    storage_class: str = ""
    size_bytes: int = 0
    pool_selectors: tuple[Selector, ...] = ()
    """A pool must match one of them, if there are any."""


class Volume(Record, frozen=True):
    """Storage that tasks mount by name."""

    namespace: str
    name: str
    node_affinity: tuple[NodeTerm, ...] = ()
    access: Access = Access.SHARED
    driver: str = ""
    handle: str = ""
    request: StorageRequest | None = None
    """None once the volume exists."""
    unavailable_reason: str = ""
    manager: str = DEFAULT

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def attachment(self) -> tuple[str, str]:
        """Equal for volumes of one driver that count once against a node's limit."""
        return (self.handle, "") if self.handle else (self.namespace, self.name)


class StoragePool(Record, frozen=True):
    """Free storage that volumes can be made from."""

    name: str
    storage_class: str = ""
    labels: Labels = ()
    node_affinity: tuple[NodeTerm, ...] = ()
    free_bytes: int | None = None
    max_volume_bytes: int | None = None
    indivisible: bool = False
    manager: str = DEFAULT

    @property
    def key(self) -> str:
        return self.name


class VolumeBinding(Value, frozen=True, order=True):
    """The pool that one of a task's volumes is to be made from."""

    volume: str
    """Its name in the task's namespace."""
    pool: str
