"""GPU wishes that are written where no device plugin looks for them."""

from schedsvc_kube.dialects.base import Dialect
from schedsvc_kube.dialects.reading import Reading
from schedsvc_kube.translate.gpu_nodes import GPU
from schedsvc_kube.translate.gpu_pods import CORES, MEMORY, MEMORY_PERCENT

_RESOURCES = (GPU, MEMORY, MEMORY_PERCENT, CORES)


class GpuWishes(Dialect):
    """HAMi's resource names are often mistaken for annotations."""

    def read(self, reading: Reading) -> None:
        annotations = reading.pod.metadata.annotations
        for key in filter(annotations.__contains__, _RESOURCES):
            reading.warnings.append(
                f"annotation {key} is not honoured: it is a resource, for a container's limits"
            )
