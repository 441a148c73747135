"""What finished work has taught of how long a user's work runs."""

from schedsvc.model.base import Record, Value

NEVER_MS = 2**62
"""The expected end of work that is not expected to end."""


class PastRun(Value, frozen=True, array_like=True):
    """One finished task or gang."""

    length_ms: int
    size: int
    """A checksum of what it asked for. It tells only whether two runs were of one size."""
    stated_ms: int
    """Its `max_runtime_ms`, or 0."""


class RunHistory(Record, frozen=True, cache_hash=True):
    """The latest runs of one user in one queue. Work without a user shares one history."""

    queue: str
    user: str
    runs: tuple[PastRun, ...]
    """Newest first."""

    @property
    def key(self) -> str:
        return self.key_of(self.queue, self.user)

    @staticmethod
    def key_of(queue: str, user: str) -> str:
        return f"{queue}\n{user}"  # No name holds a control character.
