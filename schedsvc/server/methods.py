"""What the server needs to know of each RPC, read from its descriptor."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from google.protobuf.descriptor import Descriptor, MethodDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

# An RPC is a write unless it is named here, so a new one is closed to read-only credentials.
_READS = re.compile(
    r"(Get|List)[A-Z]\w*|(Pre|Stream)?Filter|EndCycle|Simulate|Watch|Audit|BatchCalls"
)
# These free room or keep nodes alive, so refusing them would make an overload worse.
_URGENT = frozenset({"Heartbeat", "ReportAllocations"})
# Quotas divide the fleet between managers, so no one manager may set them.
_FLEET_WIDE = frozenset({"PutQueues", "RemoveQueues", "PutWindows", "RemoveWindows"})


class Servicer(Protocol):
    """Has a method for each RPC of its service, named in snake case, that takes the request."""

    @property
    def service(self) -> Any:
        """The service's `ServiceDescriptor`."""


@dataclass(frozen=True, slots=True)
class Method:
    """One RPC."""

    service: str
    name: str
    full_name: str
    function: Callable[[Any], Any]
    request_type: type[Message]
    reply_type: type[Message]
    streams_requests: bool
    streams_replies: bool
    public: bool
    """A standard service that tells nothing of the state: it needs no credential."""
    writes: bool
    fleet_wide: bool
    """It changes what belongs to no manager."""
    urgent: bool
    carries_calls: bool
    """It is the stream of batched calls, each of which is admitted and authorized by itself."""
    caller_path: tuple[str, ...] | None
    """The fields that lead to the request's `Caller`, if it has one."""


def methods_of(servicer: Servicer) -> Iterator[Method]:
    """The RPCs that a servicer implements."""
    descriptor: MethodDescriptor
    for descriptor in servicer.service.methods:
        function = getattr(servicer, re.sub(r"\B([A-Z])", r"_\1", descriptor.name).lower(), None)
        if function is None:
            continue
        service = servicer.service.full_name
        public = service.startswith("grpc.")
        yield Method(
            service=service,
            name=descriptor.name,
            full_name=f"{service}/{descriptor.name}",
            function=function,
            request_type=GetMessageClass(descriptor.input_type),
            reply_type=GetMessageClass(descriptor.output_type),
            streams_requests=descriptor.client_streaming,
            streams_replies=descriptor.server_streaming,
            public=public,
            writes=not public and not is_read(descriptor.name),
            fleet_wide=descriptor.name in _FLEET_WIDE,
            urgent=descriptor.name in _URGENT or (public and descriptor.name == "Check"),
            carries_calls=descriptor.name == "BatchCalls",
            caller_path=_caller_path(descriptor.input_type),
        )


def is_read(rpc_name: str) -> bool:
    """Whether the RPC leaves the stored state as it is."""
    return _READS.fullmatch(rpc_name) is not None


def _caller_path(request: Descriptor) -> tuple[str, ...] | None:
    if "caller" in request.fields_by_name:
        return ("caller",)
    header = request.fields_by_name.get("header")
    if header and header.message_type and "caller" in header.message_type.fields_by_name:
        return ("header", "caller")
    return None
