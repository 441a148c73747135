"""Wishes for HAMi that are not honoured."""

from schedsvc_kube.dialects.base import Dialect
from schedsvc_kube.dialects.reading import Reading
from schedsvc_kube.errors import shown
from schedsvc_kube.translate.gpu_nodes import GPU
from schedsvc_kube.translate.gpu_pods import CORES, MEMORY, MEMORY_PERCENT

_RESOURCES = (GPU, MEMORY, MEMORY_PERCENT, CORES)
_WEIGHTS, _POLICY = "hami.io/device-scoring-weights", "hami.io/gpu-scheduler-policy"
_CHOICES = (
    "use-gputype",
    "nouse-gputype",
    "use-gpuuuid",
    "nouse-gpuuuid",
    "numa-bind",
    "vgpu-mode",
)
_POLICIES = {
    _POLICY: {"", "binpack", "spread", "mutex"},
    "hami.io/node-scheduler-policy": {"", "binpack", "spread"},
}


class GpuWishes(Dialect):
    """Its resource names are often mistaken for annotations, and not all its scoring is ours."""

    pod_annotations = frozenset(_POLICIES.keys() | {f"nvidia.com/{name}" for name in _CHOICES})

    def read(self, reading: Reading) -> None:
        annotations = reading.pod.metadata.annotations
        for key in _RESOURCES:
            if reading.annotation(key) is not None:
                reading.warnings.append(
                    f"annotation {key} is not honoured: it is a resource, for a container's limits"
                )
        if _WEIGHTS in annotations:
            reading.warnings.append(f"annotation {_WEIGHTS} is not honoured")
        for key in filter(annotations.get, _POLICIES):
            policies = {name.strip().lower() for name in annotations[key].split(",")}
            for name in sorted(policies - _POLICIES[key]):
                reading.warnings.append(f"annotation {key}: {shown(name)} is not honoured")
