"""What managers keep in the service for themselves."""

from schedsvc.model.base import DEFAULT, Record


class Note(Record, frozen=True):
    """Data that a manager stores here for itself. No decision reads it."""

    name: str
    value: bytes = b""
    manager: str = DEFAULT

    @property
    def key(self) -> str:
        return self.key_of(self.manager, self.name)

    @staticmethod
    def key_of(manager: str, name: str) -> str:
        return f"{manager}\n{name}"  # No name holds a control character.
