"""Sends batches so that one item which the service refuses does not hold up the others."""

from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

from google.protobuf.message import Message

from schedsvc_client import SchedsvcError
from schedsvc_kube.batches import batches

M = TypeVar("M", bound=Message)
Send = Callable[[list[M]], Awaitable[object]]
Mend = Callable[[M, SchedsvcError], bool]
"""Takes the refused part out of a message, in place. False if there is no such part."""


def is_refusal(error: SchedsvcError) -> bool:
    """Whether the fault lies with something in the request, and not with the caller."""
    return bool(error.field) and not error.field.removeprefix("header.").startswith("caller")


async def send_each(
    messages: Mapping[str, M], send: Send[M], mend: Mend[M] | None = None
) -> dict[str, str]:
    """Returns why the service refused those that it did, by key."""
    refused: dict[str, str] = {}

    async def halve_until_accepted(keys: list[str]) -> None:
        try:
            await send([messages[key] for key in keys])
        except SchedsvcError as error:
            if not is_refusal(error):
                raise
            if len(keys) > 1:
                await halve_until_accepted(keys[: len(keys) // 2])
                await halve_until_accepted(keys[len(keys) // 2 :])
            elif mend and mend(messages[keys[0]], error):
                await halve_until_accepted(keys)
            else:
                refused[keys[0]] = str(error).removeprefix(f"{error.field}: ")

    for keys in batches(messages, lambda key: messages[key].ByteSize()):
        await halve_until_accepted(keys)
    return refused
