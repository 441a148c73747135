"""The bridge's view of the cluster's storage."""

from typing import Any

from schedsvc_kube.bridge.api import Api, K
from schedsvc_kube.bridge.informer import Informer
from schedsvc_kube.objects import storage
from schedsvc_kube.translate.storage.catalog import Catalog

_CORE, _STORAGE = "/api/v1", "/apis/storage.k8s.io/v1"


class StorageInformers:
    """An informer for each kind, and a catalog that they keep up to date.

    Without the right to read these kinds, the bridge still places the pods that have no claims.
    """

    def __init__(self, api: Api) -> None:
        self.all: list[Informer[Any]] = []

        def follow(path: str, kind: type[K]) -> Informer[K]:
            informer = Informer(api, path, kind, dispensable=True)
            self.all.append(informer)
            return informer

        self.claims = follow(f"{_CORE}/persistentvolumeclaims", storage.PersistentVolumeClaim)
        self.volumes = follow(f"{_CORE}/persistentvolumes", storage.PersistentVolume)
        self.classes = follow(f"{_STORAGE}/storageclasses", storage.StorageClass)
        self.drivers = follow(f"{_STORAGE}/csidrivers", storage.CSIDriver)
        self.capacities = follow(f"{_STORAGE}/csistoragecapacities", storage.CSIStorageCapacity)
        self.nodes = follow(f"{_STORAGE}/csinodes", storage.CSINode)
        self.attachments = follow(f"{_STORAGE}/volumeattachments", storage.VolumeAttachment)
        self.catalog = Catalog(
            self.claims.objects,
            self.volumes.objects,
            self.classes.objects,
            self.drivers.objects,
            self.capacities.objects,
            self.nodes.objects,
            self.attachments.objects,
        )
        self.volumes.listeners.append(self.catalog.volume_changed)
        self.attachments.listeners.append(self.catalog.attachment_changed)
