"""Sends batches so that one item which the service refuses does not hold up the others."""

from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

from google.protobuf.message import Message

from schedsvc_client import SchedsvcError
from schedsvc_kube.batches import batches

M = TypeVar("M", bound=Message)
Send = Callable[[list[M]], Awaitable[object]]


def is_refusal(error: SchedsvcError) -> bool:
    """Whether the fault lies with something in the request, and not with the caller."""
    return bool(error.field) and not error.field.removeprefix("header.").startswith("caller")


async def send_each(messages: Mapping[str, M], send: Send[M]) -> dict[str, str]:
    """Returns why the service refused those that it did, by key."""
    refused: dict[str, str] = {}
    for keys in batches(messages, lambda key: messages[key].ByteSize()):
        await _halve_until_accepted(keys, messages, send, refused)
    return refused


async def _halve_until_accepted(
    keys: list[str], messages: Mapping[str, M], send: Send[M], refused: dict[str, str]
) -> None:
    try:
        await send([messages[key] for key in keys])
    except SchedsvcError as error:
        if not is_refusal(error):
            raise
        if len(keys) == 1:
            refused[keys[0]] = str(error).removeprefix(f"{error.field}: ")
            return
        middle = len(keys) // 2
        await _halve_until_accepted(keys[:middle], messages, send, refused)
        await _halve_until_accepted(keys[middle:], messages, send, refused)
