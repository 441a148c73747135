"""The storage that files describe, with what a control plane would add to it."""

import functools
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from schedsvc.v1.volume_pb2 import StoragePool, Volume
from schedsvc_client import Client
from schedsvc_kube.errors import within
from schedsvc_kube.manifests import Manifests
from schedsvc_kube.manifests.conform import conform
from schedsvc_kube.objects import Object, Pod, storage
from schedsvc_kube.objects.base import Metadata
from schedsvc_kube.objects.storage import ClaimRef, PersistentVolume, PersistentVolumeClaim
from schedsvc_kube.translate.storage import claims, mounts, pools
from schedsvc_kube.translate.storage.catalog import Catalog

_CLAIM_TEMPLATE = "claim template"


def templated_volume(template: PersistentVolumeClaim, pod_name: str) -> dict[str, Any]:
    """The volume that a StatefulSet gives a pod. It carries the template, for `admit` to use."""
    name = template.metadata.name
    source = {"claimName": f"{name}-{pod_name}"}
    return {"name": name, "persistentVolumeClaim": source, _CLAIM_TEMPLATE: template}


class FileStorage:
    """Gives claims the default class, binds those that name a volume, and makes claims from
    templates. With a client, the files add to the storage that its service has."""

    def __init__(self, manifests: Manifests, client: Client | None = None) -> None:
        self._manifests, self._client = manifests, client
        classes = manifests.of(storage.StorageClass)
        self._default = min((key for key, each in classes.items() if each.is_default), default=None)
        given = manifests.of(PersistentVolumeClaim)
        self._claims = {key: self._with_class(claim) for key, claim in given.items()}
        self._inline: dict[str, tuple[Pod, Volume]] = {}
        volumes = dict(manifests.of(PersistentVolume))
        for claim in given.values():
            if claim.bound and (volume := volumes.get(claim.spec.volume_name)):
                volumes[volume.key] = _bound_to(claim, volume)
        self.catalog = Catalog(
            self._claims,
            volumes,
            classes,
            manifests.of(storage.CSIDriver),
            manifests.of(storage.CSIStorageCapacity),
            manifests.of(storage.CSINode),
            manifests.of(storage.VolumeAttachment),
            known=bool(volumes or classes) or any(claim.admitted for claim in given.values()),
        )

    def admit(self, pod: Pod) -> None:
        """Call it before the pod is translated."""
        self._inline |= {key: (pod, each) for key, each in mounts.inline_volumes(pod).items()}
        volumes = {str(volume.get("name")): volume for volume in pod.spec.volumes}
        for mount in mounts.mounts(pod):
            self.catalog.known = self.catalog.known or self._service_has_storage
            if not pod.admitted and mount.key not in self._claims:
                with within(f"volume {mount.name}"):
                    self._make_claim(pod, mount, volumes[mount.name])

    def volumes(self) -> Iterator[tuple[Object, Volume]]:
        """Each with the object that it stands for. One that the service knows to exist wins over a
        claim that is not bound."""
        for key, claim in self._claims.items() if self.catalog.known else ():
            stored = None if claim.bound else self._stored.get(key)
            if stored is None or stored.HasField("request") or stored.unavailable_reason:
                with self._manifests.about(claim):
                    yield claim, claims.volume(claim, self.catalog)
        yield from self._inline.values()

    def pools(self) -> Iterator[tuple[pools.Source, StoragePool | None]]:
        """Each object that could be a pool, with None if it is not."""
        catalog = self.catalog
        sources: tuple[pools.Source, ...] = (
            *catalog.volumes.values(),
            *catalog.classes.values(),
            *catalog.capacities.values(),
        )
        for source in sources:
            with self._manifests.about(source):
                yield source, pools.pool(source, catalog)

    @functools.cached_property
    def _stored(self) -> dict[str, Volume]:
        listed = self._client.list_volumes() if self._client else ()
        return {f"{volume.namespace}/{volume.name}": volume for volume in listed}

    @functools.cached_property
    def _service_has_storage(self) -> bool:
        return self._client is not None and bool(self._stored or self._client.list_storage_pools())

    def _make_claim(self, pod: Pod, mount: mounts.Mount, volume: dict[str, Any]) -> None:
        template: PersistentVolumeClaim | None = volume.get(_CLAIM_TEMPLATE)
        if mount.ephemeral:
            source = volume["ephemeral"]
            document = source.get("volumeClaimTemplate") if isinstance(source, dict) else None
            with within("ephemeral.volumeClaimTemplate"):
                template, _ = conform(document, PersistentVolumeClaim)
        if isinstance(template, PersistentVolumeClaim):
            annotations = template.metadata.annotations
            metadata = Metadata(mount.claim, "", pod.metadata.namespace, annotations=annotations)
            claim = self._with_class(PersistentVolumeClaim(metadata, template.spec))
            self._claims[claim.key] = claim
            self._manifests.derive(claim, pod)

    def _with_class(self, claim: PersistentVolumeClaim) -> PersistentVolumeClaim:
        if claim.admitted or claim.storage_class is not None:
            return claim
        return replace(claim, spec=replace(claim.spec, storage_class_name=self._default))


def _bound_to(claim: PersistentVolumeClaim, volume: PersistentVolume) -> PersistentVolume:
    reference = volume.spec.claim_ref or ClaimRef(claim.metadata.namespace, claim.metadata.name)
    return replace(volume, spec=replace(volume.spec, claim_ref=reference))
