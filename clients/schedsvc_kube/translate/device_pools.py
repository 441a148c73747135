"""The devices that ResourceSlices publish.

A node may have several pools of one driver, so a device's id is "pool/name", and a counter set's
name is "pool#name".
"""

import collections
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from schedsvc.v1 import device_pb2 as pb
from schedsvc_client.quantity import INT64_MAX
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.objects import ResourceSlice
from schedsvc_kube.objects.base import NodeSelector
from schedsvc_kube.objects.resource import Attribute, Capacity, Device, RequestPolicy
from schedsvc_kube.translate.amounts import thousandths, whole_amount

TAINT_EFFECTS = {
    "NoSchedule": pb.DEVICE_TAINT_EFFECT_NO_SCHEDULE,
    "NoExecute": pb.DEVICE_TAINT_EFFECT_NO_EXECUTE,
}

PoolKey = tuple[str, str]
"""A driver, and a pool's name."""


class Published(NamedTuple):
    """A device, and the slice that lists it."""

    device: Device
    parent: ResourceSlice

    @property
    def node(self) -> str:
        """Empty if several nodes reach it."""
        return self.parent.spec.node_name or self.device.node_name

    @property
    def selector(self) -> NodeSelector | None:
        return self.parent.spec.node_selector or self.device.node_selector

    def is_reached_from(self, node: str, labels: Mapping[str, str]) -> bool:
        if self.node:
            return self.node == node
        if self.selector:
            return any(term.matches(node, labels) for term in self.selector.node_selector_terms)
        return self.parent.spec.all_nodes or self.device.all_nodes


