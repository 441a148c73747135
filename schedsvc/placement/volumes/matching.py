"""Shares out the pools that one node reaches among one task's requests."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from schedsvc.model.volume import StoragePool, StorageRequest

_COUNTLESS = 2**31


class StorageOffer(NamedTuple):
    """A pool, and the bytes that are left of it."""

    pool: StoragePool
    room: float

    def suits(self, request: StorageRequest) -> bool:
        pool, selectors = self.pool, request.pool_selectors
        largest = math.inf if pool.max_volume_bytes is None else pool.max_volume_bytes
        if request.size_bytes > min(self.room, largest):
            return False
        return not selectors or any(each.matches(dict(pool.labels)) for each in selectors)


def match(requests: Sequence[StorageRequest], offers: Sequence[StorageOffer]) -> list[str] | None:
    """The name of a pool for each request, or None if some request gets none.

    Indivisible pools go first: smaller requests choose before larger ones, and each takes the
    smallest that is free. The requests that are left go, largest first, to the divisible pool with
    the least room that holds them.
    """
    by_size = sorted(range(len(requests)), key=lambda index: requests[index].size_bytes)
    disks = _Disks(requests, [offer for offer in offers if offer.pool.indivisible])
    left = [index for index in by_size if not disks.give_one_to(index)]
    chosen = {index: name for name, index in disks.holders.items()}
    divisible = {offer.pool.name: offer for offer in offers if not offer.pool.indivisible}
    for index in reversed(left):
        request = requests[index]
        suitable = (offer for offer in divisible.values() if offer.suits(request))
        best = min(suitable, key=_tightness, default=None)
        if best is None:
            return None
        chosen[index] = best.pool.name
        divisible[best.pool.name] = StorageOffer(best.pool, best.room - request.size_bytes)
    return [chosen[index] for index in range(len(requests))]


def most_matches(requests: Sequence[StorageRequest], offers: Sequence[StorageOffer]) -> int:
    """At most how many tasks with these requests the offers could serve: 0 if `match` fails."""
    if match(requests, offers) is None:
        return 0
    smallest = min(request.size_bytes for request in requests)
    volumes = 0
    for offer in offers:
        if any(map(offer.suits, requests)):
            if offer.pool.indivisible:
                volumes += 1
            elif offer.room == math.inf or not smallest:
                return _COUNTLESS
            else:
                volumes += int(offer.room) // smallest
    return min(volumes // len(requests), _COUNTLESS)


def _tightness(offer: StorageOffer) -> tuple[float, str]:
    return offer.room, offer.pool.name


class _Disks:
    """A matching of requests to indivisible pools, grown by augmenting paths."""

    def __init__(self, requests: Sequence[StorageRequest], offers: Sequence[StorageOffer]) -> None:
        ordered = sorted(offers, key=_tightness)
        self._options = [[o.pool.name for o in ordered if o.suits(each)] for each in requests]
        self.holders: dict[str, int] = {}
        """The request that each pool is given to."""

    def give_one_to(self, request: int) -> bool:
        """Earlier requests may be moved to other pools, but none is left without."""
        return self._augment(request, set())

    def _augment(self, request: int, tried: set[str]) -> bool:
        options = self._options[request]
        for name in sorted(options, key=self.holders.__contains__):
            if name not in tried:
                tried.add(name)
                if name not in self.holders or self._augment(self.holders[name], tried):
                    self.holders[name] = request
                    return True
        return False
