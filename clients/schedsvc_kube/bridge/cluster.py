"""The bridge's view of the cluster."""

from typing import Any

from schedsvc_kube import objects
from schedsvc_kube.bridge.api import Api
from schedsvc_kube.bridge.informer import Informer
from schedsvc_kube.bridge.storage.informers import StorageInformers
from schedsvc_kube.objects.resource import RESOURCE_VERSIONS
from schedsvc_kube.translate.gangs import has_succeeded
from schedsvc_kube.translate.pods import Surroundings

# A pod that fails leaves the view as if it had been deleted.
_NOT_FAILED = {"fieldSelector": "status.phase!=Failed"}


def _resource_paths(plural: str) -> list[str]:
    return [f"/apis/{version}/{plural}" for version in RESOURCE_VERSIONS]


class Cluster:
    """An informer for each kind that bears on scheduling."""

    def __init__(self, api: Api, scheduler_name: str = "") -> None:
        self.nodes = Informer(api, "/api/v1/nodes", objects.Node)
        pods = Informer(api, "/api/v1/pods", objects.Pod, query=_NOT_FAILED)
        self.succeeded = pods.where(has_succeeded)
        self.pods = pods.where(lambda pod: not pod.finished)
        self.jobs = Informer(api, "/apis/batch/v1/jobs", objects.Job, dispensable=True)
        self.budgets = Informer(
            api,
            "/apis/policy/v1/poddisruptionbudgets",
            objects.PodDisruptionBudget,
            dispensable=True,
        )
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
            pods,
            self.jobs,
            self.budgets,
            self.namespaces,
            self.groups,
            self.classes,
            self.slices,
            self.claims,
            *self.storage.all,
        )
        self.around = Surroundings(
            self.claims.objects, self.groups.objects, self.storage.catalog, scheduler_name
        )
