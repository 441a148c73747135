"""The standard health and reflection services, in the shape of our own servicers."""

import asyncio
from collections.abc import AsyncIterator, Collection
from typing import Any, TypeAlias

from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from schedsvc.model.errors import NotFoundError

LIVENESS = "liveness"
READINESS = "readiness"
_Reply: TypeAlias = health_pb2.HealthCheckResponse


class Health:
    """The name "liveness" serves while the event loop answers. The others mean readiness."""

    service = health_pb2.DESCRIPTOR.services_by_name["Health"]

    def __init__(self) -> None:
        self.ready_names = {"", READINESS}
        self._ready = False
        self._changed = asyncio.Event()

    def set_ready(self, ready: bool) -> None:
        """Says whether this server can take calls."""
        self._ready = ready
        self._changed.set()
        self._changed = asyncio.Event()

    async def check(self, request: health_pb2.HealthCheckRequest) -> _Reply:
        reply = self._reply(request.service)
        if reply.status == _Reply.SERVICE_UNKNOWN:
            raise NotFoundError(f'service: expected "", "{LIVENESS}" or the name of a service')
        return reply

    async def list(self, _: health_pb2.HealthListRequest) -> health_pb2.HealthListResponse:
        names = (LIVENESS, *self.ready_names)
        return health_pb2.HealthListResponse(statuses={name: self._reply(name) for name in names})

    async def watch(self, request: health_pb2.HealthCheckRequest) -> AsyncIterator[_Reply]:
        sent = None
        while True:
            changed, reply = self._changed, self._reply(request.service)
            if reply != sent:
                sent = reply
                yield reply
            await changed.wait()

    def _reply(self, name: str) -> _Reply:
        if name == LIVENESS:
            return _Reply(status=_Reply.SERVING)
        if name not in self.ready_names:
            return _Reply(status=_Reply.SERVICE_UNKNOWN)
        return _Reply(status=_Reply.SERVING if self._ready else _Reply.NOT_SERVING)


class Reflection:
    """Describes the services to tools such as grpcurl."""

    service = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]

    def __init__(self, service_names: Collection[str]) -> None:
        names = [*service_names, Health.service.full_name, self.service.full_name]
        self._servicer: Any = reflection.aio.ReflectionServicer(names)

    def server_reflection_info(self, requests: AsyncIterator[Any]) -> Any:
        return self._servicer.ServerReflectionInfo(requests, None)
