"""What queues and their users have used, for fair share over time."""

from typing import TypeAlias

from schedsvc.model.base import Record

Averages: TypeAlias = tuple[tuple[str, float], ...]
"""Amounts by base name, sorted. Each is a mean over time, in which old use counts for less."""


class PastUse(Record, frozen=True):
    """Of one queue with a half-life, and the queues below it."""

    queue: str
    used: Averages
    by_user: tuple[tuple[str, Averages], ...] = ()
    """Sorted. Work that names no user is not in it."""

    @property
    def key(self) -> str:
        return self.queue
