"""Where waiting work could run, what it would be charged there, and what it lacks.

This is the one place where planners turn a compiled task into the amounts that quotas count.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from schedsvc.model.base import Amounts, Steps
from schedsvc.model.device import WHOLE
from schedsvc.model.memo import MIB, cache_budget, weight
from schedsvc.model.quota_key import device_amounts, model_key
from schedsvc.model.rejection import Rejection, Remedy
from schedsvc.model.task import Shape
from schedsvc.placement.compiled_task import UNFIT, CompiledTask
from schedsvc.placement.devices.network import networked_nodes
from schedsvc.placement.plugin import Check
from schedsvc.placement.rules import Rules
from schedsvc.placement.traits import OF_ROOM, ClusterEvent
from schedsvc.planning import capacity_bounds
from schedsvc.planning.capacity_bounds import WHOLE_DEVICES
from schedsvc.state.cluster import Cluster
from schedsvc.state.ledger import Ledger
from schedsvc.state.load import Horizon
from schedsvc.state.maps import added
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Floats, Mask, NodeTable, View

Shapes: TypeAlias = Sequence[tuple[Shape, int]]
"""So many tasks of each shape."""

_A_LITTLE = 1e-6
_BYTES_PER_REACH = 600
_MAX_REACH_BYTES = 16 * MIB


class Price(NamedTuple):
    """What tasks of one shape would be charged, by base name."""

    each: Amounts = ()
    claims: tuple[tuple[str, Amounts], ...] = ()
    """By claim that nobody pays for yet. Each is charged once, however many tasks use it."""
    drivers: frozenset[str] = frozenset()

    def names(self) -> set[str]:
        """The resources and drivers, without the models."""
        models = tuple(model_key(driver, "") for driver in self.drivers)
        amounts = (self.each, *(amounts for _, amounts in self.claims))
        return {name for each in amounts for name, _ in each if not name.startswith(models)}

    def least(self, shape: Shape) -> "Price":
        """The part that it pays on any node: no model, and no device but whole ones."""
        whole = dict(capacity_bounds.size_of(shape)).get(WHOLE_DEVICES, 0) * WHOLE
        drivers = self.drivers if whole and len(self.drivers) == 1 else ()
        # A device may be a partition, and then the price is that of the smallest.
        devices = [(driver, min(whole, dict(self.each).get(driver, 0))) for driver in drivers]
        return Price((*shape.resources, *devices))


class ShapeReach(NamedTuple):
    """What the fleet would be to tasks of one shape if it were empty."""

    rows: Mask
    bits: int
    """The same rows, for a quick test of overlap."""
    price: Price
    """On the first of those nodes. A task that fits no node asks for nothing."""


def total_of(prices: Iterable[tuple[Price, int]]) -> Counter[str]:
    total: Counter[str] = Counter()
    claims: dict[str, Amounts] = {}
    for price, count in prices:
        for name, amount in price.each:
            total[name] += amount * count
        if price.claims:
            claims.update(price.claims)
    for amounts in claims.values():
        total.update(dict(amounts))
    return total


def could_pass(cluster: Cluster, checks: Iterable[Check]) -> Mask:
    """The rows that these checks accept, or reject only for what an eviction could mend."""
    rows = np.ones(len(cluster.nodes), np.bool_)
    for check in checks:
        for rejection, mask in check.failures(cluster):
            if rejection.remedy is not Remedy.EVICTION:
                rows &= ~mask
    return rows


def price_on(cluster: Cluster, rules: Rules, shape: Shape, node: NodeState) -> Price:
    check = rules.compiled(shape, Horizon.EMPTY).devices
    grants = check.choose(cluster, node, (), ()) if check else ()
    if isinstance(grants, Rejection) or not grants:
        return Price(shape.resources)

    def amounts(claim: str, resources: Amounts = ()) -> Amounts:
        own = device_amounts([each for each in grants if each.claim == claim])
        return tuple(sorted(added(dict(resources), own, 1).items()))

    claims = zip(shape.claims, shape.claim_keys, strict=True)
    unpaid = tuple((key, amounts(name)) for name, key in claims if key not in cluster.claim_payers)
    return Price(amounts("", shape.resources), unpaid, frozenset(each.driver for each in grants))


def least_charge_on(
    cluster: Cluster, rules: Rules, shape: Shape, node: NodeState, count: int
) -> Counter[str]:
    """For so many tasks. It is exact unless the node has devices of several kinds."""
    price = price_on(cluster, rules, shape, node)
    kinds = {(key[0], each.model, each.memory_bytes) for key, each in node.devices().items()}
    is_exact = len(kinds) <= len(price.drivers)
    return total_of([(price if is_exact else price.least(shape), count)])


def _reach(cluster: Cluster, rules: Rules, shape: Shape, rows: Mask, bits: int) -> ShapeReach:
    if not bits:
        return ShapeReach(rows, 0, Price())
    first = cluster.table().states[int(rows.argmax())]
    return ShapeReach(rows, bits, price_on(cluster, rules, shape, first))


def bits_of(rows: Mask) -> int:
    return int.from_bytes(np.packbits(rows).tobytes(), "little")


class _LastingReach(NamedTuple):
    """A shape's reach, as far as the checks go that read nothing but what nodes report."""

    rows: Mask
    changing: Sequence[Check]
    """Its other checks."""
    whole: ShapeReach | None
    """If it has no others."""


