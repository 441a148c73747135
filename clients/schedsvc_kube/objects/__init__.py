"""The parts of the objects of Kubernetes 1.32 to 1.37 that bear on scheduling.

Everything else is skipped when they are decoded, which is what makes a large cluster cheap to read.
"""

from schedsvc_kube.objects.base import Object
from schedsvc_kube.objects.cluster import (
    Controller,
    Job,
    LimitRange,
    Namespace,
    Node,
    PodDisruptionBudget,
    PodGroup,
    PriorityClass,
    RuntimeClass,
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
    "DeviceClass",
    "Job",
    "LimitRange",
    "Namespace",
    "Node",
    "Object",
    "Pod",
    "PodDisruptionBudget",
    "PodGroup",
    "PriorityClass",
    "ResourceClaim",
    "ResourceClaimTemplate",
    "ResourceSlice",
    "RuntimeClass",
]
