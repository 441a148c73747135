"""VolumeService."""

from collections.abc import Iterable

from schedsvc.v1 import volume_service_pb2 as pb
from schedsvc.v1.common_pb2 import NamespacedName
from schedsvc.v1.volume_pb2 import StoragePool, Volume
from schedsvc_client.base import BaseClient
from schedsvc_client.calls import Steps, many, method, pages


class VolumeMethods(BaseClient):
    """The calls for volumes and storage pools."""

    @method
    def put_volumes(
        self, volumes: Volume | Iterable[Volume], *, request_id: str = ""
    ) -> Steps[pb.PutVolumesResponse]:
        """Adds or replaces volumes."""
        request = pb.PutVolumesRequest(volumes=many(volumes))
        return self._write(request, request_id, pb.PutVolumesResponse)

    @method
    def remove_volumes(
        self, volumes: NamespacedName | Iterable[NamespacedName], *, request_id: str = ""
    ) -> Steps[pb.RemoveVolumesResponse]:
        """Forgets volumes. Tasks that use one keep running."""
        request = pb.RemoveVolumesRequest(volumes=many(volumes))
        return self._write(request, request_id, pb.RemoveVolumesResponse)

    @method
    def list_volumes(self, *, namespace: str = "") -> Steps[list[Volume]]:
        """Volumes by namespace and name."""
        request = pb.ListVolumesRequest(namespace=namespace)
        return pages(request, pb.ListVolumesResponse, lambda page: page.volumes)

    @method
    def put_storage_pools(
        self, pools: StoragePool | Iterable[StoragePool], *, request_id: str = ""
    ) -> Steps[pb.PutStoragePoolsResponse]:
        """Adds or replaces storage pools."""
        request = pb.PutStoragePoolsRequest(storage_pools=many(pools))
        return self._write(request, request_id, pb.PutStoragePoolsResponse)

    @method
    def remove_storage_pools(
        self, names: Iterable[str], *, request_id: str = ""
    ) -> Steps[pb.RemoveStoragePoolsResponse]:
        """Forgets storage pools."""
        request = pb.RemoveStoragePoolsRequest(names=many(names))
        return self._write(request, request_id, pb.RemoveStoragePoolsResponse)

    @method
    def list_storage_pools(self) -> Steps[list[StoragePool]]:
        """Storage pools by name."""
        request = pb.ListStoragePoolsRequest()
        return pages(request, pb.ListStoragePoolsResponse, lambda page: page.storage_pools)
