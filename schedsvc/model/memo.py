"""Caches of pure functions, bounded in bytes.

`functools.lru_cache` counts entries, and one entry may hold a megabyte of a user's selectors long
after the work has gone. Use `memo` wherever an argument or a result comes from a caller.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache, wraps
from operator import attrgetter
from typing import Any, ParamSpec, TypeVar, cast
from weakref import WeakSet

import msgspec

P = ParamSpec("P")
R = TypeVar("R")

MIB = 2**20
DEFAULT_CACHE_BYTES = 256 * MIB
_ENTRY_BYTES = 400
"""A cache's own key, slot and bookkeeping, and a small result."""
_MEMORY_PER_ENCODED_BYTE = 4
"""Long text takes 1, and a tuple of short strings about 7."""

_encoder = msgspec.msgpack.Encoder(enc_hook=lambda other: getattr(other, "made_from", None))


def weight(value: object) -> int:
    """About how many bytes a value keeps alive.

    An object that is not plain data counts as its `made_from`, or as nothing if it has none.
    """
    try:
        return _MEMORY_PER_ENCODED_BYTE * len(_encoder.encode(value))
    except OverflowError:  # A sum of amounts can pass 64 bits.
        return _MEMORY_PER_ENCODED_BYTE * len(repr(value))


class _Account:
    """What one cache holds."""

    def __init__(self, clear_cache: Callable[[], None]) -> None:
        self._clear_cache = clear_cache
        self.held = 0
        self._counted: set[int] = set()

    def charge(self, size: int, arguments: Iterable[object]) -> int:
        """Adds an entry. Returns its size with those of its arguments that no other entry has."""
        for argument in arguments:
            if id(argument) not in self._counted:  # The cache keeps it alive, so its id is its own.
                self._counted.add(id(argument))
                size += weight(argument)
        self.held += size
        return size

    def clear(self) -> None:
        self._clear_cache()
        self._counted.clear()
        self.held = 0


class CacheBudget:
    """What all memos may hold together. Beyond it, the fullest is emptied."""

    def __init__(self) -> None:
        self.max_bytes = DEFAULT_CACHE_BYTES
        self.accounts: WeakSet[_Account] = WeakSet()
        self.charged = 0
        """At least what they hold: it is counted afresh only when it passes the bound."""

    def held(self) -> int:
        return sum(each.held for each in self.accounts)

    def make_room(self) -> None:
        self.charged = self.held()
        # A margin, so that the next few entries do not each cause a count.
        while self.charged > self.max_bytes * 0.9:
            max(self.accounts, key=attrgetter("held")).clear()
            self.charged = self.held()


cache_budget = CacheBudget()
"""One for the process, as most memos are."""


def memo(
    max_mib: int = 4, result_bytes: Callable[[Any], int] = weight
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Remembers a function's results, and forgets them all when they pass `max_mib`.

    That bound keeps one function from crowding the others out of `cache_budget`.
    A hit costs what it does in `lru_cache`. An argument that many entries share is counted once.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @lru_cache(maxsize=None)  # noqa: UP033
        @wraps(function)
        def remembered(*args: Any, **named: Any) -> R:
            result = function(*args, **named)
            if account.held > max_mib * MIB:
                account.clear()
            if cache_budget.charged > cache_budget.max_bytes:
                cache_budget.make_room()
            size = _ENTRY_BYTES + result_bytes(result)
            cache_budget.charged += account.charge(size, (*args, *named.values()))
            return result

        account = _Account(remembered.cache_clear)
        cache_budget.accounts.add(account)
        return cast(Callable[P, R], remembered)

    return decorate
