"""A manager writes only its own records."""

from typing import Protocol

from schedsvc.model.errors import PermissionDeniedError


class Owned(Protocol):
    @property
    def key(self) -> str: ...

    @property
    def manager(self) -> str: ...


def check_owner(record: Owned | None, manager: str) -> None:
    if record is not None and record.manager != manager:
        raise PermissionDeniedError(
            f"{type(record).__name__} {record.key} belongs to manager {record.manager}, "
            f"not {manager}"
        )
