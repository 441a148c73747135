"""VolumeService."""

from schedsvc.codec import fields
from schedsvc.codec.common import read_key
from schedsvc.codec.volumes import read_storage_pool, read_volume, write_storage_pool, write_volume
from schedsvc.engine.pacing import drive
from schedsvc.model.volume import StoragePool, Volume
from schedsvc.server.servicers.base import BaseServicer, read_names, read_records, stamped
from schedsvc.v1 import volume_service_pb2 as pb


class VolumeServicer(BaseServicer):
    """Volumes and storage pools."""

    service = pb.DESCRIPTOR.services_by_name["VolumeService"]

    async def put_volumes(self, request: pb.PutVolumesRequest) -> bytes:
        volumes = await read_records(request.volumes, "volumes", read_volume)
        return await self.put_definitions(request, volumes, pb.PutVolumesResponse)

    async def remove_volumes(self, request: pb.RemoveVolumesRequest) -> bytes:
        keys = await drive(fields.batch(request.volumes, "volumes", read_key))
        return await self.remove_definitions(request, Volume, keys, pb.RemoveVolumesResponse)

    async def list_volumes(self, request: pb.ListVolumesRequest) -> pb.ListVolumesResponse:
        page = await self.pager.page(
            request,
            self.engine.read(),
            lambda cluster: cluster.volumes,
            lambda cluster, key: request.namespace in ("", cluster.volumes[key].namespace),
        )
        reply = stamped(pb.ListVolumesResponse, page.cluster)
        reply.next_page_token = await page.fill(
            reply.volumes, lambda out, key: write_volume(out, page.cluster.volumes[key])
        )
        return reply

    async def put_storage_pools(self, request: pb.PutStoragePoolsRequest) -> bytes:
        pools = await read_records(request.storage_pools, "storage_pools", read_storage_pool)
        return await self.put_definitions(request, pools, pb.PutStoragePoolsResponse)

    async def remove_storage_pools(self, request: pb.RemoveStoragePoolsRequest) -> bytes:
        names = await read_names(request.names, "names")
        reply_type = pb.RemoveStoragePoolsResponse
        return await self.remove_definitions(request, StoragePool, names, reply_type)

    async def list_storage_pools(
        self, request: pb.ListStoragePoolsRequest
    ) -> pb.ListStoragePoolsResponse:
        page = await self.pager.page(
            request, self.engine.read(), lambda cluster: cluster.storage_pools
        )
        pools = page.cluster.storage_pools
        reply = stamped(pb.ListStoragePoolsResponse, page.cluster)
        reply.next_page_token = await page.fill(
            reply.storage_pools, lambda out, name: write_storage_pool(out, pools[name])
        )
        return reply
