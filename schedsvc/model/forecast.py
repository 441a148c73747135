"""What has been asked of each driver's devices, and what is expected to come."""

from schedsvc.model.base import Record, Value


class Need(Value, frozen=True, order=True, cache_hash=True):
    """A task, reduced to what matters for packing."""

    driver: str
    count: int
    percent: int
    """How much of each device it takes."""
    amounts: tuple[int, ...]
    """How much it takes of each of `PAIRED_RESOURCES`."""
    models: tuple[str, ...] = ()
    """The fleet's models that it can use. Empty if it can use them all."""

    @property
    def demand(self) -> int:
        return self.count * self.percent


PAIRED_RESOURCES = ("cpu", "memory")
"""The resources that devices need beside them: without them, idle devices are stranded."""


class ArrivalCount(Record, frozen=True):
    """How often a need has arrived of late."""

    name: str
    need: Need
    count: int

    @property
    def key(self) -> str:
        return self.name


class Appetite(Value, frozen=True, cache_hash=True):
    """How much of one resource tasks take with each device, on a grid."""

    cell: int
    """The amount of the resource in one cell."""
    cells: int
    pieces: tuple[tuple[int, int, int], ...]
    """Percent of a device, cells of the resource, and how often."""


class Mix(Value, frozen=True, cache_hash=True):
    """The arrivals, in the form that the waste tables are built from."""

    fractions: tuple[tuple[int, int], ...]
    """Percent of a device, and how often."""
    appetites: tuple[Appetite, ...]


class Outlook(Value, frozen=True, cache_hash=True):
    """All that the expected-waste policy reads besides the node itself."""

    driver: str
    mix: Mix
    large_needs: tuple[tuple[Need, int], ...] = ()
    """Needs for several devices, each with the scarcity of room for it, in thousandths."""
    prices: tuple[tuple[str, int], ...] = ()
    """The scarcity of each model, in thousandths."""
    turnover: bool = False
    """Most of the work that has arrived has left again."""


class Forecast(Record, frozen=True):
    """The outlook in force. It is renewed only now and then, so that ratings can be cached."""

    outlook: Outlook
    mixed_at: int
    """The number of remembered arrivals when the mix was taken."""
    priced_at: int
    """The number of remembered arrivals when the scarcities were worked out."""
    pending: int = 0
    """The number of pending tasks when the scarcities were worked out."""

    @property
    def key(self) -> str:
        return self.outlook.driver
