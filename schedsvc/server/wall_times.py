"""Shows callers wall time. Servicers fill every field named `*_unix_ms` with service time."""

import dataclasses
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from functools import cache
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message

from schedsvc.model.wall_time import WallTime
from schedsvc.server.methods import Method


def showing_wall_time(method: Method, wall_time: Callable[[], WallTime]) -> Method:
    """The method, with the instants in its replies converted once the wall clock has stepped."""
    if not _fields_with_instants(method.reply_type.DESCRIPTOR):
        return method

    def shown(reply: Message | bytes) -> Message | bytes:
        if (known := wall_time()).steps:
            reply = method.reply_type.FromString(reply) if isinstance(reply, bytes) else reply
            _convert(reply, known)
        return reply

    async def call(request: Any) -> Message | bytes:
        return shown(await method.function(request))

    async def stream(request: Any) -> AsyncIterator[Message | bytes]:
        async with aclosing(method.function(request)) as replies:
            async for reply in replies:
                yield shown(reply)

    return dataclasses.replace(method, function=stream if method.streams_replies else call)


def _convert(message: Message, wall_time: WallTime) -> None:
    for field in _fields_with_instants(message.DESCRIPTOR):
        value = getattr(message, field.name)
        if field.message_type is None:
            if value:
                setattr(message, field.name, wall_time.of(value))
        elif field.message_type.GetOptions().map_entry:
            for child in value.values():
                _convert(child, wall_time)
        elif field.is_repeated or message.HasField(field.name):
            for child in value if field.is_repeated else (value,):
                _convert(child, wall_time)


@cache
def _fields_with_instants(
    descriptor: Descriptor, inside: frozenset[Descriptor] = frozenset()
) -> tuple[FieldDescriptor, ...]:
    """The fields that are instants, or messages that hold some."""
    inside |= {descriptor}
    return tuple(
        field
        for field in descriptor.fields
        if field.name.endswith("_unix_ms")
        or (
            field.message_type is not None
            and field.message_type not in inside
            and _fields_with_instants(field.message_type, inside)
        )
    )
