"""A persistent set that knows its least item."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import chain
from operator import itemgetter
from typing import Any, Generic, TypeVar

T = TypeVar("T", bound=tuple[Any, ...])

_MAX_CHUNK = 256
_LAST = itemgetter(-1)


class SortedSet(Generic[T]):
    """Immutable. It is kept in sorted chunks, so a change copies one chunk and the list of them."""

    __slots__ = ("_chunks",)

    def __init__(self, chunks: tuple[tuple[T, ...], ...] = ()) -> None:
        self._chunks = chunks

    def __bool__(self) -> bool:
        return bool(self._chunks)

    def __iter__(self) -> Iterator[T]:
        return chain.from_iterable(self._chunks)

    def changed(self, item: T, sign: int) -> "SortedSet[T]":
        """With a new item added (sign 1), or with one of its items taken out (sign -1)."""
        chunks = self._chunks
        if not chunks:
            return SortedSet(((item,),))
        index = min(bisect_left(chunks, item, key=_LAST), len(chunks) - 1)
        chunk = chunks[index]
        at = bisect_left(chunk, item)
        chunk = (*chunk[:at], item, *chunk[at:]) if sign > 0 else chunk[:at] + chunk[at + 1 :]
        half = len(chunk) // 2
        parts = (chunk[:half], chunk[half:]) if len(chunk) > _MAX_CHUNK else (chunk,)
        return SortedSet((*chunks[:index], *filter(None, parts), *chunks[index + 1 :]))


NO_ITEMS: SortedSet[Any] = SortedSet()
