"""The parts of the objects of Kubernetes 1.32 to 1.37 that bear on scheduling.

Everything else is skipped when they are decoded, which is what makes a large cluster cheap to read.
"""

from schedsvc_kube.objects.base import Object
from schedsvc_kube.objects.cluster import (
    Controller,
    Deployment,
    Job,
    LimitRange,
    Namespace,
    Node,
    PodDisruptionBudget,
    PriorityClass,
    ReplicaSet,
    RuntimeClass,
    StatefulSet,
)
from schedsvc_kube.objects.pod import Pod
from schedsvc_kube.objects.resource import (
    DeviceClass,
    ResourceClaim,
    ResourceClaimTemplate,
    ResourceSlice,
)

__all__ = [
    "Controller",
    "Deployment",
    "DeviceClass",
    "Job",
    "LimitRange",
    "Namespace",
    "Node",
    "Object",
    "Pod",
    "PodDisruptionBudget",
    "PriorityClass",
    "ReplicaSet",
    "ResourceClaim",
    "ResourceClaimTemplate",
    "ResourceSlice",
    "RuntimeClass",
    "StatefulSet",
]
