"""WindowService."""

from schedsvc.codec.windows import read_window, write_window
from schedsvc.planning.windows import put_windows, remove_windows
from schedsvc.server.servicers.base import BaseServicer, read_names, read_records, stamped
from schedsvc.v1 import window_service_pb2 as pb


class WindowServicer(BaseServicer):
    """Windows belong to the fleet, as queues do."""

    service = pb.DESCRIPTOR.services_by_name["WindowService"]

    async def put_windows(self, request: pb.PutWindowsRequest) -> bytes:
        windows = await read_records(request.windows, "windows", read_window)
        return await self.write(
            request, windows, lambda draft, _: put_windows(draft, windows), pb.PutWindowsResponse
        )

    async def remove_windows(self, request: pb.RemoveWindowsRequest) -> bytes:
        names = await read_names(request.names, "names")
        return await self.write(
            request, names, lambda draft, _: remove_windows(draft, names), pb.RemoveWindowsResponse
        )

    async def list_windows(self, request: pb.ListWindowsRequest) -> pb.ListWindowsResponse:
        page = await self.pager.page(request, self.engine.read(), lambda cluster: cluster.windows)
        reply = stamped(pb.ListWindowsResponse, page.cluster)
        reply.next_page_token = await page.fill(
            reply.windows, lambda out, name: write_window(out, page.cluster.windows[name])
        )
        return reply
