"""A task's claims as they stand: those that hold devices, and those still to be allocated."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from schedsvc.model.allocation import Presence
from schedsvc.model.device import ANY_NODE, UNUSED, Claim, DeviceGrant, DeviceKey, peak_use
from schedsvc.model.rejection import Rejection
from schedsvc.model.task import Shape
from schedsvc.placement.devices.demand import OWN, ClaimRules, Demand, demand_of
from schedsvc.placement.devices.network import reaches
from schedsvc.placement.devices.reasons import about_claim, reasons_about
from schedsvc.placement.devices.search import Pick
from schedsvc.state.cluster import Cluster
from schedsvc.state.device_room import Uses, inventory, overdrawn_devices
from schedsvc.state.load import Horizon
from schedsvc.state.maps import EMPTY
from schedsvc.state.node_state import NodeState


class Needs(NamedTuple):
    demand: Demand
    claim_names: Sequence[str]
    """Of the demand's claims."""
    held: Sequence[Claim]

    @property
    def held_grants(self) -> list[DeviceGrant]:
        return [grant for claim in self.held for grant in grants_of(claim)]

    def grants(self, picks: Iterable[Pick]) -> tuple[DeviceGrant, ...]:
        """The task's own grants first, then those of its claims."""
        own, claimed = [], self.held_grants
        for option, candidates in picks:
            grants = [
                candidate.grant
                for candidate in sorted(candidates, key=lambda candidate: candidate.key)
            ]
            if option.claim == OWN:
                own += grants
            else:
                claimed += [replace(each, claim=self.claim_names[option.claim]) for each in grants]
        return (*own, *sorted(claimed, key=lambda grant: grant.claim))


def grants_of(claim: Claim) -> list[DeviceGrant]:
    return [replace(grant, claim=claim.name) for grant in claim.devices]


def needs_of(cluster: Cluster, shape: Shape) -> Needs | Rejection:
    held: list[Claim] = []
    unallocated: list[Claim] = []
    for key in dict.fromkeys(shape.claim_keys):
        claim = cluster.claims.get(key)
        if claim is None:
            return about_claim(key, "claim_not_found", "does not exist")
        if claim.removed:
            return about_claim(key, "claim_removed", "has been removed")
        if claim.node and not claim.devices:
            return about_claim(key, "claim_without_devices", "is allocated with no devices")
        if not (claim.node or claim.requests):
            return about_claim(key, "claim_without_devices", "asks for no devices")
        (held if claim.node else unallocated).append(claim)
    rules = tuple(map(ClaimRules.of, unallocated))
    demand = demand_of(shape.devices, rules, cluster.device_classes)
    if isinstance(demand, Rejection):
        return demand
    return Needs(demand, [claim.name for claim in unallocated], held)


def allocated_elsewhere(claim: Claim) -> Rejection:
    return about_claim(claim.key, "claim_allocated_elsewhere", "is allocated on another node")


def is_within_reach(claim: Claim, node: NodeState) -> bool:
    """Whether a task on this node can use an allocated claim."""
    return claim.node == node.name or (claim.node == ANY_NODE and reaches(node, claim.devices))


def misplaced_users(cluster: Cluster, node: NodeState) -> list[str]:
    """The ids of work that is reported on this node, and whose claim is allocated out of reach."""
    return sorted(
        allocation.id
        for allocation in node.allocations.values()
        if any(
            claim and claim.node and not is_within_reach(claim, node)
            for claim in map(cluster.claims.get, allocation.task.shape.claim_keys)
        )
    )


def without_vacancy(cluster: Cluster, held: Iterable[Claim], horizon: Horizon) -> Rejection | None:
    """Says so if one of these claims has as many users as it may."""
    for claim in held if horizon is not Horizon.EMPTY else ():
        users = cluster.claim_users.get(claim.key, EMPTY)
        count = len(users)
        if horizon is Horizon.LATER and 0 < claim.max_users <= count:
            count = sum(bool(user.presence & Presence.LATER) for user in users.values())
        if 0 < claim.max_users <= count:
            problem = f"has the most users that it may have, {claim.max_users}"
            return about_claim(claim.key, "claim_full", problem)
    return None


def with_claims(uses: Uses, claims: Iterable[Claim]) -> Uses:
    total = dict(uses)
    for claim in claims:
        for key, use in peak_use(claim.devices).items():
            total[key] = total.get(key, UNUSED).plus(use)
    return total


def uses_beside(
    cluster: Cluster, node: NodeState, held: Sequence[Claim], horizon: Horizon
) -> Uses | Rejection:
    """What is taken of a node once a newcomer shares these claims, which are allocated on it.

    A claim whose users are all stopping, or all waiting, is charged at one time only, and another
    task may have its devices at the other.
    """
    if horizon is Horizon.EMPTY:
        return with_claims({}, held)
    if rejection := _unusable(node, held):
        return rejection
    loads = {Presence.LATER: node.later}
    if horizon is Horizon.NOW:
        if rejection := _not_yet_vacated(node, held):
            return rejection
        loads[Presence.NOW] = node.now
    peak = dict(node.loads[horizon].devices)
    for when, load in loads.items():
        absent = [
            claim for claim in held if not cluster.claim_footprints[claim.key].presence & when
        ]
        uses = with_claims(load.devices, absent)
        overdrawn = set(overdrawn_devices(node.node.device_lists, uses) if absent else ())
        for claim in absent:
            for key in (grant.key for grant in claim.devices):
                if key in overdrawn:
                    return _taken(claim, key)
                peak[key] = peak.get(key, UNUSED).peak(uses[key])
    return peak


def _not_yet_vacated(node: NodeState, held: Sequence[Claim]) -> Rejection | None:
    """A claim that its manager reports is charged at once, though victims may be on its devices."""
    if node.now is node.later:
        return None
    lists = node.node.device_lists
    crowded = set(overdrawn_devices(lists, node.now.devices))
    crowded.difference_update(overdrawn_devices(lists, node.later.devices))
    taken = (_taken(c, grant.key) for c in held for grant in c.devices if grant.key in crowded)
    return next(taken, None)


def _taken(claim: Claim, key: DeviceKey) -> Rejection:
    detail = f"{key[1]}, of claim {claim.key}, is taken by other work"
    return reasons_about(key[0]).in_use.because(detail)


def _unusable(node: NodeState, held: Sequence[Claim]) -> Rejection | None:
    devices = inventory(node.node.device_lists)
    for claim in held:
        for grant in claim.devices:
            if grant.key not in devices:
                problem = "holds a device that the node does not report"
                return about_claim(claim.key, "device_missing", problem).because(grant.device_id)
            if devices[grant.key].unhealthy:
                detail = f"{grant.device_id}, of claim {claim.key}"
                return reasons_about(grant.driver).too_few_healthy.because(detail)
    return None
