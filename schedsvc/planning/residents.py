"""The work that stays on the nodes, in columns, so that it can be summed and sifted all at once."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from schedsvc.model.allocation import Allocation, State
from schedsvc.model.base import Amounts, Steps
from schedsvc.model.device import DeviceGrant, peak_use
from schedsvc.model.memo import memo
from schedsvc.model.quota_key import device_amounts
from schedsvc.placement.lifecycle import NOT_LAUNCHED
from schedsvc.planning.capacity_bounds import WHOLE_DEVICES
from schedsvc.state.cluster import Cluster
from schedsvc.state.maps import added
from schedsvc.state.node_state import NodeState
from schedsvc.state.rows import NEW
from schedsvc.state.table import Floats, Ints, Mask, NodeTable, View

NEVER_STARTED = 2**62
"""In place of the start time of work that cannot have been launched."""
ALL_DEVICES = "\n"
"""In place of a resource's name: thousandths of devices of any driver."""

_RESIDENTS_PER_STEP = 200
_SPARE_CODES = 1024
_COLUMNS = 8
_HIGHEST_RANK = 2**20
_LAST_NUMBER = re.compile(r"([0-9]{1,7})[^0-9]*$")
_BYTES_PER_RESIDENT = 80
_BYTES_PER_CODE = 150


class Tier(NamedTuple):
    """All that the rules of eviction tell residents apart by, except their ages and gangs."""

    queue: str
    priority: int
    is_evictable: bool
    """It is neither non-preemptible nor already stopping."""
    critical: bool
    never_reclaimed: bool
    manager: str
    names: frozenset[str]
    """The base names of all that it uses, whoever pays for its claims."""


class Resident(NamedTuple):
    """An allocation, with what its queue pays for it."""

    allocation: Allocation
    tier: Tier
    charge: Mapping[str, int]
    """By base name, and under `ALL_DEVICES`. A claim is charged to the user that pays for it."""

    @property
    def start_ms(self) -> int:
        return NEVER_STARTED if self.allocation.state in NOT_LAUNCHED else self.allocation.start_ms

    @property
    def lowness(self) -> int:
        """The lower its rank in a gang, the more. Without a rank, the number in its name counts."""
        task = self.allocation.task
        if not (self.allocation.terms.min_tasks or task.subgroup):
            return 0
        rank = task.rank
        if rank is None:
            rank = int(number[1]) if (number := _LAST_NUMBER.search(task.name)) else 0
        return _HIGHEST_RANK - min(max(rank, 0), _HIGHEST_RANK)


def resident_of(cluster: Cluster, allocation: Allocation) -> Resident:
    shape, terms, paid = allocation.task.shape, allocation.terms, allocation.devices
    unpaid: tuple[DeviceGrant, ...] = ()
    if shape.claims:
        paid = tuple(each for each in paid if not each.claim)
        for key in shape.claim_keys:
            grants = claim.devices if (claim := cluster.claims.get(key)) else ()
            _, payer = next(iter(cluster.claim_payers.get(key) or ()), (0, ""))
            paid, unpaid = (
                (paid + grants, unpaid) if payer == allocation.id else (paid, unpaid + grants)
            )
    charge, names = _charge(shape.resources, paid, unpaid)
    is_evictable = allocation.state is not State.STOPPING and not terms.non_preemptible
    flags = is_evictable, terms.critical, terms.never_reclaimed
    return Resident(
        allocation, _tier(terms.queue, terms.priority, *flags, allocation.manager, names), charge
    )


_tier = memo()(Tier)


@memo()
def _charge(
    resources: Amounts, paid: tuple[DeviceGrant, ...], unpaid: tuple[DeviceGrant, ...]
) -> tuple[Mapping[str, int], frozenset[str]]:
    """Residents that are alike share the answer."""
    charge = added(dict(resources), device_amounts(paid), 1)
    names = frozenset((*charge, *dict(device_amounts(unpaid))))
    if paid:
        charge[ALL_DEVICES] = sum(use.quota_milli for use in peak_use(paid).values())
    return charge, names


def _devices_freed(node: NodeState, allocation: Allocation) -> float:
    """Each of the grants on a device frees an equal part of it. A claim may free all of its own."""
    uses = node.later.devices
    return sum(
        1.0 if grant.claim else 1 / uses[grant.key].grants
        for grant in allocation.devices
        if grant.key in uses
    )


