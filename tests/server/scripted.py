"""The real transport in front of servicers that do what a test says, such as hang or crash."""

import asyncio
import time

import grpc

from schedsvc.server.settings import load_settings
from schedsvc.server.transport import Transport
from schedsvc.v1 import allocation_service_pb2, cluster_service_pb2, node_service_pb2
from schedsvc_client.channels import channel_options
from tests.support.loop import LoopThread


class Script:
    """What the servicers saw, and what they do next."""

    def __init__(self):
        self.requests = []
        self.error = None
        self.busy_seconds = 0
        self.gate = asyncio.Event()
        self.gate.set()
        self.open_watches = 0

    async def answer(self, request):
        self.requests.append(request)
        time.sleep(self.busy_seconds)
        if self.error:
            raise self.error
        return b""


class Nodes:
    service = node_service_pb2.DESCRIPTOR.services_by_name["NodeService"]

    def __init__(self, script):
        self.script = script
        self.heartbeat = self.get_node = script.answer

    async def register_nodes(self, request):
        await self.script.answer(request)
        await self.script.gate.wait()
        return node_service_pb2.RegisterNodesResponse(revision={"number": 7})


class Allocations:
    service = allocation_service_pb2.DESCRIPTOR.services_by_name["AllocationService"]

    def __init__(self, script):
        self.report_allocations = script.answer


class Cluster:
    service = cluster_service_pb2.DESCRIPTOR.services_by_name["ClusterService"]

    def __init__(self, script):
        self.script = script

    async def sync(self, requests):
        async for request in requests:
            await self.script.answer(request)
        return b""

    async def watch(self, request):
        self.script.open_watches += 1
        try:
            yield cluster_service_pb2.WatchResponse(cursor="first")
            while request.send_initial_state:
                yield cluster_service_pb2.WatchResponse(cursor="x" * 1_000_000)
                self.script.requests.append(request)
            await asyncio.Event().wait()
        finally:
            self.script.open_watches -= 1


class ScriptedServer:
    def __init__(self, opened=True, **settings):
        self.script = Script()
        self._loop = LoopThread()
        self.call = self._loop.call
        self._stopped = False
        self.call(self._start, load_settings(**settings), opened)
        self.address = str(self.transport.address)
        self.channel = grpc.insecure_channel(self.address, channel_options(self.address))

    async def _start(self, settings, opened):
        self.transport = Transport(settings)
        self.transport.bind()
        await self.transport.start(kind(self.script) for kind in (Nodes, Allocations, Cluster))
        if opened:
            self.transport.calls.open()
            self.transport.health.set_ready(True)

    def stop(self):
        if not self._stopped:
            self._stopped = True
            self.call(self.transport.stop)

    def close(self):
        self.channel.close()
        self.stop()
        self._loop.close()
