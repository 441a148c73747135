"""A gang's problem with all but its numbers left out. What cannot fit here cannot fit at all."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from schedsvc.model.base import Steps
from schedsvc.placement.compiled_task import UNFIT
from schedsvc.placement.traits import ClusterEvent
from schedsvc.planning import capacity_bounds
from schedsvc.planning.gangs.cards import cards_suffice
from schedsvc.planning.gangs.kinds import Kind, Part, likeness_of
from schedsvc.planning.gangs.packing import Item, Packing
from schedsvc.planning.likeness import Likeness
from schedsvc.planning.placer import Placer
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon
from schedsvc.state.table import Ints

_UNITS_PER_PACKING = 2
_NODES_PER_UNIT = 5000


class Problem(NamedTuple):
    """A packing, and the kinds that each of its items stands for."""

    packing: Packing
    kinds: list[list[Kind]]


class _Sort(NamedTuple):
    """Kinds of one part whose numbers are equal."""

    part: int
    size: dict[str, int]
    slots: Ints
    kinds: list[Kind]


class Relaxation:
    """It answers for one state of one draft, and remembers each kind's slots."""

    def __init__(
        self, draft: Draft, placer: Placer, likeness: Likeness, empty: bool = False
    ) -> None:
        """With `empty`, it answers for the same nodes with nothing on them, and with no holds."""
        self._draft, self._placer, self._likeness = draft, placer, likeness
        self._horizon = Horizon.EMPTY if empty else placer.horizon
        self._slots: dict[Hashable, Ints] = {}

    def slots(self, kind: Kind) -> Ints:
        """At most how many of a kind each node could take, whatever other members join it."""
        key = self._likeness.of(kind[0].task.shape), kind[0].terms
        if key not in self._slots:
            self._placer.budget.spend()
            self._slots[key] = self._count_slots(kind)
        return self._slots[key]

    def _count_slots(self, kind: Kind) -> Ints:
        cluster, shape, horizon = self._draft.cluster, kind[0].task.shape, self._horizon
        compiled, empty = self._placer.rules.compiled(shape, horizon), horizon is Horizon.EMPTY
        extra = () if empty else self._placer.checks(self._draft, kind[0])
        # Another member may yet meet its affinity, or even out its spread.
        firm = [
            check
            for check in compiled.checks
            if (traits := check.planning_traits(cluster)).relents_on is not ClusterEvent.ARRIVAL
            and not (empty and traits.reads_other_nodes)
        ]
        if len(firm) == len(compiled.checks):
            fits = compiled.ranking(cluster, extra) > UNFIT
        else:
            fits = np.ones(len(cluster.nodes), np.bool_)
            for check in (*firm, *extra):
                for _, rows in check.failures(cluster):
                    fits &= ~rows
        table = cluster.table()
        slots: Ints = capacity_bounds.slots(table, shape, horizon) * fits
        if (shares := capacity_bounds.share_slots(table, shape, horizon)) is not None:
            np.minimum(slots, shares, out=slots)
        for check in firm:
            for most in check.most_per_node(cluster, self._likeness.shared):
                np.minimum(slots, most, out=slots)
        for key in self._exclusive_levels(kind):
            np.minimum(slots, 1, out=slots, where=~table.label(key).among([None]))
        return slots

    def _exclusive_levels(self, kind: Kind) -> list[str]:
        checks, cluster = self._placer.compiled(kind[0]).checks, self._draft.cluster
        return [key for check in checks for key in check.exclusive_levels(cluster)]

    def problem(self, parts: Sequence[Part], merge: bool = True) -> Steps[Problem | None]:
        """None if it is plainly impossible. `merge` makes one item of kinds with equal numbers."""
        parts, budget = [part for part in parts if part.needed], self._placer.budget
        shapes = (kind[0].task.shape for part in parts for kind in part.kinds)
        has_shares = any(map(capacity_bounds.asks_for_shares, shapes))
        sorts = yield from self._sorts(parts, merge, has_shares)
        usable = np.zeros(len(self._draft.cluster.nodes), np.bool_)
        for sort in sorts:
            usable |= sort.slots > 0
        budget.spend(_UNITS_PER_PACKING + len(sorts) * (1 + len(usable) // _NODES_PER_UNIT))
        if not usable.any():
            return None
        packing = self._packing(sorts, [part.needed for part in parts], np.flatnonzero(usable))
        if packing.is_plainly_impossible():
            return None
        table, horizon = self._draft.cluster.table(), self._horizon
        if has_shares and not (yield from cards_suffice(table, horizon, usable, parts, budget)):
            return None
        return Problem(packing, [sort.kinds for sort in sorts])

    def _sorts(self, parts: Sequence[Part], merge: bool, has_shares: bool) -> Steps[list[_Sort]]:
        kinds = [(index, kind) for index, part in enumerate(parts) for kind in part.kinds]
        claims = Counter(
            key for _, kind in kinds for member in kind[:2] for key in member.task.shape.claim_keys
        )
        sorts: dict[Hashable, _Sort] = {}
        for index, kind in kinds:
            fence, size = parts[index].fence, self._size(kind, claims, has_shares)
            slots = self.slots(kind) * ~fence.rows if fence else self.slots(kind)
            may_merge = merge and not self._exclusive_levels(kind)
            key = (index, *sorted(size.items()), slots.tobytes()) if may_merge else len(sorts)
            sorts.setdefault(key, _Sort(index, size, slots, [])).kinds.append(kind)
            yield
        return list(sorts.values())

    def _packing(self, sorts: Sequence[_Sort], needs: Sequence[int], rows: Ints) -> Packing:
        names = sorted({name for sort in sorts for name in sort.size})
        table, room = self._draft.cluster.table(), np.zeros((len(rows), len(names)), np.int64)
        for axis, name in enumerate(names):
            room[:, axis] = capacity_bounds.free(table, name, self._horizon)[rows]
        items = []
        for part, size, slots, kinds in sorts:
            most = min(self._most(kinds, rows, slots[rows]), needs[part])
            amounts = tuple(size.get(name, 0) for name in names)
            items.append(Item(amounts, most, part, np.minimum(slots[rows], most)))
        return Packing(items, needs, rows, room)

    def _size(self, kind: Kind, claim_users: Counter[str], shares: bool) -> dict[str, int]:
        """A claim counts only if no other member could be the one that allocates it."""
        cluster, shape = self._draft.cluster, kind[0].task.shape
        size = Counter(dict(capacity_bounds.size_of(shape)))
        if shares:
            size.update(dict(capacity_bounds.device_size(cluster.table(), shape)))
        for key in shape.claim_keys:
            claim = cluster.claims.get(key)
            if claim and not claim.node and claim_users[key] == 1:
                size[capacity_bounds.WHOLE_DEVICES] += capacity_bounds.whole_devices(claim.requests)
        return +size

    def _most(self, kinds: list[Kind], rows: Ints, slots: Ints) -> int:
        most = sum(map(len, kinds))
        for key in self._exclusive_levels(kinds[0]):
            label = self._draft.cluster.table().label(key)
            unlabelled = label.among([None])[rows]
            domains = np.unique(label.values[rows][(slots > 0) & ~unlabelled])
            most = min(most, len(domains) + int(slots[unlabelled].sum()))
        return most


def could_fit(draft: Draft, placer: Placer, kinds: Sequence[Kind], needed: int) -> Steps[bool]:
    """A quick test. False is certain."""
    likeness = yield from likeness_of(draft, placer, kinds)
    problem = yield from Relaxation(draft, placer, likeness).problem([Part(kinds, needed)])
    return problem is not None or not needed
