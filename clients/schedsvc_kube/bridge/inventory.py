"""Keeps the service's nodes, namespaces, device classes and claims equal to the cluster's."""

import collections
import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Generic

import structlog
from msgspec.structs import replace

from schedsvc.v1 import cluster_service_pb2, device_pb2, node_pb2
from schedsvc.v1.common_pb2 import NamespacedName
from schedsvc_client import AsyncClient, SchedsvcError
from schedsvc_kube.batches import batches
from schedsvc_kube.bridge import metrics
from schedsvc_kube.bridge.cluster import Cluster
from schedsvc_kube.bridge.sending import M, Mend, Send, send_each
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.objects import Node, Object, ResourceSlice
from schedsvc_kube.translate import dra, nodes
from schedsvc_kube.translate.gpu_nodes import GPU

_log = structlog.get_logger()


class NodeReplacedError(Exception):
    """Its pods must be counted on the new node in the very commit that adds it: sync again."""


class Feed(Generic[M]):
    """One kind of record. `build` gives a key's message, or None if it should not exist."""

    def __init__(
        self,
        build: Callable[[str], M | None],
        put: Send[M],
        remove: Callable[[list[str]], Awaitable[object]],
        mend: Mend[M] | None = None,
    ) -> None:
        self.mend = mend
        self.sent: dict[str, M] = {}
        self.refused: dict[str, str] = {}
        self._build, self._put, self._remove = build, put, remove
        self._stale: set[str] = set()
        self._forced: set[str] = set()

    def touch(self, keys: Iterable[str], *, even_if_unchanged: bool = False) -> None:
        (self._forced if even_if_unchanged else self._stale).update(keys)

    def take_changes(self) -> tuple[dict[str, M], list[str]]:
        """The records to put and the keys to remove, which count as sent from now on."""
        changed, gone = {}, []
        for key in sorted(self._stale | self._forced):
            self.refused.pop(key, None)
            try:
                message = self._build(key)
            except ManifestError as error:
                self._note_refusal(key, str(error))
                message = None
            if message is None:
                if self.sent.pop(key, None) is not None:
                    gone.append(key)
            elif key in self._forced or message != self.sent.get(key):
                changed[key] = self.sent[key] = message
        self._stale, self._forced = set(), set()
        return changed, gone

    def drop(self, refused: dict[str, str]) -> None:
        for key, why in refused.items():
            del self.sent[key]
            self._note_refusal(key, why)

    async def flush(self) -> None:
        changed, gone = self.take_changes()
        refused = await send_each(changed, self._put, self.mend)
        self.drop(refused)
        # An earlier version of what is refused would be a false one.
        for keys in batches([*gone, *refused], len):
            await self._remove(keys)

    def _note_refusal(self, key: str, why: str) -> None:
        self.refused[key] = why
        metrics.LEFT_OUT.inc()
        _log.error("an object is left out", name=key, error=why)


class Inventory:
    """A feed for each kind of record. A fault in a node's devices costs only those devices."""

    def __init__(self, cluster: Cluster, client: AsyncClient, wake: Callable[[], None]) -> None:
        self._cluster, self._client, self._wake = cluster, client, wake
        self.namespaces = Feed(self._namespace, client.put_namespaces, client.remove_namespaces)
        self.classes = Feed(self._class, client.put_device_classes, client.remove_device_classes)
        self.nodes = Feed(self._node, client.register_nodes, client.remove_nodes, _drop_devices)
        self.claims = Feed(self._claim, client.put_claims, self._remove_claims, _drop_selectors)
        self._slices: dict[tuple[str, str], dict[str, ResourceSlice]] = {}
        self._node_pools: dict[str, set[tuple[str, str]]] = collections.defaultdict(set)
        self._lately_removed: collections.deque[str] = collections.deque(maxlen=1000)
        cluster.namespaces.listeners.append(self._toucher(self.namespaces))
        cluster.classes.listeners.append(self._toucher(self.classes))
        cluster.nodes.listeners.append(self._toucher(self.nodes))
        cluster.claims.listeners.append(self._toucher(self.claims))
        cluster.slices.listeners.append(self._slice_changed)

    @property
    def by_sync_field(self) -> dict[str, Feed[Any]]:
        """In the order in which they are sent."""
        return {
            "namespaces": self.namespaces,
            "device_classes": self.classes,
            "claims": self.claims,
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

    def _slice_changed(self, old: ResourceSlice | None, new: ResourceSlice | None) -> None:
        if old:
            del self._slices[dra.pool_key(old)][old.key]
        if new:
            self._slices.setdefault(dra.pool_key(new), {})[new.key] = new
        for changed in filter(None, (old, new)):
            pool = dra.pool_key(changed)
            # A new generation outdates the pool's other slices, on whatever node they are.
            for member in (changed, *self._slices.get(pool, {}).values()):
                names = {member.spec.node_name, *(each.node_name for each in member.spec.devices)}
                for name in names - {""}:
                    self._node_pools[name].add(pool)
                    self.nodes.touch([name])
            if not self._slices.get(pool):
                self._slices.pop(pool, None)
        self._wake()

    def _namespace(self, name: str) -> cluster_service_pb2.Namespace | None:
        found = self._cluster.namespaces.objects.get(name)
        return nodes.namespace(name, found.metadata.labels) if found else None

    def _class(self, name: str) -> device_pb2.DeviceClass | None:
        found = self._cluster.classes.objects.get(name)
        return dra.device_class(found) if found else None

    def _claim(self, key: str) -> device_pb2.Claim | None:
        found = self._cluster.claims.objects.get(key)
        return dra.claim(found) if found and dra.is_known_to_service(found) else None

    async def _remove_claims(self, keys: list[str]) -> None:
        await self._client.remove_claims(map(namespaced_name, keys))

    def _node(self, name: str) -> node_pb2.Node | None:
        pools = self._node_pools.pop(name, set()) & self._slices.keys()
        if pools:
            self._node_pools[name] = pools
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
        published: dict[str, list[device_pb2.Device]] = {
            each.driver: [] for each in (before.device_lists if before else ())
        }
        for driver, pool in sorted(pools):
            try:
                devices = dra.pool_devices(self._slices[driver, pool].values(), notes)
            except ManifestError as error:
                notes.append(f"pool {pool} of {driver} is left out: {error}")
            else:
                published.setdefault(driver, []).extend(devices.get(name, ()))
        try:
            node = nodes.node(found, published, notes)
        except ManifestError as error:
            notes.append(f"its GPUs are left out: {error}")
            node = nodes.node(_without_gpus(found), published, notes)
        if node != before:
            for note in dict.fromkeys(notes):
                _log.warning(note, node=name)
        return node

    def _has_old_pods(self, name: str) -> bool:
        """Their allocations ended with the old node, and may not have been reported again yet."""
        pods = self._cluster.pods.objects.values()
        return name in self._lately_removed and any(pod.spec.node_name == name for pod in pods)


def namespaced_name(key: str) -> NamespacedName:
    namespace, _, name = key.partition("/")
    return NamespacedName(namespace=namespace, name=name)


def _drop_devices(node: node_pb2.Node, error: SchedsvcError) -> bool:
    found = re.search(r"device_lists\[(\d+)\]", error.field)
    if found is None:
        return False
    refused = node.device_lists[int(found[1])]
    _log.error("devices are left out", node=node.name, driver=refused.driver, error=str(error))
    metrics.LEFT_OUT.inc()
    if refused.devices:
        del refused.devices[:]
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
    return replace(
        node,
        metadata=replace(node.metadata, annotations={}),
        status=replace(node.status, allocatable=node.status.allocatable | {GPU: "0"}),
    )
