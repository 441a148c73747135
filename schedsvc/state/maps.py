"""Persistent maps of maps. An inner map that empties is dropped, so equal content is equal.

These maps iterate in an order that changes between processes: sort before deciding anything.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

from immutables import Map

K = TypeVar("K", bound=Hashable)
J = TypeVar("J", bound=Hashable)
V = TypeVar("V")

Index: TypeAlias = "Map[K, Map[J, V]]"
EMPTY: "Map[Any, Any]" = Map()


def link(index: "Index[K, J, V]", outer: K, inner: J, value: V) -> "Index[K, J, V]":
    return index.set(outer, index.get(outer, EMPTY).set(inner, value))


def unlink(index: "Index[K, J, V]", outer: K, inner: J) -> "Index[K, J, V]":
    entries = index[outer]
    if len(entries) == 1 and inner in entries:
        return index.delete(outer)
    return index.set(outer, entries.delete(inner))


def set_or_drop(entries: "Map[K, V]", key: K, value: V) -> "Map[K, V]":
    """A value that has become zero or empty loses its entry."""
    return entries.set(key, value) if value else entries.delete(key)


def added(totals: Mapping[K, int], amounts: Iterable[tuple[K, int]], sign: int) -> dict[K, int]:
    """A copy of the totals with the amounts added or taken away, and without zeros."""
    result = dict(totals)
    for name, amount in amounts:
        if total := result.get(name, 0) + sign * amount:
            result[name] = total
        else:
            result.pop(name, None)
    return result
