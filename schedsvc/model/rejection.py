"""Why something does not fit. A rejection is a returned value, never an exception."""

import enum

from msgspec.structs import replace

from schedsvc.model.base import Value

APPLIER = "applier"
_BYTE_UNITS = (("Ti", 2**40), ("Gi", 2**30), ("Mi", 2**20), ("Ki", 2**10))


class Remedy(enum.IntEnum):
    """What could remove a cause. A later member is a better prospect than an earlier one."""

    NONE = 0
    TIME = 1
    EVICTION = 2


class Unit(enum.IntEnum):
    """How the amounts of a rejection are shown to people."""

    COUNT = 0
    MILLI = 1
    BYTES = 2
    DEVICES = 3
    """Counted in thousandths, and shown as whole devices."""

    @staticmethod
    def of_resource(name: str) -> "Unit":
        if name == "cpu":
            return Unit.MILLI
        in_bytes = name in ("memory", "ephemeral-storage") or name.startswith("hugepages-")
        return Unit.BYTES if in_bytes else Unit.COUNT

    def format(self, amount: int) -> str:
        """Exact, so that an amount which is one short never reads as enough."""
        if self is Unit.MILLI:
            return f"{amount}m" if amount % 1000 else str(amount // 1000)
        if self is Unit.DEVICES:
            return f"{amount // 1000}.{amount % 1000:03}".rstrip("0").rstrip(".")
        if self is Unit.BYTES and amount:
            for suffix, size in _BYTE_UNITS:
                if amount % size == 0:
                    return f"{amount // size}{suffix}"
            return f"{amount} bytes"
        return str(amount)


class Rejection(Value, frozen=True):
    """Why a task cannot go on a node, or an operation cannot be applied."""

    plugin: str
    code: str
    """Stable: callers branch on it."""
    phrase: str
    """Reads after a number of nodes, as in "312 insufficient cpu". The same on every node."""
    subject: str = ""
    remedy: Remedy = Remedy.NONE
    needed: int | None = None
    available: int | None = None
    unit: Unit = Unit.COUNT
    detail: str = ""
    """What is particular to one node."""

    def short(self, needed: int, available: int) -> "Rejection":
        """This rejection with the amounts of one node."""
        return replace(self, needed=needed, available=max(available, 0))

    def because(self, detail: str) -> "Rejection":
        return replace(self, detail=detail)

    def general(self) -> "Rejection":
        """This rejection without what is particular to one node."""
        return replace(self, needed=None, available=None, detail="")

    @property
    def message(self) -> str:
        parts = [self.detail] if self.detail else []
        if self.needed is not None and self.available is not None:
            show = self.unit.format
            parts.append(f"needs {show(self.needed)}, {show(self.available)} available")
        return f"{self.phrase}: {'; '.join(parts)}" if parts else self.phrase


class Summary(Value, frozen=True):
    """Rejections summed over nodes, or a cause that lies with no node."""

    nodes: int = 0
    feasible: int = 0
    counts: tuple[tuple[Rejection, int], ...] = ()
    cause: Rejection | None = None

    @property
    def message(self) -> str:
        reasons = ", ".join(f"{count} {rejection.phrase}" for rejection, count in self.counts)
        if not self.nodes:
            return self.cause.message if self.cause else "0/0 nodes fit: no node is registered"
        verdict = f"{self.feasible}/{self.nodes} nodes fit" + (f": {reasons}" if reasons else "")
        return f"{self.cause.message}; {verdict}" if self.cause else verdict

    @property
    def code(self) -> str:
        """The code of the main reason."""
        main = self.cause or (self.counts[0][0] if self.counts else None)
        return main.code if main else "no_nodes"

    @property
    def remedy(self) -> Remedy:
        """The most that could be done about any of the reasons."""
        remedies = [rejection.remedy for rejection, _ in self.counts]
        return max([*remedies, self.cause.remedy if self.cause else Remedy.NONE])
