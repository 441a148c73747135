"""What every value has in common.

Values hold only scalars, tuples and other values, so they are deeply immutable and can form no
cycle; that lets them stay out of the garbage collector's sight. A mapping is a sorted tuple of
pairs, so equal content is equal and hashes alike.

Records are stored under their class and field names. A field may be added, with a default; to
rename or remove one, or to change a default, needs a new store format and a migration. A release
refuses a field that it does not know, as it would otherwise drop it from its next snapshot.
"""

from collections.abc import Generator
from typing import TypeAlias, TypeVar

import msgspec

T = TypeVar("T")

DEFAULT = "default"
"""The name of the namespace, manager and queue that an empty field stands for."""

Labels: TypeAlias = tuple[tuple[str, str], ...]
Amounts: TypeAlias = tuple[tuple[str, int], ...]

Steps: TypeAlias = Generator[None, None, T]
"""Long work that yields wherever it may be paused, so that its driver can serve other calls."""


class Value(msgspec.Struct, frozen=True, gc=False, omit_defaults=True, forbid_unknown_fields=True):
    """An immutable value."""


class Record(Value, frozen=True, kw_only=True, tag=True):
    """An entry of the ledger."""

    revision: int = 0
    """The revision of its last change."""

    @property
    def key(self) -> str:
        """Unique among records of its kind."""
        raise NotImplementedError


def stored_bytes(value: object) -> int:
    """The size of a value in the store, with all that it holds."""
    return len(msgspec.msgpack.encode(value))


def finish(steps: Steps[T]) -> T:
    """Run long work to its end without pausing."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        result: T = end.value
        return result