class DevicePool:
    """The slices of a pool's latest generation."""

    def __init__(self, slices: Iterable[ResourceSlice]) -> None:
        slices = sorted(slices, key=lambda each: (-each.spec.pool.generation, each.key))
        self._pool, self.driver = slices[0].spec.pool, slices[0].spec.driver
        self.title = f"pool {self._pool.name} of {self.driver}"
        self._slices = [e for e in slices if e.spec.pool.generation == self._pool.generation]
        self.devices = {
            f"{self._pool.name}/{device.name}": Published(device, each)
            for each in self._slices
            for device in each.spec.devices
        }
        self._by_node: dict[str, list[str]] = collections.defaultdict(list)
        self._consumers: dict[str, list[str]] = collections.defaultdict(list)
        for key, published in self.devices.items():
            self._by_node[published.node].append(key)
            for each in published.device.consumes_counters:
                self._consumers[self._set_name(each.counter_set)].append(key)

    @property
    def nodes(self) -> set[str]:
        """Those that its devices name, and "" if some go by a selector or reach all."""
        return set(self._by_node)

    def add_to(self, out: pb.DeviceList, node: str, labels: Mapping[str, str]) -> None:
        """Adds the devices that a node reaches, and those that compete with them for counters."""
        keys = (*self._by_node.get(node, ()), *self._by_node.get("", ()))
        reached = [
            key
            for key in keys
            if key in self._messages and self.devices[key].is_reached_from(node, labels)
        ]
        out.devices.extend(self._messages[key] for key in reached)
        sets = {name for key in reached for name in self._messages[key].consumed_counters}
        others = {key for name in sets for key in self._consumers[name]}.difference(reached)
        for key in sorted(others & self._messages.keys()):
            out.devices.append(self._messages[key])
            out.devices[-1].reach = pb.DEVICE_REACH_ELSEWHERE
            sets.update(self._messages[key].consumed_counters)
        for name in sets:
            out.counter_sets[name].amounts.update(self._counters[name])

    def rivals(self, key: str) -> set[str]:
        """The devices that can never be in use together with this one."""
        consumed = self._messages[key].consumed_counters if key in self._messages else {}
        return {
            other
            for name, counters in consumed.items()
            for other in self._consumers[name]
            if other in self._messages
            and name in (theirs := self._messages[other].consumed_counters)
            and any(
                amount + theirs[name].amounts.get(counter, 0) > self._counters[name][counter]
                for counter, amount in counters.amounts.items()
            )
        }

    @functools.cached_property
    def notes(self) -> list[str]:
        title, notes = self.title, []
        if len(self._slices) < (count := self._pool.resource_slice_count):
            notes.append(f"{title} has {len(self._slices)} of its {count} slices")
        if self._lists_one_twice:
            return [*notes, f"{title} is left out: it lists a device twice"]
        for published in self.devices.values():
            if cause := self._unjudged_feature(published):
                notes.append(f"{title}: devices that {cause} are not judged, and go to no new pod")
            if any(value.is_list for value in published.device.attributes.values()):
                notes.append(f"{title}: attributes that are lists match no selector or constraint")
        return list(dict.fromkeys(notes))

    @property
    def _lists_one_twice(self) -> bool:
        return len(self.devices) < sum(len(each.spec.devices) for each in self._slices)

    def _set_name(self, name: str) -> str:
        return f"{self._pool.name}#{name}"

    @functools.cached_property
    def _counters(self) -> dict[str, dict[str, int]]:
        return {
            self._set_name(each.name): self._counted(each.counters, f"{parent.title}: {each.name}")
            for parent in self._slices
            for each in parent.spec.shared_counters
        }

    def _counted(self, given: Mapping[str, Capacity], path: str) -> dict[str, int]:
        """Counters are compared only with each other, so those with fractions are scaled up."""
        return {
            name: min(
                thousandths(each.value, f"{path}.{name}") // (1 if name in self._split else 1000),
                INT64_MAX,
            )
            for name, each in given.items()
        }

    @functools.cached_property
    def _split(self) -> set[str]:
        """The names of the counters of which some amount is not whole."""
        offered = (each.counters for parent in self._slices for each in parent.spec.shared_counters)
        consumed = (e.counters for d in self.devices.values() for e in d.device.consumes_counters)
        return {
            name
            for counters in (*offered, *consumed)
            for name, each in counters.items()
            if thousandths(each.value, f"{self.title}: counter {name}") % 1000
        }

    def _lacks_counters(self, device: Device) -> bool:
        return not all(
            (name := self._set_name(each.counter_set)) in self._counters
            and each.counters.keys() <= self._counters[name].keys()
            for each in device.consumes_counters
        )

    def _unjudged_feature(self, published: Published) -> str:
        device, parent = published
        if parent.spec.skip_node_operations:
            return "skip node operations"
        if device.node_allocatable_resources:
            return "take the node's own resources"
        if self._lacks_counters(device):
            return "consume counters which the pool does not list"
        return "have binding conditions" if device.binding_conditions else ""

    @functools.cached_property
    def _messages(self) -> dict[str, pb.Device]:
        if self._lists_one_twice:
            return {}
        messages = {key: self._message(key, each) for key, each in self.devices.items()}
        for keys in self._consumers.values():
            if len({self.devices[key].node for key in keys}) > 1:
                for key in keys:  # Other nodes must learn when it takes their counters.
                    messages[key].reach = pb.DEVICE_REACH_NETWORKED
        return messages

    def _message(self, key: str, published: Published) -> pb.Device:
        device, path = published.device, f"{published.parent.title}: device {published.device.name}"
        message = pb.Device(
            id=key,
            unhealthy=bool(self._unjudged_feature(published)),
            attributes={
                name: _attribute(value, f"{path}: attributes.{name}")
                for name, value in device.attributes.items()
                if not value.is_list
            },
            capacities=_capacities(device, f"{path}: capacity"),
            consumable=device.allow_multiple_allocations,
            reach=pb.DEVICE_REACH_UNSPECIFIED if published.node else pb.DEVICE_REACH_NETWORKED,
        )
        for taint in device.taints:
            if taint.effect in TAINT_EFFECTS:
                message.taints.add(
                    key=taint.key, value=taint.value, effect=TAINT_EFFECTS[taint.effect]
                )
        for each in () if self._lacks_counters(device) else device.consumes_counters:
            amounts = self._counted(each.counters, f"{path}: consumesCounters")
            message.consumed_counters[self._set_name(each.counter_set)].amounts.update(amounts)
        for name, capacity in device.capacity.items() if message.consumable else ():
            if capacity.request_policy:
                policy = _policy(capacity.request_policy, f"{path}: capacity.{name}.requestPolicy")
                message.capacity_policies[name].CopyFrom(policy)
        return message


