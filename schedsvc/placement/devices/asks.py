"""One request, and what it would take of one device."""

from collections.abc import Mapping
from functools import lru_cache

import msgspec
from msgspec.structs import replace

from schedsvc.model.base import Amounts
from schedsvc.model.cards import DeviceLists
from schedsvc.model.device import (
    UNUSED,
    WHOLE,
    CapacityPolicy,
    Device,
    DeviceGrant,
    DeviceKey,
    DeviceRequest,
    DeviceUse,
    Reach,
    Share,
)
from schedsvc.model.memo import memo, weight
from schedsvc.placement.devices.reasons import reasons_about
from schedsvc.placement.devices.selectors import evaluate
from schedsvc.state.device_room import has_room

MIB = 2**20
_ANY_AMOUNT = CapacityPolicy()


class Candidate(msgspec.Struct, frozen=True, gc=False):
    """A device, with the grant that one request would get of it."""

    key: DeviceKey
    device: Device
    grant: DeviceGrant
    needs_unused: bool
    """It joins no other grant: it is for the whole device, or its share says so."""

    def admits(self, use: DeviceUse | None) -> bool:
        """Whether the grant fits beside this use of the device itself."""
        if use is None:
            return has_room(self.device, UNUSED, self.grant)
        return not (self.needs_unused and use.grants) and has_room(self.device, use, self.grant)


def share_memory(share: Share, device_memory: int) -> int:
    return share.memory_bytes or device_memory * share.memory_milli // WHOLE // MIB * MIB


