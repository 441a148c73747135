"""ClaimService."""

from schedsvc.codec import fields
from schedsvc.codec.claims import read_claim, read_device_class, write_claim, write_device_class
from schedsvc.codec.common import read_key
from schedsvc.engine.pacing import drive
from schedsvc.model.device import Claim, DeviceClass
from schedsvc.server.servicers.base import BaseServicer, read_names, read_records, stamped
from schedsvc.v1 import claim_service_pb2 as pb


class ClaimServicer(BaseServicer):
    service = pb.DESCRIPTOR.services_by_name["ClaimService"]

    async def put_claims(self, request: pb.PutClaimsRequest) -> bytes:
        claims = await read_records(request.claims, "claims", read_claim)
        return await self.put_definitions(request, claims, pb.PutClaimsResponse)

    async def remove_claims(self, request: pb.RemoveClaimsRequest) -> bytes:
        keys = await drive(fields.batch(request.claims, "claims", read_key))
        return await self.remove_definitions(request, Claim, keys, pb.RemoveClaimsResponse)

    async def list_claims(self, request: pb.ListClaimsRequest) -> pb.ListClaimsResponse:
        page = await self.pager.page(
            request,
            self.engine.read(),
            lambda cluster: cluster.claims,
            lambda cluster, key: request.namespace in ("", cluster.claims[key].namespace),
        )
        reply = stamped(pb.ListClaimsResponse, page.cluster)
        reply.next_page_token = await page.fill(
            reply.claims, lambda out, key: write_claim(out, page.cluster.claims[key])
        )
        return reply

    async def put_device_classes(self, request: pb.PutDeviceClassesRequest) -> bytes:
        classes = await read_records(request.device_classes, "device_classes", read_device_class)
        return await self.put_definitions(request, classes, pb.PutDeviceClassesResponse)

    async def remove_device_classes(self, request: pb.RemoveDeviceClassesRequest) -> bytes:
        names = await read_names(request.names, "names")
        reply_type = pb.RemoveDeviceClassesResponse
        return await self.remove_definitions(request, DeviceClass, names, reply_type)

    async def list_device_classes(
        self, request: pb.ListDeviceClassesRequest
    ) -> pb.ListDeviceClassesResponse:
        page = await self.pager.page(
            request, self.engine.read(), lambda cluster: cluster.device_classes
        )
        reply = stamped(pb.ListDeviceClassesResponse, page.cluster)
        reply.next_page_token = await page.fill(
            reply.device_classes,
            lambda out, name: write_device_class(out, page.cluster.device_classes[name]),
        )
        return reply
