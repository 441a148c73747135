"""Reads the files that say who may call, and with what rights."""

import re
import stat
from dataclasses import dataclass
from pathlib import Path

from schedsvc.server.errors import StartupError
from schedsvc.text import decode_text

MAX_FILE_BYTES = 1 << 20
MIN_TOKEN_LENGTH = 16
MAX_TOKEN_LENGTH = 4096
_ROLES = {"read-write": False, "read-only": True}
_OPTION_START = re.compile(r"\s+(?=\w+=)|\s+(?=#)")


@dataclass(frozen=True, slots=True)
class Permissions:
    """What a credential allows."""

    read_only: bool = False
    manager: str = ""
    """If set, the only manager that it may write as."""


def read_secret(path: Path) -> bytes:
    """A small text file as UTF-8, however it was saved."""
    try:
        # A pipe would be empty at the second reading, or would hold the server up for ever.
        if not stat.S_ISREG(path.stat().st_mode):
            raise StartupError(f"{path} is not a plain file, which the server could read again")
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise StartupError(f"{path} is larger than {MAX_FILE_BYTES} bytes")
    return decode_text(data).encode()


def read_rights(path: Path, *, tokens: bool) -> dict[str, Permissions]:
    """Reads lines of `CREDENTIAL [role=ROLE] [manager=NAME]`. No error quotes the file."""
    found: dict[str, Permissions] = {}
    for number, line in enumerate(read_secret(path).decode().splitlines(), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        try:
            credential, rights = _parse_line(line.strip())
            if tokens:
                _check_token(credential)
            if credential in found:
                raise ValueError("an earlier line has the same credential")
        except ValueError as error:
            raise StartupError(f"{path}, line {number}: {error}") from None
        found[credential] = rights
    return found


def _parse_line(line: str) -> tuple[str, Permissions]:
    credential, *words = _OPTION_START.split(line)
    options: dict[str, str] = {}
    for word in words:
        if word.startswith("#"):
            break
        key, _, value = word.partition("=")
        key = key.lower()
        if (
            key not in ("role", "manager")
            or key in options
            or not re.fullmatch(r"[^\s\"']+", value)
        ):
            raise ValueError("expected role=ROLE and manager=NAME, each once and without quotes")
        options[key] = value
    read_only = _ROLES.get(options.get("role", "read-write").lower())
    if read_only is None:
        raise ValueError("the role must be read-write or read-only")
    return credential, Permissions(read_only, options.get("manager", ""))


def _check_token(token: str) -> None:
    # The alphabet of RFC 6750. It also catches options that were joined to the token by a comma.
    if not re.fullmatch(r"[A-Za-z0-9._~+/-]+=*", token):
        raise ValueError(
            "expected TOKEN [role=ROLE] [manager=NAME], with spaces between; "
            "a token has only letters, digits and . _ ~ + / - and may end in ="
        )
    if not MIN_TOKEN_LENGTH <= len(token) <= MAX_TOKEN_LENGTH:
        raise ValueError(f"a token has {MIN_TOKEN_LENGTH} to {MAX_TOKEN_LENGTH} characters")
