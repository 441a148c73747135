"""The writes that wait for the writer, and whose turn it is."""

import heapq
import itertools
from typing import Any

from schedsvc.core.write import Write


class Ticket:
    """A write on its way. Whoever submits one may override `begin` and `end` to hear of it."""

    abandoned = False
    """Its caller has gone. It is skipped, unless it has begun."""
    result: Any = None
    """What the write's action returned."""
    reply = b""
    error: Exception | None = None

    def __init__(self, write: Write) -> None:
        self.write = write

    def begin(self) -> None:
        """The writer has taken it up."""

    def end(self) -> None:
        """It is in the head, or has failed and changed nothing."""


class PlanQueue:
    """By priority, then by arrival.

    A planner that has left the writer may keep the right of way. Writes that take room then wait
    for it, so that its plan stays good. All others, such as exit reports, go past.
    """

    def __init__(self) -> None:
        self.right_of_way: Ticket | None = None
        self._taking_room: list[tuple[int, int, Ticket]] = []
        self._others: list[tuple[int, int, Ticket]] = []
        self._arrivals = itertools.count()

    def __len__(self) -> int:
        return len(self._taking_room) + len(self._others)

    def push(self, ticket: Ticket, priority: int) -> None:
        must_yield = ticket.write.takes_room and ticket is not self.right_of_way
        entry = (-priority, next(self._arrivals), ticket)
        heapq.heappush(self._taking_room if must_yield else self._others, entry)

    @property
    def has_ready(self) -> bool:
        return bool(self._others or (self._taking_room and self.right_of_way is None))

    def peek(self) -> Ticket:
        """The next write, if `has_ready`."""
        return self._next_heap()[0][2]

    def pop(self) -> Ticket:
        return heapq.heappop(self._next_heap())[2]

    def _next_heap(self) -> list[tuple[int, int, Ticket]]:
        placing = self._taking_room if self.right_of_way is None else []
        is_first = placing and (not self._others or placing[0] < self._others[0])
        return placing if is_first else self._others
