"""One request, and what it would take of one device."""

from collections.abc import Mapping
from functools import lru_cache
from typing import TypeAlias

import msgspec

from schedsvc.model.device import (
    WHOLE,
    Device,
    DeviceGrant,
    DeviceKey,
    DeviceList,
    DeviceRequest,
    DeviceUse,
    Share,
)
from schedsvc.model.memo import memo, weight
from schedsvc.placement.devices.reasons import reasons_about
from schedsvc.placement.devices.selectors import evaluate

MIB = 2**20

Uses: TypeAlias = Mapping[DeviceKey, DeviceUse]
DeviceLists: TypeAlias = tuple[DeviceList, ...]


class Candidate(msgspec.Struct, frozen=True, gc=False):
    """A device, with the grant that one request would get of it."""

    key: DeviceKey
    device: Device
    grant: DeviceGrant
    needs_unused: bool
    """It joins no other grant: it is for the whole device, or its share says so."""

    def admits(self, use: DeviceUse | None) -> bool:
        """Whether the grant fits beside this use. `DeviceRoom.admitting` is the same in columns."""
        device, grant = self.device, self.grant
        if use is None or not use.grants:
            return (
                grant.memory_bytes <= device.memory_bytes
                and grant.compute_milli <= device.compute_milli
            )
        if self.needs_unused or use.exclusive_grants:
            return False
        if device.share_slots is not None and use.grants >= device.share_slots:
            return False
        if use.memory_bytes + grant.memory_bytes > device.memory_bytes:
            return False
        if not device.compute_milli:
            return not grant.compute_milli
        # All of the compute needs an unused device, and none of it an unsaturated one.
        return (
            grant.compute_milli < device.compute_milli
            and use.compute_milli + (grant.compute_milli or 1) <= device.compute_milli
        )

    @property
    def fits_alone(self) -> bool:
        return self.admits(None) and (self.grant.exclusive or self.device.share_slots != 0)


def share_memory(share: Share, device_memory: int) -> int:
    return share.memory_bytes or device_memory * share.memory_milli // WHOLE // MIB * MIB


def quota_milli(memory_bytes: int, compute_milli: int, device_memory: int) -> int:
    """Rounded up, so that no number of small shares is free."""
    memory_part = -(-memory_bytes * WHOLE // device_memory) if device_memory else 0
    return min(max(memory_part, compute_milli), WHOLE)


class Ask:
    """A compiled request, or one of its alternatives. Build it with `ask_of`."""

    def __init__(self, request: DeviceRequest, label: str, class_selectors: tuple[str, ...]):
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
        if device.id in self._excluded_ids or (self._ids and device.id not in self._ids):
            return False
        for selector in self.selectors:
            if (result := evaluate(selector, driver, device)) is not True:
                return result
        return True

    def candidate(self, driver: str, device: Device) -> Candidate:
        request, share = self.request, self.request.share
        if share is None:
            memory, compute, quota = device.memory_bytes, device.compute_milli, WHOLE
        else:
            memory, compute = share_memory(share, device.memory_bytes), share.compute_milli
            quota = quota_milli(memory, compute, device.memory_bytes)
            quota = max(quota, share.memory_milli)
        grant = DeviceGrant(
            driver,
            device.id,
            self.label,
            "",
            share is None,
            memory,
            compute,
            quota,
            request.startup_step,
            request.keeps_running,
            device.model,
        )
        return Candidate(
            (driver, device.id), device, grant, share is None or share.needs_unused_device
        )


@memo(16, lambda ask: 2000 + weight(ask))
def ask_of(request: DeviceRequest, label: str, class_selectors: tuple[str, ...] = ()) -> Ask:
    return Ask(request, label, class_selectors)


class Offer(msgspec.Struct, frozen=True, gc=False):
    """What a node's devices, were they all idle, could give to one ask."""

    candidates: Mapping[DeviceKey, Candidate]
    """The matching devices that are large enough, healthy or not."""
    healthy: int
    of_driver: int
    matching: int
    error: str
    """From the first device on which a selector failed."""


@memo(96, lambda offer: 400 * len(offer.candidates))
def offer_of(ask: Ask, lists: DeviceLists) -> Offer:
    candidates, of_driver, matching, error = [], 0, 0, ""
    for each in lists:
        if ask.accepts_driver(each.driver):
            of_driver += len(each.devices)
            for device in each.devices:
                result = ask.matches(each.driver, device)
                if isinstance(result, str):
                    error = error or result
                elif result:
                    matching += 1
                    if (candidate := ask.candidate(each.driver, device)).fits_alone:
                        candidates.append(candidate)
    healthy = sum(not candidate.device.unhealthy for candidate in candidates)
    return Offer(
        {candidate.key: candidate for candidate in candidates}, healthy, of_driver, matching, error
    )


@memo(48, lambda devices: 100 * len(devices))
def inventory(lists: DeviceLists) -> Mapping[DeviceKey, Device]:
    return {(each.driver, device.id): device for each in lists for device in each.devices}


def closed_drivers(lists: DeviceLists, uses: Uses) -> frozenset[str]:
    """Work on a device that the node does not report may really be on any other of its driver."""
    if not uses or uses.keys() <= (known := inventory(lists).keys()):
        return frozenset()
    return frozenset(key[0] for key in uses if key not in known)
