"""Caches of pure functions, bounded in bytes.

`functools.lru_cache` counts entries, and one entry may hold a megabyte of a user's selectors long
after the work has gone. Use `memo` wherever an argument or a result comes from a caller.
"""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, ParamSpec, TypeVar, cast

import msgspec

P = ParamSpec("P")
R = TypeVar("R")

MIB = 2**20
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


def memo(
    max_mib: int = 4, result_bytes: Callable[[Any], int] = weight
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Remembers a function's results, and forgets them all when they pass `max_mib`.

    A hit costs what it does in `lru_cache`. An argument that many entries share is counted once.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        held, counted = 0, set[int]()

        @lru_cache(maxsize=None)  # noqa: UP033
        @wraps(function)
        def remembered(*args: Any, **named: Any) -> R:
            nonlocal held
            result = function(*args, **named)
            if held > max_mib * MIB:
                remembered.cache_clear()
                counted.clear()
                held = 0
            held += _ENTRY_BYTES + result_bytes(result)
            for argument in (*args, *named.values()):
                if id(argument) not in counted:  # The cache keeps it alive, so its id is its own.
                    counted.add(id(argument))
                    held += weight(argument)
            return result

        return cast(Callable[P, R], remembered)

    return decorate
