"""Users' text, made safe to show."""


def inert(text: object) -> str:
    """The text, with every control and formatting character spelled out."""
    plain = str(text)
    if plain.isprintable():
        return plain
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in plain)
