"""SchedulerService."""

from collections.abc import AsyncIterator, Sequence
from contextlib import closing

from schedsvc.codec import fields
from schedsvc.codec.allocations import write_outcome, write_placements
from schedsvc.codec.claims import read_claim, read_device_class
from schedsvc.codec.common import write_rejection, write_revision, write_summary
from schedsvc.codec.devices import write_grants
from schedsvc.codec.disruption import read_budget
from schedsvc.codec.nodes import read_namespace, read_node
from schedsvc.codec.queues import read_queue, write_simulation
from schedsvc.codec.start_forecasts import write_forecasts
from schedsvc.codec.tasks import terms_of, workload_name
from schedsvc.codec.volumes import read_storage_pool, read_volume
from schedsvc.codec.windows import read_window
from schedsvc.core.facts.definitions import Definition
from schedsvc.core.plan_applier import apply_plan, as_committed, routine_of
from schedsvc.core.schedule_planner import SchedulePlanner
from schedsvc.core.simulation.suppositions import (
    Suppositions,
    simulate,
    suppose_enqueued,
    supposing,
)
from schedsvc.core.write import check_epoch
from schedsvc.engine import spans
from schedsvc.engine.pacing import drive
from schedsvc.model import limits
from schedsvc.model.allocation import Allocation, Assignment
from schedsvc.model.base import Steps
from schedsvc.model.errors import InvalidArgumentError
from schedsvc.model.hints import hints_for, hints_for_work
from schedsvc.model.plan import Outcome, Plan, Refusal, Unplaced
from schedsvc.model.rejection import Remedy
from schedsvc.model.task import Task
from schedsvc.placement import filtering
from schedsvc.placement.compiled_task import CompiledTask
from schedsvc.placement.filtering import Question
from schedsvc.placement.gang_domains import domain_checks, manager_of
from schedsvc.placement.rules import Rules
from schedsvc.placement.time_checks import time_checks
from schedsvc.planning.workloads import name_of
from schedsvc.server.servicers.base import (
    BaseServicer,
    Shared,
    caller_of,
    read_names,
    read_records,
    stamped,
)
from schedsvc.server.servicers.cycles import Cycles, OpenCycle
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon
from schedsvc.v1 import scheduler_service_pb2 as pb

_HORIZONS = {
    pb.PHASE_UNSPECIFIED: Horizon.NOW,
    pb.PHASE_ALLOCATE: Horizon.NOW,
    pb.PHASE_RESERVE: Horizon.EMPTY,
}
_Applied = tuple[list[Allocation], dict[int, Refusal]]
_Applying = Steps[_Applied]


