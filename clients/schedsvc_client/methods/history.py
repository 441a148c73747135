"""HistoryService."""

from collections.abc import Iterable

from schedsvc.v1 import history_service_pb2 as pb
from schedsvc_client.base import BaseClient
from schedsvc_client.calls import Steps, many, method, pages


class HistoryMethods(BaseClient):
    @method
    def list_history(
        self,
        *,
        workload: str = "",
        queue: str = "",
        user: str = "",
        kind: pb.HistoryEvent.Kind.ValueType = pb.HistoryEvent.KIND_UNSPECIFIED,
        since_time_unix_ms: int = 0,
        until_time_unix_ms: int = 0,
    ) -> Steps[list[pb.HistoryEvent]]:
        """What has happened to work, oldest first."""
        request = pb.ListHistoryRequest(
            workload=workload,
            queue=queue,
            user=user,
            kind=kind,
            since_time_unix_ms=since_time_unix_ms,
            until_time_unix_ms=until_time_unix_ms,
        )
        return pages(request, pb.ListHistoryResponse, lambda page: page.events)

    @method
    def list_usage(
        self,
        by: Iterable[str] = "queue",
        *,
        queue: str = "",
        since_time_unix_ms: int = 0,
        until_time_unix_ms: int = 0,
    ) -> Steps[list[pb.UsageSums]]:
        """GPU-hours, core-hours, waits and lost work, `by` "queue", "user", "model" and "day"."""
        request = pb.ListUsageRequest(
            group_by=[
                pb.ListUsageRequest.Dimension.Value(f"DIMENSION_{each.upper()}")
                for each in many(by)
            ],
            queue=queue,
            since_time_unix_ms=since_time_unix_ms,
            until_time_unix_ms=until_time_unix_ms,
        )
        return pages(request, pb.ListUsageResponse, lambda page: page.sums)
