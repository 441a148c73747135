"""Records that make retries, fencing and late reports safe."""

from schedsvc.model.base import DEFAULT, Record, Value
from schedsvc.model.gang import SucceededTask


class Caller(Value, frozen=True):
    """The manager that makes a call, and the generation that it claims."""

    manager: str = DEFAULT
    generation: int | None = None
    epoch: str = ""


class Manager(Record, frozen=True):
    """A manager's newest generation. Calls from older ones are refused."""

    name: str
    generation: int

    @property
    def key(self) -> str:
        return self.name


class Receipt(Record, frozen=True):
    """The reply to a request with an id, kept so that a retry gets the same answer."""

    manager: str
    request_id: str
    digest: bytes
    reply: bytes
    time_ms: int

    @property
    def key(self) -> str:
        return self.key_of(self.manager, self.request_id)

    @staticmethod
    def key_of(manager: str, request_id: str) -> str:
        return f"{manager}\n{request_id}"  # No name holds a control character.


class Tombstone(Record, frozen=True):
    """A record was deleted, and an older report of it must not bring it back."""

    kind: str
    name: str
    reported: bool = False
    """Its manager said that it had ended; the service did not merely infer it."""
    if_exited: SucceededTask | None = None
    """For a gang's member that was lost: what to record if its manager then says that it exited."""

    @property
    def key(self) -> str:
        return self.key_of(self.kind, self.name)

    @staticmethod
    def key_of(kind: str, name: str) -> str:
        return f"{kind}/{name}"


class Watermark(Record, frozen=True):
    """A named revision."""

    name: str
    number: int

    @property
    def key(self) -> str:
        return self.name


FORGOTTEN_DELETIONS = "forgotten-deletions"
"""Names the watermark that holds the revision of the newest tombstone that was dropped."""
