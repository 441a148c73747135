"""Queues, enqueued workloads and simulations."""

from collections.abc import Sequence

from msgspec.structs import replace

from schedsvc.codec import fields
from schedsvc.codec.allocations import write_outcome
from schedsvc.codec.common import write_rejection, write_summary
from schedsvc.codec.gangs import write_structure
from schedsvc.codec.replies import bytes_in_list
from schedsvc.codec.tasks import terms_bytes, write_plan
from schedsvc.model import limits
from schedsvc.model.base import Steps
from schedsvc.model.errors import InvalidArgumentError
from schedsvc.model.plan import Outcome, Plan
from schedsvc.model.workload import Order, Queue, Workload
from schedsvc.placement.minimum import Standing
from schedsvc.placement.quota import as_shown, shown_use
from schedsvc.placement.supply import device_supply
from schedsvc.planning.shares import Division
from schedsvc.state.cluster import Cluster
from schedsvc.state.maps import EMPTY
from schedsvc.v1 import queue_pb2 as pb
from schedsvc.v1.scheduler_service_pb2 import SimulateResponse

_ITEMS_PER_STEP = 100
_BYTES_BESIDE_PENDING_TASKS = 2**16


def read_queue(message: pb.Queue) -> Queue:
    weight = message.weight if message.HasField("weight") else 1
    order = fields.member(Order, message.order or Order.ARRIVAL, "order")
    return Queue(
        fields.optional_name(fields.name(message.name, "name"), "name"),
        fields.optional_name(message.parent, "parent"),
        fields.amounts(message.quota, "quota", limits.MAX_QUEUE_AMOUNT),
        fields.amounts(message.limit, "limit", limits.MAX_QUEUE_AMOUNT),
        fields.number(weight, "weight", 0, limits.MAX_QUEUE_AMOUNT),
        fields.duration(message.min_runtime_ms, "min_runtime_ms", 0),
        message.movable,
        message.priority,
        message.max_priority if message.HasField("max_priority") else None,
        fields.amounts(message.user_limit, "user_limit", limits.MAX_QUEUE_AMOUNT),
        message.skip_user_turns,
        order,
        _read_suspend_after(message, order),
        _optional_duration(message, "max_runtime_ms", 1000),
        message.enforce_max_runtime,
        _optional_duration(message, "usage_half_life_ms", 60_000),
    )


def _optional_duration(message: pb.Queue, field: str, low: int) -> int | None:
    is_given = message.HasField(field)  # type: ignore[arg-type]
    return fields.duration(getattr(message, field), field, low) if is_given else None


def _read_suspend_after(message: pb.Queue, order: Order) -> int | None:
    if not message.HasField("suspend_after_ms"):
        return None
    if order is not Order.SHORTEST:
        raise InvalidArgumentError("suspend_after_ms", "needs the order QUEUE_ORDER_SHORTEST")
    return fields.duration(message.suspend_after_ms, "suspend_after_ms", 1000)


def write_queue(out: pb.Queue, queue: Queue) -> None:
    out.name, out.parent, out.weight = queue.name, queue.parent, queue.weight
    out.quota.update(queue.quota)
    out.limit.update(queue.limit)
    out.min_runtime_ms, out.movable = queue.min_runtime_ms, queue.movable
    out.priority = queue.priority
    if queue.max_priority is not None:
        out.max_priority = queue.max_priority
    out.user_limit.update(queue.user_limit)
    out.skip_user_turns = queue.skip_user_turns
    if queue.order is Order.SHORTEST:
        out.order = pb.QUEUE_ORDER_SHORTEST
    if queue.suspend_after_ms is not None:
        out.suspend_after_ms = queue.suspend_after_ms
    if queue.max_runtime_ms is not None:
        out.max_runtime_ms = queue.max_runtime_ms
    out.enforce_max_runtime = queue.enforce_max_runtime
    if queue.usage_half_life_ms is not None:
        out.usage_half_life_ms = queue.usage_half_life_ms


def write_queue_status(
    out: pb.QueueStatus, queue: str, divisions: Sequence[Division], cluster: Cluster
) -> None:
    terms, supply = cluster.queues.get(queue) or Queue(queue), device_supply(cluster)
    write_queue(out.queue, terms)
    used = shown_use(cluster, queue, supply)
    demand = as_shown({each.name: each.demand[queue] for each in divisions}, terms, supply)
    share = as_shown({each.name: each.share.get(queue, 0) for each in divisions}, terms, supply)
    record = cluster.past_uses.get(queue)
    past = {name: round(amount) for name, amount in record.used} if record else {}
    totals = (out.used, used), (out.demand, demand), (out.fair_share, share), (out.past_use, past)
    for field, amounts in totals:
        field.update({name: fields.saturated(n) for name, n in amounts.items() if n})


def write_workload(out: pb.WorkloadStatus, workload: Workload) -> None:
    out.name, out.manager = workload.name, workload.manager
    out.enqueue_time_unix_ms = workload.enqueue_ms
    out.terms.MergeFromString(terms_bytes(workload.terms))
    write_structure(out, workload.topology, workload.subgroups)
    if workload.reason is not None:
        write_summary(out.reason, workload.reason)
    if workload.preemption:
        write_rejection(out.preemption, workload.preemption)


def write_workload_status(out: pb.WorkloadStatus, name: str, cluster: Cluster) -> Steps[None]:
    workload, hold = cluster.workloads[name], cluster.holds.get(name)
    write_workload(out, workload)
    out.placed_count = Standing(cluster, name, workload.manager).live
    out.succeeded_count = len(cluster.succeeded_by_gang.get((name, workload.manager), EMPTY))
    if hold and not hold.resting:
        out.held_nodes.extend(hold.nodes)
    yield
    waiting = cluster.pending_by_workload.get(name, EMPTY)
    room = limits.MAX_REPLY_BYTES - _BYTES_BESIDE_PENDING_TASKS - out.ByteSize()
    for _, pending in sorted(waiting.items()):
        task = pending.task
        entry = out.pending_tasks.add(
            namespace=task.shape.namespace, name=task.name, reference=task.reference
        )
        if (room := room - bytes_in_list(entry)) < 0:
            del out.pending_tasks[-1]
            out.omitted_task_count = len(waiting) - len(out.pending_tasks)
            return
        yield


def write_simulation(out: SimulateResponse, outcome: Outcome, plan: Plan) -> Steps[None]:
    longest = max(len(outcome.placed) + len(outcome.evicted), len(outcome.unplaced), 1)
    size = 0
    for start in range(0, longest, _ITEMS_PER_STEP):
        part = slice(start, start + _ITEMS_PER_STEP)
        placed = [replace(allocation, id="") for allocation in outcome.placed[part]]
        some = Outcome(placed, outcome.unplaced[part], outcome.evicted[part])
        size = write_outcome(out, some, size)
        write_plan(out.plan, replace(plan, groups=plan.groups[part]))
        yield
