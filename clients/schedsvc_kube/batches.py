"""Cuts long lists of messages into requests of a safe size."""

from collections.abc import Callable, Iterable, Iterator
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
