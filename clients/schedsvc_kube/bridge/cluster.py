"""The bridge's view of the cluster."""

from typing import Any

from schedsvc_kube import objects
from schedsvc_kube.bridge.api import Api
from schedsvc_kube.bridge.informer import Informer
from schedsvc_kube.bridge.storage.informers import StorageInformers
from schedsvc_kube.objects.resource import RESOURCE_VERSIONS
from schedsvc_kube.translate.pods import Surroundings

# A pod that finishes leaves this view as if it had been deleted.
_UNFINISHED = {"fieldSelector": "status.phase!=Succeeded,status.phase!=Failed"}


def _resource_paths(plural: str) -> list[str]:
    return [f"/apis/{version}/{plural}" for version in RESOURCE_VERSIONS]


class Cluster:
    """An informer for each kind that bears on scheduling."""

    def __init__(self, api: Api) -> None:
        self.nodes = Informer(api, "/api/v1/nodes", objects.Node)
        self.pods = Informer(api, "/api/v1/pods", objects.Pod, query=_UNFINISHED)
        self.namespaces = Informer(api, "/api/v1/namespaces", objects.Namespace)
        self.groups = Informer(
            api, "/apis/scheduling.x-k8s.io/v1alpha1/podgroups", objects.PodGroup, optional=True
        )
        self.classes = Informer(
            api, _resource_paths("deviceclasses"), objects.DeviceClass, optional=True
        )
        self.slices = Informer(
            api, _resource_paths("resourceslices"), objects.ResourceSlice, optional=True
        )
        self.claims = Informer(
            api, _resource_paths("resourceclaims"), objects.ResourceClaim, optional=True
        )
        self.storage = StorageInformers(api)
        self.informers: tuple[Informer[Any], ...] = (
            self.nodes,
            self.pods,
            self.namespaces,
            self.groups,
            self.classes,
            self.slices,
            self.claims,
            *self.storage.all,
        )
        self.around = Surroundings(self.claims.objects, self.groups.objects, self.storage.catalog)
