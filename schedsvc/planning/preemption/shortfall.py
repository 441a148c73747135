"""What a node lacks for a task, and what each possible victim would give towards it.

Every need is necessary, and a victim is credited with the most that it could give. So a set of
victims that fails the arithmetic fails for certain; one that passes must still be tried.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from schedsvc.model.allocation import Allocation, Assignment, State
from schedsvc.model.device import DeviceKey, DeviceUse, peak_use
from schedsvc.model.rejection import Rejection
from schedsvc.model.task import Shape
from schedsvc.placement.devices.asks import Candidate, offer_of
from schedsvc.placement.devices.claims import needs_of
from schedsvc.placement.plugins.task_affinity import repellers
from schedsvc.placement.plugins.topology_spread import compile_spread
from schedsvc.placement.topology_counts import CountKey
from schedsvc.planning.preemption.policies import charge_of
from schedsvc.planning.preemption.pool import weight
from schedsvc.state.cluster import Cluster
from schedsvc.state.node_state import NodeState
from schedsvc.state.queue_use import NO_USE

Dimension: TypeAlias = tuple[Hashable, ...]
"""It begins with the name of the plugin that would complain."""
Lack: TypeAlias = dict[Dimension, int]

_MEMORY, _COMPUTE, _GRANTS, _EXCLUSIVE = range(4)  # Positions in a DeviceUse.
_MIN_VICTIMS_FOR_A_LIMIT = 32


class Need(NamedTuple):
    """So many of the options must be made good."""

    options: list[Lack]
    wanted: int = 1


class Problem:
    """Room for `count` tasks like `member` on one node."""

    def __init__(
        self, cluster: Cluster, node: NodeState, member: Assignment, count: int, limits: "Limits"
    ) -> None:
        self._cluster, self._node, self._shape = cluster, node, member.task.shape
        self.needs: list[Need] = []
        self.residents = {k: v for k, v in node.allocations.items() if _stays(v)}
        """Those on the node, and those elsewhere that stand in the way."""
        self.gives: dict[Dimension, dict[str, int]] = {}
        """By allocation id."""
        self._resources(count)
        self._devices(count)
        self._ports()
        self._neighbours()
        for dimension, lacking, payers in limits.exceeded(cluster, node, count):
            self._add(dimension, lacking, payers)

    def _add(self, dimension: Dimension, lacking: int, by: list[tuple[Allocation, int]]) -> None:
        if lacking > 0:
            self.needs.append(Need([{dimension: lacking}]))
            self.gives[dimension] = {each.id: amount for each, amount in by if amount}
            self.residents.update((each.id, each) for each, _ in by)

    def _resources(self, count: int) -> None:
        node, residents = self._node, list(self.residents.values())
        for name, needed in self._shape.resources:
            lacking = (
                needed * count + node.later.resources.get(name, 0) - node.capacity.get(name, 0)
            )
            if lacking > 0:
                amounts = [
                    (r, n) for r in residents for k, n in r.task.shape.resources if k == name
                ]
                self._add(("resources", name), lacking, amounts)

    def _ports(self) -> None:
        if wanted := self._shape.host_ports:
            holders = [
                (each, 1)
                for each in self.residents.values()
                if any(a.collides_with(b) for a in each.task.shape.host_ports for b in wanted)
            ]
            self._add(("host_ports",), len(holders), holders)

    def _neighbours(self) -> None:
        cluster, shape = self._cluster, self._shape
        if shape.anti_affinity or cluster.repelling_terms:
            foes = {
                e.id: e for count_key in repellers(cluster, shape) for e in self._near(count_key)
            }
            self._add(("task_affinity",), len(foes), [(foe, 1) for foe in foes.values()])
        for position, spread in enumerate(compile_spread(shape, preferred=False)):
            table = cluster.table()
            counts = spread.count_key.of(table)
            if (excess := counts.near(table.rows[self._node.name]) - spread.ceiling(counts)) > 0:
                matcher = [(each, 1) for each in self._near(spread.count_key)]
                self._add(("topology_spread", position), excess, matcher)

    def _near(self, count_key: CountKey) -> Iterator[Allocation]:
        table = self._cluster.table()
        counts, row = count_key.of(table), table.rows[self._node.name]
        if counts.near(row):
            for other in np.flatnonzero(
                (counts.domains == counts.domains[row]) & (counts.values > 0)
            ):
                for each in table.states[other].allocations.values():
                    if _stays(each) and count_key.matcher.includes(self._cluster, each.task.shape):
                        yield each

    def _devices(self, count: int) -> None:
        shape, node = self._shape, self._node
        asked = needs_of(self._cluster, shape) if shape.devices or shape.claims else None
        if asked is None or isinstance(asked, Rejection):
            return
        whole: dict[DeviceKey, Lack] = {}
        wholes = []
        for option, *alternatives in asked.demand.requests:
            if alternatives or (wanted := option.ask.request.count) is None:
                continue
            candidates = offer_of(option.ask, node.node.device_lists).candidates.values()
            lacks = {
                s.key: _lack(s, node.later.devices.get(s.key)) for s in candidates if _works(s)
            }
            is_whole = option.ask.request.share is None
            self.needs.append(Need(list(lacks.values()), wanted * (count if is_whole else 1)))
            if is_whole and 0 in option.steps:
                whole |= lacks
                wholes.append(wanted * count)
        if len(wholes) > 1:
            self.needs.append(Need(list(whole.values()), sum(wholes)))
        self._credit_devices()

    def _credit_devices(self) -> None:
        lacking = {key for need in self.needs for lack in need.options for key in lack}
        self.gives.update((key, {}) for key in lacking if key[0] == "devices")
        for each in self.residents.values():
            for grants in self._holdings(each):
                for key, use in grants.items():
                    for part in (_MEMORY, _COMPUTE, _GRANTS, _EXCLUSIVE):
                        if (gives := self.gives.get(("devices", key, part))) is not None:
                            gives[each.id] = gives.get(each.id, 0) + use[part]

    def _holdings(self, allocation: Allocation) -> Iterator[Mapping[DeviceKey, DeviceUse]]:
        if allocation.devices:
            yield peak_use([grant for grant in allocation.devices if not grant.claim])
        for key in allocation.task.shape.claim_keys:
            if claim := self._cluster.claims.get(key):
                yield peak_use(claim.devices)

    def suspects(self, rejection: Rejection) -> list[str]:
        """Those whose eviction could mend what the arithmetic did not foresee."""
        here = [each for each in self.residents.values() if each.node == self._node.name]
        if rejection.plugin == "devices":
            return [each.id for each in here if each.devices or each.task.shape.claims]
        known = [gives for key, gives in self.gives.items() if key[0] == rejection.plugin]
        return list({key for gives in known for key in gives} or [each.id for each in here])


def _stays(allocation: Allocation) -> bool:
    return allocation.state is not State.STOPPING


def _works(seat: Candidate) -> bool:
    return not seat.device.unhealthy


def _lack(seat: Candidate, use: DeviceUse | None) -> Lack:
    """What must leave a device before it admits a grant."""
    if use is None or seat.admits(use):
        return {}
    device, grant = seat.device, seat.grant
    if seat.needs_unused or 0 < device.compute_milli <= grant.compute_milli:
        return {("devices", seat.key, _GRANTS): use.grants}
    parts = {
        _EXCLUSIVE: use.exclusive_grants,
        _MEMORY: use.memory_bytes + grant.memory_bytes - device.memory_bytes,
        _COMPUTE: device.compute_milli
        and use.compute_milli + (grant.compute_milli or 1) - device.compute_milli,
        _GRANTS: 0 if device.share_slots is None else use.grants + 1 - device.share_slots,
    }
    return {("devices", seat.key, part): n for part, n in parts.items() if n > 0}


def reaches_beyond_its_node(cluster: Cluster, shape: Shape) -> bool:
    return bool(shape.anti_affinity or shape.spread or cluster.repelling_terms)


class Limits:
    """The limits of a task's queues, which work on any node may be evicted to keep."""

    def __init__(self, queue: str, cost: Mapping[str, int], payers: Sequence[Allocation]) -> None:
        self._queue, self._cost, self._payers = queue, cost, payers
        self._ranked: dict[str, list[tuple[Allocation, int]]] = {}

    def exceeded(
        self, cluster: Cluster, node: NodeState, count: int
    ) -> Iterator[tuple[Dimension, int, list[tuple[Allocation, int]]]]:
        for queue, name, excess in excesses(cluster, self._queue, self._cost, count):
            here = [each for each in node.allocations.values() if _stays(each)]
            payers = [(each, charge_of(cluster, each)[name]) for each in here]
            payers += self._largest(cluster, queue, name, excess)
            below = [pair for pair in payers if queue in cluster.lineage(pair[0].terms.queue)]
            yield ("applier", queue, name), excess, below

    def _largest(
        self, cluster: Cluster, queue: str, name: str, excess: int
    ) -> list[tuple[Allocation, int]]:
        """Enough of them, and some to choose from."""
        if name not in self._ranked:
            amounts = [(each, charge_of(cluster, each)[name]) for each in self._payers]
            self._ranked[name] = sorted(amounts, key=lambda e: (-e[1], weight(e[0]), e[0].id))
        largest: list[tuple[Allocation, int]] = []
        for each, amount in self._ranked[name]:
            if not amount or (excess <= 0 and len(largest) >= _MIN_VICTIMS_FOR_A_LIMIT):
                break
            if cluster.allocations.get(each.id) is each and queue in cluster.lineage(
                each.terms.queue
            ):
                largest.append((each, amount))
                excess -= amount
        return largest


def excesses(
    cluster: Cluster, queue: str, cost: Mapping[str, int], count: int
) -> Iterator[tuple[str, str, int]]:
    """Each queue and resource whose limit so many tasks would pass, and by how much."""
    for record in filter(None, map(cluster.queues.get, cluster.lineage(queue))):
        used = cluster.queue_use.get(record.name, NO_USE).used
        for name, most in record.limit:
            if cost.get(name) and (excess := used.get(name, 0) + cost[name] * count - most) > 0:
                yield record.name, name, excess