class SchedulerServicer(BaseServicer):
    service = pb.DESCRIPTOR.services_by_name["SchedulerService"]

    def __init__(self, shared: Shared, cycles: Cycles) -> None:
        super().__init__(shared)
        self.cycles = cycles

    async def pre_filter(self, request: pb.PreFilterRequest) -> pb.PreFilterResponse:
        if not request.HasField("task"):
            raise InvalidArgumentError("task", "is required")
        if request.phase not in _HORIZONS:
            raise InvalidArgumentError("phase", f"has the unknown value {request.phase}")
        shape = fields.inside("task.spec", self.tasks.shape, request.task.spec)
        workload = request.workload and workload_name(request.workload, "workload")
        terms = terms_of(request)
        supposed = await _read_supposed(request, limits.MAX_CYCLE_SUPPOSITIONS)
        cluster, rules = self.engine.read(), self.engine.rules
        if supposed:
            cluster = await drive(supposing(cluster, supposed))
        reply = stamped(pb.PreFilterResponse, cluster)
        subgroup = fields.optional_name(request.task.subgroup, "task.subgroup")
        with spans.phase("prefilter"):
            compiled = rules.compiled(shape, _HORIZONS[request.phase])
            _write_candidates(reply, cluster, rules, compiled)
        if shape.devices:
            reply.hints.extend(hints_for([shape]))
        task_key = f"{shape.namespace}/{request.task.name}"
        opened = OpenCycle(compiled, workload, terms, supposed, subgroup, task_key)
        if request.HasField("filter"):
            question = fields.inside("filter", _read_first_question, request.filter)
            with spans.phase("filter"):
                await drive(self._judge(cluster, opened, question, reply.filter))
        reply.cycle_id, reply.ttl_ms = self.cycles.open(opened), self.cycles.ttl_ms
        return reply

    async def filter(self, request: pb.FilterRequest) -> pb.FilterResponse:
        reply = pb.FilterResponse()
        with spans.phase("filter"):
            await drive(self._filter(request, reply))
        return reply

    async def stream_filter(
        self, requests: AsyncIterator[pb.StreamFilterRequest]
    ) -> AsyncIterator[pb.StreamFilterResponse]:
        # One span for the stream: a span for each node would cost more than judging it.
        with spans.phase("filter"):
            async for request in requests:
                reply = pb.StreamFilterResponse()
                try:
                    await drive(self._filter(request.request, reply.response))
                except InvalidArgumentError as error:
                    raise error.within("request") from None
                yield reply

    def _filter(self, request: pb.FilterRequest, reply: pb.FilterResponse) -> Steps[None]:
        question, cluster = _read_question(request), self.engine.read()
        opened = self.cycles.use(fields.name(request.cycle_id, "cycle_id"))
        if opened.supposed:
            cluster = yield from supposing(cluster, opened.supposed)
        yield from self._judge(cluster, opened, question, reply)

    def _judge(
        self, cluster: Cluster, opened: OpenCycle, question: Question, reply: pb.FilterResponse
    ) -> Steps[None]:
        compiled, workload, terms = opened.compiled, opened.workload, opened.terms
        extra = domain_checks(cluster, workload, manager_of(cluster, workload), opened.subgroup)
        if cluster.holds or cluster.windows:
            member = Assignment(Task("", compiled.shape), "", (), workload, terms)
            rules, now_ms = self.engine.rules, self.engine.now_ms()
            extra += time_checks(cluster, rules, compiled.horizon, member, now_ms)
        is_bounded = filtering.queue_may_refuse(cluster, terms)
        max_fits = question.max_fits
        question = question._replace(max_fits=max(max_fits, is_bounded), task_key=opened.task_key)
        verdicts = filtering.judge(cluster, compiled, extra, question)
        write_revision(reply.revision, cluster)
        reply.feasible.extend(verdicts.feasible)
        reply.feasible_count = verdicts.feasible_count
        if verdicts.summary:
            write_summary(reply.summary, verdicts.summary)
        if is_bounded:
            best = verdicts.best[:1]
            grants = filtering.devices_on(cluster, compiled, best[0][0]) if best else ()
            if refusal := filtering.queue_rejection(cluster, compiled.shape, terms, grants):
                write_rejection(reply.queue_rejection, refusal)
        for name, score in verdicts.best[:max_fits]:
            fit = reply.fits.add(node=name, score=score)
            write_grants(fit.devices, filtering.devices_on(cluster, compiled, name))
            yield
        if limit := question.max_rejections:
            misses = filtering.nearest_misses(cluster, compiled, extra, verdicts.rejected, limit)
            for name, rejection in (yield from misses):
                write_rejection(reply.rejections.add(node=name).rejection, rejection)
                yield

    async def end_cycle(self, request: pb.EndCycleRequest) -> pb.EndCycleResponse:
        for identifier in await read_names(request.cycle_ids, "cycle_ids"):
            self.cycles.close(identifier)
        return stamped(pb.EndCycleResponse, self.engine.read())

    async def submit_plan(self, request: pb.SubmitPlanRequest) -> bytes:
        if not request.HasField("plan"):
            raise InvalidArgumentError("plan", "is required")
        plan = await drive(self.tasks.plan(request.plan))
        fields.bounded(request.end_cycle_ids, "end_cycle_ids", limits.MAX_BATCH)
        refused: dict[int, Refusal] = {}

        def act(draft: Draft, manager: str) -> _Applying:
            check_epoch(draft.cluster, plan.based_on.epoch if plan.based_on else "")
            applied = yield from apply_plan(draft, self.engine.rules, plan, manager)
            refused.update(applied[1])
            return applied

        routine = routine_of(self.engine.rules, plan, caller_of(request).manager)
        reply = await self.write(
            request, plan, act, pb.SubmitPlanResponse, _write_applied, plan.priority, True, routine
        )
        for refusal in refused.values():
            self.engine.rejections["SubmitPlan", refusal.rejection.code] += 1
        # The reply, and not `refused`, tells also of a retry.
        if request.end_cycle_ids and not pb.SubmitPlanResponse.FromString(reply).rejected:
            for identifier in request.end_cycle_ids:
                self.cycles.close(identifier)
        return reply

    async def schedule(self, request: pb.ScheduleRequest) -> bytes:
        workloads = await drive(fields.batch(request.workloads, "workloads", self.tasks.workload))
        engine, manager, preempt = self.engine, caller_of(request).manager, request.preempt
        planner = SchedulePlanner(
            engine.rules, engine.options.search_units, workloads, manager, preempt
        )
        unplaced: list[Unplaced] = []

        def fill(reply: pb.ScheduleResponse, outcome: Outcome, cluster: Cluster) -> None:
            outcome.placed = as_committed(outcome.placed, cluster)
            write_outcome(reply, outcome)
            if hints := hints_for_work(workloads):
                reply.hints.extend(hints)
            unplaced.extend(outcome.unplaced)

        body, routine = (workloads, preempt), planner.routine()
        reply = await self.write(request, body, planner, pb.ScheduleResponse, fill, routine=routine)
        for each in unplaced:
            engine.rejections["Schedule", each.reason.code] += 1
        return reply

    async def simulate(self, request: pb.SimulateRequest) -> pb.SimulateResponse:
        workloads = await drive(fields.batch(request.workloads, "workloads", self.tasks.workload))
        suppositions = Suppositions(
            await read_records(request.nodes, "nodes", read_node),
            await read_names(request.drain_nodes, "drain_nodes"),
            await read_records(request.queues, "queues", read_queue),
            await _read_supposed(request, limits.MAX_BATCH),
            await read_records(request.windows, "windows", read_window),
        )
        caller, rules = caller_of(request), self.engine.rules
        async with self.engine.what_if() as draft:
            reply = stamped(pb.SimulateResponse, self.engine.read())
            check_epoch(draft.cluster, caller.epoch)
            question = (draft, rules, suppositions, workloads, caller.manager, request.preempt)
            if request.include_backlog:
                fields.unique(map(name_of, workloads), "workloads")
                await self._forecast(reply, draft, await drive(suppose_enqueued(*question)))
                return reply
            outcome, plan = await drive(simulate(*question))
        await drive(write_simulation(reply, outcome, plan))
        return reply

    async def _forecast(self, reply: pb.SimulateResponse, draft: Draft, outcome: Outcome) -> None:
        cluster, now_ms = draft.cluster, draft.now_ms
        with closing(self.engine.start_forecasts.forecaster(cluster, now_ms)) as forecaster:
            forecasts = await drive(forecaster.of(cluster.pending_by_workload))
            outcome.add(forecaster.at_once)
        await drive(write_simulation(reply, outcome, Plan(())))
        reply.ClearField("plan")
        await drive(write_forecasts(reply, forecasts, now_ms))


