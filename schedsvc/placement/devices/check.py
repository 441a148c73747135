"""The devices plugin."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from schedsvc.model.allocation import Allocation
from schedsvc.model.cards import DeviceLists
from schedsvc.model.device import ANY_NODE, DeviceGrant, DeviceKey, DeviceUse
from schedsvc.model.memo import memo
from schedsvc.model.nomination import ANYTHING, Obstacle
from schedsvc.model.rejection import Rejection
from schedsvc.model.task import Shape
from schedsvc.placement.devices.asks import offer_of
from schedsvc.placement.devices.choice import device_order
from schedsvc.placement.devices.claims import (
    Needs,
    allocated_elsewhere,
    is_within_reach,
    needs_of,
    uses_beside,
    with_claims,
    without_vacancy,
)
from schedsvc.placement.devices.demand import Demand, class_names
from schedsvc.placement.devices.named import Named
from schedsvc.placement.devices.network import (
    networked,
    networked_nodes,
    users_elsewhere,
    with_network,
)
from schedsvc.placement.devices.reasons import NAMED_MISMATCH, NAMED_NOT_FOUND
from schedsvc.placement.devices.shortfalls import DeviceShortfalls
from schedsvc.placement.devices.verdict import DeviceFit
from schedsvc.placement.plugin import Check, Failures, Score
from schedsvc.placement.shortfall import Lack
from schedsvc.placement.traits import OF_NODE_FACTS, OF_ROOM, Traits
from schedsvc.state.cluster import Cluster
from schedsvc.state.device_room import inventory
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Classes, Mask, NodeTable


class DeviceCheck(Check):
    """The horizon decides which allocations count. An empty node's devices count as healthy."""

    may_look_node_up = False

    def __init__(self, shape: Shape, horizon: Horizon) -> None:
        self._shape, self._horizon = shape, horizon
        self.local = not shape.claims

    def inputs(self, cluster: Cluster) -> object:
        return [cluster.device_classes.get(name) for name in class_names(self._shape.devices, ())]

    def planning_traits(self, cluster: Cluster) -> Traits:
        if self.local and self._horizon is Horizon.EMPTY:
            return OF_NODE_FACTS
        return OF_ROOM._replace(reads_other_nodes=not self.local)

    def shortfalls(self, cluster: Cluster, node: NodeState, count: int) -> Iterable[Lack]:
        needs = needs_of(cluster, self._shape)
        if isinstance(needs, Rejection):
            return ()
        return DeviceShortfalls(node).of(needs.demand, 1 if self._shape.claims else count)

    def unusable(self, cluster: Cluster, driver: str) -> Classes[frozenset[DeviceKey]]:
        """The nodes, by those of one driver's devices that the task could never get."""
        needs = needs_of(cluster, self._shape)
        assert not isinstance(needs, Rejection)
        read = partial(_unusable, needs.demand, driver)
        return cluster.table().classes(("unusable", needs.demand, driver), read, static=True)

    def obstacle(self, cluster: Cluster, node: NodeState) -> Obstacle:
        if self._shape.claims and networked(node.node.device_lists):
            return ANYTHING
        return Obstacle(node=node.name)  # A waiting task's claims are allocated on its node.

    def in_the_way(self, cluster: Cluster, node: NodeState) -> Iterable[Allocation]:
        residents = node.allocations.values()
        holders = [each for each in residents if each.devices or each.task.shape.claims]
        return [*holders, *users_elsewhere(cluster, node)] if self._shape.claims else holders

    def precheck(self, cluster: Cluster) -> Rejection | None:
        needs = needs_of(cluster, self._shape)
        if isinstance(needs, Rejection):
            return needs
        return without_vacancy(cluster, needs.held, self._horizon)

    def candidates(self, cluster: Cluster) -> frozenset[str] | None:
        claims = map(cluster.claims.get, self._shape.claim_keys)
        pins = frozenset(claim.node for claim in claims if claim and claim.node) - {ANY_NODE}
        return frozenset() if len(pins) > 1 else pins or None

    def reject(self, cluster: Cluster, node: NodeState) -> Rejection | None:
        needs = needs_of(cluster, self._shape)
        if isinstance(needs, Rejection):
            return needs
        attempt = self._attempt(cluster, node, needs)
        return attempt if isinstance(attempt, Rejection) else attempt.rejection()

    def choose(
        self,
        cluster: Cluster,
        node: NodeState,
        named: tuple[DeviceGrant, ...],
        scores: Sequence[Score],
    ) -> tuple[DeviceGrant, ...] | Rejection:
        """The grants for the task and all its claims; exactly the `named` devices, if any.

        The devices that an allocated claim holds need not be named.
        """
        needs = needs_of(cluster, self._shape)
        if isinstance(needs, Rejection):
            return needs
        attempt = self._attempt(cluster, node, needs)
        if isinstance(attempt, Rejection):
            return attempt
        naming = Named(named, needs.demand, needs.claim_names, needs.held_grants) if named else None
        if naming and (rejection := _misnamed(naming, needs.demand, node.node.device_lists)):
            return rejection
        order = device_order(self._shape.device_policy, scores, cluster, node)
        picks = attempt.picks(naming, order)
        return picks if isinstance(picks, Rejection) else needs.grants(picks)

    def choices(
        self,
        cluster: Cluster,
        node: NodeState,
        scores: Sequence[Score],
        rivals: Iterable["DeviceCheck"],
    ) -> Iterator[tuple[DeviceGrant, ...]]:
        """Each set of grants that leaves other room for the rivals, the preferred one first.

        It raises `BudgetSpentError` if there are too many to list.
        """
        needs = needs_of(cluster, self._shape)
        fit = needs if isinstance(needs, Rejection) else self._attempt(cluster, node, needs)
        if isinstance(needs, Rejection) or isinstance(fit, Rejection):
            return iter(())
        wants = (needs_of(cluster, rival._shape) for rival in rivals)
        demands = list({each.demand for each in wants if not isinstance(each, Rejection)})
        order = device_order(self._shape.device_policy, scores, cluster, node)
        return map(needs.grants, fit.every_way(order, demands))

    @property
    def choice_matters(self) -> bool:
        """Whether a poor choice of devices could leave room for fewer tasks of this shape."""
        if self._shape.claims or len(self._shape.devices) != 1:
            return True
        [request] = self._shape.devices
        return bool(request.first_available or (request.share and request.count != 1))

    def failures(self, cluster: Cluster) -> Failures:
        table, needs = cluster.table(), needs_of(cluster, self._shape)
        if isinstance(needs, Rejection):
            yield needs, np.ones(len(table), np.bool_)
        elif needs.held:
            homes = [claim.node for claim in needs.held if claim.node != ANY_NODE]
            rows = table.named(homes[:1]) if homes else networked_nodes(table)
            pin = next(each for each in needs.held if not homes or each.node == homes[0])
            yield allocated_elsewhere(pin), ~rows
            yield from self._failures_one_by_one(cluster, rows)
        elif self.local or not (rows := networked_nodes(table)).any():
            yield from self._failures_of_like_nodes(table, needs.demand)
        else:
            for rejection, mask in self._failures_of_like_nodes(table, needs.demand):
                yield rejection, mask & ~rows
            yield from self._failures_one_by_one(cluster, rows)

    def _failures_of_like_nodes(self, table: NodeTable, demand: Demand) -> Failures:
        verdicts = table.classes(
            ("device verdicts", demand, self._horizon),
            partial(_general_verdict, demand, self._horizon),
            static=self._horizon is Horizon.EMPTY,
        )
        for code, rejection in enumerate(verdicts.distinct):
            if rejection:
                yield rejection, verdicts.values == code

    def _failures_one_by_one(self, cluster: Cluster, rows: Mask) -> Failures:
        table, refused = cluster.table(), dict[Rejection, list[str]]()
        for row in np.flatnonzero(rows).tolist():
            if rejection := self.reject(cluster, table.states[row]):
                refused.setdefault(rejection.general(), []).append(table.names[row])
        return [(rejection, table.named(names)) for rejection, names in refused.items()]

    def _attempt(self, cluster: Cluster, node: NodeState, needs: Needs) -> DeviceFit | Rejection:
        lists, empty = node.node.device_lists, self._horizon is Horizon.EMPTY
        if not self.local:
            node = with_network(cluster, node)
        if not needs.held:
            return DeviceFit(needs.demand, lists, node.loads[self._horizon].devices, {}, empty)
        for claim in needs.held:
            if not is_within_reach(claim, node):
                return allocated_elsewhere(claim)
        if rejection := without_vacancy(cluster, needs.held, self._horizon):
            return rejection
        uses = uses_beside(cluster, node, needs.held, self._horizon)
        if isinstance(uses, Rejection):
            return uses
        return DeviceFit(needs.demand, lists, uses, with_claims({}, needs.held), empty)