class DevicePools:
    """All of a cluster's slices, kept up to date one change at a time."""

    def __init__(self, slices: Iterable[ResourceSlice] = ()) -> None:
        self._slices: dict[PoolKey, dict[str, ResourceSlice]] = {}
        self._pools: dict[PoolKey, DevicePool] = {}
        self._by_node: dict[str, set[PoolKey]] = {}
        for each in slices:
            self._slices.setdefault(_pool_key(each), {})[each.key] = each
        for key in list(self._slices):
            self._read(key)

    def __iter__(self) -> Iterator[DevicePool]:
        return (self._pools[key] for key in sorted(self._pools))

    @property
    def named_nodes(self) -> set[str]:
        return self._by_node.keys() - {""}

    def pool_of(self, driver: str, device_id: str) -> DevicePool | None:
        return self._pools.get((driver, device_id.rpartition("/")[0]))

    def near(self, node: str) -> list[DevicePool]:
        """The pools that may have devices for a node."""
        keys = {*self._by_node.get(node, ()), *self._by_node.get("", ())}
        return [self._pools[key] for key in sorted(keys)]

    def change(self, old: ResourceSlice | None, new: ResourceSlice | None) -> set[str]:
        """Returns the nodes whose devices may have changed. "" stands for all."""
        if old:
            del self._slices[_pool_key(old)][old.key]
        if new:
            self._slices.setdefault(_pool_key(new), {})[new.key] = new
        return {name for key in {_pool_key(e) for e in (old, new) if e} for name in self._read(key)}

    def _read(self, key: PoolKey) -> set[str]:
        nodes = self._pools.pop(key).nodes if key in self._pools else set()
        for name in nodes:
            self._by_node[name].remove(key)
            if not self._by_node[name]:
                del self._by_node[name]
        if not self._slices[key]:
            del self._slices[key]
            return nodes
        pool = self._pools[key] = DevicePool(self._slices[key].values())
        for name in pool.nodes:
            self._by_node.setdefault(name, set()).add(key)
        return nodes | pool.nodes

    def lists_on(self, node: str, labels: Mapping[str, str]) -> dict[str, pb.DeviceList]:
        """By driver."""
        lists: dict[str, pb.DeviceList] = {}
        for pool in self.near(node):
            pool.add_to(
                lists.setdefault(pool.driver, pb.DeviceList(driver=pool.driver)), node, labels
            )
        return lists


def _pool_key(given: ResourceSlice) -> PoolKey:
    return given.spec.driver, given.spec.pool.name


def _capacities(device: Device, path: str) -> dict[str, int]:
    """Requests are rounded up, so what they share out is rounded down."""
    given = {name: each.value for name, each in device.capacity.items()}
    if not device.allow_multiple_allocations:
        return quantities(given, path)
    return {
        name: min(thousandths(text, f"{path}.{name}") // 1000, INT64_MAX)
        for name, text in given.items()
    }


def quantities(given: Mapping[str, str], path: str) -> dict[str, int]:
    return {name: _quantity(text, f"{path}.{name}") for name, text in given.items()}


def _quantity(text: str, path: str) -> int:
    return min(whole_amount(text, path), INT64_MAX)


def _policy(given: RequestPolicy, path: str) -> pb.CapacityPolicy:
    span = given.valid_range
    return pb.CapacityPolicy(
        default_amount=None if given.default is None else _quantity(given.default, path),
        valid_amounts=[_quantity(each, path) for each in given.valid_values],
        min_amount=_quantity(span.least, path),
        max_amount=None if span.most is None else _quantity(span.most, path),
        step=_quantity(span.step, path),
    )


def _attribute(given: Attribute, path: str) -> pb.Attribute:
    values: dict[str, Any] = {
        "string_value": given.string,
        "int_value": given.integer,
        "bool_value": given.boolean,
        "version_value": given.version,
    }
    if sum(value is not None for value in values.values()) != 1:
        raise ManifestError(f"{path}: expected exactly one of string, int, bool and version")
    return pb.Attribute(**values)
