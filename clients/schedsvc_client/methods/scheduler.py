"""SchedulerService, but for StreamFilter, which each client streams in its own way."""

from collections.abc import Iterable

from schedsvc.v1 import scheduler_service_pb2 as pb
from schedsvc.v1.common_pb2 import Revision
from schedsvc.v1.node_pb2 import Node
from schedsvc.v1.queue_pb2 import Queue
from schedsvc.v1.task_pb2 import Task, Terms, Workload
from schedsvc.v1.window_pb2 import Window
from schedsvc_client.base import BaseClient
from schedsvc_client.calls import Steps, many, method, send

Work = Task | Workload | Iterable[Task | Workload]
"""A bare task stands for a workload of that one task."""
PlanParts = pb.Plan | pb.Group | pb.Operation | Iterable[pb.Group | pb.Operation]


def as_workloads(work: Work) -> list[Workload]:
    items = [work] if isinstance(work, Task | Workload) else work
    return [Workload(tasks=[item]) if isinstance(item, Task) else item for item in items]


def filter_request(
    cycle_id: str,
    nodes: Iterable[str] | None,
    max_fits: int = 0,
    max_rejections: int = 0,
    omit_feasible: bool = False,
    competing_loops: int = 0,
) -> pb.FilterRequest:
    return pb.FilterRequest(
        cycle_id=cycle_id,
        nodes=None if nodes is None else pb.NodeSet(names=many(nodes)),
        max_fits=max_fits,
        max_rejections=max_rejections,
        omit_feasible=omit_feasible,
        competing_loops=competing_loops,
    )


class SchedulerMethods(BaseClient):
    @method
    def pre_filter(
        self,
        task: Task,
        *,
        phase: pb.Phase.ValueType = pb.PHASE_ALLOCATE,
        workload: str = "",
        terms: Terms | None = None,
        supposed: pb.Definitions | None = None,
        filter: pb.FilterRequest | None = None,
    ) -> Steps[pb.PreFilterResponse]:
        """Opens a cycle, and answers its first `filter` if there is one. `cycle` also ends it."""
        request = pb.PreFilterRequest(
            task=task, phase=phase, workload=workload, terms=terms, supposed=supposed, filter=filter
        )
        return send(request, pb.PreFilterResponse)

    @method
    def filter(
        self,
        cycle_id: str,
        nodes: Iterable[str] | None = None,
        *,
        max_fits: int = 0,
        max_rejections: int = 0,
        omit_feasible: bool = False,
        competing_loops: int = 0,
    ) -> Steps[pb.FilterResponse]:
        """Judges these nodes, or all, for a cycle's task."""
        request = filter_request(
            cycle_id, nodes, max_fits, max_rejections, omit_feasible, competing_loops
        )
        return send(request, pb.FilterResponse)

    @method
    def end_cycle(self, cycle_ids: Iterable[str]) -> Steps[pb.EndCycleResponse]:
        """Closes cycles before their time runs out."""
        return send(pb.EndCycleRequest(cycle_ids=many(cycle_ids)), pb.EndCycleResponse)

    @method
    def submit_plan(
        self,
        plan: PlanParts,
        *,
        all_at_once: bool = False,
        priority: int = 0,
        based_on: Revision | None = None,
        end_cycle_ids: Iterable[str] = (),
        request_id: str = "",
    ) -> Steps[pb.SubmitPlanResponse]:
        """Commits the groups that hold. A bare operation is a group of its own."""
        request = plan_request(plan, all_at_once, priority, based_on, many(end_cycle_ids))
        return self._write(request, request_id, pb.SubmitPlanResponse)

    @method
    def schedule(
        self, work: Work, *, preempt: bool = False, request_id: str = ""
    ) -> Steps[pb.ScheduleResponse]:
        """Places tasks or workloads now, in the order given."""
        request = pb.ScheduleRequest(workloads=as_workloads(work), preempt=preempt)
        return self._write(request, request_id, pb.ScheduleResponse)

    @method
    def simulate(
        self,
        work: Work = (),
        *,
        preempt: bool = False,
        nodes: Node | Iterable[Node] = (),
        drain_nodes: Iterable[str] = (),
        queues: Queue | Iterable[Queue] = (),
        supposed: pb.Definitions | None = None,
        windows: Window | Iterable[Window] = (),
        include_backlog: bool = False,
    ) -> Steps[pb.SimulateResponse]:
        """Says what it would take, if these suppositions were true. Changes nothing.

        With `include_backlog`, the work joins the pending work, and each gets a start forecast.
        """
        request = pb.SimulateRequest(
            caller=self.caller,
            workloads=as_workloads(work),
            preempt=preempt,
            nodes=many(nodes),
            drain_nodes=many(drain_nodes),
            queues=many(queues),
            supposed=supposed,
            windows=many(windows),
            include_backlog=include_backlog,
        )
        return send(request, pb.SimulateResponse)


def plan_request(
    plan: PlanParts,
    all_at_once: bool,
    priority: int,
    based_on: Revision | None,
    end_cycle_ids: Iterable[str],
) -> pb.SubmitPlanRequest:
    request = pb.SubmitPlanRequest(plan=_as_plan(plan), end_cycle_ids=end_cycle_ids)
    request.plan.all_at_once |= all_at_once
    request.plan.priority = priority or request.plan.priority
    if based_on is not None:
        request.plan.based_on.CopyFrom(based_on)
    return request


def _as_plan(plan: PlanParts) -> pb.Plan:
    if isinstance(plan, pb.Plan):
        return plan
    items = [plan] if isinstance(plan, pb.Group | pb.Operation) else plan
    return pb.Plan(
        groups=[
            item if isinstance(item, pb.Group) else pb.Group(operations=[item]) for item in items
        ]
    )
