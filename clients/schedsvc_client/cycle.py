"""What the cycles of both clients share."""

from collections.abc import Iterable

from schedsvc.v1 import scheduler_service_pb2 as pb
from schedsvc.v1.common_pb2 import RejectionSummary, Revision
from schedsvc_client.base import BaseClient
from schedsvc_client.calls import Call, Steps, find_rpc, method, send
from schedsvc_client.methods.scheduler import PlanParts, filter_request, plan_request

STREAM_FILTER = find_rpc(pb.StreamFilterRequest, pb.StreamFilterResponse)


class BaseCycle:
    """A task that the server has compiled, to judge nodes for."""

    def __init__(self, client: BaseClient, opened: pb.PreFilterResponse) -> None:
        self._stamp = client._stamp
        self._is_open = True
        self.id = opened.cycle_id
        self.revision = opened.revision
        self.candidates: list[str] | None = (
            list(opened.node_set.names) if opened.HasField("node_set") else None
        )
        """The nodes worth filtering, perhaps none. None means all."""
        self.rejection: RejectionSummary | None = (
            opened.rejection if opened.HasField("rejection") else None
        )
        """Why the task fits no node even when empty, if so."""
        self.first: pb.FilterResponse = opened.filter
        """The answer to the `filter` that it was opened with."""

    @method
    def filter(
        self,
        nodes: Iterable[str] | None = None,
        *,
        max_fits: int = 0,
        max_rejections: int = 0,
        omit_feasible: bool = False,
        competing_loops: int = 0,
    ) -> Steps[pb.FilterResponse]:
        """Judges these nodes, or all, against the cluster as it is now."""
        request = filter_request(
            self.id, nodes, max_fits, max_rejections, omit_feasible, competing_loops
        )
        return send(request, pb.FilterResponse)

    @method
    def best(self, nodes: Iterable[str] | None = None) -> Steps[pb.NodeFit | None]:
        """The node with the highest score and its devices, or None if no node fits."""
        reply = yield from send(filter_request(self.id, nodes, max_fits=1), pb.FilterResponse)
        return reply.fits[0] if reply.fits else None

    @method
    def submit(
        self,
        plan: PlanParts,
        *,
        all_at_once: bool = False,
        priority: int = 0,
        based_on: Revision | None = None,
        request_id: str = "",
    ) -> Steps[pb.SubmitPlanResponse]:
        """As `submit_plan`. If no group is rejected, the same call ends the cycle."""
        request = plan_request(plan, all_at_once, priority, based_on, [self.id])
        reply = yield from send(self._stamp(request, request_id), pb.SubmitPlanResponse)
        self._is_open &= bool(reply.rejected)
        return reply

    def _closing_call(self) -> Call | None:
        if not self._is_open:
            return None
        return next(send(pb.EndCycleRequest(cycle_ids=[self.id]), pb.EndCycleResponse))
