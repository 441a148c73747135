"""What a group of WAITING allocations waits for."""

import zlib
from typing import TypeAlias

from schedsvc.model.base import Amounts, Record, Value
from schedsvc.model.device import DeviceGrant

Age: TypeAlias = tuple[tuple[int, str], ...]


class Obstacle(Value, frozen=True, cache_hash=True):
    """What must change before a waiting task can start. With no field set, it could be anything."""

    allocation: str = ""
    """This allocation must leave."""
    domain: tuple[str, str] | None = None
    """Work must come to or leave a node that has this label."""
    node: str = ""
    """Work must come to or leave this node, until `resources` and `devices` are free there."""
    resources: Amounts = ()
    devices: tuple[DeviceGrant, ...] = ()

    @property
    def place(self) -> "Obstacle":
        """Where to watch for the change: this obstacle without its amounts."""
        return Obstacle(node=self.node) if self.node else self


ANYTHING = Obstacle()


class Nomination(Record, frozen=True):
    """One reason why a waiting group cannot start. It is not looked at again while that stands."""

    id: str
    member: str
    """The allocation that the obstacle holds up."""
    obstacle: Obstacle

    @property
    def key(self) -> str:
        return self.id


def age(identifier: str) -> Age:
    """A sort key that orders the ids of one epoch as they were given out."""
    return tuple((len(part), part) for part in identifier.split("-"))


def scrambled(identifier: str) -> tuple[int, str]:
    """A sort key that is the same in every process, and unrelated to the order in which work exits.

    Of n obstacles, the first in this order outlasts half of the others on average. So a group that
    watches it is looked at about log(n) times, and not at each exit.
    """
    return zlib.crc32(identifier.encode()) * 2654435761 % 2**32, identifier
