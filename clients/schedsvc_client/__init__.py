"""Typed clients for schedsvc. Requests and replies are the messages of `schedsvc.v1`."""

from schedsvc_client.aio import AsyncClient, AsyncCycle, AsyncWatch
from schedsvc_client.blocking import Client, Cycle, Watch
from schedsvc_client.builders import (
    GPU,
    assignment,
    assignment_of,
    evict,
    group,
    node,
    place,
    queue,
    report,
    stop,
    task,
    workload,
)
from schedsvc_client.channels import DEFAULT_ADDRESS, Tls
from schedsvc_client.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    OutOfRangeError,
    PermissionDeniedError,
    ResourceExhaustedError,
    SchedsvcError,
    UnauthenticatedError,
    UnavailableError,
)

__all__ = [
    "DEFAULT_ADDRESS",
    "GPU",
    "AsyncClient",
    "AsyncCycle",
    "AsyncWatch",
    "Client",
    "Cycle",
    "DeadlineExceededError",
    "FailedPreconditionError",
    "InvalidArgumentError",
    "NotFoundError",
    "OutOfRangeError",
    "PermissionDeniedError",
    "ResourceExhaustedError",
    "SchedsvcError",
    "Tls",
    "UnauthenticatedError",
    "UnavailableError",
    "Watch",
    "assignment",
    "assignment_of",
    "evict",
    "group",
    "node",
    "place",
    "queue",
    "report",
    "stop",
    "task",
    "workload",
]
