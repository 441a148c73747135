"""A second relaxation, for gangs with shares: each device is a bin, whichever node has it."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from schedsvc.model.base import Steps
from schedsvc.model.budget import Budget
from schedsvc.planning import capacity_bounds
from schedsvc.planning.gangs.kinds import Part
from schedsvc.planning.gangs.packing import Item, Packing
from schedsvc.state.load import Horizon
from schedsvc.state.table import Mask, NodeTable

_UNITS = 30
_MAX_SLOTS = 2**20


def cards_suffice(
    table: NodeTable, horizon: Horizon, nodes: Mask, parts: Sequence[Part], budget: Budget
) -> Steps[bool]:
    """Whether the devices of these nodes could hold what the parts ask. False is certain."""
    room = capacity_bounds.device_room_on(table, nodes, horizon)
    items, needs = list[Item](), list[int]()
    for need, choices in _needs(table, parts):
        for size, available in choices.items():
            fits = [room[:, axis] // amount for axis, amount in enumerate(size) if amount]
            slots = np.min([np.full(len(room), min(available, _MAX_SLOTS)), *fits], axis=0)
            items.append(Item(size, available, len(needs), slots))
        needs.append(need)
    if not (items and len(room)):
        return not items
    packing = Packing(items, needs, np.arange(len(room)), room)
    return (yield from packing.may_be_possible(budget.part(_UNITS)))


def _needs(table: NodeTable, parts: Sequence[Part]) -> list[tuple[int, dict[tuple[int, int], int]]]:
    """Numbers of pieces of device to place, each with how many there are of each size."""
    certain: Counter[tuple[int, int]] = Counter()
    needs = []
    for part in parts:
        pieces = [capacity_bounds.device_pieces(table, kind[0].task.shape) for kind in part.kinds]
        if len(pieces) == 1 or part.needed == sum(map(len, part.kinds)):
            for kind, own in zip(part.kinds, pieces, strict=True):
                for size, count in own:
                    certain[size] += count * min(len(kind), part.needed)
        elif all(pieces):  # Any of them may be chosen, so each counts for one piece.
            choices: Counter[tuple[int, int]] = Counter()
            for kind, own in zip(part.kinds, pieces, strict=True):
                choices[own[0][0]] += len(kind)
            needs.append((part.needed, dict(choices)))
    return [
        (certain[size], {size: certain[size]}) for size in sorted(certain, reverse=True)
    ] + needs
