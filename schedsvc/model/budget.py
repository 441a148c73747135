"""The one bound on how long planners search. It counts work and not time, so that the same input
gives the same plan on any machine."""


class Budget:
    """Units of roughly equal work: one unit is about one trial placement of one task.

    All work is charged, but only searching stops when the budget is spent. Work that is linear in
    the request, such as placing each task on its best node, always goes on.
    """

    __slots__ = ("_whole", "spent", "units")

    def __init__(self, units: int, whole: "Budget | None" = None) -> None:
        self.units, self.spent, self._whole = units, 0, whole

    @property
    def left(self) -> int:
        own = self.units - self.spent
        return own if self._whole is None else min(own, self._whole.left)

    def spend(self, units: int = 1) -> bool:
        """Charges the work, and says whether a search may go on."""
        self.spent += units
        within_whole = self._whole is None or self._whole.spend(units)
        return within_whole and self.spent <= self.units

    def part(self, units: int) -> "Budget":
        """A cap for one step of the work, which is charged to this budget too."""
        return Budget(units, self)
