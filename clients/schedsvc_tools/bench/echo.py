"""A bare grpc.aio echo server, the floor under any call's cost. It ends with its standard input."""

import asyncio
import sys
from collections.abc import AsyncIterator

import grpc
import uvloop


async def _unary(request: bytes, _: object) -> bytes:
    return request


async def _stream(requests: AsyncIterator[bytes], _: object) -> AsyncIterator[bytes]:
    async for request in requests:
        yield request


async def _serve(address: str) -> None:
    handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        "Unary": grpc.unary_unary_rpc_method_handler(_unary),
        "Stream": grpc.stream_stream_rpc_method_handler(_stream),
    }
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Echo", handlers)])
    server.add_insecure_port(address)
    await server.start()
    print("ready", flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await server.stop(None)


if __name__ == "__main__":
    uvloop.run(_serve(sys.argv[1]))
