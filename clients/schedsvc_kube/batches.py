"""Cuts long lists into pieces of a safe size."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

MAX_ITEMS = 1000
MAX_BYTES = 2**20


def batches(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    batch: list[T] = []
    size = 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if len(batch) == MAX_ITEMS or size >= MAX_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


async def taking_turns(items: Iterable[T]) -> AsyncIterator[T]:
    """Lets other tasks run now and then, so that a long loop holds up no probe and no Lease."""
    for count, item in enumerate(items, 1):
        yield item
        if count % MAX_ITEMS == 0:
            await asyncio.sleep(0)
