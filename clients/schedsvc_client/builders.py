"""Short ways to write the contract's messages. Each returns the message, to change at will."""

import re
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any, Literal

from schedsvc.v1.allocation_pb2 import Allocation, AllocationReport, Assignment, Placement
from schedsvc.v1.common_pb2 import Selector
from schedsvc.v1.device_pb2 import Device, DeviceGrant, DeviceList, DeviceRequest, DeviceShare
from schedsvc.v1.disruption_pb2 import DisruptionBudget
from schedsvc.v1.job_pb2 import JOB_TYPE_BATCH, JOB_TYPE_SERVICE, Job, JobGroup
from schedsvc.v1.node_pb2 import Node
from schedsvc.v1.queue_pb2 import Queue, QueueOrder
from schedsvc.v1.scheduler_service_pb2 import Group, Operation, Stop
from schedsvc.v1.task_pb2 import Subgroup, SucceededTask, Task, TaskSpec, Terms, Topology, Workload
from schedsvc.v1.window_pb2 import Window
from schedsvc_client.calls import many
from schedsvc_client.quantity import (
    Quantity,
    counts_devices,
    parse_quantity,
    resource_amount,
    to_milli,
)

GPU = "nvidia.com/gpu"

AllocationRef = str | Allocation | Placement


def node(
    name: str,
    *,
    cpu: Quantity | None = None,
    memory: Quantity | None = None,
    resources: Mapping[str, Quantity] | None = None,
    gpus: int = 0,
    gpu_model: str = "",
    gpu_memory: Quantity = 0,
    gpu_driver: str = GPU,
    **fields: Any,
) -> Node:
    """A node whose GPUs are "gpu-0", "gpu-1" and so on. `fields` are those of `Node`."""
    built = Node(name=name, resources=_resources(cpu, memory, resources), **fields)
    if gpus < 0:
        raise ValueError(f"gpus: {gpus} is negative")
    if gpus:
        size = resource_amount("gpu_memory", gpu_memory)
        devices = [Device(id=f"gpu-{i}", model=gpu_model, memory_bytes=size) for i in range(gpus)]
        built.device_lists.append(DeviceList(driver=gpu_driver, devices=devices))
    return built


def task(
    name: str = "",
    *,
    cpu: Quantity | None = None,
    memory: Quantity | None = None,
    resources: Mapping[str, Quantity] | None = None,
    gpus: Quantity = 0,
    gpu_memory: Quantity | None = None,
    gpu_models: str | Iterable[str] = (),
    gpu_profiles: str | Iterable[str] = (),
    gpu_driver: str = GPU,
    canary: bool = False,
    reference: str = "",
    subgroup: str = "",
    rank: int | None = None,
    **spec: Any,
) -> Task:
    """A task. `spec` takes the other fields of `TaskSpec`, such as `labels` and `namespace`.

    `gpus=2` is two whole devices, and `gpus=0.5` half the compute and memory of one. With
    `gpu_memory`, the task takes that much memory of each device and shares the rest. With
    `gpu_profiles`, its devices are partitions of those profiles, and `gpus` defaults to one.
    """
    built = TaskSpec(resources=_resources(cpu, memory, resources), **spec)
    models = list(many(gpu_models))
    if gpu_profiles:
        built.devices.extend(_gpu_requests(gpus or 1, gpu_memory, models, gpu_driver))
        built.devices[-1].profiles.extend(many(gpu_profiles))
    elif gpus or gpu_memory is not None or models:
        built.devices.extend(_gpu_requests(gpus, gpu_memory, models, gpu_driver))
    return Task(
        name=name, spec=built, canary=canary, reference=reference, subgroup=subgroup, rank=rank
    )


def workload(
    name: str,
    tasks: Task | Iterable[Task],
    *,
    required_level: str = "",
    preferred_level: str = "",
    levels: Iterable[str] = (),
    subgroups: Subgroup | Iterable[Subgroup] = (),
    min_subgroups: int | None = None,
    succeeded: Task | Iterable[Task] = (),
    **terms: Any,
) -> Workload:
    """Tasks that are placed together. `terms` are the fields of `Terms`, such as `queue`.

    `succeeded` are members that have ended well, in case the service has not heard.
    """
    return Workload(
        name=name,
        tasks=many(tasks),
        terms=Terms(**terms) if terms else None,
        topology=_topology(levels, required_level, preferred_level),
        subgroups=many(subgroups),
        min_subgroups=min_subgroups,
        succeeded_tasks=[
            SucceededTask(namespace=each.spec.namespace, name=each.name, subgroup=each.subgroup)
            for each in many(succeeded)
        ],
    )


