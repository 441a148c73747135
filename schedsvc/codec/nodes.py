"""Nodes and namespaces."""

from schedsvc.codec import fields
from schedsvc.codec.devices import read_device_list, write_device_list
from schedsvc.model import limits
from schedsvc.model.device import UNUSED, DeviceList
from schedsvc.model.node import Namespace, Node, Taint, TaintEffect
from schedsvc.placement.devices.claims import misplaced_users
from schedsvc.placement.devices.network import with_network
from schedsvc.state.cluster import Cluster
from schedsvc.state.node_state import NodeState
from schedsvc.v1 import cluster_service_pb2, node_service_pb2
from schedsvc.v1 import node_pb2 as pb


def _read_taint(message: pb.Taint) -> Taint:
    return Taint(
        fields.name(message.key, "key"),
        fields.member(TaintEffect, message.effect, "effect"),
        fields.text(message.value, "value"),
    )


def read_node(message: pb.Node) -> Node:
    name = fields.name(message.name, "name")
    lists = fields.each(message.device_lists, "device_lists", read_device_list, limits.MAX_DRIVERS)
    fields.unique([each.driver for each in lists], "device_lists", "driver")
    timeout = None
    if message.HasField("heartbeat_timeout_ms"):
        timeout = fields.duration(message.heartbeat_timeout_ms, "heartbeat_timeout_ms")
    return Node(
        name,
        fields.labels(message.labels),
        fields.amounts(message.resources, "resources"),
        tuple(sorted(lists, key=lambda each: each.driver)),
        fields.each(message.taints, "taints", _read_taint, limits.MAX_RULES),
        message.cordoned if message.HasField("cordoned") else None,
        timeout,
        fields.text(message.uid, "uid", limits.MAX_NAME_LENGTH),
        volume_limits=fields.amounts(message.volume_limits, "volume_limits"),
    )


def read_device_update(message: node_service_pb2.DeviceUpdate) -> tuple[str, DeviceList]:
    node = fields.name(message.node, "node")
    return node, fields.inside("device_list", read_device_list, message.device_list)


def write_node(out: pb.NodeStatus, node: Node) -> None:
    out.manager = node.manager
    out.draining, out.drain_deadline_time_unix_ms = node.draining, node.drain_deadline_ms or 0
    out.unreachable = node.unreachable
    out.create_revision = node.create_revision
    out.update_revision = node.revision
    spec = out.node
    spec.name = node.name
    spec.uid = node.uid
    spec.cordoned = bool(node.cordoned)
    spec.labels.update(node.labels)
    spec.resources.update(node.resources)
    spec.volume_limits.update(node.volume_limits)
    for devices in node.device_lists:
        write_device_list(spec.device_lists.add(), devices)
    for taint in node.taints:
        spec.taints.add(key=taint.key, value=taint.value, effect=taint.effect)
    if node.heartbeat_timeout_ms is not None:
        spec.heartbeat_timeout_ms = node.heartbeat_timeout_ms


def _write_usage(out: pb.Usage, capacity: int, now: int, later: int) -> None:
    out.capacity = capacity
    out.now = fields.saturated(now)
    out.later = fields.saturated(later)


def write_node_state(out: pb.NodeStatus, cluster: Cluster, name: str) -> None:
    state = cluster.nodes[name]
    write_node(out, state.node)
    usage, now, later = out.usage, state.now, state.later
    usage.allocation_count = len(state.allocations)
    usage.overcommitted.extend(state.overcommitted())
    if cluster.claim_footprints:
        usage.misplaced_allocation_ids.extend(misplaced_users(cluster, state))
    for name in {*state.capacity, *now.resources, *later.resources}:
        amounts = (each.get(name, 0) for each in (state.capacity, now.resources, later.resources))
        _write_usage(usage.resources[name], *amounts)
    _write_device_usage(usage, with_network(cluster, state))


def _write_device_usage(usage: pb.NodeUsage, state: NodeState) -> None:
    for key, device in state.devices().items():
        first, then = state.now.devices.get(key, UNUSED), state.later.devices.get(key, UNUSED)
        entry = usage.devices.add(driver=key[0], device_id=key[1], grant_count=first.grants)
        _write_usage(entry.memory_bytes, device.memory_bytes, first.memory_bytes, then.memory_bytes)
        _write_usage(
            entry.compute_milli, device.compute_milli, first.compute_milli, then.compute_milli
        )
        for name, capacity in device.capacities if device.consumable else ():
            taken = (dict(each.capacities).get(name, 0) for each in (first, then))
            _write_usage(entry.capacities[name], capacity, *taken)


def read_namespace(message: cluster_service_pb2.Namespace) -> Namespace:
    name = fields.namespace(fields.name(message.name, "name"), "name")
    return Namespace(name, fields.labels(message.labels))


def write_namespace(out: cluster_service_pb2.Namespace, namespace: Namespace) -> None:
    out.name = namespace.name
    out.labels.update(namespace.labels)
