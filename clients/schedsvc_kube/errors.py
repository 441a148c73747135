"""The error for input that cannot be read or translated."""

import contextlib
from collections.abc import Iterator


class ManifestError(ValueError):
    """Names the file, the object and the field, as far as they are known."""


@contextlib.contextmanager
def within(place: str) -> Iterator[None]:
    """Adds a file, an object or a field to the errors raised inside."""
    try:
        yield
    except ManifestError as error:
        raise ManifestError(f"{place}: {error}") from None


def shown(value: object) -> str:
    """A value of any size, short enough for a message."""
    if isinstance(value, dict):
        return "a mapping"
    if isinstance(value, list):
        return "a list"
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