def quota_milli(grant: DeviceGrant, device: Device, at_least: int = 0) -> int:
    """A grant's part of a card. It is rounded up, so that no number of small shares is free."""
    if grant.exclusive:
        return device.card_milli
    sizes = dict(device.capacities) if grant.capacities else {}
    taken = [(amount, sizes.get(name, 0)) for name, amount in grant.capacities]
    parts = [
        -(-n * WHOLE // of) for n, of in ((grant.memory_bytes, device.memory_bytes), *taken) if of
    ]
    return -(-min(max(*parts, grant.compute_milli, at_least), WHOLE) * device.card_milli // WHOLE)


class Ask:
    """A compiled request, or one of its alternatives. Build it with `ask_of`."""

    def __init__(
        self, request: DeviceRequest, label: str, class_selectors: tuple[str, ...], of_claim: bool
    ) -> None:
        self._of_claim = of_claim
        self._takes_partitions = bool(
            request.profiles or request.share or request.device_class or request.selectors
        )
        self.request, self.label, self.made_from = request, label, (request, class_selectors)
        self.selectors = class_selectors + request.selectors
        self.reasons = reasons_about(request.driver or request.device_class or "devices")
        self._ids = frozenset(request.device_ids)
        self._excluded_ids = frozenset(request.excluded_device_ids)
        self.accepts_model = lru_cache(maxsize=64)(self._accepts_model)

    def _accepts_model(self, model: str) -> bool:
        request = self.request

        def among(names: tuple[str, ...]) -> bool:
            if request.match_model_substrings:
                return any(name.casefold() in model.casefold() for name in names)
            return model in names

        return (not request.models or among(request.models)) and not among(request.excluded_models)

    def accepts_driver(self, driver: str) -> bool:
        return self.request.driver in ("", driver)

    def matches(self, driver: str, device: Device) -> bool | str:
        """Text is the error of a selector, and no match."""
        if not (self.accepts_driver(driver) and self.accepts_model(device.model)):
            return False
        ids = (device.id, *(name for name, _ in device.consumed_counters))
        if not self._excluded_ids.isdisjoint(ids) or (self._ids and self._ids.isdisjoint(ids)):
            return False
        if not self._accepts_kind(driver, device):
            return False
        for selector in self.selectors:
            if (result := evaluate(selector, driver, device)) is not True:
                return result
        return True

    def _accepts_kind(self, driver: str, device: Device) -> bool:
        request = self.request
        if device.reach is Reach.ELSEWHERE:
            return False
        if (device.consumable or device.reach) and not self._of_claim:
            return False
        if request.profiles and device.profile not in request.profiles:
            return False
        is_small = device.profile and device.card_milli < WHOLE
        if is_small and not (self._takes_partitions or device.id in self._ids):
            return False
        return all(
            _amount(device.capacities, driver, name, -1) >= n for name, n in request.capacities
        )

    def tolerates(self, device: Device) -> bool:
        tolerations = self.request.tolerations
        return all(any(each.tolerates(taint) for each in tolerations) for taint in device.taints)

    def fitting(self, driver: str, device: Device) -> Candidate | None:
        """The candidate, if the device would be large enough when idle."""
        share = self.request.share
        if share and device.profile:
            part = max(share.memory_milli, share.compute_milli)
            if share.memory_bytes > device.memory_bytes or part > device.card_milli:
                return None
        if device.consumable and self._capacities(driver, device) is None:
            return None
        candidate = self.candidate(driver, device)
        return candidate if candidate.admits(None) else None

    def _capacities(self, driver: str, device: Device) -> Amounts | None:
        """What a grant takes of a consumable device. None if a policy allows no such amount."""
        policies, taken = dict(device.capacity_policies), []
        for name, capacity in device.capacities:
            asked = _amount(self.request.capacities, driver, name, -1)
            policy = policies.get(name, _ANY_AMOUNT)
            amount = policy.amount_for(None if asked < 0 else asked, capacity)
            if amount is None:
                return None
            taken += [(name, amount)] if amount else []
        return tuple(taken)

    def candidate(self, driver: str, device: Device) -> Candidate:
        request = self.request
        share = None if device.profile else request.share
        capacities = self._capacities(driver, device) if device.consumable else None
        if capacities is not None:
            share = share or Share()
        grant = DeviceGrant(
            driver,
            device.id,
            self.label,
            exclusive=share is None,
            memory_bytes=share_memory(share, device.memory_bytes) if share else device.memory_bytes,
            compute_milli=(share or device).compute_milli,
            startup_step=request.startup_step,
            keeps_running=request.keeps_running,
            model=device.model,
            capacities=capacities or (),
        )
        quota = quota_milli(grant, device, share.memory_milli if share else 0)
        needs_unused = share is None or share.needs_unused_device
        return Candidate(grant.key, device, replace(grant, quota_milli=quota), needs_unused)


def _amount(amounts: Amounts, driver: str, name: str, absent: int) -> int:
    """A name without a domain is in the driver's."""
    domain = f"{driver}/"
    plain = name.removeprefix(domain)
    return next((n for each, n in amounts if each.removeprefix(domain) == plain), absent)


@memo(16, lambda ask: 2000 + weight(ask))
def ask_of(
    request: DeviceRequest,
    label: str,
    class_selectors: tuple[str, ...] = (),
    of_claim: bool = False,
) -> Ask:
    return Ask(request, label, class_selectors, of_claim)


class Offer(msgspec.Struct, frozen=True, gc=False):
    """What a node's devices, were they all idle, could give to one ask."""

    candidates: Mapping[DeviceKey, Candidate]
    """The matching devices that are large enough, healthy or not."""
    healthy: int
    of_driver: int
    matching: int
    error: str
    """From the first device on which a selector failed."""
    tainted: int
    """The devices that would be candidates if their taints were tolerated."""
    needs_search: bool
    """Counting the candidates that are free does not give the verdict, or the best choice."""


def defeats_counting(ask: Ask, device: Device) -> bool:
    """Of a device that matches."""
    return bool(device.consumed_counters or device.taints or (device.profile and ask.request.share))


@memo(96, lambda offer: 400 * len(offer.candidates))
def offer_of(ask: Ask, lists: DeviceLists) -> Offer:
    candidates, of_driver, matching, error, needs_search = [], 0, 0, "", False
    for each in lists:
        if ask.accepts_driver(each.driver):
            of_driver += len(each.devices)
            for device in each.devices:
                result = ask.matches(each.driver, device)
                if isinstance(result, str):
                    error = error or result
                elif result:
                    matching += 1
                    needs_search |= defeats_counting(ask, device)
                    if candidate := ask.fitting(each.driver, device):
                        candidates.append(candidate)
    tolerated = {each.key: each for each in candidates if ask.tolerates(each.device)}
    healthy = sum(not candidate.device.unhealthy for candidate in tolerated.values())
    tainted = len(candidates) - len(tolerated)
    return Offer(tolerated, healthy, of_driver, matching, error, tainted, needs_search)
