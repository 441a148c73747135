"""Flags' values as people type them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime

import typer


@contextmanager
def flag(name: str = "") -> Iterator[None]:
    """Turns a ValueError into a usage error that names the flag."""
    try:
        yield
    except UnicodeEncodeError:
        raise  # `main` has the words for it.
    except (ValueError, OverflowError) as error:
        raise typer.BadParameter(str(error), param_hint=name or None) from None


def pairs(given: Iterable[str] | None, name: str) -> dict[str, str]:
    """Of a flag that is repeated, or holds a list with commas."""
    found = {}
    with flag(name):
        for item in (item for text in given or () for item in text.split(",")):
            key, is_pair, value = item.rpartition("=")
            if not (is_pair and key.strip()):
                raise ValueError(f"expected KEY=VALUE, not {item!r}")
            found[key.strip()] = value.strip()
    return found


def duration_ms(text: str | None, name: str) -> int | None:
    from schedsvc_tools.words import parse_duration

    with flag(name):
        return None if text is None else parse_duration(text)


def instant_ms(text: str | None, name: str, direction: int) -> int:
    """A date or time, local unless it has a zone; or a duration from now in a direction. 0 for
    None."""
    from schedsvc_tools.words import now_ms, parse_duration

    if text is None:
        return 0
    with flag(name):
        try:
            return max(now_ms() + direction * parse_duration("0" if text == "now" else text), 1)
        except ValueError:
            pass
        try:
            return max(round(datetime.fromisoformat(text).timestamp() * 1000), 1)
        except ValueError:
            raise ValueError("expected a time such as 7d, 2026-03-01 or 2026-03-01T08:00") from None
