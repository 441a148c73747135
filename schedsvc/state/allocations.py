"""Keeps totals and indexes in step with allocations: one at a time, or many at once."""

from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeAlias

from schedsvc.model.allocation import Allocation
from schedsvc.model.base import Steps
from schedsvc.state.allocation_indexes import count_residents, reindex
from schedsvc.state.charges import charge_payer, put_node_state, recharge_claim, state_to_charge
from schedsvc.state.ledger import Ledger
from schedsvc.state.load import Charge, allocation_footprint

if TYPE_CHECKING:
    from immutables import MapMutation

AllocationChange: TypeAlias = tuple[Allocation | None, Allocation | None]

_FOOTPRINT_KEY = attrgetter("task.shape", "devices", "terms", "state", "overdue")
"""All that an allocation's footprint depends on, apart from its node."""
_ALLOCATIONS_PER_STEP = 500


def from_allocation(cluster: Ledger, old: Allocation | None, new: Allocation | None) -> None:
    names = cluster.names.mutate()
    reindex(cluster, names, old, new)
    cluster.names = names.finish()
    if old is not None:
        _charge(cluster, old, -1)
    if new is not None:
        _charge(cluster, new, 1)
    for each in (old, new):
        if each is not None and each.task.shape.claims:
            for key in each.task.shape.claim_keys:
                recharge_claim(cluster, key)


def _charge(cluster: Ledger, allocation: Allocation, sign: int) -> None:
    footprint, name, key = allocation_footprint(allocation), allocation.node, allocation.id
    state = state_to_charge(cluster, name)
    held = state.allocations.set(key, allocation) if sign > 0 else state.allocations.delete(key)
    put_node_state(cluster, name, state.charged([(footprint, sign)], held))
    charge_payer(cluster, footprint, sign)
    count_residents(cluster, allocation.task.shape, [((name, footprint.presence), sign)])


def from_allocations(cluster: Ledger, changes: Iterable[AllocationChange]) -> Steps[None]:
    """`from_allocation` for each of some distinct allocations. Those with equal footprints are
    summed first, so a node or a queue is charged once and not for each."""
    tally, names = _Tally(cluster), cluster.names.mutate()
    for count, (old, new) in enumerate(changes, 1):
        reindex(cluster, names, old, new)
        if old is not None:
            tally.add(old, -1)
        if new is not None:
            tally.add(new, 1)
        if not count % _ALLOCATIONS_PER_STEP:
            yield
    cluster.names = names.finish()
    yield from tally.charge()


class _Tally:
    """Allocations that have come and gone, and are yet to be charged."""

    def __init__(self, cluster: Ledger) -> None:
        self._cluster = cluster
        self._held: dict[str, MapMutation[str, Allocation]] = {}
        """By node: all that it holds now."""
        self._alike: dict[tuple[Any, ...], tuple[Allocation, dict[str, int]]] = {}
        """By footprint: an example, and how many more each node has."""

    def add(self, allocation: Allocation, sign: int) -> None:
        name = allocation.node
        if (held := self._held.get(name)) is None:
            held = self._held[name] = state_to_charge(self._cluster, name).allocations.mutate()
        if sign > 0:
            held[allocation.id] = allocation
        else:
            del held[allocation.id]
        if (alike := self._alike.get(key := _FOOTPRINT_KEY(allocation))) is None:
            self._alike[key] = allocation, {name: sign}
        else:
            alike[1][name] = alike[1].get(name, 0) + sign

    def charge(self) -> Steps[None]:
        cluster, claims = self._cluster, dict[str, None]()
        by_node: defaultdict[str, list[Charge]] = defaultdict(list)
        for example, steps in self._alike.values():
            footprint, shape = allocation_footprint(example), example.task.shape
            if total := sum(steps.values()):
                charge_payer(cluster, footprint, total)
            presence = footprint.presence
            count_residents(cluster, shape, [((name, presence), n) for name, n in steps.items()])
            for name, step in steps.items():
                if step:
                    by_node[name].append((footprint, step))
            if shape.claims:
                claims |= dict.fromkeys(shape.claim_keys)
            yield
        for name, held in self._held.items():
            state = state_to_charge(cluster, name).charged(by_node[name], held.finish())
            put_node_state(cluster, name, state)
            yield
        for key in claims:
            recharge_claim(cluster, key)
            yield
