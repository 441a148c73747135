"""Turns a request's bytes into a message, and refuses what this release does not understand."""

from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from schedsvc.model.errors import InvalidArgumentError


def parse(message_type: type[Message], data: bytes) -> Message:
    """The message, whatever fields it has."""
    try:
        return message_type.FromString(data)
    except DecodeError:
        raise InvalidArgumentError(
            "",
            f"the request is not a valid {message_type.DESCRIPTOR.full_name}: it is cut short, "
            "nested too deeply, of another type, or holds text that is not UTF-8",
        ) from None


def parse_strictly(message_type: type[Message], data: bytes) -> Message:
    """The message, if it has no unknown field at any depth: that might be a constraint."""
    message = parse(message_type, data)
    # len(data) would not do for the first size: encoders differ in the defaults that they write.
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if message.ByteSize() != size:
        raise _unknown_field(message_type.FromString(data), message)
    return message


def _unknown_field(sent: Message, understood: Message) -> InvalidArgumentError:
    if unknown_fields := UnknownFieldSet(sent):
        unknown = unknown_fields[0]
        if known := sent.DESCRIPTOR.fields_by_number.get(unknown.field_number):
            return InvalidArgumentError(known.name, "is not encoded as its type requires")
        return InvalidArgumentError(
            "",
            f"{sent.DESCRIPTOR.name} has no field number {unknown.field_number}; "
            "the client may be newer than the server",
        )
    for path, sent_child, understood_child in _children(sent, understood):
        if sent_child.ByteSize() != understood_child.ByteSize():
            return _unknown_field(sent_child, understood_child).within(path)
    return InvalidArgumentError("", "has an unknown field")


def _children(first: Message, second: Message) -> Iterator[tuple[str, Any, Any]]:
    """The nested messages of two messages of one shape, side by side."""
    for field, value in first.ListFields():
        if field.message_type is None:
            continue
        other = getattr(second, field.name)
        if field.message_type.GetOptions().map_entry:
            if field.message_type.fields_by_name["value"].message_type is not None:
                for key in sorted(value):
                    yield f"{field.name}[{key!r}]", value[key], other[key]
        elif field.is_repeated:
            for index, item in enumerate(value):
                yield f"{field.name}[{index}]", item, other[index]
        else:
            yield field.name, value, other
