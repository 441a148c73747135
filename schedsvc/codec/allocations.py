"""Allocations, and what a plan or a planner did."""

from collections.abc import Iterable

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from schedsvc.codec.common import write_rejection, write_summary
from schedsvc.codec.devices import write_grants
from schedsvc.codec.replies import check_reply_bytes
from schedsvc.codec.tasks import terms_bytes, write_task
from schedsvc.codec.volumes import write_bindings
from schedsvc.model.allocation import Allocation, State
from schedsvc.model.plan import Outcome
from schedsvc.state.cluster import Cluster
from schedsvc.v1 import allocation_pb2 as pb
from schedsvc.v1 import scheduler_service_pb2


def write_allocation(out: pb.Allocation, allocation: Allocation) -> None:
    out.id = allocation.id
    out.node = allocation.node
    out.state = pb.AllocationState.ValueType(allocation.state)
    out.workload = allocation.workload
    out.manager = allocation.manager
    out.evicted = allocation.evicted
    out.overdue = allocation.overdue
    out.nomination = allocation.nomination
    out.message = allocation.message
    out.start_time_unix_ms = allocation.start_ms
    out.update_revision = allocation.revision
    out.terms.MergeFromString(terms_bytes(allocation.terms))
    write_task(out.task, allocation.task)
    write_grants(out.devices, allocation.devices)
    if allocation.volumes:
        write_bindings(out.volumes, allocation.volumes)
    if allocation.end_reason is not None:
        out.end_reason = pb.EndReason.ValueType(allocation.end_reason)
    if allocation.healthy is not None:
        out.healthy = allocation.healthy
    if allocation.lapse_ms is not None:
        out.lapse_time_unix_ms = allocation.lapse_ms


def write_live_allocation(out: pb.Allocation, allocation: Allocation, cluster: Cluster) -> None:
    write_allocation(out, allocation)
    if allocation.state is not State.STOPPING:
        out.duplicate_name = len(cluster.holders(allocation.task.key, allocation.task.canary)) > 1


def write_placements(
    out: "RepeatedCompositeFieldContainer[pb.Placement]", placed: Iterable[Allocation]
) -> None:
    for allocation in placed:
        task = allocation.task
        placement = out.add(
            allocation_id=allocation.id,
            namespace=task.shape.namespace,
            name=task.name,
            node=allocation.node,
            state=allocation.state,
        )
        if allocation.devices:
            write_grants(placement.devices, allocation.devices)
        if allocation.volumes:
            write_bindings(placement.volumes, allocation.volumes)


def write_outcome(
    out: scheduler_service_pb2.ScheduleResponse | scheduler_service_pb2.SimulateResponse,
    outcome: Outcome,
    size: int = 0,
) -> int:
    """Adds the bytes of the reasons to `size`. Each may name a cause for every node, so the limit
    is checked as they are written."""
    write_placements(out.placements, outcome.placed)
    for each in outcome.unplaced:
        unplaced = out.unplaced.add(namespace=each.task.shape.namespace, name=each.task.name)
        write_summary(unplaced.reason, each.reason)
        if each.preemption:
            write_rejection(unplaced.preemption, each.preemption)
        size += unplaced.ByteSize()
        check_reply_bytes(size)
    for victim in outcome.evicted:
        out.evictions.add(
            allocation_id=victim.id,
            namespace=victim.task.shape.namespace,
            name=victim.task.name,
            node=victim.node,
            message=victim.message,
        )
    return size
