"""ClaimService."""

from collections.abc import Iterable

from schedsvc.v1 import claim_service_pb2 as pb
from schedsvc.v1.common_pb2 import NamespacedName
from schedsvc.v1.device_pb2 import Claim, DeviceClass
from schedsvc_client.base import BaseClient
from schedsvc_client.calls import Steps, many, method, pages


class ClaimMethods(BaseClient):
    @method
    def put_claims(
        self, claims: Claim | Iterable[Claim], *, request_id: str = ""
    ) -> Steps[pb.PutClaimsResponse]:
        """Adds or replaces claims."""
        request = pb.PutClaimsRequest(claims=many(claims))
        return self._write(request, request_id, pb.PutClaimsResponse)

    @method
    def remove_claims(
        self, claims: NamespacedName | Iterable[NamespacedName], *, request_id: str = ""
    ) -> Steps[pb.RemoveClaimsResponse]:
        """Forgets claims. One that tasks use goes with the last of them."""
        request = pb.RemoveClaimsRequest(claims=many(claims))
        return self._write(request, request_id, pb.RemoveClaimsResponse)

    @method
    def list_claims(self, *, namespace: str = "") -> Steps[list[Claim]]:
        """Claims by namespace and name."""
        request = pb.ListClaimsRequest(namespace=namespace)
        return pages(request, pb.ListClaimsResponse, lambda page: page.claims)

    @method
    def put_device_classes(
        self, classes: DeviceClass | Iterable[DeviceClass], *, request_id: str = ""
    ) -> Steps[pb.PutDeviceClassesResponse]:
        """Adds or replaces device classes."""
        request = pb.PutDeviceClassesRequest(device_classes=many(classes))
        return self._write(request, request_id, pb.PutDeviceClassesResponse)

    @method
    def remove_device_classes(
        self, names: Iterable[str], *, request_id: str = ""
    ) -> Steps[pb.RemoveDeviceClassesResponse]:
        """Forgets device classes."""
        request = pb.RemoveDeviceClassesRequest(names=many(names))
        return self._write(request, request_id, pb.RemoveDeviceClassesResponse)

    @method
    def list_device_classes(self) -> Steps[list[DeviceClass]]:
        """Device classes by name."""
        request = pb.ListDeviceClassesRequest()
        return pages(request, pb.ListDeviceClassesResponse, lambda page: page.device_classes)
