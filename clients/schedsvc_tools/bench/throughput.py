"""Placement rates and decision time, beside kube-scheduler's and Nomad's."""

import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import grpc

from schedsvc.v1.queue_pb2 import Queue
from schedsvc.v1.scheduler_service_pb2 import SimulateRequest, SimulateResponse
from schedsvc.v1.task_pb2 import Workload
from schedsvc_tools.bench import nomad
from schedsvc_tools.bench.peer import kube_scheduler
from schedsvc_tools.bench.rates import (
    BATCH,
    IN_BATCHES,
    IN_FLIGHT,
    ROUNDS,
    Driver,
    Rate,
    fleet_server,
    median_rate,
)
from schedsvc_tools.bench.suite import CannotRunError, Row, Run
from schedsvc_tools.errors import ToolError
from schedsvc_tools.loadtest.drivers import compete, enqueue_and_watch, schedule_batches
from schedsvc_tools.loadtest.workload import Load, Scenario
from schedsvc_tools.local_postgres import LocalPostgres, find_postgres

_CALLERS = 64
_QUEUES = 100
_NOMAD_TIMES = 40
_ONE_BY_ONE: Driver = partial(schedule_batches, batch=1, in_flight=_CALLERS)
_RATE_NOTE = (
    f"Durable placements, each task a workload of its own, with request ids; median of {ROUNDS} "
    "rounds on one server. kube-scheduler's bound pods/s include kube-apiserver and etcd on the "
    "same cores, and more plugins; it scores only a sample of the nodes. The times for a task are "
    "processor time."
)
_NOMAD_NOTE = (
    f"A Nomad server with its Raft log on disk, given as many tasks as all {ROUNDS} rounds, as "
    f"batch jobs of {BATCH}. It scores two feasible nodes for a batch task."
)
_DECISION_NOTE = (
    f"schedsvc: the wall time of Simulate calls of {BATCH} tasks, one at a time, for each task, so "
    "the wire is included. kube-scheduler: its own scheduling_algorithm_duration, binds held back."
)


def loops(run: Run) -> Iterator[Row]:
    rate = measure_rate(run, Load(run.nodes), partial(compete, loops=_CALLERS))
    yield _rate_row(run, f"{_CALLERS} loops of PreFilter, Filter and SubmitPlan", rate, times=10)


def fractional(run: Run) -> Iterator[Row]:
    rate = measure_rate(run, Load(run.nodes, fractional_gpus=True))
    yield _rate_row(run, f"Fractional GPUs, batches of {BATCH}, 6 shapes", rate, times=30)


def single(run: Run) -> Iterator[Row]:
    rate = measure_rate(run, Load(run.nodes), _ONE_BY_ONE)
    yield _rate_row(run, f"One task a request, {_CALLERS} in flight, 6 shapes", rate, times=20)


def plain(run: Run) -> Iterator[Row]:
    yield _batches(run, "plain", times=100)


def beside_nomad(run: Run) -> Iterator[Row]:
    if not run.with_peer:
        raise CannotRunError("it is a comparison with Nomad")
    theirs = nomad.placements_per_second(Load(run.nodes), ROUNDS * run.pods)
    ours = run.once(_batch_rate, "plain").per_second
    measured = f"{ours:,.0f}/s; Nomad {theirs:,.0f}/s ({ours / theirs:.1f}x)"
    title, met = f"Plain, batches of {BATCH}, beside Nomad", ours >= _NOMAD_TIMES * theirs
    yield Row(title, measured, f"{_NOMAD_TIMES}x", met, _NOMAD_NOTE)


def spread(run: Run) -> Iterator[Row]:
    yield _batches(run, "spread", times=150)


def anti_affinity(run: Run) -> Iterator[Row]:
    yield _batches(run, "anti-affinity", times=120)


def many_shapes(run: Run) -> Iterator[Row]:
    load = Load(run.nodes, shapes=run.scaled(1000, least=12))
    title = f"Drawn from {load.shapes:,} shapes, batches of {BATCH}"
    yield _rate_row(run, title, measure_rate(run, load), times=40)


def enqueue(run: Run) -> Iterator[Row]:
    """The queues take the tasks in turn, and each has an equal part of the fleet as its quota."""
    load, names = Load(run.nodes), [f"team-{number}" for number in range(_QUEUES)]
    total = sum((Counter(node.resources) for node in load.fleet()), Counter[str]())
    quota = {resource: total[resource] // _QUEUES for resource in ("cpu", "memory")}
    driver = partial(enqueue_and_watch, queues=names, batch=BATCH, in_flight=IN_FLIGHT)
    with fleet_server(load) as server, server.client() as client:
        client.put_queues(Queue(name=name, quota=quota) for name in names)
        rate = median_rate(server, load, run.pods, driver)
    title = (
        f"Enqueue to a placement seen by Watch, batches of {BATCH}, {_QUEUES} queues with quotas"
    )
    yield _rate_row(run, title, rate, times=20)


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
        singly = median_rate(server, load, run.pods, _ONE_BY_ONE)
    if not exports:
        raise ToolError("no span reached the collector")
    yield _rate_row(run, f"Every span exported, batches of {BATCH}, 6 shapes", batched)
    yield _rate_row(run, f"Every span exported, one task a request, {_CALLERS} in flight", singly)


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


def measure_rate(run: Run, load: Load, driver: Driver = IN_BATCHES) -> Rate:
    with fleet_server(load) as server:
        return median_rate(server, load, run.pods, driver)


def _batch_rate(run: Run, scenario: Scenario) -> Rate:
    return measure_rate(run, Load(run.nodes, scenario))


def _batches(run: Run, scenario: Scenario, times: int) -> Row:
    title = f"{scenario.capitalize()}, batches of {BATCH}, 6 shapes"
    return _rate_row(run, title, run.once(_batch_rate, scenario), scenario, times)


def _rate_row(
    run: Run, title: str, rate: Rate, scenario: Scenario = "plain", times: int | None = None
) -> Row:
    peer, ours = kube_scheduler(run), rate.per_second
    theirs, met = peer.absence, None
    if bound := peer.bound_per_second.get(scenario):
        theirs = f"{scenario} {bound:,.0f}/s ({ours / bound:.1f}x)"
        met = ours >= times * bound if times else None
    measured = f"{ours:,.0f}/s; kube-scheduler {theirs}; {rate.cost}"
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
