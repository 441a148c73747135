"""The common case, one request for a number of devices, answered without a search."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

from schedsvc.model.cards import DeviceLists
from schedsvc.model.device import UNUSED, DeviceGrant
from schedsvc.model.memo import memo
from schedsvc.model.rejection import Rejection
from schedsvc.model.task import Shape
from schedsvc.placement.devices.asks import Ask, Candidate, ask_of, defeats_counting, offer_of
from schedsvc.placement.devices.check import DeviceCheck
from schedsvc.placement.devices.choice import DeviceOrder, best_linked, device_order
from schedsvc.placement.devices.columns import device_layout, device_room
from schedsvc.placement.devices.states import ROOM_AT, RoomLeft, has_room_for
from schedsvc.placement.devices.verdict import never_fits
from schedsvc.placement.plugin import Failures, Score
from schedsvc.state.cluster import Cluster
from schedsvc.state.device_room import Uses, closed_drivers, describe_shortage, inventory
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Mask, NodeTable, View


def is_countable(shape: Shape) -> bool:
    """Whether any devices of the right driver, model and room will do."""
    if shape.claims or len(shape.devices) != 1:
        return False
    request = shape.devices[0]
    return bool(request.count) and not (
        request.first_available
        or request.device_class
        or request.selectors
        or request.capacities
        or request.device_ids
        or request.excluded_device_ids
        or (request.same_numa_node and request.count != 1)
    )


class CountingCheck(DeviceCheck):
    """It gives the verdicts that the search would, and leaves partitions and taints to that."""

    def __init__(self, shape: Shape, horizon: Horizon) -> None:
        super().__init__(shape, horizon)
        request = shape.devices[0]
        self._ask, self._count = ask_of(request, request.name), request.count or 1
        self._share, self._any_health = request.share, horizon is Horizon.EMPTY
        self._room_of = ROOM_AT[horizon]
        self._is_lone_share = bool(self._share and self._count == 1 and not self._any_health)

    def precheck(self, cluster: Cluster) -> Rejection | None:
        return None

    def reject(self, cluster: Cluster, node: NodeState) -> Rejection | None:
        candidates = self._free_seats(node)
        if candidates is None:
            return super().reject(cluster, node)
        return candidates if isinstance(candidates, Rejection) else None

    def passes(self, cluster: Cluster, node: NodeState) -> bool:
        room = self._room_of(node)
        if room.is_plain and not self._any_health:
            return _has_enough(self._ask, room)
        return self.reject(cluster, node) is None

    def _free_seats(self, node: NodeState) -> list[Candidate] | Rejection | None:
        """None if counting cannot tell."""
        lists, uses = node.node.device_lists, node.loads[self._horizon].devices
        offer, count, reasons = offer_of(self._ask, lists), self._count, self._ask.reasons
        if offer.needs_search:
            return None
        if (present := len(offer.candidates)) < count:
            return never_fits(self._ask, offer, count).short(count, present)
        if self._share is None:
            roomy = [candidate for key, candidate in offer.candidates.items() if key not in uses]
        else:
            roomy = [
                candidate
                for key, candidate in offer.candidates.items()
                if candidate.admits(uses.get(key))
            ]
        free = healthy = roomy
        if offer.healthy < present and not self._any_health:
            if offer.healthy < count:
                return reasons.too_few_healthy.short(count, offer.healthy)
            free = healthy = [candidate for candidate in roomy if not candidate.device.unhealthy]
        if free and (closed := closed_drivers(lists, uses)):
            free = [candidate for candidate in healthy if candidate.key[0] not in closed]
        if len(free) >= count:
            return free
        if len(roomy) >= count:
            reason = reasons.closed if len(healthy) >= count else reasons.idle_unhealthy
        elif self._share is None:
            reason = reasons.in_use
        else:
            reason = reasons.in_use.because(_nearest_miss(list(offer.candidates.values()), uses))
        return reason.short(count, len(free))

    def choose(
        self,
        cluster: Cluster,
        node: NodeState,
        named: tuple[DeviceGrant, ...],
        scores: Sequence[Score],
    ) -> tuple[DeviceGrant, ...] | Rejection:
        if self._is_lone_share and not named and (room := self._room_of(node)).is_plain:
            order = device_order(self._shape.device_policy, scores, cluster, node)
            if (position := _best_position(self._ask, order, room)) is not None:
                return _grant_at(self._ask, node.node.device_lists, position)
        candidates, count = self._free_seats(node), self._count
        if candidates is None:
            return super().choose(cluster, node, named, scores)
        if isinstance(candidates, Rejection):
            return candidates
        if named:
            labels = ("", self._ask.label)
            keys = {each.key for each in named if not each.claim and each.request in labels}
            candidates = [candidate for candidate in candidates if candidate.key in keys]
            if not len(named) == len(candidates) == count:
                return super().choose(cluster, node, named, scores)
        elif len(candidates) > count:
            if self._share is not None:
                order = device_order(self._shape.device_policy, scores, cluster, node)
                uses = node.loads[self._horizon].devices
                candidates.sort(
                    key=lambda candidate: order(candidate.device, uses.get(candidate.key, UNUSED))
                )
            candidates = sorted(
                best_linked(candidates, count)[1], key=lambda candidate: candidate.key
            )
        return tuple([candidate.grant for candidate in candidates])

    def failures(self, cluster: Cluster) -> Failures:
        supply = supply_of(cluster.table(), self._ask)
        ask, horizon = self._ask, self._horizon
        counted = supply.never
        if not self._any_health:
            key = "device shortages", ask, horizon
            counted = counted + cluster.table().view(key, lambda: _Shortages(ask, horizon)).failures
        if (searched := supply.needs_search) is None:
            return counted
        return [
            *((rejection, mask & ~searched) for rejection, mask in counted),
            *((rejection, mask & searched) for rejection, mask in super().failures(cluster)),
        ]


class _Shortages(View):
    """The nodes that are short of free devices for an ask. All shapes with that ask share it."""

    def __init__(self, ask: Ask, horizon: Horizon) -> None:
        self._ask, self._horizon = ask, horizon

    def build(self, table: NodeTable) -> None:
        self.failures = list(self._count(table))

    def _count(self, table: NodeTable) -> Failures:
        request, reasons, supply = self._ask.request, self._ask.reasons, supply_of(table, self._ask)
        layout, room, count = (
            device_layout(table),
            device_room(table, self._horizon),
            request.count or 1,
        )
        roomy = supply.values & room.admitting(request.share)
        short = layout.per_node(roomy) < count
        healthy = roomy
        if supply.healthy is not None:
            yield reasons.too_few_healthy, supply.too_few_healthy
            healthy = roomy & supply.healthy
            yield reasons.idle_unhealthy, (layout.per_node(healthy) < count) & ~short
        yield reasons.in_use, short
        if not room.values[room.OPEN].all():
            yield reasons.closed, layout.per_node(healthy & (room.values[room.OPEN] != 0)) < count

    def nbytes(self) -> int:
        return sum([mask.nbytes for _, mask in self.failures])

    def content(self) -> list[Any]:
        return [(reason, mask.tolist()) for reason, mask in self.failures if mask.any()]


@memo()
def _has_enough(ask: Ask, room: RoomLeft) -> bool:
    return sum([has_room_for(ask, each) for each in room.devices]) >= (ask.request.count or 1)


@memo()
def _best_position(ask: Ask, order: DeviceOrder, room: RoomLeft) -> int | None:
    """Of the first of the cheapest devices that have room, if there is one."""
    costs = [
        (order(each.kind, each.use), room.devices.index(each))
        for each in room.distinct
        if has_room_for(ask, each)
    ]
    return min(costs)[1] if costs else None


def _grant_at(ask: Ask, lists: DeviceLists, position: int) -> tuple[DeviceGrant, ...]:
    key = next(islice(inventory(lists), position, None))
    return (offer_of(ask, lists).candidates[key].grant,)


def _nearest_miss(candidates: Sequence[Candidate], uses: Uses) -> str:
    """What the emptiest of the devices that are too full lacks."""
    full = [candidate for candidate in candidates if not candidate.admits(uses.get(candidate.key))]
    candidate = min(full, key=lambda candidate: uses[candidate.key].quota_milli)
    device, use = candidate.device, uses[candidate.key]
    if candidate.needs_unused and not use.exclusive_grants:
        return f"{device.id} is in use, and an unused device is asked for"
    return describe_shortage(device, use, candidate.grant)


class Supply(View):
    """What idle nodes could give to a countable ask. `values` marks the devices that would do."""

    static = True
    healthy: Mask | None
    """None if all of those are."""
    needs_search: Mask | None
    """The nodes on which counting cannot tell. None if there is none."""

    def __init__(self, ask: Ask) -> None:
        self._ask = ask

    def build(self, table: NodeTable) -> None:
        ask, layout, count = self._ask, device_layout(table), self._ask.request.count or 1
        facts = [
            (
                ask.accepts_driver(driver),
                ask.matches(driver, device) is True,
                ask.tolerates(device) and ask.fitting(driver, device) is not None,
                not device.unhealthy,
                defeats_counting(ask, device),
            )
            for driver, device in layout.kinds
        ]
        columns = np.array(facts, np.bool_).reshape(-1, 5).T
        of_driver, matching, large, healthy, intricate = (
            column[layout.values] for column in columns
        )
        self.values, intricate = matching & large, matching & intricate
        self.needs_search = layout.per_node(intricate) > 0 if intricate.any() else None
        mismatch = (layout.per_node(matching) < count) & (layout.per_node(of_driver) >= count)
        too_few = layout.per_node(self.values) < count
        never = ((ask.reasons.mismatch, mismatch), (ask.reasons.too_few, too_few))
        self.never: list[tuple[Rejection, Mask]] = [pair for pair in never if pair[1].any()]
        self.healthy = healthy if (self.values & ~healthy).any() else None
        self.too_few_healthy: Mask = layout.per_node(self.values & healthy) < count

    def content(self) -> list[Any]:
        return [self.values.tolist(), self.too_few_healthy.tolist()]


def supply_of(table: NodeTable, ask: Ask) -> Supply:
    return table.view(("device supply", ask), lambda: Supply(ask))
