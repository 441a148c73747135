"""The devices plugin."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from schedsvc.model.allocation import Allocation
from schedsvc.model.device import DeviceGrant, DeviceKey, DeviceUse
from schedsvc.model.memo import memo
from schedsvc.model.nomination import Obstacle
from schedsvc.model.rejection import Rejection
from schedsvc.model.task import Shape
from schedsvc.placement.devices.asks import DeviceLists, inventory, offer_of
from schedsvc.placement.devices.choice import device_order
from schedsvc.placement.devices.claims import (
    Needs,
    allocated_elsewhere,
    needs_of,
    uses_beside,
    with_claims,
)
from schedsvc.placement.devices.demand import Demand, class_names
from schedsvc.placement.devices.named import Named
from schedsvc.placement.devices.reasons import NAMED_MISMATCH, NAMED_NOT_FOUND
from schedsvc.placement.devices.shortfalls import DeviceShortfalls
from schedsvc.placement.devices.verdict import DeviceFit
from schedsvc.placement.plugin import Check, Failures, Score
from schedsvc.placement.shortfall import Shortfall
from schedsvc.placement.traits import OF_NODE_FACTS, OF_ROOM, Traits
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Classes


class DeviceCheck(Check):
    """The horizon decides which allocations count. An empty node's devices count as healthy."""

    def __init__(self, shape: Shape, horizon: Horizon) -> None:
        self._shape, self._horizon = shape, horizon
        self.local = not shape.claims

    def inputs(self, cluster: Cluster) -> object:
        return [cluster.device_classes.get(name) for name in class_names(self._shape.devices, ())]

    def planning_traits(self, cluster: Cluster) -> Traits:
        if self.local and self._horizon is Horizon.EMPTY:
            return OF_NODE_FACTS
        return OF_ROOM._replace(reads_other_nodes=not self.local)

    def shortfalls(self, cluster: Cluster, node: NodeState, count: int) -> Iterable[Shortfall]:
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
        return Obstacle(node=node.name)  # A waiting task's claims are allocated on its node.

    def in_the_way(self, cluster: Cluster, node: NodeState) -> Iterable[Allocation]:
        residents = node.allocations.values()
        return [each for each in residents if each.devices or each.task.shape.claims]

    def precheck(self, cluster: Cluster) -> Rejection | None:
        needs = needs_of(cluster, self._shape)
        return needs if isinstance(needs, Rejection) else None

    def candidates(self, cluster: Cluster) -> frozenset[str] | None:
        claims = map(cluster.claims.get, self._shape.claim_keys)
        pins = frozenset(claim.node for claim in claims if claim and claim.node)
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
            home = table.named([needs.held[0].node])
            yield allocated_elsewhere(needs.held[0]), ~home
            if home.any() and (rejection := self.reject(cluster, table.states[home.argmax()])):
                yield rejection.general(), home
        else:
            demand, horizon = needs.demand, self._horizon
            verdicts = table.classes(
                ("device verdicts", demand, horizon),
                partial(_general_verdict, demand, horizon),
                static=horizon is Horizon.EMPTY,
            )
            for code, rejection in enumerate(verdicts.distinct):
                if rejection:
                    yield rejection, verdicts.values == code

    def _attempt(self, cluster: Cluster, node: NodeState, needs: Needs) -> DeviceFit | Rejection:
        lists, empty = node.node.device_lists, self._horizon is Horizon.EMPTY
        if not needs.held:
            return DeviceFit(needs.demand, lists, node.loads[self._horizon].devices, {}, empty)
        for claim in needs.held:
            if claim.node != node.name:
                return allocated_elsewhere(claim)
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
