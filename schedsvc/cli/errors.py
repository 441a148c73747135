"""How a command fails."""

from collections.abc import Container, Iterable


class CommandError(Exception):
    """A failure that the user can mend. It is printed as one message, without a traceback."""


def require_all(kind: str, names: Iterable[str], known: Container[str]) -> None:
    for name in names:
        if name not in known:
            raise CommandError(f"there is no {kind} {name}")
