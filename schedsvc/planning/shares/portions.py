"""Divides an amount among siblings.

Each first gets the least of its quota, demand and limit. What is left goes to the highest queue
priority first, and by weight among equals. What one does not want is passed on.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Claimant(NamedTuple):
    """One of the siblings among which an amount is divided."""

    want: int
    quota: int = 0
    weight: int = 1
    priority: int = 0
    used: int = 0


class Portion(NamedTuple):
    """What a claimant is due."""

    amount: int
    open_tie: int = 0
    """An odd unit that it ties for, and that nobody holds yet. Whoever takes it first keeps it."""


def divide(total: int, claimants: Sequence[Claimant], step: int = 1) -> list[Portion]:
    """Those who cannot have all they want get multiples of `step`."""
    guaranteed = [min(each.want, each.quota) for each in claimants]
    if sum(guaranteed) > total:  # Quotas that promise more than there is are met in proportion.
        exact, scale = _fill(total, guaranteed, [each.quota for each in claimants])
        return _rounded(exact, scale, claimants, step)
    shares, left = list(map(Portion, guaranteed)), total - sum(guaranteed)
    for band in _bands(claimants):
        wants = [claimants[at].want - guaranteed[at] for at in band]
        if sum(wants) > left:
            parts, scale = _fill(left, wants, [claimants[at].weight or 1 for at in band])
            exact = [guaranteed[at] * scale + part for at, part in zip(band, parts, strict=True)]
            rounded = _rounded(exact, scale, [claimants[at] for at in band], step)
            for at, share in zip(band, rounded, strict=True):
                shares[at] = share
            break
        for at in band:
            shares[at] = Portion(claimants[at].want)
        left -= sum(wants)
    return shares


def _bands(claimants: Sequence[Claimant]) -> list[list[int]]:
    """The order in which they get what the quotas leave. Those without weight come after their
    equals, and are due nothing unless they outrank somebody."""
    bands: dict[tuple[int, bool], list[int]] = {}
    for at, each in enumerate(claimants):
        bands.setdefault((-each.priority, not each.weight), []).append(at)
    last = max(bands, default=(0, False))
    return [bands[key] for key in sorted(bands) if key != (last[0], True)]


def _fill(total: int, wants: Sequence[int], weights: Sequence[int]) -> tuple[list[int], int]:
    """Divides by weight, giving nobody more than they want. Returns numerators and their scale."""
    takers = [at for at, want in enumerate(wants) if want]
    takers.sort(key=lambda at: (wants[at] << 128) // weights[at])
    scale = sum(weights[at] for at in takers)
    for at in takers:
        if wants[at] * scale > total * weights[at]:
            break
        total, scale = total - wants[at], scale - weights[at]
    return [min(want * scale, total * w) for want, w in zip(wants, weights, strict=True)], scale


def _rounded(
    exact: list[int], scale: int, claimants: Sequence[Claimant], step: int
) -> list[Portion]:
    """By largest remainder. A tie goes to the one that already holds the odd unit."""
    unit = step * scale
    shares = [
        each.want if part == each.want * scale else part // unit * step
        for part, each in zip(exact, claimants, strict=True)
    ]
    remainders = [part - share * scale for part, share in zip(exact, shares, strict=True)]
    ranks = [(-remainders[at], each.used <= shares[at]) for at, each in enumerate(claimants)]
    order, odd_units = sorted(range(len(ranks)), key=ranks.__getitem__), sum(remainders) // unit
    rounded = list(map(Portion, shares))
    for place, at in enumerate(order if odd_units else ()):
        odd = min(step, claimants[at].want - shares[at])
        if place < odd_units:
            rounded[at] = Portion(shares[at] + odd)
        elif ranks[at] == ranks[order[odd_units - 1]] and claimants[at].used <= shares[at]:
            rounded[at] = Portion(shares[at], open_tie=odd)
    return rounded
