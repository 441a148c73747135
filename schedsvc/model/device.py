"""Devices, requests for them, and the claims that hold them."""

import enum
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

from msgspec.structs import replace

from schedsvc.model.base import DEFAULT, Amounts, Record, Value
from schedsvc.model.taint import Taint, Toleration

WHOLE = 1000
"""One device, in thousandths."""

DeviceKey: TypeAlias = tuple[str, str]
"""A device's driver and id, which name it within a node."""

CounterSets: TypeAlias = tuple[tuple[str, Amounts], ...]
"""Amounts of counters, by the name of their set."""

ANY_NODE = "*"
"""The node of a claim that holds only networked devices."""


class Reach(enum.IntEnum):
    """Which nodes can use a device that a node lists."""

    LOCAL = 0
    NETWORKED = 1
    ELSEWHERE = 2


class CapacityPolicy(Value, frozen=True):
    """The amounts of one capacity that a grant of a consumable device may have."""

    default: int | None = None
    valid: tuple[int, ...] = ()
    """Sorted."""
    least: int = 0
    most: int | None = None
    step: int = 1

    def amount_for(self, asked: int | None, capacity: int) -> int | None:
        """The request rounded up to a valid amount, if there is one."""
        if asked is None:
            return capacity if self.default is None else self.default
        if self.valid:
            return next((amount for amount in self.valid if amount >= asked), None)
        amount = max(asked + (self.least - asked) % self.step, self.least)
        return amount if self.most is None or amount <= self.most else None


class Attribute(Value, frozen=True):
    """A named fact about a device, which selectors and match constraints read."""

    name: str
    value: bool | int | str
    is_version: bool = False

    @property
    def typed_value(self) -> Hashable:
        """Equal only within a type: 1 is not true, and a version is not text."""
        return type(self.value).__name__, self.is_version, self.value

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Attribute):
            return NotImplemented
        return self.name == other.name and self.typed_value == other.typed_value

    def __hash__(self) -> int:
        return hash((self.name, self.typed_value))


class Device(Value, frozen=True, cache_hash=True):
    """One device, as its node reports it."""

    id: str
    model: str = ""
    memory_bytes: int = 0
    compute_milli: int = WHOLE
    share_slots: int | None = None
    unhealthy: bool = False
    numa_node: int | None = None
    link_scores: Amounts = ()
    attributes: tuple[Attribute, ...] = ()
    capacities: Amounts = ()
    profile: str = ""
    consumed_counters: CounterSets = ()
    card_milli: int = WHOLE
    """Its part of a card, which is what a queue pays for all of it."""
    taints: tuple[Taint, ...] = ()
    consumable: bool = False
    capacity_policies: tuple[tuple[str, CapacityPolicy], ...] = ()
    reach: Reach = Reach.LOCAL

    @property
    def is_partition(self) -> bool:
        return self.card_milli < WHOLE or bool(self.profile)


class DeviceList(Value, frozen=True, cache_hash=True):
    """All the devices of one driver on one node."""

    driver: str
    devices: tuple[Device, ...] = ()
    """Sorted by id."""
    anonymous: bool = False
    """The ids are made up, so work may be charged to any of the devices."""
    counter_sets: CounterSets = ()


class Share(Value, frozen=True):
    """A part of one device. At most one of the two amounts of memory is above 0."""

    memory_bytes: int = 0
    memory_milli: int = 0
    compute_milli: int = 0
    needs_unused_device: bool = False


