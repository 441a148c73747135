"""Grants for work that already runs. Facts are never refused, so nothing here can fail."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from schedsvc.model.cards import DeviceLists
from schedsvc.model.device import UNUSED, WHOLE, Claim, Device, DeviceClass, DeviceGrant
from schedsvc.model.task import Shape
from schedsvc.placement.devices.asks import Candidate, offer_of, quota_milli
from schedsvc.placement.devices.choice import fullest_first
from schedsvc.placement.devices.claims import Needs, grants_of
from schedsvc.placement.devices.demand import ClaimRules, Demand, Option, class_names, demand_of
from schedsvc.placement.devices.named import Named
from schedsvc.placement.devices.network import with_network
from schedsvc.placement.devices.search import BudgetSpentError, DeviceSearch, Pick, Shortfall
from schedsvc.state.cluster import Cluster
from schedsvc.state.device_room import Uses, inventory, ruled_out_by_counters
from schedsvc.state.load import Horizon

_UNKNOWN = "unknown"
"""Begins the id of a device that work must have, and that could not be found for it."""


def reported_grants(
    cluster: Cluster, node: str, shape: Shape, named: tuple[DeviceGrant, ...]
) -> tuple[DeviceGrant, ...]:
    """The grants to record for work that is reported as running, and is not in the cluster.

    They include those of its claims: what each holds on this node, or would if it were allocated.
    """
    if not (named or shape.devices or shape.claims):
        return ()
    claims = [claim for key in shape.claim_keys if (claim := cluster.claims.get(key))]
    held = [claim for claim in claims if claim.is_allocated_for(node)]
    return _grants(cluster, node, shape, [each for each in claims if not each.node], held, named)


def reported_claim_grants(cluster: Cluster, claim: Claim) -> tuple[DeviceGrant, ...]:
    """The grants to record for a claim that is reported as allocated, perhaps with no devices."""
    if not claim.devices:
        return ()
    grants = _grants(cluster, claim.node, Shape(), [claim], [], tuple(grants_of(claim)))
    named = {grant.key for grant in claim.devices}
    return tuple(grant for grant in grants if grant.key in named)


def _grants(
    cluster: Cluster,
    node: str,
    shape: Shape,
    unallocated: Sequence[Claim],
    held: Sequence[Claim],
    named: tuple[DeviceGrant, ...],
) -> tuple[DeviceGrant, ...]:
    state = cluster.node_state(node)
    lists = state.node.device_lists if state else ()
    uses = with_network(cluster, state).loads[Horizon.NOW].devices if state else {}
    rules = tuple(ClaimRules(claim.requests, claim.constraints) for claim in unallocated)
    classes = {
        name: cluster.device_classes.get(name) or DeviceClass(name)
        for name in class_names(shape.devices, rules)
    }
    demand = demand_of(shape.devices, rules, classes)
    assert isinstance(demand, Demand)
    needs = Needs(demand, [claim.name for claim in unallocated], held)
    naming = Named(named, demand, needs.claim_names, needs.held_grants)
    named = tuple(each for each in named if (each.claim, each.request) in naming.owed[each.key])
    if not named:
        picks = _search(demand, lists, uses, None)
        return needs.grants(_make_do(demand.requests, lists, uses) if picks is None else picks)
    if all(naming.has_taker(demand, each.key, lists) for each in named) and (
        picks := _search(demand, lists, {}, naming)
    ):
        grants = needs.grants(picks)
    else:
        grants = _deal(needs, naming, named, lists, uses)
    return tuple(_with_given_amounts(grant, named, lists) for grant in grants)


def _search(
    demand: Demand, lists: DeviceLists, uses: Uses, named: Named | None
) -> tuple[Pick, ...] | None:
    for any_health in (False, True):
        search = DeviceSearch(
            demand, lists, uses, any_health=any_health, named=named, order=fullest_first
        )
        with suppress(BudgetSpentError):
            if not isinstance(picks := search.run(), Shortfall):
                return picks
    return None


def _make_do(
    requests: Sequence[Sequence[Option]], lists: DeviceLists, uses: Uses
) -> Iterator[Pick]:
    """The free devices that there are, and placeholders for the rest."""
    uses, placeholders = dict(uses), 0
    for option, *_ in requests:
        request, offer = option.ask.request, offer_of(option.ask, lists)
        needed = request.count or max(offer.matching, 1)
        ruled_out = ruled_out_by_counters(lists, uses)
        candidates = [
            candidate
            for key, candidate in offer.candidates.items()
            if candidate.admits(uses.get(key)) and key not in ruled_out
        ][:needed]
        if 0 in option.steps:
            uses |= {
                candidate.key: uses.get(candidate.key, UNUSED).plus(candidate.grant.use)
                for candidate in candidates
            }
        like = next(iter(offer.candidates.values()), None)
        driver = like.key[0] if like else request.driver or request.device_class or _UNKNOWN
        while len(candidates) < needed:
            placeholders += 1
            candidates.append(
                _seat(option, driver, f"{_UNKNOWN}-{placeholders}", like.device if like else None)
            )
        yield option, candidates


def _seat(option: Option, driver: str, device_id: str, device: Device | None) -> Candidate:
    candidate = option.ask.candidate(
        driver, replace(device, id=device_id) if device else Device(device_id)
    )
    share = option.ask.request.share
    if device is None and share and share.memory_milli:
        # A part of an unknown size: only the whole device is sure to cover it.
        return replace(candidate, grant=replace(candidate.grant, exclusive=True), needs_unused=True)
    return candidate


def _deal(
    needs: Needs, naming: Named, named: Sequence[DeviceGrant], lists: DeviceLists, uses: Uses
) -> tuple[DeviceGrant, ...]:
    """Deals out named devices that do not meet the requests, each to the likeliest one."""
    dealt: dict[Option, dict[tuple[str, str], Candidate]] = {}
    unasked = []
    for grant in dict.fromkeys(named):
        device = inventory(lists).get(grant.key)
        takers = [
            option
            for option in needs.demand.options
            if naming.answers(option, (grant.claim, grant.request))
            and option.ask.accepts_driver(grant.driver)
        ]
        if not takers:
            unasked.append(_unasked(grant, device, needs))
            continue
        # Options that are never in use together may each have had this very device.
        while takers:
            option = min(takers, key=lambda each: _is_met(each, len(dealt.get(each, ()))))
            dealt.setdefault(option, {})[grant.key] = _seat(option, *grant.key, device)
            takers = [
                each
                for each in takers
                if each.steps.isdisjoint(option.steps)
                and not _is_met(each, len(dealt.get(each, ())))
            ]
    drivers = {grant.driver for grant in named}
    unnamed = [
        options
        for options in needs.demand.requests
        if not any(each.ask.accepts_driver(driver) for each in options for driver in drivers)
    ]
    picks: list[Pick] = [
        (option, list(candidates.values())) for option, candidates in dealt.items()
    ]
    return (*needs.grants([*picks, *_make_do(unnamed, lists, uses)]), *unasked)


def _is_met(option: Option, devices: int) -> bool:
    count = option.ask.request.count
    return count is not None and devices >= count


def _unasked(grant: DeviceGrant, device: Device | None, needs: Needs) -> DeviceGrant:
    """It is taken whole unless amounts are given. The task pays if no claim here can hold it."""
    claim = grant.claim if grant.claim in needs.claim_names else ""
    return _whole(replace(grant, claim=claim), device)


def _whole(grant: DeviceGrant, device: Device | None) -> DeviceGrant:
    memory, compute = (device.memory_bytes, device.compute_milli) if device else (0, WHOLE)
    return replace(
        grant,
        exclusive=True,
        memory_bytes=memory,
        compute_milli=compute,
        quota_milli=device.card_milli if device else WHOLE,
        capacities=(),
        model=device.model if device else grant.model,
    )


def _with_given_amounts(
    grant: DeviceGrant, named: Sequence[DeviceGrant], lists: DeviceLists
) -> DeviceGrant:
    given = next(
        (
            each
            for each in named
            if (each.exclusive or each.memory_bytes or each.compute_milli or each.capacities)
            and each.key == grant.key
            and each.request in ("", grant.request, grant.request.partition("/")[0])
            and (each.claim in ("", grant.claim) or not grant.claim)
        ),
        None,
    )
    if given is None:
        return grant
    device = inventory(lists).get(grant.key)
    if given.exclusive or (device and device.profile):
        return _whole(grant, device)
    memory = given.memory_bytes or (0 if grant.exclusive else grant.memory_bytes)
    compute = given.compute_milli or (0 if grant.exclusive else grant.compute_milli)
    capacities = tuple(each for each in given.capacities or grant.capacities if each[1])
    share = replace(
        grant, exclusive=False, memory_bytes=memory, compute_milli=compute, capacities=capacities
    )
    if share == grant:
        return grant
    return replace(share, quota_milli=quota_milli(share, device or Device(grant.device_id)))
