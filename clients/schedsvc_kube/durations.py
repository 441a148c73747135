"""Times as people write them, such as "90s" or "1h30m"."""

import re
from fractions import Fraction

from schedsvc_kube.errors import ManifestError, shown

_UNIT_MS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}
_PART = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?(ms|s|m|h|d) ?")


def duration_ms(text: str | None, field: str) -> int | None:
    if text is None:
        return None
    plain = text.strip()
    if plain != "0" and (not plain or len(plain) > 50 or _PART.sub("", plain)):
        problem = f"expected a time with its unit, such as 30s, 10m or 1h30m, not {shown(text)}"
        raise ManifestError(f"{field}: {problem}")
    return round(sum(Fraction(number) * _UNIT_MS[unit] for number, unit in _PART.findall(plain)))
