"""Users' text, made safe to show."""

import re

_PASSWORD = re.compile(r"(://[^\s:/@]*:)\S+(?=@)|(password ?= ?)(?:'[^']*'|[^\s&]+)", re.IGNORECASE)


def inert(text: object) -> str:
    """The text, with every control and formatting character spelled out."""
    plain = str(text)
    if plain.isprintable():
        return plain
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in plain)


def without_passwords(text: str) -> str:
    """Hides the password of any URL or connection string in the text."""
    return _PASSWORD.sub(lambda match: f"{match[1] or match[2]}***", text)
