"""Placement rates and decision time, beside kube-scheduler's."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from schedsvc.v1.scheduler_service_pb2 import SimulateRequest, SimulateResponse
from schedsvc.v1.task_pb2 import Workload
from schedsvc_tools.bench.peer import kube_scheduler
from schedsvc_tools.bench.rates import BATCH, IN_FLIGHT, ROUNDS, fleet_server, median_rate
from schedsvc_tools.bench.suite import CannotRunError, Row, Run
from schedsvc_tools.errors import ToolError
from schedsvc_tools.loadtest.workload import Load, Scenario
from schedsvc_tools.local_postgres import LocalPostgres, find_postgres

_RATE_NOTE = (
    f"Durable placements, each task a workload of its own, with request ids; median of {ROUNDS} "
    "rounds on one server. kube-scheduler's bound pods/s include kube-apiserver and etcd on the "
    "same cores, and more plugins; it scores only a sample of the nodes."
)
_DECISION_NOTE = (
    f"schedsvc: the wall time of Simulate calls of {BATCH} tasks, one at a time, for each task, so "
    "the wire is included. kube-scheduler: its own scheduling_algorithm_duration, binds held back."
)


def plain(run: Run) -> Iterator[Row]:
    yield _batches(run, "plain")


def spread(run: Run) -> Iterator[Row]:
    yield _batches(run, "spread")


def anti_affinity(run: Run) -> Iterator[Row]:
    yield _batches(run, "anti-affinity")


def single(run: Run) -> Iterator[Row]:
    rate = run.once(measure_rate, "plain", 1, 64)
    yield _rate_row(run, "One task a request, 64 in flight, 6 shapes", rate, times=4)


def fractional(run: Run) -> Iterator[Row]:
    load = Load(run.nodes, fractional_gpus=True)
    with fleet_server(load) as server:
        rate = median_rate(server, load, run.pods)
    yield _rate_row(run, f"Fractional GPUs, batches of {BATCH}, 6 shapes", rate)


def many_shapes(run: Run) -> Iterator[Row]:
    load = Load(run.nodes, shapes=run.scaled(1000, least=12))
    with fleet_server(load) as server:
        rate = median_rate(server, load, run.pods)
    yield _rate_row(run, f"Drawn from {load.shapes:,} shapes, batches of {BATCH}", rate)


def postgres(run: Run) -> Iterator[Row]:
    if find_postgres() is None:
        raise CannotRunError("PostgreSQL is not installed")
    load = Load(run.nodes)
    with (
        LocalPostgres() as database,
        fleet_server(load, store=database.create_database()) as server,
    ):
        rate = median_rate(server, load, run.pods)
    yield _rate_row(run, f"PostgreSQL, batches of {BATCH}, 6 shapes", rate)


def tracing(run: Run) -> Iterator[Row]:
    load = Load(run.nodes)
    with _collector() as (env, exports), fleet_server(load, env=env) as server:
        batched = median_rate(server, load, run.pods)
        singly = median_rate(server, load, run.pods, 1, 64)
    if not exports:
        raise ToolError("no span reached the collector")
    yield _rate_row(run, f"Every span exported, batches of {BATCH}, 6 shapes", batched)
    yield _rate_row(run, "Every span exported, one task a request, 64 in flight", singly)


def decision(run: Run) -> Iterator[Row]:
    peer = kube_scheduler(run)
    for title, shapes in (("6 shapes", 6), ("nearly every shape new", 100_000)):
        ours = _decision_ms(Load(run.nodes, shapes=shapes), run.pods)
        theirs, met = peer.absence, None
        if peer.decision_ms:
            sampled, scored = peer.decision_ms[0], peer.decision_ms[100]
            theirs = (
                f"{scored:.2f} ms ({scored / ours:.1f}x), "
                f"or {sampled:.2f} ms for a sample of nodes ({sampled / ours:.1f}x)"
            )
            met = ours <= scored / 5
        measured = f"{ours:.3f} ms; kube-scheduler {theirs}"
        yield Row(f"Decision, every node scored, {title}", measured, "5x", met, _DECISION_NOTE)


def measure_rate(run: Run, scenario: Scenario, batch: int, in_flight: int) -> float:
    load = Load(run.nodes, scenario)
    with fleet_server(load) as server:
        return median_rate(server, load, run.pods, batch, in_flight)


def _batches(run: Run, scenario: Scenario) -> Row:
    rate = run.once(measure_rate, scenario, BATCH, IN_FLIGHT)
    title = f"{scenario.capitalize()}, batches of {BATCH}, 6 shapes"
    return _rate_row(run, title, rate, scenario, times=30)


def _rate_row(
    run: Run, title: str, rate: float, scenario: Scenario = "plain", times: int | None = None
) -> Row:
    peer = kube_scheduler(run)
    theirs, met = peer.absence, None
    if bound := peer.bound_per_second.get(scenario):
        theirs = f"{scenario} {bound:,.0f}/s ({rate / bound:.1f}x)"
        met = rate >= times * bound if times else None
    measured = f"{rate:,.0f}/s; kube-scheduler {theirs}"
    return Row(title, measured, f"{times}x" if times else "", met, _RATE_NOTE)


def _decision_ms(load: Load, count: int) -> float:
    workloads = [Workload(tasks=[task]) for task in load.tasks(count)]
    requests = [SimulateRequest(workloads=workloads[i : i + BATCH]) for i in range(0, count, BATCH)]
    with fleet_server(load) as server, server.client() as client:
        client.get_status()
        started = time.perf_counter()
        placed = sum(len(client.call(each, SimulateResponse).placements) for each in requests)
        seconds = time.perf_counter() - started
    if placed != count:
        raise ToolError(f"only {placed} of {count} tasks found a node")
    return 1000 * seconds / count


@contextmanager
def _collector() -> Iterator[tuple[dict[str, str], list[int]]]:
    """An OTLP receiver on loopback. Yields the settings for it, and the sizes of its exports."""
    sizes: list[int] = []

    def export(request: bytes, _: object) -> bytes:
        sizes.append(len(request))
        return b""

    service = "opentelemetry.proto.collector.trace.v1.TraceService"
    handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        "Export": grpc.unary_unary_rpc_method_handler(export)
    }
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool, [grpc.method_handlers_generic_handler(service, handlers)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        env = {
            "OTEL_SDK_DISABLED": "false",
            "OTEL_TRACES_EXPORTER": "otlp",
            "OTEL_TRACES_SAMPLER": "always_on",
            "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "grpc",
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"http://127.0.0.1:{port}",
            "no_grpc_proxy": "127.0.0.1",
        }
        try:
            yield env, sizes
        finally:
            server.stop(None).wait()