class DeviceRequest(Value, frozen=True, cache_hash=True):
    """A task's or claim's request for some devices of one kind."""

    name: str
    driver: str = ""
    count: int | None = 1
    """None asks for every matching device."""
    share: Share | None = None
    models: tuple[str, ...] = ()
    excluded_models: tuple[str, ...] = ()
    match_model_substrings: bool = False
    device_ids: tuple[str, ...] = ()
    excluded_device_ids: tuple[str, ...] = ()
    same_numa_node: bool = False
    device_class: str = ""
    selectors: tuple[str, ...] = ()
    first_available: tuple["DeviceRequest", ...] = ()
    startup_step: int = 0
    keeps_running: bool = False
    profiles: tuple[str, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    capacities: Amounts = ()


class DeviceGrant(Value, frozen=True):
    """A device given to a request. It records its own charge, which holds if the device goes."""

    driver: str
    device_id: str
    request: str = ""
    claim: str = ""
    exclusive: bool = False
    memory_bytes: int = 0
    compute_milli: int = 0
    quota_milli: int = 0
    """What a queue pays: the larger of its parts of the device's memory and compute."""
    startup_step: int = 0
    keeps_running: bool = False
    model: str = ""
    """The device's, for quotas by model."""
    capacities: Amounts = ()

    @property
    def key(self) -> DeviceKey:
        return self.driver, self.device_id

    @property
    def use(self) -> "DeviceUse":
        memory, compute = self.memory_bytes, self.compute_milli
        return DeviceUse(memory, compute, 1, +self.exclusive, self.quota_milli, self.capacities)

    def in_use_during(self, step: int) -> bool:
        """Step 0 is the task proper, which follows every start-up step."""
        lasts = self.keeps_running and self.startup_step > 0
        return step == self.startup_step or (lasts and (step == 0 or step > self.startup_step))


class DeviceUse(NamedTuple):
    """What is taken of one device."""

    memory_bytes: int = 0
    compute_milli: int = 0
    grants: int = 0
    exclusive_grants: int = 0
    quota_milli: int = 0
    capacities: Amounts = ()

    def plus(self, other: "DeviceUse", sign: int = 1) -> "DeviceUse":
        return DeviceUse(
            self[0] + sign * other[0],
            self[1] + sign * other[1],
            self[2] + sign * other[2],
            self[3] + sign * other[3],
            self[4] + sign * other[4],
            _sum(self[5], other[5], sign) if other[5] else self[5],
        )

    def peak(self, other: "DeviceUse") -> "DeviceUse":
        most = Counter(dict(self.capacities)) | Counter(dict(other.capacities)) if self[5] else {}
        capacities = tuple(sorted(most.items())) or other.capacities
        return DeviceUse._make((*map(max, self[:5], other[:5]), capacities))


def _sum(one: Amounts, other: Amounts, sign: int) -> Amounts:
    total = Counter(dict(one))
    total.update({name: sign * amount for name, amount in other})
    return tuple(sorted((+total).items()))


UNUSED = DeviceUse()


def peak_use(grants: Sequence[DeviceGrant]) -> dict[DeviceKey, DeviceUse]:
    """The most that these grants take of each device at any one time."""
    alone = {(grant.driver, grant.device_id): grant.use for grant in grants}
    if len(alone) == len(grants):
        return alone
    peak: dict[DeviceKey, DeviceUse] = {}
    for step in sorted({grant.startup_step for grant in grants} | {0}):
        during: dict[DeviceKey, DeviceUse] = {}
        for grant in grants:
            if grant.in_use_during(step):
                during[grant.key] = during.get(grant.key, UNUSED).plus(grant.use)
        for key, use in during.items():
            before = peak.get(key, UNUSED)
            if bool(before.exclusive_grants) == bool(use.exclusive_grants):
                peak[key] = before.peak(use)
            elif use.exclusive_grants:
                peak[key] = use  # The whole device covers the shares of other steps.
    return peak


class DeviceClass(Record, frozen=True):
    """A named set of selectors that requests can refer to."""

    name: str
    selectors: tuple[str, ...] = ()
    manager: str = DEFAULT

    @property
    def key(self) -> str:
        return self.name


class MatchConstraint(Value, frozen=True):
    """The devices of these requests must agree in an attribute, or all differ in it."""

    attribute: str
    requests: tuple[str, ...] = ()
    distinct: bool = False


class Claim(Record, frozen=True):
    """Devices that are allocated once, and shared by the tasks that name them."""

    namespace: str
    name: str
    requests: tuple[DeviceRequest, ...] = ()
    constraints: tuple[MatchConstraint, ...] = ()
    node: str = ""
    """Empty until it is allocated."""
    devices: tuple[DeviceGrant, ...] = ()
    reported: bool = False
    """The manager reported its node and devices; the service did not choose them."""
    devices_guessed: bool = False
    """Its devices were inferred: a user was reported as running, and did not name them."""
    removed: bool = False
    """It is kept only for the tasks that still use it."""
    manager: str = DEFAULT
    max_users: int = 0
    max_devices: int = 0

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    def is_allocated_for(self, node: str) -> bool:
        return self.node in (node, ANY_NODE)

    def unallocated(self) -> "Claim":
        return replace(self, node="", devices=(), reported=False, devices_guessed=False)
