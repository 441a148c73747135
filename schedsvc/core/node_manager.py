"""The node manager."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from schedsvc.core.facts.ownership import check_owner
from schedsvc.model import limits
from schedsvc.model.allocation import EndReason
from schedsvc.model.base import Steps, stored_bytes
from schedsvc.model.device import DeviceList
from schedsvc.model.errors import FailedPreconditionError, NotFoundError
from schedsvc.model.node import Node
from schedsvc.placement import lifecycle
from schedsvc.state.draft import Draft


def register(draft: Draft, node: Node, manager: str, all_drivers: bool = False) -> bool:
    """Add or update a node, and say whether that changed it.

    With `all_drivers`, a driver that it does not list has gone.
    """
    old = draft.cluster.node_records.get(node.name)
    check_owner(old, manager)
    if old and is_another_machine(old, node):
        remove(draft, old)
        old = None
    old = old or Node(node.name, cordoned=False, create_revision=draft.revision)
    merged = replace(
        node,
        device_lists=_with_lists(old, () if all_drivers else old.device_lists, node.device_lists),
        cordoned=old.cordoned if node.cordoned is None else node.cordoned,
        uid=node.uid or old.uid,
        manager=manager,
        draining=old.draining,
        drain_deadline_ms=old.drain_deadline_ms,
        # Only a heartbeat ends a silence: a manager may well register a dead node again.
        unreachable=old.unreachable and node.heartbeat_timeout_ms is not None,
        create_revision=old.create_revision,
    )
    return draft.put_if_changed(merged)


def is_another_machine(known: Node, reported: Node) -> bool:
    return bool(known.uid and reported.uid) and known.uid != reported.uid


def _with_lists(
    node: Node, known: Iterable[DeviceList], news: Iterable[DeviceList]
) -> tuple[DeviceList, ...]:
    by_driver = {each.driver: each for each in (*known, *news)}
    lists = tuple(each for _, each in sorted(by_driver.items()) if each.devices)
    if len(lists) > limits.MAX_DRIVERS:
        raise FailedPreconditionError(f"node {node.name} would pass {limits.MAX_DRIVERS} drivers")
    if stored_bytes(lists) > limits.MAX_RECORD_BYTES:
        most = limits.MAX_RECORD_BYTES
        raise FailedPreconditionError(f"the devices of node {node.name} would pass {most} bytes")
    return lists


def register_all(draft: Draft, nodes: Sequence[Node], manager: str) -> Steps[None]:
    for node in nodes:
        register(draft, node, manager)
        yield


def _owned(draft: Draft, name: str, manager: str) -> Node:
    node = draft.cluster.node_records.get(name)
    if node is None:
        raise NotFoundError(f"node {name} is not registered")
    check_owner(node, manager)
    return node


def update_devices(
    draft: Draft, updates: Sequence[tuple[str, DeviceList]], manager: str
) -> Steps[None]:
    for name, devices in updates:
        node = _owned(draft, name, manager)
        lists = _with_lists(node, node.device_lists, [devices])
        draft.put_if_changed(replace(node, device_lists=lists))
        yield


def set_flag(draft: Draft, names: Sequence[str], manager: str, **flag: Any) -> Steps[None]:
    for name in names:
        draft.put_if_changed(replace(_owned(draft, name, manager), **flag))
        yield


def drain(
    draft: Draft, names: Sequence[str], manager: str, on: bool, deadline_ms: int | None = None
) -> Steps[None]:
    """`deadline_ms` counts from now. Without it, a node that goes on draining keeps its own."""
    if on and deadline_ms is None:
        return set_flag(draft, names, manager, draining=True)
    time_ms = None if deadline_ms is None else draft.now_ms + deadline_ms
    return set_flag(draft, names, manager, draining=on, drain_deadline_ms=time_ms)


def remove(draft: Draft, node: Node, spare: frozenset[str] = frozenset()) -> list[str]:
    """Forget a node. Returns the allocations that end with it: all but those in `spare`."""
    allocations = draft.cluster.nodes[node.name].allocations
    lost = sorted(identifier for identifier in allocations if identifier not in spare)
    for identifier in lost:
        message = f"node {node.name} was removed"
        lifecycle.end(draft, allocations[identifier], EndReason.LOST, message)
    draft.remove(node)
    draft.bury(Node, node.name)
    return lost


def remove_all(draft: Draft, names: Sequence[str], manager: str) -> Steps[list[str]]:
    lost = []
    for name in names:
        if node := draft.cluster.node_records.get(name):
            check_owner(node, manager)
            lost += remove(draft, node)
        else:
            draft.bury(Node, name)  # A sync that is under way may still list it.
        yield
    return lost
