"""MIG instances of mixed profiles that come and go: cut on demand, by first fit, and beforehand.

A request that finds no room is turned away. The figure is the mean part of the cards' compute
that is in use, once the fleet has filled.
"""

import heapq
import itertools
import random
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from schedsvc_client import mig_cards, node, report, task
from schedsvc_client.mig import COMPUTE_SLICES, PROFILES, Profile
from schedsvc_tools.bench.suite import Row, Run, on_all_cores
from schedsvc_tools.local_server import LocalServer

T = TypeVar("T")
_Layout = tuple[int, ...]
"""A count for each of `_SIZES`."""

_MODEL, _CARD_GIB, _CARDS_PER_NODE, _NODES = "A100-80GB", 80, 4, 4
_SIZES = [each for each in PROFILES if (each.compute_slices, each.memory_slices) != (1, 2)]
_MIXES = {
    "mostly small": [(50, 25, 15, 5, 5)],
    "even": [(1, 1, 1, 1, 1)],
    "shifting": [(70, 20, 5, 4, 1), (10, 15, 35, 25, 15)],
}
"""The weights of `_SIZES`, in phases that take turns."""
_LIFETIMES, _PHASE_LIFETIMES, _WARM_UP = 80, 10, 3


class _Request(NamedTuple):
    """Times are in mean lifetimes."""

    start: float
    end: float
    profile: Profile


def partitions(run: Run) -> Iterator[Row]:
    nodes, duration = run.scaled(_NODES), _WARM_UP + run.scaled(_LIFETIMES)
    cards = nodes * _CARDS_PER_NODE
    note = (
        f"The part of {cards} A100s' compute in use, at an offered load of 100%, seed 0. First fit "
        "and the static layouts are simulated. The static one is the best that a search over "
        "every card's layouts finds, knowing the requests."
    )

    def row(title: str) -> Row:
        requests = list(_requests(_MIXES[title], cards, duration))
        served = (
            _by_service(requests, nodes),
            _by_first_fit(requests, cards),
            _by_best_layout(requests, cards, duration),
        )
        ours, first_fit, static = (
            100 * _work(each, duration) / (cards * (duration - _WARM_UP)) for each in served
        )
        measured = f"{ours:.1f}%; first fit {first_fit:.1f}%, static {static:.1f}%"
        return Row(f"MIG, {title}", measured, "above both", ours > max(first_fit, static), note)

    return on_all_cores(row, _MIXES)


def _requests(phases: Sequence[Sequence[int]], cards: int, duration: int) -> Iterator[_Request]:
    rng, now = random.Random(0), 0.0
    while now < duration:
        weights = phases[int(now / _PHASE_LIFETIMES) % len(phases)]
        yield _Request(now, now + rng.expovariate(1), rng.choices(_SIZES, weights)[0])
        mean = statistics.fmean([each.compute_slices for each in _SIZES], weights)
        now += rng.expovariate(cards * COMPUTE_SLICES / mean)


def _work(served: Sequence[_Request], duration: int) -> float:
    spans = ((min(e.end, duration) - max(e.start, _WARM_UP), e.profile) for e in served)
    return sum(max(span, 0) * profile.compute_slices / COMPUTE_SLICES for span, profile in spans)


def _play(
    requests: Sequence[_Request], take: Callable[[Profile], T | None], free: Callable[[T], object]
) -> list[_Request]:
    """Returns the requests that were served."""
    served: list[_Request] = []
    running: list[tuple[float, int, T]] = []
    for request in requests:
        while running and running[0][0] <= request.start:
            free(heapq.heappop(running)[2])
        if (held := take(request.profile)) is not None:
            heapq.heappush(running, (request.end, len(served), held))
            served.append(request)
    return served


def _by_service(requests: Sequence[_Request], nodes: int) -> list[_Request]:
    cards, names = mig_cards(_MODEL, _CARDS_PER_NODE), map(str, itertools.count())
    with LocalServer() as server, server.client() as client:
        client.register_nodes(node(f"n{index}", device_lists=[cards]) for index in range(nodes))

        def take(profile: Profile) -> str | None:
            reply = client.schedule(task(next(names), gpu_profiles=profile.name(_CARD_GIB)))
            return reply.placements[0].allocation_id if reply.placements else None

        def free(allocation_id: str) -> None:
            client.report_allocations(report(allocation_id, "exited"))

        return _play(requests, take, free)


def _places(profile: Profile) -> list[set[int]]:
    return [set(range(start, start + profile.memory_slices)) for start in profile.starts]


def _by_first_fit(requests: Sequence[_Request], cards: int) -> list[_Request]:
    taken: list[set[int]] = [set() for _ in range(cards)]

    def take(profile: Profile) -> tuple[set[int], set[int]] | None:
        for card, place in itertools.product(taken, _places(profile)):
            if card.isdisjoint(place):
                card.update(place)
                return card, place
        return None

    return _play(requests, take, lambda held: held[0].difference_update(held[1]))


def _layouts() -> list[_Layout]:
    """The ways to cut one card that leave room for nothing more."""

    def complete(taken: set[int], counts: Counter[Profile], after: int) -> Iterator[_Layout]:
        free = [(size, place) for size in _SIZES for place in _places(size) if not taken & place]
        if not free:
            yield tuple(counts[size] for size in _SIZES)
        for size, place in free:
            if min(place) > after:
                yield from complete(taken | place, counts + Counter([size]), min(place))

    return sorted(set(complete(set(), Counter(), -1)))


def _by_instances(requests: Sequence[_Request], count: int) -> list[_Request]:
    idle = list(range(count))
    return _play(requests, lambda _: idle.pop() if idle else None, idle.append)


def _by_best_layout(requests: Sequence[_Request], cards: int, duration: int) -> list[_Request]:
    """Starts from each uniform fleet, and cuts one or two cards anew for as long as that helps."""
    layouts = _layouts()
    streams = [[each for each in requests if each.profile == size] for size in _SIZES]
    gains = [
        [_work(_by_instances(each, count), duration) for count in range(cards * COMPUTE_SLICES + 1)]
        for each in streams
    ]

    def gain(fleet: Sequence[_Layout]) -> float:
        return sum(each[sum(counts)] for each, *counts in zip(gains, *fleet, strict=True))

    def neighbours(fleet: list[_Layout]) -> Iterator[list[_Layout]]:
        for old in sorted(set(itertools.combinations(sorted(fleet), 2))):
            rest = list((Counter(fleet) - Counter(old)).elements())
            yield from (
                [*rest, *new] for new in itertools.combinations_with_replacement(layouts, 2)
            )

    def improved(fleet: list[_Layout]) -> list[_Layout]:
        while gain(better := max(neighbours(fleet), key=gain)) > gain(fleet):
            fleet = better
        return fleet

    best = max((improved([layout] * cards) for layout in layouts), key=gain)
    by_size = zip(streams, *best, strict=True)
    return [each for stream, *counts in by_size for each in _by_instances(stream, sum(counts))]
