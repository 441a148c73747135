"""Keeps the service's nodes and definitions, such as claims and budgets, equal to the cluster's."""

import collections
import re
from collections.abc import Callable
from typing import Any

import structlog
from msgspec.structs import replace

from schedsvc.v1 import cluster_service_pb2, device_pb2, node_pb2
from schedsvc.v1.disruption_pb2 import DisruptionBudget
from schedsvc_client import AsyncClient, SchedsvcError
from schedsvc_kube.bridge import metrics
from schedsvc_kube.bridge.cluster import Cluster
from schedsvc_kube.bridge.feed import Feed, namespaced_name
from schedsvc_kube.bridge.storage.feeds import StorageFeeds
from schedsvc_kube.dialects.registry import DIALECTS
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.objects import Node, Object, ResourceSlice
from schedsvc_kube.translate import budgets, dra, nodes
from schedsvc_kube.translate.gpu_nodes import GPU, STATIC_MIG

_log = structlog.get_logger()


class NodeReplacedError(Exception):
    """Its pods must be counted on the new node in the very commit that adds it: sync again."""


class Inventory:
    """A feed for each kind of record. A fault in a node's devices costs only those devices."""

    def __init__(self, cluster: Cluster, client: AsyncClient, wake: Callable[[], None]) -> None:
        self._cluster, self._client, self._wake = cluster, client, wake
        self.namespaces = Feed(self._namespace, client.put_namespaces, client.remove_namespaces)
        self.classes = Feed(self._class, client.put_device_classes, client.remove_device_classes)
        self.nodes = Feed(self._node, client.register_nodes, client.remove_nodes, _drop_devices)
        self.claims = Feed(self._claim, client.put_claims, self._remove_claims, _drop_selectors)
        self._storage = StorageFeeds(cluster, client, self.nodes, wake)
        self.budgets = Feed(self._budget, client.put_disruption_budgets, self._remove_budgets)
        self._lately_removed: collections.deque[str] = collections.deque(maxlen=1000)
        cluster.namespaces.listeners.append(self._toucher(self.namespaces))
        cluster.classes.listeners.append(self._toucher(self.classes))
        cluster.nodes.listeners.append(self._toucher(self.nodes))
        cluster.claims.listeners.append(self._toucher(self.claims))
        cluster.budgets.listeners.append(self._toucher(self.budgets))
        cluster.slices.listeners.append(self._slice_changed)
        for kind in (kind for dialect in DIALECTS for kind in dialect.node_sources):
            cluster.views[kind].listeners.append(self._relabel_nodes)

    @property
    def by_sync_field(self) -> dict[str, Feed[Any]]:
        """In the order in which they are sent."""
        return {
            "namespaces": self.namespaces,
            "disruption_budgets": self.budgets,
            "device_classes": self.classes,
            "claims": self.claims,
            "storage_pools": self._storage.pools,
            "volumes": self._storage.volumes,
            "nodes": self.nodes,
        }

    async def flush(self) -> None:
        for feed in self.by_sync_field.values():
            await feed.flush()

    def _toucher(self, feed: Feed[Any]) -> Callable[[Object | None, Object | None], None]:
        def touch(old: Object | None, new: Object | None) -> None:
            feed.touch(each.key for each in (old, new) if each)
            self._wake()

        return touch

    def _relabel_nodes(self, old: Object | None, new: Object | None) -> None:
        if not (old and new and new.says_the_same_as(old)):
            self.nodes.touch(self._cluster.nodes.objects)
            self._wake()

    def _slice_changed(self, old: ResourceSlice | None, new: ResourceSlice | None) -> None:
        names = self._cluster.device_pools.change(old, new)
        self.nodes.touch(self._cluster.nodes.objects if "" in names else names)
        self._wake()

    def _namespace(self, name: str) -> cluster_service_pb2.Namespace | None:
        found = self._cluster.namespaces.objects.get(name)
        return nodes.namespace(name, found.metadata.labels) if found else None

    def _class(self, name: str) -> device_pb2.DeviceClass | None:
        found = self._cluster.classes.objects.get(name)
        for note in dra.class_notes(found) if found else ():
            _log.warning(note)
        return dra.device_class(found) if found else None

    def _claim(self, key: str) -> device_pb2.Claim | None:
        found = self._cluster.claims.objects.get(key)
        return dra.claim(found) if found and dra.is_known_to_service(found) else None

    def _budget(self, key: str) -> DisruptionBudget | None:
        found = self._cluster.budgets.objects.get(key)
        return budgets.budget(found) if found and budgets.has_effect(found) else None

    async def _remove_budgets(self, keys: list[str]) -> None:
        await self._client.remove_disruption_budgets(map(namespaced_name, keys))

    async def _remove_claims(self, keys: list[str]) -> None:
        await self._client.remove_claims(map(namespaced_name, keys))

    def _node(self, name: str) -> node_pb2.Node | None:
        found, before = self._cluster.nodes.objects.get(name), self.nodes.sent.get(name)
        if found is None:
            if before:
                self._lately_removed.append(name)
            return None
        replaced = before.uid != found.metadata.uid if before else self._has_old_pods(name)
        if replaced:
            raise NodeReplacedError(f"node {name} was replaced")
        notes: list[str] = []
        # A driver's list stays in the service until an empty one replaces it.
        drivers = (each.driver for each in (before.device_lists if before else ()))
        published = {driver: device_pb2.DeviceList(driver=driver) for driver in drivers}
        for pool in self._cluster.device_pools.near(name):
            devices = published.setdefault(pool.driver, device_pb2.DeviceList(driver=pool.driver))
            try:
                notes += pool.notes
                pool.add_to(devices, name, found.metadata.labels)
            except ManifestError as error:
                notes.append(f"{pool.title} is left out: {error}")
        try:
            node = nodes.node(found, published, notes)
        except ManifestError as error:
            notes.append(f"its GPUs are left out: {error}")
            node = nodes.node(_without_gpus(found), published, notes)
        node.labels.update(self._cluster.around.reader.node_labels(found))
        node.volume_limits.update(self._cluster.storage.catalog.volume_limits(name))
        if node != before:
            for note in dict.fromkeys(notes):
                _log.warning(note, node=name)
        return node

    def _has_old_pods(self, name: str) -> bool:
        """Their allocations ended with the old node, and may not have been reported again yet."""
        pods = self._cluster.pods.objects.values()
        return name in self._lately_removed and any(pod.spec.node_name == name for pod in pods)


def _drop_devices(node: node_pb2.Node, error: SchedsvcError) -> bool:
    found = re.search(r"device_lists\[(\d+)\]", error.field)
    if found is None:
        return False
    refused = node.device_lists[int(found[1])]
    _log.error("devices are left out", node=node.name, driver=refused.driver, error=str(error))
    metrics.LEFT_OUT.inc()
    if refused.devices:
        del refused.devices[:]
        refused.counter_sets.clear()
    else:
        del node.device_lists[int(found[1])]
    return True


def _drop_selectors(claim: device_pb2.Claim, error: SchedsvcError) -> bool:
    """The devices of an allocated claim are taken, whatever they were chosen by."""
    size = claim.ByteSize()
    for request in claim.requests if claim.node else ():
        for each in (request, *request.first_available):
            del each.selectors[:]
    return claim.ByteSize() < size


def _without_gpus(node: Node) -> Node:
    allocatable = {k: n for k, n in node.status.allocatable.items() if not STATIC_MIG.fullmatch(k)}
    return replace(
        node,
        metadata=replace(node.metadata, annotations={}),
        status=replace(node.status, allocatable=allocatable | {GPU: "0"}),
    )
