"""What a cycle's calls cost, beside a bare echo's. Both go through plain gRPC stubs."""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from schedsvc.v1 import scheduler_service_pb2 as pb
from schedsvc.v1.scheduler_service_pb2_grpc import SchedulerServiceStub
from schedsvc_client.channels import channel_options
from schedsvc_tools.bench.rates import ROUNDS, fleet_server
from schedsvc_tools.bench.sidecar import sidecar
from schedsvc_tools.bench.suite import Row, Run
from schedsvc_tools.errors import ToolError
from schedsvc_tools.loadtest.workload import Load, node_name

_NOTE = "Medians, taken in turn with a grpc.aio server that only echoes; both on Unix sockets."


def cycle(run: Run) -> Iterator[Row]:
    load = Load(run.nodes)
    echoes, cycles = [], []
    with _channels(load) as (ours, bare):
        stub = SchedulerServiceStub(ours)
        echo: grpc.UnaryUnaryMultiCallable[bytes, bytes] = bare.unary_unary("/Echo/Unary")
        for task in load.tasks(run.pods):
            request = pb.PreFilterRequest(task=task)
            payload = request.SerializeToString()
            # Back to back, as the cycle's calls are: a server that has slept answers more slowly.
            started = time.perf_counter()
            echo(echo(payload))
            echoed = time.perf_counter()
            cycle_id = stub.PreFilter(request).cycle_id
            verdict = stub.Filter(pb.FilterRequest(cycle_id=cycle_id))
            cycles.append(time.perf_counter() - echoed)
            echoes.append((echoed - started) / 2)
            _expect(len(verdict.feasible), load.nodes)
            stub.EndCycle(pb.EndCycleRequest(cycle_ids=[cycle_id]))
    cost, floor = 1000 * statistics.median(cycles), 1000 * statistics.median(echoes)
    measured = f"{cost:.2f} ms; an echo {floor:.2f} ms ({cost / floor:.1f} echoes)"
    title = "PreFilter, then Filter of all nodes"
    yield Row(title, measured, "at most 4 echoes", cost <= 4 * floor, _NOTE)


def stream(run: Run) -> Iterator[Row]:
    load = Load(run.nodes)
    echoes, filters = [], []
    with _channels(load) as (ours, bare):
        opened = SchedulerServiceStub(ours).PreFilter(pb.PreFilterRequest(task=load.tasks(1)[0]))
        messages = [_one_node(opened.cycle_id, node_name(index)) for index in range(load.nodes)]
        for _ in range(ROUNDS):
            echoes.append(_stream(bare, "/Echo/Stream", messages)[0])
            rate, replies = _stream(ours, "/schedsvc.v1.SchedulerService/StreamFilter", messages)
            filters.append(rate)
            verdicts = map(pb.StreamFilterResponse.FromString, replies)
            _expect(sum(len(each.response.feasible) for each in verdicts), load.nodes)
    rate, floor = statistics.median(filters), statistics.median(echoes)
    measured = f"{rate:,.0f}/s; an echo stream {floor:,.0f}/s ({rate / floor:.0%})"
    yield Row("Streamed Filter, one node a message", measured, "50%", rate >= floor / 2, _NOTE)


@contextmanager
def _channels(load: Load) -> Iterator[tuple[grpc.Channel, grpc.Channel]]:
    with fleet_server(load) as server:
        address = f"unix://{server.directory}/echo.sock"
        with (
            sidecar("echo", address),
            grpc.insecure_channel(server.address, channel_options(server.address)) as ours,
            grpc.insecure_channel(address, channel_options(address)) as bare,
        ):
            yield ours, bare


def _one_node(cycle_id: str, name: str) -> bytes:
    request = pb.FilterRequest(cycle_id=cycle_id, nodes=pb.NodeSet(names=[name]))
    return pb.StreamFilterRequest(request=request).SerializeToString()


def _stream(channel: grpc.Channel, path: str, messages: list[bytes]) -> tuple[float, list[bytes]]:
    call: grpc.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(path)
    started = time.perf_counter()
    replies = list(call(iter(messages)))
    return len(replies) / (time.perf_counter() - started), replies


def _expect(feasible: int, nodes: int) -> None:
    if feasible != nodes:
        raise ToolError(f"Filter passed {feasible} of {nodes} empty nodes")
