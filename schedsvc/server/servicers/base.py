"""What the servicers have in common."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from google.protobuf.descriptor import ServiceDescriptor

from schedsvc.codec import fields, stored
from schedsvc.codec.common import read_caller, write_revision
from schedsvc.codec.replies import Serializable, serialized
from schedsvc.codec.tasks import TaskReader
from schedsvc.core.facts import definitions
from schedsvc.core.facts.definitions import Definition
from schedsvc.core.write import Planner, Routine, Write
from schedsvc.engine.engine import Engine
from schedsvc.engine.pacing import drive
from schedsvc.model.base import Record, Steps
from schedsvc.model.bookkeeping import Caller
from schedsvc.model.memo import memo
from schedsvc.server.servicers.paging import Pager
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.v1 import common_pb2

M = TypeVar("M")
T = TypeVar("T")
R = TypeVar("R", bound=Record)

_LONE_CALLER = Caller()


class WriteRequest(Protocol):
    request_id: str

    @property
    def caller(self) -> common_pb2.Caller: ...


class Reply(Serializable, Protocol):
    """The reply of any RPC of the contract."""

    @property
    def revision(self) -> common_pb2.Revision: ...


ReplyT = TypeVar("ReplyT", bound=Reply)


class Shared(NamedTuple):
    engine: Engine
    tasks: TaskReader
    pager: Pager


class BaseServicer:
    service: ServiceDescriptor

    def __init__(self, shared: Shared) -> None:
        self.engine, self.tasks, self.pager = shared

    def write(
        self,
        request: WriteRequest,
        body: object,
        act: Callable[[Draft, str], Steps[T]] | Planner[T],
        reply_type: type[ReplyT],
        fill: Callable[[ReplyT, T, Cluster], None] | None = None,
        priority: int = 0,
        places: bool = False,
        routine: Routine | None = None,
    ) -> Awaitable[bytes]:
        """Have the writer run `act` with a draft and the caller's manager.

        `body` is the request as model values: a retry must bring an equal one.
        """
        caller = caller_of(request)
        request_id = request.request_id and fields.name(request.request_id, "request_id")

        def reply(result: T, cluster: Cluster) -> bytes:
            message = stamped(reply_type, cluster)
            if fill:
                fill(message, result, cluster)
            return serialized(message)

        digest = stored.digest((reply_type.__name__, body)) if request_id else b""
        return self.engine.write(
            Write(
                act if isinstance(act, Planner) else lambda draft: act(draft, caller.manager),
                reply,
                caller,
                request_id,
                digest,
                priority,
                places,
                routine,
            )
        )

    def put_definitions(
        self, request: WriteRequest, records: Sequence[Definition], reply_type: type[Reply]
    ) -> Awaitable[bytes]:
        def act(draft: Draft, manager: str) -> Steps[None]:
            return definitions.put_all(draft, records, manager)

        return self.write(request, records, act, reply_type)

    def remove_definitions(
        self,
        request: WriteRequest,
        kind: type[Definition],
        keys: list[str],
        reply_type: type[Reply],
    ) -> Awaitable[bytes]:
        def act(draft: Draft, manager: str) -> Steps[None]:
            return definitions.remove_all(draft, kind, keys, manager)

        return self.write(request, keys, act, reply_type)


def caller_of(request: Any) -> Caller:
    if not request.HasField("caller"):
        return _LONE_CALLER
    return _parse_caller(request.caller.SerializeToString())


@memo()
def _parse_caller(data: bytes) -> Caller:
    return fields.inside("caller", read_caller, common_pb2.Caller.FromString(data))


def stamped(reply_type: type[ReplyT], cluster: Cluster) -> ReplyT:
    """An empty reply with the cluster's revision."""
    reply = reply_type()
    write_revision(reply.revision, cluster)
    return reply


async def read_records(messages: Sequence[M], field: str, read: Callable[[M], R]) -> list[R]:
    """A batch in which each record is named once."""
    records = await drive(fields.batch(messages, field, lambda each: fields.sized(read(each))))
    fields.unique([record.key for record in records], field)
    return records


async def read_names(values: Sequence[str], field: str) -> list[str]:
    return await drive(fields.batch(values, field, lambda value: fields.name(value, "")))
