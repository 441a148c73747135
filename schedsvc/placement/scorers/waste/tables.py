"""Expected waste, in devices, as a function of what a node has left."""

from functools import lru_cache

import numpy as np

from schedsvc.model.forecast import Appetite
from schedsvc.state.table import Floats, Ints

FINE = 10_000
"""Usable amounts are whole numbers of this many to a device, so that their sums are exact."""
ROW = FINE // 10
TABLE_DEVICES = 8
"""A node with more is taken for several equal nodes."""

_PERCENTS = np.arange(101)
_GIVE_UP = 0.1
_MIN_TASKS_TO_FIT = 30
_FIT_ROUNDS = 150
_WEIGHT_RANGE = (1e-9, 10.0)
"""Weights are clipped to this, so that `_exact_fills` cannot overflow."""
_STRANDING_RATE = 0.2

Fractions = tuple[tuple[int, int], ...]


def _frequencies(fractions: Fractions) -> Floats:
    counts = np.zeros(101)
    for percent, count in fractions:
        counts[percent] = count
    return counts / max(counts.sum(), 1)


def _random_fill_waste(fractions: Fractions) -> Floats:
    """What is left of each remainder once arrivals that happen to fit have filled it."""
    often, worth = _frequencies(fractions), np.ones(101)
    for left in range(1, 100):
        fitting = often[1 : left + 1]
        filled = _GIVE_UP * np.exp(-left / 3) + fitting @ worth[left - 1 :: -1]
        worth[left] = filled / (_GIVE_UP + fitting.sum())
    return -0.03 * np.log(worth)


@lru_cache(maxsize=32)
def usable_table(fractions: Fractions) -> Ints:
    """For each free percent of a device, how much of it is likely to be used."""
    usable: Floats = np.maximum(_PERCENTS / 100 - _random_fill_waste(fractions), 0)
    return np.array(np.rint(usable * FINE), np.int64)


@lru_cache(maxsize=32)
def waste_table(fractions: Fractions) -> Floats:
    """For each free percent, the waste to expect when every size has to go somewhere.

    Ways to fill a device are weighted by how little they leave, and each size gets a weight such
    that those ways use the sizes as often as they arrive. A size that is plentiful and hard to
    pair is then not counted on to close every gap.
    """
    if sum(count for _, count in fractions) < _MIN_TASKS_TO_FIT:
        return _random_fill_waste(fractions)
    sizes = np.array([percent for percent, _ in fractions])
    often, weights = _frequencies(fractions)[sizes], np.full(len(sizes), 0.1)
    tolerance = np.exp(-_PERCENTS / 2)
    for _ in range(_FIT_ROUNDS):
        ways = _exact_fills(sizes, weights)
        worth = np.convolve(ways, tolerance)[:101]
        used = weights * np.convolve(ways, worth)[100 - sizes] / worth[100]
        tasks = used.sum()
        # Small sizes multiply a change of weight a hundredfold, so their steps are kept short.
        scale = worth[100] ** (-0.5 / max(tasks, 100 / (often @ sizes)))
        weights = np.clip(weights * (often * tasks / used) ** 0.4 * scale, *_WEIGHT_RANGE)
    return -0.02 * np.log(np.convolve(_exact_fills(sizes, weights), tolerance)[:101])


def _exact_fills(sizes: Ints, weights: Floats) -> Floats:
    """The weight of all sequences of sizes that add up to each percent: the series 1 / (1 - w)."""
    power = np.zeros(101)
    power[sizes] = weights
    ways = power.copy()
    ways[0] = 1
    # Each round doubles the length of the sequences, and the smallest size makes the longest.
    for _ in range(int(100 // sizes[0]).bit_length() - 1):
        power = np.convolve(power, power)[:101]
        ways += np.convolve(ways, power)[:101]
    return ways


@lru_cache(maxsize=32)
def stranding_table(appetite: Appetite) -> Floats:
    """The devices that will be left idle for want of a resource.

    Rows are usable devices in tenths, and columns are the cells of the resource that are free.
    """
    table = np.zeros((TABLE_DEVICES * FINE // ROW + 2, appetite.cells))
    percents, cells, counts = np.array(appetite.pieces).T
    left = np.arange(appetite.cells) - cells[:, None]
    fitting = (left >= 0) * (counts / counts.sum())[:, None]
    left = np.maximum(left, 0)
    fit = fitting.sum(axis=0)
    stuck = _STRANDING_RATE * np.maximum(1 - fit, 0)
    tenths = np.maximum(percents / 10, 1)
    down = np.ceil(tenths).astype(np.int64)
    upper = (down - tenths)[:, None] * fitting
    lower = fitting - upper
    flat = table.ravel()
    for row in range(1, len(table)):
        below = np.maximum(row - down, 0)[:, None] * appetite.cells + left
        above = np.maximum(row - down + 1, 0)[:, None] * appetite.cells + left
        onward = (lower * flat[below] + upper * flat[above]).sum(axis=0)
        table[row] = (onward + stuck * row / 10) / (fit + stuck)
    return table
