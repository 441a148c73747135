"""The size of replies. None passes what a client can receive."""

from typing import Protocol

from google.protobuf.message import Message

from schedsvc.model import limits
from schedsvc.model.errors import TooLargeError

_TAG_AND_LENGTH_BYTES = 6


class Serializable(Protocol):
    """Any protobuf message."""

    def SerializeToString(self) -> bytes: ...


def bytes_in_list(entry: Message | str) -> int:
    """The most that an entry of a repeated field adds to its message."""
    size = len(entry.encode()) if isinstance(entry, str) else entry.ByteSize()
    return size + _TAG_AND_LENGTH_BYTES


def check_reply_bytes(size: int) -> None:
    if size > limits.MAX_REPLY_BYTES:
        raise TooLargeError("the reply", limits.MAX_REPLY_BYTES)


def serialized(reply: Serializable) -> bytes:
    """A write must call this before it commits, so that it fails whole or is answered."""
    data = reply.SerializeToString()
    check_reply_bytes(len(data))
    return data
