"""What is valid in a request, but probably not what was meant."""

from collections.abc import Iterable

from schedsvc.model.task import Shape
from schedsvc.model.workload import WorkloadSpec

_EMPTY_SHARE = (
    "a device request has an empty share, which reserves no memory and no compute and is charged "
    "nothing: leave the share out for a whole device"
)


def hints_for(shapes: Iterable[Shape]) -> list[str]:
    requests = (request for shape in shapes for request in shape.devices)
    shares = (each.share for request in requests for each in request.first_available or (request,))
    is_empty = (not (s.memory_bytes or s.memory_milli or s.compute_milli) for s in shares if s)
    return [_EMPTY_SHARE] if any(is_empty) else []


def hints_for_work(workloads: Iterable[WorkloadSpec]) -> list[str]:
    shapes = {task.shape for each in workloads for task in each.tasks if task.shape.devices}
    return hints_for(shapes) if shapes else []
