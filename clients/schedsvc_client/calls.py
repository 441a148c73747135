"""How one definition of a method serves both clients.

A method is a generator: it yields the calls that it needs, is sent their replies, and returns its
result. It does no I/O. `@method` makes it a plain function on a client that blocks and a coroutine
function on one that awaits, for the type checker too.
"""

import functools
from collections.abc import Callable, Coroutine, Generator, Iterable, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar, overload

from google.protobuf.message import Message

P = ParamSpec("P")
T = TypeVar("T")
M = TypeVar("M", bound=Message)
Item = TypeVar("Item", bound=Message | str)

PAGE_SIZE = 2000


@dataclass(frozen=True, eq=False)
class Rpc:
    """One RPC of the contract."""

    name: str
    shape: str
    """The channel's method that makes its callable, such as "unary_stream"."""
    reply_type: type[Message]


@functools.cache
def find_rpc(request_type: type[Message], reply_type: type[Message]) -> Rpc:
    """Every RPC has a request and a reply type of its own, so they identify it."""
    wanted = (request_type.DESCRIPTOR, reply_type.DESCRIPTOR)
    for service in request_type.DESCRIPTOR.file.services_by_name.values():
        for rpc in service.methods:
            if (rpc.input_type, rpc.output_type) == wanted:
                sides = (rpc.client_streaming, rpc.server_streaming)
                shape = "_".join("stream" if streams else "unary" for streams in sides)
                return Rpc(f"{service.full_name}/{rpc.name}", shape, reply_type)
    raise TypeError(f"no RPC takes {request_type.__name__} and returns {reply_type.__name__}")


class Call(NamedTuple):
    """An RPC with one reply. It can be sent any number of times."""

    rpc: Rpc
    requests: Sequence[Message]

    def payload(self) -> object:
        return self.requests[0] if self.rpc.shape == "unary_unary" else iter(self.requests)


Steps = Generator[Call, Any, T]


def send(requests: Message | Sequence[Message], reply_type: type[M]) -> Steps[M]:
    """Makes a call with one request, or with a stream of them."""
    messages = [requests] if isinstance(requests, Message) else requests
    types: tuple[type, type] = (type(messages[0]), reply_type)
    reply: M = yield Call(find_rpc(*types), messages)
    return reply


def pages(
    request: Any, reply_type: type[M], items: Callable[[M], Iterable[T]], size: int | None = None
) -> Steps[list[T]]:
    """Follows a list's page tokens to its end. A `size` of 0 leaves it to the server."""
    found: list[T] = []
    request.page_size = PAGE_SIZE if size is None else size
    while True:
        reply: Any = yield from send(request, reply_type)
        found.extend(items(reply))
        if not reply.next_page_token:
            return found
        request.page_token = reply.next_page_token


def many(items: Item | Iterable[Item]) -> Iterable[Item]:
    """Lets one item stand for a batch. Above all, a name is not taken for its letters."""
    return [items] if isinstance(items, Message | str) else items


class Blocks:
    """Runs methods to their end."""

    def _run(self, steps: Steps[T]) -> T:
        raise NotImplementedError


class Awaits:
    """Runs methods as coroutines."""

    async def _run(self, steps: Steps[T]) -> T:
        raise NotImplementedError


class method(Generic[P, T]):
    """Decorates a generator of calls."""

    def __init__(self, steps: Callable[Concatenate[Any, P], Steps[T]]) -> None:
        @functools.wraps(steps)
        def run(owner: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
            return owner._run(steps(owner, *args, **kwargs))

        self._function = run

    @overload
    def __get__(self, owner: Blocks, _: object = None) -> Callable[P, T]: ...
    @overload
    def __get__(self, owner: Awaits, _: object = None) -> Callable[P, Coroutine[Any, Any, T]]: ...
    @overload
    def __get__(self, owner: None, _: object = None) -> Callable[..., Any]: ...
    def __get__(self, owner: object, _: object = None) -> Callable[..., Any]:
        return self._function if owner is None else MethodType(self._function, owner)
