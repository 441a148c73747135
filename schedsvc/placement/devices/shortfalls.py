"""What must leave a node's devices before they could meet a demand."""

from collections.abc import Iterator, Mapping
from functools import cached_property

from schedsvc.model.device import DeviceKey, DeviceUse, peak_use
from schedsvc.placement.devices.asks import Candidate, offer_of
from schedsvc.placement.devices.demand import Demand
from schedsvc.placement.shortfall import Deficit, Shortfall
from schedsvc.state.node_state import NodeState

_MEMORY, _COMPUTE, _GRANTS, _EXCLUSIVE = range(4)  # Positions in a DeviceUse.


class DeviceShortfalls:
    """Of one node, once its stopping work has left."""

    def __init__(self, node: NodeState) -> None:
        self._node = node

    def of(self, demand: Demand, count: int) -> Iterator[Shortfall]:
        """For so many tasks. Shares count for one only, and alternatives not at all."""
        whole: dict[DeviceKey, list[Deficit]] = {}
        wholes = []
        for option, *alternatives in demand.requests:
            request = option.ask.request
            if alternatives or request.count is None:
                continue
            candidates = offer_of(option.ask, self._node.node.device_lists).candidates.values()
            options = {
                each.key: self._deficits(each) for each in candidates if not each.device.unhealthy
            }
            is_whole = request.share is None and 0 in option.steps
            yield Shortfall(list(options.values()), request.count * (count if is_whole else 1))
            if is_whole:
                whole |= options
                wholes.append(request.count * count)
        if len(wholes) > 1:
            yield Shortfall(list(whole.values()), sum(wholes))

    @cached_property
    def _holders(self) -> Mapping[DeviceKey, Mapping[str, DeviceUse]]:
        """By device and allocation id. Each user of a claim is credited with all of it."""
        holders: dict[DeviceKey, dict[str, DeviceUse]] = {}
        for key, allocation in self._node.allocations.items():
            for device, use in peak_use(allocation.devices).items():
                holders.setdefault(device, {})[key] = use
        return holders

    def _deficits(self, candidate: Candidate) -> list[Deficit]:
        use = self._node.later.devices.get(candidate.key)
        if use is None or candidate.admits(use):
            return []
        holders = self._holders.get(candidate.key, {}).items()
        return [
            Deficit(amount, {key: held[part] for key, held in holders})
            for part, amount in _excess(candidate, use).items()
            if amount > 0
        ]


def _excess(candidate: Candidate, use: DeviceUse) -> dict[int, int]:
    device, grant = candidate.device, candidate.grant
    if candidate.needs_unused or 0 < device.compute_milli <= grant.compute_milli:
        return {_GRANTS: use.grants}
    return {
        _EXCLUSIVE: use.exclusive_grants,
        _MEMORY: use.memory_bytes + grant.memory_bytes - device.memory_bytes,
        _COMPUTE: device.compute_milli
        and use.compute_milli + (grant.compute_milli or 1) - device.compute_milli,
        _GRANTS: 0 if device.share_slots is None else use.grants + 1 - device.share_slots,
    }