class _Reaches(View):
    """Every pass asks about every shape that waits, so these are kept small: most share rows."""

    static = True

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._known: dict[Shape, _LastingReach] = {}

    def inputs(self, cluster: Ledger) -> object:
        return cluster.definitions()

    def build(self, table: NodeTable) -> None:
        self._table, self._known, self._bytes = table, {}, 0
        self._rows: dict[int, tuple[Mask, int]] = {}

    def of(self, shape: Shape) -> _LastingReach:
        if (known := self._known.get(shape)) is None:
            if self._bytes > min(_MAX_REACH_BYTES, cache_budget.max_bytes):
                self._known, self._rows, self._bytes = {}, {}, 0
            known = self._known[shape] = self._work_out(shape)
            self._bytes += _BYTES_PER_REACH + weight(shape)
        return known

    def _work_out(self, shape: Shape) -> _LastingReach:
        cluster, lasting, changing = (
            cast(Cluster, self._table.cluster),
            list[Check](),
            list[Check](),
        )
        for check in self._rules.compiled(shape, Horizon.EMPTY).checks:
            traits = check.planning_traits(cluster)
            # An empty node's room is a fact too.
            is_lasting = traits.relents_on is ClusterEvent.FACTS or (
                check.local and traits == OF_ROOM
            )
            (lasting if is_lasting else changing).append(check)
        rows = could_pass(cluster, lasting)
        if (bits := bits_of(rows)) not in self._rows:
            self._rows[bits] = rows, bits
            self._bytes += 2 * rows.nbytes
        rows, bits = self._rows[bits]
        whole = None if changing else _reach(cluster, self._rules, shape, rows, bits)
        return _LastingReach(rows, changing or (), whole)

    def nbytes(self) -> int:
        return self._bytes

    def content(self) -> list[Any]:
        """The shapes whose reach is wrong, of which a fresh view has none."""
        known = list(self._known.items())
        return [shape for shape, kept in known if _gist(kept) != _gist(self._work_out(shape))]


def _gist(reach: _LastingReach) -> object:
    return bits_of(reach.rows), reach.whole and reach.whole.price


def reach_of(cluster: Cluster, rules: Rules, shape: Shape) -> ShapeReach:
    rows, changing, whole = (
        cluster.table().view(("reach", rules), lambda: _Reaches(rules)).of(shape)
    )
    if whole:
        return whole
    rows = rows & could_pass(cluster, changing)
    return _reach(cluster, rules, shape, rows, bits_of(rows))


def deficits(cluster: Cluster, compiled: CompiledTask) -> Iterator[tuple[str, Floats]]:
    """By resource, or `WHOLE_DEVICES`: the least that each node must free for one task."""
    table, size = cluster.table(), dict(capacity_bounds.size_of(compiled.shape))
    for name, amount in size.items():
        if name != WHOLE_DEVICES:
            free = capacity_bounds.free(table, name, Horizon.LATER)
            yield name, np.maximum(amount - free, 0).astype(np.float64)
    if compiled.devices:
        short = np.zeros(len(table), np.bool_)
        for _, mask in compiled.devices.failures(cluster):
            short |= mask
        if not compiled.devices.local:
            short &= ~networked_nodes(table)  # The holders may be on other nodes.
        idle = capacity_bounds.free(table, WHOLE_DEVICES, Horizon.LATER)
        yield WHOLE_DEVICES, np.maximum(size.get(WHOLE_DEVICES, 0) - idle, short * _A_LITTLE)


def has_fixed_size(compiled: CompiledTask) -> bool:
    """Whether room for several tasks is several times the room for one. Shares are not so."""
    shape = compiled.shape
    is_whole = WHOLE_DEVICES in dict(capacity_bounds.size_of(shape))
    return not compiled.devices or (is_whole and not capacity_bounds.asks_for_shares(shape))


def free_slots(cluster: Cluster, rules: Rules, shape: Shape) -> int:
    """At most how many such tasks have room once stopping work has left."""
    slots = capacity_bounds.slots(cluster.table(), shape, Horizon.LATER)
    if not slots.any():
        return 0
    if (shares := capacity_bounds.share_slots(cluster.table(), shape, Horizon.LATER)) is not None:
        slots = np.minimum(slots, shares)
    return int(slots[rules.compiled(shape, Horizon.LATER).ranking(cluster) > UNFIT].sum())


def lacking_names(cluster: Cluster, rules: Rules, shapes: Shapes) -> Steps[set[str]]:
    """The resources and drivers that keep these tasks out, among the nodes that they can use.

    They are those of which too little is free even by itself. If there is enough of each, though
    not side by side, they are all that some node is short of.
    """
    everywhere, somewhere, used = set[str](), set[str](), set[str]()
    for shape, count in shapes:
        reach, size = reach_of(cluster, rules, shape), dict(capacity_bounds.size_of(shape))
        used |= (priced := reach.price.names())
        for name, deficit in deficits(cluster, rules.compiled(shape, Horizon.LATER)):
            names = priced & (reach.price.drivers if name == WHOLE_DEVICES else {name})
            ample = reach.rows & (deficit == 0)
            free = capacity_bounds.free(cluster.table(), name, Horizon.LATER)[ample]
            if not len(free) or (name in size and sum((free // size[name]).tolist()) < count):
                everywhere |= names
            if (ample != reach.rows).any():
                somewhere |= names
        yield
    return everywhere or somewhere or used


def with_models(charge: Mapping[str, int], supply: Iterable[str]) -> Iterator[Mapping[str, int]]:
    """The charge as it is, and as it would be if its devices were all of each other model."""
    yield charge
    for name in supply:
        driver, colon, _ = name.partition(":")
        if colon and driver in charge and name not in charge:
            others = {k: n for k, n in charge.items() if not k.startswith(model_key(driver, ""))}
            yield others | {name: charge[driver]}