def _unusable(demand: Demand, driver: str, node: NodeState) -> frozenset[DeviceKey]:
    lists = node.node.device_lists
    offers = (offer_of(option.ask, lists).candidates.values() for option in demand.options)
    usable = {each.key for offer in offers for each in offer if not each.device.unhealthy}
    return frozenset(key for key in inventory(lists) if key[0] == driver and key not in usable)


def _general_verdict(demand: Demand, horizon: Horizon, node: NodeState) -> Rejection | None:
    uses = frozenset(node.loads[horizon].devices.items())
    return _verdict_of_like_nodes(demand, node.node.device_lists, uses, horizon is Horizon.EMPTY)


@memo(8)
def _verdict_of_like_nodes(
    demand: Demand, lists: DeviceLists, uses: frozenset[tuple[DeviceKey, DeviceUse]], empty: bool
) -> Rejection | None:
    rejection = DeviceFit(demand, lists, dict(uses), {}, empty).rejection()
    return rejection and rejection.general()


def _misnamed(named: Named, demand: Demand, lists: DeviceLists) -> Rejection | None:
    """A named device that the node lacks, or that no request could take."""
    for key, namings in named.owed.items():
        if namings and key not in inventory(lists):
            return NAMED_NOT_FOUND.because(f"{key[1]} of {key[0]}")
        if namings and not named.has_taker(demand, key, lists):
            return NAMED_MISMATCH.because(f"{key[1]} meets no request")
    return None
