"""The bridge's view of the cluster."""

import functools
from collections.abc import Mapping
from typing import Any

from schedsvc_kube import objects
from schedsvc_kube.bridge.api import Api
from schedsvc_kube.bridge.informer import Informer
from schedsvc_kube.bridge.storage.informers import StorageInformers
from schedsvc_kube.dialects.base import Group, Operated
from schedsvc_kube.dialects.known import Known
from schedsvc_kube.dialects.reader import Reader
from schedsvc_kube.dialects.registry import KINDS
from schedsvc_kube.objects.resource import RESOURCE_VERSIONS
from schedsvc_kube.translate.device_pools import DevicePools
from schedsvc_kube.translate.gangs import has_succeeded
from schedsvc_kube.translate.pods import Surroundings

# A pod that fails leaves the view as if it had been deleted.
_NOT_FAILED = {"fieldSelector": "status.phase!=Failed"}


_LOOKED_UP: tuple[tuple[type[objects.Object], str], ...] = (
    (objects.PriorityClass, "/apis/scheduling.k8s.io/v1/priorityclasses"),
    (objects.Deployment, "/apis/apps/v1/deployments"),
    (objects.ReplicaSet, "/apis/apps/v1/replicasets"),
    (objects.StatefulSet, "/apis/apps/v1/statefulsets"),
    *((kind.struct, kind.path) for kind in KINDS),
)


def _resource_paths(plural: str) -> list[str]:
    return [f"/apis/{version}/{plural}" for version in RESOURCE_VERSIONS]


def _looked_up(api: Api, kind: type[objects.Object], path: str) -> Informer[Any]:
    """A project whose conversion webhook is down holds up only the pods that wait for its kind."""
    awaited = not issubclass(kind, Group | Operated)
    return Informer(api, path, kind, dispensable=True, awaited=awaited)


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
        self.views: dict[type[Any], Informer[Any]] = {
            objects.Job: self.jobs,
            objects.Namespace: self.namespaces,
            **{kind: _looked_up(api, kind, path) for kind, path in _LOOKED_UP},
        }
        """The kinds that dialects look up."""
        self.informers: tuple[Informer[Any], ...] = (
            self.nodes,
            pods,
            self.budgets,
            *self.views.values(),
            self.classes,
            self.slices,
            self.claims,
            *self.storage.all,
        )
        self.device_pools = DevicePools()
        """The inventory keeps it up to date."""
        reader = Reader(Known(self._objects_of, lambda kind: not self.views[kind].forbidden))
        self.around = Surroundings(
            self.claims.objects, reader, self.storage.catalog, scheduler_name
        )
        for kind, view in self.views.items():
            view.listeners.append(functools.partial(self._looked_up_changed, kind))

    def _objects_of(self, kind: type[Any]) -> Mapping[str, Any]:
        return self.views[kind].objects if kind in self.views else {}

    def _looked_up_changed(self, kind: type[Any], old: object, new: object) -> None:
        self.around.reader.changed(kind)