def subgroup(
    name: str,
    *,
    required_level: str = "",
    preferred_level: str = "",
    levels: Iterable[str] = (),
    **fields: Any,
) -> Subgroup:
    """A part of a gang. `fields` are `parent`, `min_tasks` and `min_subgroups`."""
    return Subgroup(
        name=name, topology=_topology(levels, required_level, preferred_level), **fields
    )


def queue(
    name: str,
    *,
    quota: Mapping[str, Quantity] | None = None,
    limit: Mapping[str, Quantity] | None = None,
    user_limit: Mapping[str, Quantity] | None = None,
    drivers: Iterable[str] = (GPU,),
    order: Literal["arrival", "shortest"] | None = None,
    **fields: Any,
) -> Queue:
    """A queue. Amounts are quantities. A key that names one of `drivers` counts devices:
    `{GPU: 1.5}`, `{f"{GPU}:H100": 16}`, `{f"{GPU}+gpu.nvidia.com": 64}`."""
    device_names = set(many(drivers))

    def amounts(quantities: Mapping[str, Quantity] | None) -> dict[str, int]:
        return {
            key: to_milli(value)
            if counts_devices(key, device_names)
            else resource_amount(key, value)
            for key, value in (quantities or {}).items()
        }

    return Queue(
        name=name,
        quota=amounts(quota),
        limit=amounts(limit),
        user_limit=amounts(user_limit),
        order=QueueOrder.Value(f"QUEUE_ORDER_{(order or 'unspecified').upper()}"),
        **fields,
    )


def window(
    name: str,
    start: datetime,
    end: datetime | timedelta,
    *,
    nodes: Iterable[str] = (),
    selector: Selector | Mapping[str, str] | None = None,
    **fields: Any,
) -> Window:
    """Books `nodes`, or those that match a selector: `{}` is all. `end` may be a length. A time
    without a zone is local. `fields` are those of `Window`, such as `queue` and `evict`."""
    start_s = start.timestamp()
    end_s = start_s + end.total_seconds() if isinstance(end, timedelta) else end.timestamp()
    return Window(
        name=name,
        start_time_unix_ms=round(1000 * start_s),
        end_time_unix_ms=round(1000 * end_s),
        nodes=many(nodes),
        selector=Selector(labels=selector) if isinstance(selector, Mapping) else selector,
        **fields,
    )


def disruption_budget(
    name: str,
    labels: Mapping[str, str] | None = None,
    *,
    min_available: int | str | None = None,
    max_unavailable: int | str | None = None,
    **fields: Any,
) -> DisruptionBudget:
    """A budget for the tasks with these labels. A bound is a count, or a percentage: `"25%"`."""
    bounds = {"min_available": min_available, "max_unavailable": max_unavailable}
    if None not in bounds.values():
        raise ValueError("give min_available or max_unavailable, not both")
    for field, bound in bounds.items():
        if isinstance(bound, str):
            if not re.fullmatch(r"[0-9]{1,3}%", bound):
                raise ValueError(f'{field}: {bound!r} is not a percentage, such as "25%"')
            fields[f"{field}_percent"] = int(bound[:-1])
        elif bound is not None:
            fields[field] = bound
    built = DisruptionBudget(name=name, **fields)
    built.selector.labels.update(labels or {})
    return built


def job(
    name: str, groups: JobGroup | Iterable[JobGroup], *, namespace: str = "", batch: bool = False
) -> Job:
    """A service, or with `batch` work that finishes."""
    kind = JOB_TYPE_BATCH if batch else JOB_TYPE_SERVICE
    return Job(name=name, namespace=namespace, type=kind, groups=many(groups))


def job_group(name: str, count: int, each: Task | None = None, **fields: Any) -> JobGroup:
    """Replicas with the spec of the task `each`. `fields` are the others of `JobGroup`, and may be
    mappings: `update={"canaries": 1}`."""
    return JobGroup(name=name, count=count, spec=each.spec if each else None, **fields)


