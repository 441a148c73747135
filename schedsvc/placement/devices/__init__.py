"""Whole devices, shares and claims: one mechanism with one allocator.

A request compiles to an `Ask`, and what it would take of one device is a `Candidate`. All that a
task still needs, its unallocated claims included, is a `Demand`, which `DeviceSearch` meets by
backtracking. A lone request for a number of devices needs no search, only `counting`.
"""

from schedsvc.model.task import Shape
from schedsvc.placement.devices.check import DeviceCheck
from schedsvc.placement.devices.counting import CountingCheck, is_countable
from schedsvc.placement.devices.reported import reported_claim_grants, reported_grants
from schedsvc.placement.devices.selectors import selector_problem
from schedsvc.state.load import Horizon

__all__ = ["DeviceCheck", "devices", "reported_claim_grants", "reported_grants", "selector_problem"]


def devices(shape: Shape, horizon: Horizon) -> DeviceCheck | None:
    if not (shape.devices or shape.claims):
        return None
    return CountingCheck(shape, horizon) if is_countable(shape) else DeviceCheck(shape, horizon)
