"""WindowService."""

from collections.abc import Iterable

from schedsvc.v1 import window_service_pb2 as pb
from schedsvc.v1.window_pb2 import Window
from schedsvc_client.base import BaseClient
from schedsvc_client.calls import Steps, many, method, pages


class WindowMethods(BaseClient):
    """The calls of WindowService."""

    @method
    def put_windows(
        self, windows: Window | Iterable[Window], *, request_id: str = ""
    ) -> Steps[pb.PutWindowsResponse]:
        """Books nodes, or changes bookings."""
        request = pb.PutWindowsRequest(windows=many(windows))
        return self._write(request, request_id, pb.PutWindowsResponse)

    @method
    def remove_windows(
        self, names: Iterable[str], *, request_id: str = ""
    ) -> Steps[pb.RemoveWindowsResponse]:
        """Calls windows off, or ends them early."""
        request = pb.RemoveWindowsRequest(names=many(names))
        return self._write(request, request_id, pb.RemoveWindowsResponse)

    @method
    def list_windows(self) -> Steps[list[Window]]:
        """The windows that have not ended, by name."""
        return pages(pb.ListWindowsRequest(), pb.ListWindowsResponse, lambda page: page.windows)
