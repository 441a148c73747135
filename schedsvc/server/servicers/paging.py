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

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer
from google.protobuf.message import Message

from schedsvc.codec import fields
from schedsvc.codec.events import opaque, read_opaque
from schedsvc.codec.replies import bytes_in_list
from schedsvc.engine.pacing import drive
from schedsvc.model import limits
from schedsvc.model.base import Steps
from schedsvc.model.errors import InvalidArgumentError
from schedsvc.state.cluster import Cluster

M = TypeVar("M", bound=Message)

_MAX_OPEN_LISTS = 8
_OPEN_LIST_SECONDS = 60
_KEYS_PER_STEP = 10_000
_BYTES_BESIDE_RECORDS = 16_384  # The revision, and a token with the longest key.


class ListRequest(Protocol):
    """The request of any paged RPC."""

    page_size: int
    page_token: str


class _OpenList(NamedTuple):
    """The sorted keys of a list, and the state that they belong to."""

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


class Page:
    """The records that a page may hold. How many of them it does hold depends on their bytes."""

    def __init__(
        self, listing: _OpenList, keys: list[str], size: int, keep: Callable[[_OpenList], str]
    ) -> None:
        self.cluster, self.keys = listing.cluster, keys[:size]
        self._listing, self._is_last, self._keep = listing, len(keys) <= size, keep

    async def fill(
        self,
        out: "RepeatedCompositeFieldContainer[M]",
        write: Callable[[M, str], Steps[None] | None],
        max_bytes: int | None = None,
    ) -> str:
        """Has `write` fill in a message for each key, and returns the token of the next page."""
        room = (max_bytes or limits.MAX_PAGE_BYTES) - _BYTES_BESIDE_RECORDS
        await drive(self._fill(out, write, room))
        if self._is_last and len(out) == len(self.keys):
            return ""
        return opaque(f"{self._keep(self._listing)} {self.keys[len(out) - 1]}")

    def _fill(
        self,
        out: "RepeatedCompositeFieldContainer[M]",
        write: Callable[[M, str], Steps[None] | None],
        room: int,
    ) -> Steps[None]:
        for key in self.keys:
            message = out.add()
            yield from write(message, key) or ()
            room -= bytes_in_list(message)
            if room < 0 and len(out) > 1:
                del out[-1]
                return
            yield


class Pager:
    """Keeps a few lists open between their pages."""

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
        return Page(listing, found, size, self._keep)

    def _keep(self, listing: _OpenList) -> str:
        if len(self._open) >= _MAX_OPEN_LISTS:
            del self._open[next(iter(self._open))]
        name = secrets.token_hex(8)
        self._open[name] = listing
        return name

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
