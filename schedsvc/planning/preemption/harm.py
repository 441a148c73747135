"""Which of two sets of victims is better.

Sets are compared by the highest `Grade` among their victims, and then by their *harm*: a sum over
the victims. Harm has several parts, and an earlier one outweighs any amount of the later ones. They
are packed into one integer, so that sums, rates and bounds are plain arithmetic.
"""

import enum
from collections.abc import Iterable
from typing import NamedTuple

from schedsvc.planning.residents import ALL_DEVICES, Resident

_BITS = 160
"""More than any part can reach: an amount, times a runtime, times a number of tasks."""


class HarmPart(enum.IntEnum):
    """The parts of harm, the weightiest first."""

    DEVICES = 0
    CPU = 1
    MEMORY = 2
    SPREAD = 3
    """How many levels above its preferred one the work's domain is."""
    GRADES = 4
    """The victims' grades, weighted by their sizes. It spares the higher of mixed priorities."""
    WORK_LOST = 5
    TASKS = 6
    LOW_RANKS = 7

    @property
    def unit(self) -> int:
        return 1 << _BITS * (len(HarmPart) - 1 - self)


CAPACITY_NAMES = (ALL_DEVICES, "cpu", "memory")
UNBOUNDED = 1 << _BITS * len(HarmPart)
_MEMORY_UNIT = HarmPart.MEMORY.unit


class Grade(NamedTuple):
    """How reluctantly a victim is taken. Lower goes first."""

    standing: int
    """Its queue's place in the order, from 1: the furthest over its share. A move has 0."""
    seniority: int
    """Twice its priority's place among those of its queue, and one more if it is a minimum."""

    @property
    def rank(self) -> int:
        return (self.standing << 20) + self.seniority


def packed(parts: Iterable[int]) -> int:
    harm = 0
    for part in parts:
        harm = (harm << _BITS) + part
    return harm


def harm_of(resident: Resident, rank: int, now_ms: int) -> int:
    devices, cpu, memory = map(resident.charge.get, CAPACITY_NAMES, (0, 0, 0))
    size, runtime_ms = devices or cpu or 1, max(now_ms - resident.start_ms, 0)
    return packed((devices, cpu, memory, 0, rank * size, runtime_ms * size, 1, resident.lowness))


def capacity_in(harm: int) -> int:
    """Only the capacity that is stopped, still in the order of harm."""
    return harm // _MEMORY_UNIT