def _write_candidates(
    reply: pb.PreFilterResponse, cluster: Cluster, rules: Rules, compiled: CompiledTask
) -> None:
    if rejection := filtering.never_fits(cluster, rules, compiled):
        write_summary(reply.rejection, rejection)
    candidates = frozenset() if rejection else compiled.candidates(cluster)
    if candidates is None:
        reply.all_nodes.SetInParent()
    else:
        reply.node_set.SetInParent()
        reply.node_set.names.extend(sorted(n for n in candidates if n in cluster.nodes))


def _read_question(request: pb.FilterRequest) -> Question:
    names = None
    if request.HasField("nodes"):
        fields.bounded(request.nodes.names, "nodes.names", limits.MAX_BATCH)
        names = sorted(set(request.nodes.names))
    return Question(
        names,
        fields.number(request.max_fits, "max_fits", 0, fields.INT32_MAX),
        fields.number(request.max_rejections, "max_rejections", 0, fields.INT32_MAX),
        request.omit_feasible,
        fields.number(request.competing_loops, "competing_loops", 0, fields.INT32_MAX),
    )


def _read_first_question(request: pb.FilterRequest) -> Question:
    if request.cycle_id:
        raise InvalidArgumentError("cycle_id", "must be empty: the cycle is the one being opened")
    return _read_question(request)


async def _read_supposed(
    request: pb.PreFilterRequest | pb.SimulateRequest, limit: int
) -> Sequence[Definition]:
    if not request.HasField("supposed"):
        return ()
    given = request.supposed
    for field, messages in given.ListFields():
        fields.bounded(messages, f"supposed.{field.name}", limit)
    return [
        *await read_records(given.namespaces, "supposed.namespaces", read_namespace),
        *await read_records(given.device_classes, "supposed.device_classes", read_device_class),
        *await read_records(given.claims, "supposed.claims", read_claim),
        *await read_records(given.storage_pools, "supposed.storage_pools", read_storage_pool),
        *await read_records(given.volumes, "supposed.volumes", read_volume),
        *await read_records(given.disruption_budgets, "supposed.disruption_budgets", read_budget),
    ]


def _write_applied(reply: pb.SubmitPlanResponse, applied: _Applied, cluster: Cluster) -> None:
    placed, refused = applied
    write_placements(reply.placements, as_committed(placed, cluster))
    for index, refusal in refused.items():
        rejected = reply.rejected.add(
            group_index=index,
            operation_index=refusal.operation_index,
            retry_could_help=refusal.rejection.remedy is not Remedy.NONE,
        )
        write_rejection(rejected.rejection, refusal.rejection)
