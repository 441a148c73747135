"""All the devices that a task still needs: its own requests, and its unallocated claims'."""

from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from schedsvc.model.device import (
    Claim,
    Device,
    DeviceClass,
    DeviceGrant,
    DeviceRequest,
    MatchConstraint,
)
from schedsvc.model.memo import memo
from schedsvc.model.rejection import Rejection
from schedsvc.placement.devices.asks import Ask, ask_of
from schedsvc.placement.devices.reasons import class_not_found

OWN = -1
"""In place of a claim's position: the task's own requests."""

Binding: TypeAlias = tuple[int, int, str]
"""A match constraint: its claim's position, its own, and its attribute."""


class ClaimRules(NamedTuple):
    """What an unallocated claim asks for."""

    requests: tuple[DeviceRequest, ...]
    constraints: tuple[MatchConstraint, ...] = ()
    max_devices: int = 0

    @staticmethod
    def of(claim: Claim) -> "ClaimRules":
        return ClaimRules(claim.requests, claim.constraints, claim.max_devices)


class Option(NamedTuple):
    """One way to meet a request."""

    ask: Ask
    claim: int
    request_name: str
    bindings: tuple[Binding, ...]
    steps: frozenset[int]
    """The start-up steps during which it is in use. 0 is the task proper."""
    distinct: tuple[Binding, ...]
    """The constraints in whose attribute its devices must differ. They agree in `bindings`."""
    max_devices: int
    """Of its whole claim. 0 is no limit."""


class Demand:
    """It holds no claim's name, so tasks whose claims read alike share one, and its verdicts."""

    def __init__(
        self,
        own: tuple[DeviceRequest, ...],
        claims: tuple[ClaimRules, ...],
        classes: Mapping[str, tuple[str, ...]],
    ) -> None:
        self._classes, self.made_from = classes, (own, claims, classes)
        self.steps = sorted({0, *(each.startup_step for each in _alternatives(own))})
        self.requests = [
            tuple(self._options(request, position, rules))
            for position, rules in (*enumerate(claims), (OWN, ClaimRules(own)))
            for request in rules.requests
        ]
        """For each request, its options in order of preference."""
        self.options = [option for options in self.requests for option in options]
        self.attributes = sorted(
            {each[2] for option in self.options for each in (*option.bindings, *option.distinct)}
        )

    def _options(self, request: DeviceRequest, claim: int, rules: ClaimRules) -> Iterator[Option]:
        for each in request.first_available or (request,):
            label = request.name if each is request else f"{request.name}/{each.name}"
            bound = {
                (claim, position, rule.attribute): rule.distinct
                for position, rule in enumerate(rules.constraints)
                if not rule.requests or request.name in rule.requests or label in rule.requests
            }
            bindings = tuple(rule for rule in bound if not bound[rule])
            distinct = tuple(rule for rule in bound if bound[rule])
            timing = DeviceGrant(
                "", "", startup_step=each.startup_step, keeps_running=each.keeps_running
            )
            steps = frozenset(s for s in self.steps if claim != OWN or timing.in_use_during(s))
            ask = ask_of(each, label, self._classes.get(each.device_class, ()), claim != OWN)
            yield Option(ask, claim, request.name, bindings, steps, distinct, rules.max_devices)


def _alternatives(requests: tuple[DeviceRequest, ...]) -> list[DeviceRequest]:
    return [each for request in requests for each in request.first_available or (request,)]


def demand_of(
    own: tuple[DeviceRequest, ...],
    claims: tuple[ClaimRules, ...],
    classes: Mapping[str, DeviceClass],
) -> Demand | Rejection:
    selectors = []
    for name in class_names(own, claims):
        if name not in classes:
            return class_not_found(name)
        selectors.append((name, classes[name].selectors))
    return _compile(own, claims, tuple(selectors))


@memo()
def class_names(own: tuple[DeviceRequest, ...], claims: tuple[ClaimRules, ...]) -> list[str]:
    requests = own + tuple(request for claim in claims for request in claim.requests)
    return sorted({each.device_class for each in _alternatives(requests)} - {""})


@memo(16, lambda demand: 1000 + 500 * len(demand.options))
def _compile(
    own: tuple[DeviceRequest, ...],
    claims: tuple[ClaimRules, ...],
    classes: tuple[tuple[str, tuple[str, ...]], ...],
) -> Demand:
    return Demand(own, claims, dict(classes))


def attribute_value(driver: str, device: Device, name: str) -> Hashable | None:
    for attribute in device.attributes:
        if name in (attribute.name, f"{driver}/{attribute.name}"):
            return attribute.typed_value
    return None
