"""For all nodes at once: how much room victims could make there, and the least harm it would do."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from schedsvc.model.quota_key import parts_of
from schedsvc.model.task import Shape
from schedsvc.placement.quota import Bound
from schedsvc.planning import capacity_bounds, demand
from schedsvc.planning.preemption.candidates import Candidates
from schedsvc.planning.preemption.harm import CAPACITY_NAMES, Grade, HarmPart, packed
from schedsvc.planning.preemption.rights import Leeway
from schedsvc.planning.preemption.victims import VictimSet
from schedsvc.planning.residents import Resident
from schedsvc.state.load import Horizon
from schedsvc.state.table import Floats, Ints, Mask

_ROUNDING = 1e-13
"""More than the relative error of the few operations that a bound takes."""
_MAX_TASKS_PER_NODE = 2**20


class Prospect(NamedTuple):
    """What the nodes could offer to tasks of one shape."""

    most: Ints
    """By row: at most how many it could take, with all its candidates gone."""
    rows: Ints
    """Those that could take any, the least harm first."""
    least: Floats
    """By part of harm and row: no way to make room there does less for each task."""

    def within(self, rows: Mask) -> "Prospect":
        return Prospect(self.most * rows, self.rows[rows[self.rows]], self.least)

    def floor(self, row: int) -> int:
        return packed(map(int, self.least[:, row].tolist()))


class Payers(NamedTuple):
    """The candidates whose eviction would bring a queue back under one of its limits."""

    positions: Ints
    """Into the residents, the least harm for what they give first."""
    total: int
    floor: int
    """The least harm with which they could."""


class Bounds:
    """Of the candidates under one ceiling. Make it before any trial is begun."""

    def __init__(self, candidates: Candidates, ceiling: Grade) -> None:
        self._candidates, self._residents = candidates, candidates.residents
        self._cluster = candidates.rights.cluster
        self._columns = candidates.columns.under(ceiling)
        self._index = self._columns.positions
        self._rows = self._residents.rows[self._index]
        self._gives: dict[str, Floats] = {}
        self._payers: dict[tuple[str, str, str, int], Payers] = {}

    def _amounts(self, name: str) -> Floats:
        if name not in self._gives:
            self._gives[name] = self._residents.amounts(name, self._index)
        return self._gives[name]

    def _by_row(self, amounts: Floats | None) -> Floats:
        return np.bincount(self._rows, amounts, len(self._cluster.nodes)).astype(np.float64)

    @cached_property
    def _harm(self) -> Floats:
        """By part and candidate: what `harm_of` gives, or less."""
        columns, harm = self._columns, np.zeros((len(HarmPart), len(self._index)))
        for part, name in enumerate(CAPACITY_NAMES):
            harm[part] = self._amounts(name)
        size = np.maximum(
            np.where(harm[HarmPart.DEVICES], harm[HarmPart.DEVICES], harm[HarmPart.CPU]), 1
        )
        harm[HarmPart.GRADES] = Grade(columns.standing, columns.seniority).rank * size  # type: ignore[arg-type]
        started_ms = self._residents.start_ms[self._index]
        harm[HarmPart.WORK_LOST] = np.maximum(self._candidates.rights.now_ms - started_ms, 0) * size
        harm[HarmPart.TASKS] = 1
        harm[HarmPart.LOW_RANKS] = self._residents.lowness[self._index]
        return harm

    @cached_property
    def _harm_with_gangs(self) -> Floats:
        """The same, with that of the candidates that must go with each."""
        gangs = self._columns.gang
        if not gangs.any():
            return self._harm
        totals = np.array([np.bincount(gangs, part)[gangs] for part in self._harm])
        return np.where(gangs > 0, totals, self._harm)

    def rows_with_candidates(self) -> list[int]:
        rows: list[int] = np.flatnonzero(np.bincount(self._rows)).tolist()
        return rows

    def most(self, shape: Shape, rows: Mask) -> Ints:
        """At most how many tasks each of these nodes could take."""
        table, most = self._cluster.table(), np.where(rows, float(_MAX_TASKS_PER_NODE), 0)
        np.minimum(most, capacity_bounds.slots(table, shape, Horizon.EMPTY), out=most)
        for name, amount in capacity_bounds.size_of(shape):
            room = capacity_bounds.free(table, name, Horizon.LATER) + self._by_row(
                self._amounts(name)
            )
            np.minimum(most, room * (1 + _ROUNDING) // amount, out=most)
        return most.astype(np.int64)

    def prospect(self, shape: Shape, rows: Mask, one_by_one: bool, reaches_far: bool) -> Prospect:
        """`one_by_one` says that no node will be asked for several tasks at once, and
        `reaches_far` that victims on other nodes could help."""
        compiled = self._candidates.rights.shares.rules.compiled(shape, Horizon.LATER)
        most = self.most(shape, rows)
        usable = most > 0 if reaches_far else (most > 0) & (self._by_row(None) > 0)
        single = np.full(len(most), True) if one_by_one else most <= 1
        least = np.zeros((len(HarmPart), len(most)))
        for name, deficit in list(demand.deficits(self._cluster, compiled)):
            if (short := usable & (deficit > 0)).any():
                usable &= ~short | (self._by_row(self._amounts(name)) > 0)
                self._raise(least, self._amounts(name), deficit, short, single)
        if (
            len(self._index)
            and (unexplained := usable & single & (least[HarmPart.TASKS] == 0)).any()
        ):
            least[:, unexplained] = self._harm_with_gangs.min(axis=1, keepdims=True)
        chosen = np.flatnonzero(usable)
        least = np.where(
            single, np.ceil(least * (1 - _ROUNDING)), np.floor(least * (1 + _ROUNDING))
        )
        keys = [part for part in least[::-1].take(chosen, axis=1) if part.any() and np.ptp(part)]
        return Prospect(most, chosen[np.lexsort(keys)] if keys else chosen, least)

    def _raise(
        self, least: Floats, gives: Floats, deficit: Floats, short: Mask, single: Mask
    ) -> None:
        """Raises the bounds of the rows that are short of one resource."""
        givers = np.flatnonzero((gives > 0) & short[self._rows])
        if not len(givers):
            return
        rows, gives, harm = self._rows[givers], gives[givers], self._harm.take(givers, axis=1)
        starts = np.flatnonzero(np.diff(rows, prepend=-1))
        rows, rates = rows[starts], harm / gives
        # What is needed costs at least the best rate. What can be spared saves at most the worst.
        bound = np.minimum.reduceat(rates, starts, axis=1) * deficit[rows]
        surplus = np.add.reduceat(gives, starts) - deficit[rows]
        saved = np.maximum.reduceat(rates, starts, axis=1) * surplus * (1 + _ROUNDING)
        np.maximum(bound, np.add.reduceat(harm, starts, axis=1) - saved, out=bound)
        if single[rows].any():
            whole = self._harm_with_gangs.take(givers, axis=1)
            np.maximum(bound, np.minimum.reduceat(whole, starts, axis=1) * single[rows], out=bound)
        least[:, rows] = np.maximum(least[:, rows], bound)

    def strain(self, taken: VictimSet, leeway: Leeway) -> Floats:
        """By row: the parts that its candidates are of what their sides have left to give."""
        residents, rights = self._residents, self._candidates.rights
        weights: defaultdict[str, Floats] = defaultdict(lambda: np.zeros(len(residents.tiers)))
        for queue, codes in residents.tiers_by_queue.items():
            if queue != rights.work.terms.queue:
                for key, left in rights.left_to_give(queue, taken, leeway):
                    weights[key][codes] += 1 / max(left, 1)
        codes_here, strain = residents.tier_codes[self._index], np.zeros(len(self._index))
        for key, by_tier in sorted(weights.items()):
            strain += sum(map(self._amounts, parts_of(key))) * by_tier[codes_here]
        return self._by_row(strain)

    def payers(self, bound: Bound, excess: int) -> Payers:
        key = bound.queue, bound.key, bound.user, excess
        if key not in self._payers:
            self._payers[key] = self._find_payers(bound, excess)
        return self._payers[key]

    def _find_payers(self, bound: Bound, excess: int) -> Payers:
        residents, tree = self._residents, self._candidates.rights.tree
        below = np.zeros(len(residents.tiers), np.bool_)
        for queue, codes in residents.tiers_by_queue.items():
            below[codes] = bound.queue in tree.path(queue)
        gives = sum(map(self._amounts, parts_of(bound.key)), np.zeros(len(self._index)))
        chosen = np.flatnonzero((gives > 0) & below[residents.tier_codes[self._index]])
        if bound.user:
            users = [residents.at(at).allocation.terms.user for at in self._index[chosen].tolist()]
            chosen = chosen[np.array([user == bound.user for user in users], np.bool_)]
        gives = np.minimum(gives[chosen], excess)
        rates = self._harm_with_gangs.take(chosen, axis=1) / gives
        order = np.lexsort((self._rows[chosen], *rates[::-1]))
        chosen, gives = chosen[order], gives[order]
        needed = np.cumsum(gives) - gives < excess
        floor = packed(map(int, self._harm.take(chosen[needed], axis=1).sum(axis=1).tolist()))
        is_exact = gives[needed].sum() == excess and not self._columns.gang[chosen].any()
        return Payers(self._index[chosen], int(gives.sum()), floor if is_exact else 0)

    def residents(self, payers: Payers) -> Iterator[Resident]:
        return map(self._residents.at, map(int, payers.positions))
