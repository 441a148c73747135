"""Keeps the service's volumes and storage pools equal to the cluster's storage."""

from collections.abc import Callable

from schedsvc.v1.node_pb2 import Node
from schedsvc.v1.volume_pb2 import StoragePool, Volume
from schedsvc_client import AsyncClient
from schedsvc_kube.bridge.cluster import Cluster
from schedsvc_kube.bridge.feed import Feed, namespaced_name
from schedsvc_kube.objects import Pod
from schedsvc_kube.objects.storage import (
    CSIDriver,
    CSINode,
    CSIStorageCapacity,
    PersistentVolume,
    PersistentVolumeClaim,
    StorageClass,
    VolumeAttachment,
)
from schedsvc_kube.translate.storage import claims, mounts, pools
from schedsvc_kube.translate.storage.catalog import Links, claim_of, detaching_from


class StorageFeeds:
    """Marks as stale each record that a changed object is read for. Flush `pools` before
    `volumes`: a volume that is put as made no longer keeps others from its pool."""

    def __init__(
        self, cluster: Cluster, client: AsyncClient, nodes: Feed[Node], wake: Callable[[], None]
    ) -> None:
        self._client, self._nodes = client, nodes
        self.pools = Feed(self._pool, client.put_storage_pools, client.remove_storage_pools)
        self.volumes = Feed(self._volume, client.put_volumes, self._remove_volumes)
        self._pods, self._catalog = cluster.pods.objects, cluster.storage.catalog
        self._claims_by_volume, self._pods_by_inline_volume = Links(), Links()
        storage = cluster.storage
        storage.claims.listeners.append(self._claim_changed)
        storage.volumes.listeners.append(self._volume_changed)
        storage.classes.listeners.append(self._class_changed)
        storage.drivers.listeners.append(self._driver_changed)
        storage.capacities.listeners.append(self._capacity_changed)
        storage.nodes.listeners.append(self._limits_changed)
        storage.attachments.listeners.append(self._attachment_changed)
        cluster.pods.listeners.append(self._pod_changed)
        for informer in storage.all:
            informer.listeners.append(lambda _old, _new: wake())

    def _pool(self, name: str) -> StoragePool | None:
        source = pools.source_of(name, self._catalog)
        return pools.pool(source, self._catalog) if source else None

    def _volume(self, key: str) -> Volume | None:
        if users := self._pods_by_inline_volume.get(key):
            return mounts.inline_volumes(self._pods[min(users)])[key]
        claim = self._catalog.claims.get(key)
        return claims.volume(claim, self._catalog) if claim else None

    async def _remove_volumes(self, keys: list[str]) -> None:
        await self._client.remove_volumes(map(namespaced_name, keys))

    def _claim_changed(
        self, old: PersistentVolumeClaim | None, new: PersistentVolumeClaim | None
    ) -> None:
        if claim := new or old:
            before, after = (each.spec.volume_name if each else "" for each in (old, new))
            self._claims_by_volume.move(claim.key, before, after)
            self.volumes.touch([claim.key])
            reserved = self._catalog.reserved.get(claim.key, ())
            self.pools.touch(pools.name_of(self._catalog.volumes[key]) for key in reserved)

    def _volume_changed(self, old: PersistentVolume | None, new: PersistentVolume | None) -> None:
        if volume := new or old:
            self.pools.touch([pools.name_of(volume)])
            self.volumes.touch(filter(None, (claim_of(old), claim_of(new))))
            self.volumes.touch(self._claims_by_volume.get(volume.key, ()))

    def _class_changed(self, old: StorageClass | None, new: StorageClass | None) -> None:
        if changed := new or old:
            self._touch_provisioning(changed)
            users = self._catalog.claims.items()
            self.volumes.touch(key for key, claim in users if claim.storage_class == changed.key)

    def _driver_changed(self, old: CSIDriver | None, new: CSIDriver | None) -> None:
        if changed := new or old:
            for storage_class in self._catalog.classes.values():
                if storage_class.provisioner == changed.key:
                    self._touch_provisioning(storage_class)

    def _touch_provisioning(self, storage_class: StorageClass) -> None:
        self.pools.touch([pools.name_of(storage_class)])
        self.pools.touch(
            pools.name_of(capacity)
            for capacity in self._catalog.capacities.values()
            if capacity.storage_class_name == storage_class.key
        )

    def _capacity_changed(
        self, old: CSIStorageCapacity | None, new: CSIStorageCapacity | None
    ) -> None:
        self.pools.touch(pools.name_of(each) for each in (old, new) if each)

    def _limits_changed(self, old: CSINode | None, new: CSINode | None) -> None:
        self._nodes.touch(each.key for each in (old, new) if each)

    def _attachment_changed(
        self, old: VolumeAttachment | None, new: VolumeAttachment | None
    ) -> None:
        self._nodes.touch(filter(None, (detaching_from(old), detaching_from(new))))

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if old and new and old.spec.volumes == new.spec.volumes:
            return
        if old:
            for key in mounts.inline_volumes(old):
                self._pods_by_inline_volume.move(old.key, key, "")
                self.volumes.touch([key])
        if new:
            for key in mounts.inline_volumes(new):
                self._pods_by_inline_volume.move(new.key, "", key)
                self.volumes.touch([key])
