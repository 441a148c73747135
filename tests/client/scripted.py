"""A gRPC server that fails on cue, for what a healthy schedsvc never does."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

HANG = object()


def failure(code, *details):
    status = status_pb2.Status(code=code.value[0], message="scripted")
    for detail in details:
        status.details.add().Pack(detail)
    return status


def not_leader(leader):
    info = error_details_pb2.ErrorInfo(reason="NOT_LEADER", metadata={"leader": leader})
    return failure(grpc.StatusCode.UNAVAILABLE, info)


@dataclass
class Seen:
    requests: list[bytes]
    metadata: dict[str, str]


class ScriptedServer(grpc.GenericRpcHandler):
    """Each call takes the script's next step, and the last repeats.

    A step is a reply, a failure, HANG, or a list of those.
    """

    def __init__(self, script):
        self.script = list(script)
        self.calls = []
        self._stopping = threading.Event()

    def __enter__(self):
        self._server = grpc.server(ThreadPoolExecutor(8), [self])
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._server.stop(None).wait()

    def service(self, _):
        return grpc.stream_stream_rpc_method_handler(self._answer)

    def _answer(self, requests, context):
        step = self.script[min(len(self.calls), len(self.script) - 1)]
        self.calls.append(Seen(list(requests), dict(context.invocation_metadata())))
        for item in step if isinstance(step, list) else [step]:
            if item is HANG:
                self._stopping.wait()
            elif isinstance(item, status_pb2.Status):
                context.abort_with_status(rpc_status.to_status(item))
            else:
                yield item.SerializeToString()
