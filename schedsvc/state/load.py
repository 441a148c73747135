"""What is taken of a node, and by what."""

import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import msgspec

from schedsvc.model import limits
from schedsvc.model.allocation import Allocation, Presence
from schedsvc.model.base import DEFAULT, Amounts
from schedsvc.model.device import UNUSED, Claim, DeviceGrant, DeviceKey, DeviceUse, peak_use
from schedsvc.model.quota_key import device_amounts
from schedsvc.model.task import HostPort
from schedsvc.state.maps import added

_NO_DEVICES: Mapping[DeviceKey, DeviceUse] = {}


class Horizon(enum.IntEnum):
    """The room that a placement must fit."""

    NOW = 0
    """What is free both now and later: the task can be launched."""
    LATER = 1
    """What is free once stopping work has left: the task can wait."""
    EMPTY = 2
    """All that the node has."""


class Footprint(msgspec.Struct, frozen=True, gc=False):
    """What one allocation, or one allocated claim, is charged."""

    node: str
    presence: Presence
    resources: Amounts
    devices: Mapping[DeviceKey, DeviceUse]
    ports: tuple[HostPort, ...]
    queue: str | None
    non_preemptible: bool = False
    user: str = ""
    grants: Sequence[DeviceGrant] = ()
    """Those that `devices` sums."""

    @property
    def quota_amounts(self) -> Amounts:
        """By the base names of `model/quota_key.py`. A name may come more than once."""
        if not self.devices:
            return self.resources
        return (*self.resources, *device_amounts(self.grants, self.devices))


Charge: TypeAlias = tuple[Footprint, int]
"""A footprint, and how many times it is added. Below 0 it is taken away."""


def allocation_footprint(allocation: Allocation) -> Footprint:
    shape, terms, grants = allocation.task.shape, allocation.terms, allocation.devices
    own = [grant for grant in grants if not grant.claim] if grants else ()
    return Footprint(
        allocation.node,
        allocation.presence,
        shape.resources,
        peak_use(own) if own else _NO_DEVICES,
        shape.host_ports,
        None if allocation.overdue else terms.queue or DEFAULT,
        terms.non_preemptible,
        terms.user,
        own,
    )


def payer_rank(user: Allocation) -> tuple[int, str] | None:
    """Of a claim's users that stay, the oldest pays. One that is overdue only keeps it taken."""
    if not user.presence & Presence.LATER:
        return None
    return limits.MAX_TIME_UNIX_MS + 1 if user.overdue else user.start_ms, user.id


def claim_footprint(claim: Claim, used_now: bool, payer: Allocation | None) -> Footprint:
    """What an allocated claim is charged. It is present whenever a user is; without users, always.

    `used_now` says that some user is not WAITING. The `payer` is the first by `payer_rank`.
    """
    if payer is None:
        presence = Presence.NOW if used_now else Presence.ALWAYS
    else:
        presence = Presence.ALWAYS if used_now or claim.reported else Presence.LATER
    return Footprint(
        claim.node,
        presence,
        (),
        peak_use(claim.devices),
        (),
        payer.terms.queue if payer and not payer.overdue else None,
        payer.terms.non_preemptible if payer else False,
        payer.terms.user if payer else "",
        claim.devices,
    )


class Load(msgspec.Struct, frozen=True, gc=False):
    """A sum of footprints. Nothing that is unused has an entry."""

    resources: Mapping[str, int]
    devices: Mapping[DeviceKey, DeviceUse]
    ports: Mapping[HostPort, int]

    def plus(self, charges: Iterable[Charge]) -> "Load":
        resources, devices, ports = dict(self.resources), self.devices, self.ports
        for footprint, times in charges:
            for name, amount in footprint.resources:
                if total := resources.get(name, 0) + times * amount:
                    resources[name] = total
                else:
                    resources.pop(name, None)
            if footprint.devices:
                devices = dict(devices)
                for key, use in footprint.devices.items():
                    devices[key] = after = devices.get(key, UNUSED).plus(use, times)
                    if not after.grants:
                        del devices[key]
            if footprint.ports:
                ports = added(ports, [(port, 1) for port in footprint.ports], times)
        return Load(resources, devices, ports)

    def peak(self, other: "Load") -> "Load":
        """The larger of the two, entry by entry."""
        resources, devices = dict(self.resources), dict(self.devices)
        for name, amount in other.resources.items():
            if amount > resources.get(name, 0):
                resources[name] = amount
        for key, use in other.devices.items():
            if (own := devices.setdefault(key, use)) != use:
                devices[key] = use.peak(own)
        return Load(resources, devices, {**self.ports, **other.ports})


NO_LOAD = Load({}, {}, {})