class _Codes:
    """Numbers for the distinct values of a column. A number never changes its value."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self._codes: dict[Any, int] = {}

    def of(self, value: Any) -> int:
        code = self._codes.setdefault(value, len(self.values))
        if code == len(self.values):
            self.values.append(value)
        return code


class Residents:
    """The residents of one state. Those of a node are neighbours in the columns."""

    def __init__(self, view: "_ResidentColumns") -> None:
        self.on_row: Sequence[Sequence[Resident]] = list(view.on_row)
        self.rows: Ints
        self.tier_codes: Ints
        self.gang_codes: Ints
        self.start_ms: Ints
        self.protected_until_ms: Ints
        self.revisions: Ints
        self.lowness: Ints
        (
            self.rows,
            self.tier_codes,
            self.gang_codes,
            self.start_ms,
            self.protected_until_ms,
            self.revisions,
            self.lowness,
            self._size_codes,
        ) = view.values
        self.tiers: Sequence[Tier] = view.tiers.values
        self.gangs: Sequence[tuple[str, str]] = view.gangs.values
        """A workload's name and manager. The first stands for no workload."""
        self._sizes, self._amounts = view.sizes.values, view.amounts
        self.tiers_by_queue: dict[str, list[int]] = {}
        for code in np.flatnonzero(np.bincount(self.tier_codes)).tolist():
            self.tiers_by_queue.setdefault(self.tiers[code].queue, []).append(code)

    @cached_property
    def in_gang(self) -> Mask:
        """Whose workload has other members."""
        is_shared: Mask = np.bincount(self.gang_codes, minlength=1) > 1
        is_shared[0] = False
        return is_shared[self.gang_codes]

    @cached_property
    def gang_tiers(self) -> set[int]:
        return set(np.flatnonzero(np.bincount(self.tier_codes[self.in_gang])).tolist())

    def amounts(self, name: str, among: Ints | slice) -> Floats:
        """What some of the residents are charged, or with `WHOLE_DEVICES` what they could free."""
        known = self._amounts.get(name, np.zeros(0))
        if len(known) < len(self._sizes):
            more = [dict(size).get(name, 0) for size in self._sizes[len(known) :]]
            known = self._amounts[name] = np.concatenate((known, np.array(more, np.float64)))
        amounts: Floats = known[self._size_codes[among]]
        return amounts

    def at(self, index: int) -> Resident:
        row, first = self.rows.item(index), index
        while first and self.rows.item(first - 1) == row:
            first -= 1
        return self.on_row[row][index - first]


class _ResidentColumns(View):
    """Rows that have changed are read again by `residents_of`, which can pause between them."""

    portable = True

    def build(self, table: NodeTable) -> None:
        self.values = np.zeros((_COLUMNS, 0), np.int64)
        self.on_row: list[Sequence[Resident]] = [()] * len(table)
        self.tiers, self.gangs, self.sizes = _Codes(), _Codes(), _Codes()
        self.gangs.of(("", ""))
        self.amounts: dict[str, Floats] = {}
        self.unread = set(range(len(table)))
        self.snapshot: Residents | None = None
        self._table = table

    def update(self, table: NodeTable, rows: Collection[int]) -> None:
        if self._codes() > 2 * self.values.shape[1] + _SPARE_CODES:
            self.build(table)
        self.unread.update(rows)
        self.snapshot = None

    def rearrange(self, table: NodeTable, source: Ints) -> None:
        is_known = (source != NEW) & ~np.isin(source, list(self.unread))
        new_rows = np.full(len(self.on_row), NEW)
        new_rows[source[is_known]] = np.flatnonzero(is_known)
        self.values = self.values.compress(new_rows[self.values[0]] != NEW, axis=1)
        self.values[0] = new_rows[self.values[0]]
        self.on_row = [() if row == NEW else self.on_row[row] for row in source.tolist()]
        self.unread = set(np.flatnonzero(~is_known).tolist())
        self.snapshot, self._table = None, table

    def copy(self) -> "_ResidentColumns":
        twin = super().copy()
        twin.unread = set(self.unread)
        return twin

    def nbytes(self) -> int:
        return (
            self.values.nbytes
            + _BYTES_PER_RESIDENT * len(self.values[0])
            + _BYTES_PER_CODE * self._codes()
        )

    def _codes(self) -> int:
        return max(len(codes.values) for codes in (self.tiers, self.gangs, self.sizes))

    def read_some(self) -> None:
        table, entries = self._table, list[tuple[int, ...]]()
        outdated = np.zeros(len(table), np.bool_)
        while self.unread and len(entries) < _RESIDENTS_PER_STEP:
            row = self.unread.pop()
            outdated[row] = True
            entries += self._read(cast(Cluster, table.cluster), row, table.states[row])
        kept = self.values.compress(~outdated[self.values[0]], axis=1)
        self.values = np.hstack((kept, np.array(entries, np.int64).reshape(-1, _COLUMNS).T))

    def _read(self, cluster: Cluster, row: int, node: NodeState) -> list[tuple[int, ...]]:
        known = {each.allocation.id: each for each in self.on_row[row]}
        residents, entries = [], list[tuple[int, ...]]()
        for key, allocation in sorted(node.allocations.items()):
            if allocation.state is State.STOPPING:
                continue
            each = known.get(key)
            if each is None or each.allocation is not allocation or allocation.task.shape.claims:
                each = resident_of(cluster, allocation)
            residents.append(each)
            size = (*each.charge.items(), (WHOLE_DEVICES, _devices_freed(node, allocation)))
            workload = allocation.workload
            entries.append(
                (
                    row,
                    self.tiers.of(each.tier),
                    self.gangs.of((workload, allocation.manager)) if workload else 0,
                    each.start_ms,
                    allocation.protected_until_ms,
                    allocation.revision,
                    each.lowness,
                    self.sizes.of(size),
                )
            )
        self.on_row[row] = residents
        return entries

    def content(self) -> list[Any]:
        while self.unread:
            self.read_some()
        tiers, gangs, sizes = self.tiers.values, self.gangs.values, self.sizes.values
        entries = [
            (row, tiers[tier], gangs[gang], *times, sizes[size])
            for row, tier, gang, *times, size in self.values.T.tolist()
        ]
        return [sorted(entries, key=lambda entry: entry[0]), [list(e) for e in self.on_row]]


def residents_of(cluster: Cluster) -> Steps[Residents]:
    while (view := cluster.table().view("residents", _ResidentColumns)).unread:
        view.read_some()
        yield
    view.snapshot = view.snapshot or Residents(view)
    return view.snapshot
