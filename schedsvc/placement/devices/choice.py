"""Which of the devices that fit a request gets."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from schedsvc.model.device import Device, DeviceUse
from schedsvc.model.memo import memo
from schedsvc.placement.devices.asks import Candidate
from schedsvc.placement.plugin import Score
from schedsvc.state.cluster import Cluster
from schedsvc.state.node_state import NodeState

DeviceOrder: TypeAlias = Callable[[Device, DeviceUse], float]
"""The cost of a device beside what is taken of it. The cheapest is tried first.

Its answers are remembered, so it must be pure, and read only the device's kind: not its id."""

_MAX_LINKED_SETS = 1000
_MAX_LINKED_DEVICES = 64


class DeviceScore(Score):
    """A node policy that also has a view on which of a node's devices to take."""

    @abstractmethod
    def device_order(self, cluster: Cluster, node: NodeState) -> DeviceOrder: ...


def fullest_first(device: Device, use: DeviceUse) -> float:
    return -use.quota_milli - use.grants / 1024


def emptiest_first(device: Device, use: DeviceUse) -> float:
    return use.quota_milli + use.grants / 1024


DEVICE_POLICIES: dict[str, DeviceOrder] = {"binpack": fullest_first, "spread": emptiest_first}


def device_order(
    policy: str, scores: Sequence[Score], cluster: Cluster, node: NodeState
) -> DeviceOrder:
    if policy in DEVICE_POLICIES:
        return DEVICE_POLICIES[policy]
    for score in scores:
        if isinstance(score, DeviceScore):
            return score.device_order(cluster, node)
    return fullest_first


def best_linked(candidates: Sequence[Candidate], count: int) -> tuple[int, Sequence[Candidate]]:
    """The set whose links add up highest, with that sum. Of equals, the one that comes first.

    A lone whole device is the one whose links would be missed least.
    """
    if not any(candidate.device.link_scores for candidate in candidates):
        return 0, candidates[:count]
    if count == 1 and not candidates[0].grant.exclusive:
        return 0, candidates[:1]
    candidates = candidates[: max(count, _MAX_LINKED_DEVICES)]
    if count >= _MAX_LINKED_DEVICES:
        return 0, candidates
    scores = [dict(candidate.device.link_scores) for candidate in candidates]
    links = tuple(
        tuple(
            own.get(other.key[1], 0)
            if other.key[0] == candidate.key[0] and other is not candidate
            else 0
            for other in candidates
        )
        for candidate, own in zip(candidates, scores, strict=True)
    )
    total, chosen = _best_set(links, count)
    return total, [candidates[index] for index in chosen]


@memo()
def _best_set(links: tuple[tuple[int, ...], ...], count: int) -> tuple[int, Sequence[int]]:
    everyone = range(len(links))
    # A link may be reported from one end or from both.
    pair = [[max(links[a][b], links[b][a], key=abs) for b in everyone] for a in everyone]
    if count == 1:
        return 0, [min(everyone, key=lambda index: sum(pair[index]))]

    def total(chosen: Sequence[int]) -> int:
        return sum(pair[a][b] for a, b in itertools.combinations(chosen, 2))

    sets: Iterable[Sequence[int]] = itertools.combinations(everyone, count)
    if math.comb(len(links), count) > _MAX_LINKED_SETS:
        sets = (_grow(pair, seed, count) for seed in everyone)
    best = max(sets, key=total)
    return total(best), best


def _grow(pair: list[list[int]], seed: int, count: int) -> list[int]:
    """A set made by adding, again and again, the device best linked to those in it."""
    chosen = [seed]
    pull = {index: score for index, score in enumerate(pair[seed]) if index != seed}
    while len(chosen) < count:
        chosen.append(added := max(pull, key=pull.__getitem__))
        pull = {
            index: score + pair[added][index] for index, score in pull.items() if index != added
        }
    return sorted(chosen)
