"""Gets a pod's claims bound, where the service has chosen, before the pod is.

The bridge only starts a binding: it reserves a PersistentVolume for the claim, or selects the node
to provision for. Kubernetes' controllers finish it. Each write is conditional on the object's
version, so a volume that someone else has just taken is never taken again. Nothing is rolled
back, as a claim keeps its volume whatever becomes of its pod.
"""

import asyncio
import time
from collections.abc import Callable, Mapping

from schedsvc_kube.bridge.api import Api, ApiError, K, insist
from schedsvc_kube.bridge.cluster import Cluster
from schedsvc_kube.bridge.informer import Informer
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.objects import Object, Pod
from schedsvc_kube.objects.storage import SELECTED_NODE, PersistentVolume, PersistentVolumeClaim
from schedsvc_kube.translate.storage import mounts, pools, reach
from schedsvc_kube.translate.storage.catalog import is_reserved_for

BINDING_SECONDS = 600
_ATTEMPTS = 20
_LONGEST_PAUSE_SECONDS = 0.5


class VolumeError(Exception):
    """A claim cannot get a volume that the pod's node reaches."""


class VolumeBinder:
    """Carries out the volume bindings of placements."""

    def __init__(self, api: Api, cluster: Cluster) -> None:
        self._api, self._nodes = api, cluster.nodes.objects
        self._storage, self._catalog = cluster.storage, cluster.storage.catalog

    async def bind(
        self, pod: Pod, node: str, chosen: Mapping[str, str], wanted: Callable[[], bool]
    ) -> bool:
        """`chosen` has a pool by claim name. False if the placement is withdrawn meanwhile."""
        pool_of = {mount.key: chosen.get(mount.claim, "") for mount in mounts.mounts(pod)}
        if obstacle := mounts.obstacle(pod, self._catalog):
            raise VolumeError(obstacle)
        waiting = [key for key in pool_of if not self._is_ready(key, node)]
        for key in waiting:
            await self._start(key, node, pool_of[key])
        deadline, pause = time.monotonic() + BINDING_SECONDS, 0.02
        while waiting := [key for key in waiting if not self._is_ready(key, node)]:
            if not wanted():
                return False
            if time.monotonic() > deadline:
                raise VolumeError(f"claim {waiting[0]} was not bound in {BINDING_SECONDS} seconds")
            for key in waiting:
                await self._check_progress(key, pools.volume_name(pool_of[key]))
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        return True

    def _is_ready(self, key: str, node: str) -> bool:
        claim, found = self._catalog.claims.get(key), self._nodes.get(node)
        if claim is None or not claim.bound or _is_lost(claim):
            return False
        volume = self._catalog.volumes.get(claim.spec.volume_name)
        if volume is None:
            return False
        try:
            terms = reach.of_volume(volume)
        except ManifestError as error:
            raise VolumeError(f"{volume.title}: {error}") from None
        if not (found and reach.includes(terms, node, found.metadata.labels)):
            raise VolumeError(f"claim {key} got the volume {volume.key}, which {node} cannot reach")
        return True

    async def _start(self, key: str, node: str, pool: str) -> None:
        for attempt in range(_ATTEMPTS):
            await asyncio.sleep(0.05 * attempt)
            try:
                return await self._ask_for_volume(key, node, pool)
            except ApiError as error:
                if error.status not in (404, 409) and not error.transient:
                    raise
        raise VolumeError(f"the binding of claim {key} could not be written")

    async def _ask_for_volume(self, key: str, node: str, pool: str) -> None:
        claim = await self._read_claim(key)
        if claim.spec.volume_name or claim.selected_node:
            return  # It is under way, perhaps for another pod that shares the claim.
        if not pool:
            raise VolumeError(f"no storage was chosen for claim {key}")
        if name := pools.volume_name(pool):
            await self._reserve(name, claim)
        else:
            await self._patch(self._storage.claims, claim, {SELECTED_NODE: node}, {})

    async def _reserve(self, name: str, claim: PersistentVolumeClaim) -> None:
        volume = await self._read(self._storage.volumes, name, PersistentVolume)
        if volume is None or volume.metadata.deletion_timestamp:
            raise VolumeError(f"the volume {name}, meant for claim {claim.key}, has been deleted")
        reference = volume.spec.claim_ref
        if reference and not is_reserved_for(volume, claim):
            raise VolumeError(f"the volume {name}, meant for claim {claim.key}, has been taken")
        if reference is None:
            metadata = claim.metadata
            written = {
                "apiVersion": "v1",
                "kind": "PersistentVolumeClaim",
                "namespace": metadata.namespace,
                "name": metadata.name,
                "uid": metadata.uid,
            }
            # With this mark, Kubernetes frees the volume again if the claim ends up with another.
            mark = {"pv.kubernetes.io/bound-by-controller": "yes"}
            await self._patch(self._storage.volumes, volume, mark, {"claimRef": written})

    async def _check_progress(self, key: str, name: str) -> None:
        """A provisioner gives up by removing the selected node. The watches may lag behind our own
        write, so only a fresh read shows that."""
        claim, volume = self._catalog.claims.get(key), self._catalog.volumes.get(name)
        if claim and _is_under_way(claim, volume):
            return
        volume = await self._read(self._storage.volumes, name, PersistentVolume) if name else None
        if not _is_under_way(await self._read_claim(key), volume):
            what = f"binding {name} to" if name else "provisioning for"
            raise VolumeError(f"{what} claim {key} has failed")

    async def _read_claim(self, key: str) -> PersistentVolumeClaim:
        claim = await self._read(self._storage.claims, key, PersistentVolumeClaim)
        if claim is None or _is_lost(claim):
            raise VolumeError(f"claim {key} has been deleted, or has lost its volume")
        return claim

    async def _read(self, informer: Informer[K], key: str, kind: type[K]) -> K | None:
        return await insist(lambda: self._api.read(informer.path_of(key), kind))

    async def _patch(
        self,
        informer: Informer[K],
        item: Object,
        annotations: Mapping[str, str],
        spec: Mapping[str, object],
    ) -> None:
        metadata = {"resourceVersion": item.metadata.resource_version, "annotations": annotations}
        await self._api.patch(informer.path_of(item.key), {"metadata": metadata, "spec": spec})


def _is_lost(claim: PersistentVolumeClaim) -> bool:
    return bool(claim.metadata.deletion_timestamp) or claim.status.phase == "Lost"


def _is_under_way(claim: PersistentVolumeClaim, volume: PersistentVolume | None) -> bool:
    reserved = volume is not None and is_reserved_for(volume, claim)
    return not _is_lost(claim) and bool(reserved or claim.spec.volume_name or claim.selected_node)
