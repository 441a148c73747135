"""The changes between two states."""

from typing import TypeAlias

from schedsvc.model.base import Record, Value

Change: TypeAlias = tuple[Record | None, Record | None]
"""A record before and after. None is absence."""


class Removal(Value, frozen=True, tag=True):
    """Takes a record out of the ledger. Every other edit is the new record itself."""

    kind: str
    key: str


Edit: TypeAlias = Record | Removal


def edit_of(change: Change) -> Edit:
    old, new = change
    if new is not None:
        return new
    assert old is not None
    return Removal(type(old).__name__, old.key)
