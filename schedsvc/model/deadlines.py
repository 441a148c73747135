"""A heap of keyed deadlines."""

import heapq
import itertools
from collections.abc import Hashable, Iterator
from typing import Any, Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class Deadlines(Generic[K]):
    """Each key has at most one time. Keys that fall due together come in the order of setting."""

    def __init__(self) -> None:
        self._times: dict[K, tuple[int, int]] = {}
        # Entries that no longer match `_times` are dropped when they reach the top, or in bulk.
        self._heap: list[tuple[tuple[int, int], K]] = []
        self._numbers = itertools.count()

    def __iter__(self) -> Iterator[K]:
        return iter(list(self._times))

    def get(self, key: K) -> int | None:
        entry = self._times.get(key)
        return entry and entry[0]

    def set(self, key: K, time_ms: int | None) -> None:
        """None cancels it."""
        if time_ms is None:
            self._times.pop(key, None)
        elif self.get(key) != time_ms:
            entry = self._times[key] = time_ms, next(self._numbers)
            heapq.heappush(self._heap, (entry, key))
        if len(self._heap) > 2 * len(self._times) + 64:
            self._heap = [(entry, key) for key, entry in self._times.items()]
            heapq.heapify(self._heap)

    def clear(self) -> None:
        self._times, self._heap = {}, []

    @property
    def next_ms(self) -> int | None:
        heap = self._heap
        while heap and self._times.get(heap[0][1]) is not heap[0][0]:
            heapq.heappop(heap)
        return heap[0][0][0] if heap else None

    def pop_due(self, now_ms: int) -> Iterator[K]:
        while (time_ms := self.next_ms) is not None and time_ms <= now_ms:
            key = heapq.heappop(self._heap)[1]
            del self._times[key]
            yield key


class Alarms:
    """One owner's part of a shared heap. A key that has rung stays in `due` until it is taken."""

    def __init__(self, heap: "Deadlines[tuple[Alarms, Hashable]]") -> None:
        self._heap = heap
        self.due: dict[Hashable, None] = {}

    def ring(self, key: Hashable = None) -> None:
        self.due[key] = None

    def set(self, key: Hashable, time_ms: int | None) -> None:
        """Moves the key's alarm. None cancels it, even if it has rung."""
        self.due.pop(key, None)
        self._heap.set((self, key), time_ms)

    def by(self, key: Hashable, time_ms: int | None) -> None:
        """Makes sure that the key rings by this time."""
        known_ms = self.time_of(key)
        if time_ms is not None and (known_ms is None or time_ms < known_ms):
            self._heap.set((self, key), time_ms)

    def time_of(self, key: Hashable) -> int | None:
        return self._heap.get((self, key))

    def take(self) -> Iterator[Any]:
        """The keys that have rung, oldest first. Those that are not reached stay due."""
        for key in list(self.due):
            if key in self.due:
                del self.due[key]
                yield key

    def clear(self) -> None:
        self.due.clear()
        for owner, key in self._heap:
            if owner is self:
                self._heap.set((self, key), None)
