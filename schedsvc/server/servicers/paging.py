"""Paged lists.

The pages of a list come from the state that its first page saw. If that has been dropped to make
room for other lists, the rest comes from the present state, and no record is listed twice.
"""

import secrets
import time
from bisect import bisect_right
from collections.abc import Callable, Iterable
from itertools import islice
from typing import NamedTuple, Protocol, TypeVar

from schedsvc.codec import fields
from schedsvc.codec.events import opaque, read_opaque
from schedsvc.engine.pacing import drive
from schedsvc.model import limits
from schedsvc.model.base import Steps
from schedsvc.model.errors import InvalidArgumentError
from schedsvc.state.cluster import Cluster

T = TypeVar("T")

_MAX_OPEN_LISTS = 8
_OPEN_LIST_SECONDS = 60
_KEYS_PER_STEP = 10_000


class ListRequest(Protocol):
    page_size: int
    page_token: str


class Page(NamedTuple):
    cluster: Cluster
    keys: list[str]
    next_token: str


class _OpenList(NamedTuple):
    owner: type
    cluster: Cluster
    keys: list[str]
    opened: float


def sorted_in_steps(keys: Iterable[str]) -> Steps[list[str]]:
    runs: list[str] = []
    remaining = iter(keys)
    while run := sorted(islice(remaining, _KEYS_PER_STEP)):
        runs += run
        yield
    runs.sort()  # Only merges the runs.
    return runs


class Pager:
    def __init__(self) -> None:
        self._open: dict[str, _OpenList] = {}

    async def page(
        self,
        request: ListRequest,
        present: Cluster,
        all_keys: Callable[[Cluster], Iterable[str]],
        wanted: Callable[[Cluster, str], bool] = lambda _cluster, _key: True,
    ) -> Page:
        size = fields.number(request.page_size, "page_size", 0, fields.INT32_MAX)
        size = min(size or limits.DEFAULT_PAGE_SIZE, limits.MAX_PAGE_SIZE)
        name, after = _read_token(request.page_token)
        listing = self._take(name, type(request), present)
        if listing is None:
            keys = await drive(sorted_in_steps(all_keys(present)))
            listing = _OpenList(type(request), present, keys, time.monotonic())
        found = await drive(_search(listing, after, size + 1, wanted))
        if len(found) <= size:
            return Page(listing.cluster, found, "")
        if len(self._open) >= _MAX_OPEN_LISTS:
            del self._open[next(iter(self._open))]
        name = secrets.token_hex(8)
        self._open[name] = listing
        return Page(listing.cluster, found[:size], opaque(f"{name} {found[size - 1]}"))

    def _take(self, name: str, owner: type, present: Cluster) -> _OpenList | None:
        oldest = time.monotonic() - _OPEN_LIST_SECONDS
        self._open = {key: each for key, each in self._open.items() if each.opened > oldest}
        listing = self._open.pop(name, None)
        usable = listing and listing.owner is owner and listing.cluster.epoch == present.epoch
        return listing if usable else None


def _read_token(token: str) -> tuple[str, str]:
    if not token:
        return "", ""
    name, _, after = read_opaque(token, "page_token").partition(" ")
    if not after:
        raise InvalidArgumentError("page_token", "is not one that this service gave out")
    return name, after


def _search(
    listing: _OpenList, after: str, limit: int, wanted: Callable[[Cluster, str], bool]
) -> Steps[list[str]]:
    found: list[str] = []
    for index in range(bisect_right(listing.keys, after), len(listing.keys)):
        if wanted(listing.cluster, listing.keys[index]):
            found.append(listing.keys[index])
            if len(found) == limit:
                break
        yield
    return found


def for_each(items: Iterable[T], action: Callable[[T], object]) -> Steps[None]:
    for item in items:
        action(item)
        yield