def assignment(
    task: Task,
    node: str,
    *,
    devices: Iterable[str | DeviceGrant] = (),
    workload: str = "",
    **terms: Any,
) -> Assignment:
    """A task on a node. A device given by its id alone is of the task's first driver."""
    driver = next((request.driver for request in task.spec.devices if request.driver), GPU)
    grants = [
        DeviceGrant(driver=driver, device_id=device) if isinstance(device, str) else device
        for device in ([devices] if isinstance(devices, str) else devices)
    ]
    return Assignment(
        task=task,
        node=node,
        devices=grants,
        workload=workload,
        terms=Terms(**terms) if terms else None,
    )


def place(
    task: Task,
    node: str,
    *,
    devices: Iterable[str | DeviceGrant] = (),
    workload: str = "",
    **terms: Any,
) -> Operation:
    """Places a task. Without `devices`, the service chooses them."""
    return Operation(place=assignment(task, node, devices=devices, workload=workload, **terms))


def stop(allocation: AllocationRef, message: str = "") -> Operation:
    """Stops an allocation of the caller's own."""
    return Operation(stop=Stop(allocation_id=_id_of(allocation), message=message))


def evict(allocation: AllocationRef, message: str = "") -> Operation:
    """Evicts a preemptible allocation."""
    return Operation(evict=Stop(allocation_id=_id_of(allocation), message=message))


def group(
    *operations: Operation,
    may_wait: bool = False,
    reserve_ms: int | None = None,
    gangs: Workload | Iterable[Workload] = (),
) -> Group:
    """Operations that commit whole or not at all. `gangs` are workloads without tasks."""
    return Group(operations=operations, may_wait=may_wait, reserve_ms=reserve_ms, gangs=many(gangs))


def report(
    allocation: AllocationRef, event: str, assignment: Assignment | None = None, **fields: Any
) -> AllocationReport:
    """What happened to an allocation. `fields` are those of `AllocationReport`.

    `event` is "running", "stopping", "exited", "failed", "declined", "eviction_refused" or
    "confirmed". Sync, and work that the service did not place, need the `assignment`.
    """
    return AllocationReport(
        id=_id_of(allocation),
        event=AllocationReport.Event.Value(f"EVENT_{event.upper()}"),
        assignment=assignment,
        **fields,
    )


def assignment_of(allocation: Allocation) -> Assignment:
    """What an allocation runs where, for reporting it in a sync."""
    return Assignment(
        task=allocation.task,
        node=allocation.node,
        devices=allocation.devices,
        workload=allocation.workload,
        terms=allocation.terms,
    )


def _id_of(allocation: AllocationRef) -> str:
    if isinstance(allocation, str):
        return allocation
    return allocation.id if isinstance(allocation, Allocation) else allocation.allocation_id


def _topology(levels: Iterable[str], required: str, preferred: str) -> Topology | None:
    levels = list(many(levels))
    if not (levels or required or preferred):
        return None
    return Topology(levels=levels, required_level=required, preferred_level=preferred)


def _resources(
    cpu: Quantity | None, memory: Quantity | None, others: Mapping[str, Quantity] | None
) -> dict[str, int]:
    given = {"cpu": cpu, "memory": memory, **(others or {})}
    return {key: resource_amount(key, value) for key, value in given.items() if value is not None}


def _gpu_requests(
    gpus: Quantity, memory: Quantity | None, models: list[str], driver: str
) -> list[DeviceRequest]:
    amount = parse_quantity(gpus)
    if amount < 0 or (amount > 1 and amount.denominator != 1):
        raise ValueError(f"gpus: {gpus} is neither a whole number nor a part of one device")
    if amount == 0 and memory is None:
        if models:
            raise ValueError("gpu_models needs gpus or gpu_memory")
        return []
    request = DeviceRequest(driver=driver, count=max(1, int(amount)), models=models)
    part = to_milli(amount) if amount < 1 else 0
    if memory is not None:
        size = resource_amount("gpu_memory", memory)
        request.share.CopyFrom(DeviceShare(compute_milli=part, memory_bytes=size))
    elif part:
        request.share.CopyFrom(DeviceShare(compute_milli=part, memory_milli=part))
    return [request]
